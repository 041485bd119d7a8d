"""Defines an op in `torch.ops.torchnnx`. docs/maintaining/rules.md explains each step."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from torchnnx._base import internals
from torchnnx._core import nodes, vmap
from torchnnx._core.gate import DISPATCH, RECORD, way, with_casts
from torchnnx._core.kinds import Fused
from torchnnx._core.op import Op

LIBRARY = torch.library.Library("torchnnx", "FRAGMENT")
_AUTOCAST_KEYS = ("AutocastCPU", "AutocastCUDA", "AutocastMPS", "AutocastXPU")


def _autograd_kernel(declared: type[Op[Any]], overload: Any) -> Callable[..., Any]:
    schema, record = declared.schema, nodes.recorder(declared)

    def forward(ctx: Any, *args_and_call: Any) -> Any:
        args, call = args_and_call[:-1], args_and_call[-1]
        result = internals.call_below_autograd(overload, *call)
        result = tuple(result) if type(result) is list else result
        nodes.save(ctx, schema.make(*args), args, result)
        nodes.save_for_tangent(ctx, result)
        if declared.has_factors and internals.is_captured() and not internals.transforms_active():
            nodes.free_unread_factor(ctx)
        if declared.has_residual:
            ctx.mark_non_differentiable(result[1])
        return result

    ordinary = nodes.function_of(declared, torch.autograd.Function, forward, True)

    @functools.cache
    def single_level() -> Any:
        return nodes.function_of(declared, internals.single_level_function(), forward, True)

    def kernel(*flat: Any) -> Any:
        args, transformed = schema.parse(flat), internals.transforms_active()
        if issubclass(declared, Fused):
            op = schema.make(*args)
            records = any(each is not None and each.requires_grad for each in args[schema.tensors])
            is_plain = not (transformed or internals.in_dual_level())
            if not (is_plain and op.fits(records and torch.is_grad_enabled())):
                return op.decompose()
        call = (flat, torch.is_grad_enabled(), internals.forward_grad_enabled())
        if transformed:
            return internals.apply_at_one_level(single_level(), *args, call)
        # Below a transform, the tensors are often plain. A compiled graph can make dual tensors
        # without the level that the gate looks for.
        if (chosen := way(args)) is DISPATCH or internals.has_tangent(args[schema.tensors]):
            return ordinary.apply(*args, call)
        return record(*args) if chosen is RECORD else schema.make(*args).compute()

    return kernel


def register(declared: type[Op[Any]]) -> None:
    schema = declared.schema
    LIBRARY.define(schema.text, tags=(torch.Tag.pt2_compliant_tag,))
    packet = getattr(torch.ops.torchnnx, declared.name)
    overload = packet.default

    def parsed(*flat: Any) -> Any:
        return schema.make(*schema.parse(flat))

    def fake(*flat: Any) -> Any:
        internals.require_dynamo_support()
        return parsed(*flat).allocate()

    kernels: dict[str, Callable[..., Any]] = {
        "CompositeExplicitAutograd": lambda *flat: parsed(*flat).compute(),
        "Autograd": _autograd_kernel(declared, overload),
        "FuncTorchBatched": functools.partial(vmap.kernel, schema, overload),
        "Batched": functools.partial(vmap.older_kernel, schema),
    }
    if issubclass(declared, Fused):
        kernels["FuncTorchBatched"] = kernels["Batched"] = lambda *flat: parsed(*flat).decompose()
    if declared.follows_autocast:
        kernels |= dict.fromkeys(_AUTOCAST_KEYS, lambda *flat: with_casts(overload, flat))
    for key, kernel in kernels.items():
        if internals.has_dispatch_key(key):
            LIBRARY.impl(declared.name, internals.hidden_from_dynamo(kernel), key)
    torch.library.register_fake(overload, fake, lib=LIBRARY)
    if declared.products is not Op.products:
        register_flop_formula(packet, get_raw=True)(lambda *a, **_: 2 * parsed(*a).products())
