"""The `torch.autograd.Function`s of an op, made from its declaration."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from torchnnx._base import internals
from torchnnx._base.internals import autocast_enabled, hooks_saved_tensors
from torchnnx._core import pruning
from torchnnx._core.op import Gradients, Op


def save(ctx: Any, op: Op[Any], args: tuple[Any, ...], result: Any) -> None:
    ctx.options = args[op.schema.options]
    # On small tensors, the methods that set these two cost as much as the kernel.
    ctx.materialize_grads = False
    ctx.to_save = op.saved(args, result)
    if op.reads_shape:
        ctx.first_shape = args[0].shape
    if op.goes_through_result():
        y = result[0] if type(result) is tuple else result
        ctx.to_save += (y,)
        ctx.has_edge, ctx.edge_is_intact = True, not hooks_saved_tensors()
        # A change would also reach a tangent, or the edge that a transform or a view's base has.
        is_bound = internals.transforms_active() or internals.in_dual_level()
        ctx.edge_may_change = not (is_bound or internals.is_view(y))


def save_for_tangent(ctx: Any, result: Any) -> None:
    ctx.save_for_forward(*ctx.to_save, result[0] if type(result) is tuple else result)


def _saved_tensors(ctx: Any) -> tuple[Any, ...]:
    """A result that is kept only as an edge may have been changed in place."""
    try:
        return ctx.saved_tensors
    except RuntimeError:
        if not (ctx.has_edge and ctx.edge_is_intact and ctx.edge_may_change):
            raise
    ctx.edge_is_intact = False
    internals.forget_version(ctx, -1)
    return ctx.saved_tensors


def _dense(cotangent: Any) -> Tensor | None:
    is_dense = cotangent is None or cotangent.layout is torch.strided
    return cotangent if is_dense else cotangent.to_dense()


def function_of(
    declared: type[Op[Any]], base: type, forward: Callable[..., Any], extra_argument: bool = False
) -> Any:
    """A subclass of `base` with this `forward`, which may take one more argument than the op."""
    make, keeps, reads_shape = declared.schema.make, declared.keeps, declared.reads_shape
    has_residual, own = declared.has_residual, slice(-1 if extra_argument else None)
    padding = (None,) * (len(declared.schema.option_names) + extra_argument)
    wanted_of = functools.lru_cache(256)(lambda flags: make(*flags[own]))

    def restore(ctx: Any, saved: tuple[Any, ...]) -> Any:
        saved, edge = (saved[:-1], saved[-1]) if ctx.has_edge else (saved, None)
        if keeps:
            op = make(*saved[:-1] + ctx.options)
            op.kept = saved[-1]
        else:
            op = make(*saved + ctx.options)
        if reads_shape:
            op.first_shape = ctx.first_shape
        op.node, op.edge = ctx, edge
        return op

    def padded(ctx: Any, gradients: Gradients) -> Gradients:
        return gradients + (None,) * (len(ctx.needs_input_grad) - len(gradients))

    def backward(ctx: Any, *cotangents: Any) -> Gradients:
        """As compiled autograd traces it."""
        cotangents = cotangents[:1] if has_residual else cotangents
        if all(cotangent is None for cotangent in cotangents):
            return padded(ctx, ())
        wanted = make(*ctx.needs_input_grad[own])
        gradients = padded(ctx, restore(ctx, ctx.saved_tensors).backward(wanted, *cotangents))
        if extra_argument and ctx.needs_input_grad[-1]:  # it cannot add None to a gradient
            return *gradients[:-1], torch.zeros_like(cotangents[0])
        return gradients

    def apply(ctx: Any, *cotangents: Any) -> Gradients:
        """`backward` as the engine calls it, less the gradients that nobody asked for."""
        cotangents = cotangents[:1] if has_residual else cotangents
        for present in cotangents:
            if present is not None:
                break
        else:
            return padded(ctx, ())
        if present.layout is not torch.strided or len(cotangents) > 1:
            cotangents = tuple(map(_dense, cotangents))
        if autocast_enabled():
            with internals.without_autocast():  # the forward pass has already chosen the dtype
                return apply(ctx, *cotangents)
        saved = _saved_tensors(ctx)
        if ctx.written_view and is_grad_enabled() and (written := ctx.written_view()):
            saved = tuple([written.on_the_graph(each, ctx) for each in saved])
        op, flags = restore(ctx, saved), ctx.needs_input_grad
        if flags.count(True) > 1 and (is_grad_enabled() or not op.spares_asking(flags, present)):
            flags = pruning.needed(ctx)
        return op.backward(wanted_of(flags), *cotangents) + padding

    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        # With forward mode off, an outer jvp would take this tangent for a constant.
        with internals.forward_grad_mode(True):
            *saved, result = ctx.saved_tensors
            op = restore(
                ctx, tuple([t if t is None else internals.unpack_dual(t, 0)[0] for t in saved])
            )
            op.edge = op.edge if ctx.has_edge else result
            tangent = op.jvp(make(*tangents[own]))
        return (tangent, None) if has_residual else tangent

    rules: list[Any] = [forward, backward, jvp]
    methods = {rule.__name__: staticmethod(rule) for rule in rules}
    function = type(base)(f"torchnnx::{declared.__name__}", (base,), methods)
    node_class = internals.node_class_of(function)
    node_class.apply = internals.keep_dynamo_out(apply)
    node_class.has_edge, node_class.written_view = False, None
    return function


def eager_apply(function: Any) -> Any:
    """`Function.apply` only adds the handling of transforms to its base class's."""
    return super(torch.autograd.Function, function).apply


def free_unread_factor(ctx: Any) -> None:
    """As in stock, a frozen layer's input is free to be changed or freed.

    A checkpoint must save the same tensors wherever it recomputes.
    """
    if not all(wanted := ctx.needs_input_grad[:2]) and not hooks_saved_tensors():
        a, b, *rest = ctx.to_save
        ctx.to_save = (a if wanted[1] else None, b if wanted[0] else None, *rest)


def recorder(declared: type[Op[Any]], value_only: bool = False) -> Callable[..., Any]:
    """Runs the kernel on plain tensors and records it. `value_only` leaves a residual unwrapped."""
    make, has_residual = declared.schema.make, declared.has_residual
    has_factors = declared.has_factors

    def forward(ctx: Any, *args: Any) -> Any:
        op = make(*args)
        result = op.compute()
        save(ctx, op, args, result)
        if has_factors:
            free_unread_factor(ctx)
        if value_only:
            return result[0]
        if has_residual:
            ctx.mark_non_differentiable(result[1])
        return result

    return eager_apply(function_of(declared, torch.autograd.Function, forward))
