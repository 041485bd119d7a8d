"""From a declaration to the functions that call the op."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from torchnnx._base import internals
from torchnnx._base.internals import autocast_enabled, hooks_saved_tensors
from torchnnx._base.layout import is_dense
from torchnnx._core import dispatcher, nodes
from torchnnx._core.gate import DISPATCH, RECORD, RUN, make_gate, observed, way, with_casts
from torchnnx._core.kinds import Fused
from torchnnx._core.op import Op, Result
from torchnnx._core.redirection import has_redirection, op_observer, without_redirection
from torchnnx._core.written_view import being_written, record_write

Fields = ParamSpec("Fields")


def _gated(declared: Any, value_only: bool) -> Callable[..., Any]:
    schema, casts, label = declared.schema, declared.follows_autocast, f"torchnnx::{declared.name}"
    make, record = schema.make, nodes.recorder(declared, value_only)
    compute = declared.compute_value if value_only else declared.compute
    overload = getattr(torch.ops.torchnnx, declared.name).default
    modes = [internals.dispatch_mode_count, internals.function_mode_enabled]
    if_nothing_is_on = make_gate(*modes, internals.profiler_enabled, *[autocast_enabled] * casts)
    observed_record = functools.partial(observed, label, record)
    observed_run = functools.partial(observed, label, lambda *args: compute(make(*args)))

    def call(*args: Any) -> Any:
        if not is_dynamo_compiling() and forward_ad._current_level < 0:
            chosen = if_nothing_is_on(args)
            if chosen is RUN:
                return compute(make(*args))
            if chosen is RECORD:
                return record(*args)
            if (observer := op_observer()) and overload in observer.ops:
                result = observer.run_op(overload, args)
                return result[0] if value_only else result
        chosen = way(args)
        if chosen is DISPATCH:
            result = overload(*schema.flatten(args))
            return result[0] if value_only else result
        if has_redirection():
            return without_redirection(call, *args)
        run = observed_record if chosen is RECORD else observed_run
        return with_casts(run, args) if casts and autocast_enabled() else run(*args)

    call.__name__ = declared.name  # for `coverage`
    if issubclass(declared, Fused):
        return _where_it_fits(declared, call, value_only)
    return call if schema.list_at is None else lambda *fields: call(*schema.spread(fields))


def _where_it_fits(declared: Any, call: Callable[..., Any], value_only: bool) -> Callable[..., Any]:
    """A fusion runs on plain tensors, whoever watches, and anything else gets its decomposition."""

    def fused(*fields: Any) -> Any:
        op, args = declared(*fields), declared.schema.spread(fields)
        chosen = way(args, past_watchers=True)
        # A checkpoint must save the same tensors when it recomputes, perhaps under a transform.
        is_plain = not hooks_saved_tensors() if chosen is RECORD else chosen is not DISPATCH
        if is_plain and op.fits(chosen is RECORD):
            return call(*args)
        return op.decompose()[0] if value_only else op.decompose()

    return fused


def declare(declared: Callable[Fields, Op[Result]]) -> Callable[Fields, Result]:
    """Registers the op. The function returned takes the declaration's fields, by position."""
    cls: Any = declared
    dispatcher.register(cls)
    cls.call = _gated(cls, False)
    return cls.call


def without_residual(
    declared: Callable[Fields, Op[tuple[Tensor, Tensor]]],
) -> Callable[Fields, Tensor]:
    """A declared op without its residual, which is then made only if a rule may read it."""
    return _gated(declared, True)


def in_place(declared: Any) -> Callable[..., Tensor]:
    """A declared elementwise op that overwrites its first argument, which `is_plain`.

    `reads_input` says whether the rules need that tensor's old values, as they do for a tangent.
    """

    def forward(ctx: Any, x: Tensor, *rest_and_input: Any) -> Tensor:
        args = (x if rest_and_input[-1] is None else rest_and_input[-1], *rest_and_input[:-1])
        ctx.mark_dirty(x)
        ctx.written_view = being_written.get()
        nodes.save(ctx, declared(*args), args, x)
        if internals.in_dual_level():
            nodes.save_for_tangent(ctx, None)  # the result is not written yet
        return x

    function = nodes.function_of(declared, torch.autograd.Function, forward, True)
    record, label = nodes.eager_apply(function), f"torchnnx::{declared.name}"
    out_of_place = function.jvp

    def jvp(ctx: Any, tangent: Tensor, *rest_and_copy: Any) -> Tensor:
        with internals.forward_grad_mode(True):
            return tangent.copy_(out_of_place(ctx, rest_and_copy[-1], *rest_and_copy))

    function.jvp = staticmethod(jvp)

    def call(x: Tensor, *rest: Any, reads_input: bool) -> Tensor:
        # Recorded before it is written, so that a tensor which autograd refuses stays unchanged.
        if internals.in_dual_level() and internals.has_tangent((x,)):
            record_write(record, x, *rest, x.clone())
        elif x.requires_grad and torch.is_grad_enabled():
            record_write(record, x, *rest, x.clone() if reads_input else None)
        else:
            torch.autograd.graph.increment_version(x)
        untracked = x.data  # a write through it is not counted a second time
        op = declared(untracked, *rest)
        if internals.dispatch_mode_count():  # a capture, which must see an op
            untracked.copy_(declared.call(untracked, *rest))
        elif is_dense(x):
            observed(label, op.fill, untracked)
        else:
            untracked.copy_(observed(label, op.compute))
        return x

    return call
