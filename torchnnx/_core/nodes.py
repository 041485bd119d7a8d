"""The `torch.autograd.Function`s of an op, made from its declaration."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from torchnnx._core import internals, pruning
from torchnnx._core.internals import autocast_enabled, profiler_enabled
from torchnnx._core.op import Gradients, Op


def save(ctx: Any, op: Op[Any], args: Sequence[Any], result: Any) -> tuple[Tensor | None, ...]:
    """Puts what the rules need on `ctx`, and returns the tensors among that."""
    ctx.options = args[op.schema.options]
    if op.reads_shape:
        ctx.first_shape = args[0].shape
    saved = tuple(op.saved(result))
    # On small tensors, the methods that set these two cost as much as the kernel.
    ctx.materialize_grads, ctx.to_save = False, saved
    return saved


def function_of(
    declared: type[Op[Any]], base: type, forward: Callable[..., Any], extra_argument: bool = False
) -> Any:
    """A subclass of `base` with this `forward`, which may take one more argument than the op."""
    make, keeps, reads_shape = declared.schema.make, declared.keeps, declared.reads_shape
    has_residual, own = declared.has_residual, slice(-1 if extra_argument else None)

    def restore(ctx: Any, saved: Sequence[Any]) -> Any:
        if keeps:
            op = make(*saved[:-1], *ctx.options)
            op.kept = saved[-1]
        else:
            op = make(*saved, *ctx.options)
        if reads_shape:
            op.first_shape = ctx.first_shape
        op.node = ctx
        return op

    def pull_back(ctx: Any, cotangents: Sequence[Tensor | None]) -> Gradients:
        op = restore(ctx, ctx.saved_tensors)
        return op.backward(make(*op.needed()[own]), *cotangents)

    def backward(ctx: Any, *cotangents: Any) -> tuple[Tensor | None, ...]:
        if has_residual:
            cotangents = cotangents[:1]
        gradients: Gradients
        if cotangents[0] is None and all(cotangent is None for cotangent in cotangents):
            gradients = pruning.keep_promise(ctx)
        elif is_dynamo_compiling():
            gradients = pull_back(ctx, cotangents)
            if extra_argument and ctx.needs_input_grad[-1]:  # compiled autograd cannot add None
                absent = [None] * (len(ctx.needs_input_grad) - len(gradients) - 1)
                gradients = (*gradients, *absent, torch.zeros_like(cotangents[0]))
        elif ctx.zero_notes and pruning.got_only_zeros(ctx, cotangents):
            gradients = pruning.pass_zeros_on(ctx, cotangents)
        elif autocast_enabled():
            with internals.without_autocast():  # the forward pass has already chosen the dtype
                gradients = pull_back(ctx, cotangents)
        else:
            gradients = pull_back(ctx, cotangents)
        if is_grad_enabled() and gradients and not is_dynamo_compiling():
            pruning.become_feeder(ctx, gradients[0])
        return (*gradients, *(None,) * (len(ctx.needs_input_grad) - len(gradients)))

    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        # With forward mode off, an outer jvp would take this tangent for a constant.
        with internals.forward_grad_mode(True):
            saved = [t if t is None else internals.unpack_dual(t, 0)[0] for t in ctx.saved_tensors]
            tangent = restore(ctx, saved).jvp(make(*tangents[own]))
        return (tangent, None) if has_residual else tangent

    rules: list[Any] = [forward, backward, jvp]
    methods = {rule.__name__: staticmethod(rule) for rule in rules}
    function = type(base)(f"torchnnx::{declared.__name__}", (base,), methods)
    node_class = internals.node_class_of(function)
    node_class.apply = internals.keep_dynamo_out(backward)  # torch's looks it up at every call
    pruning.prepare_for_notes(node_class)
    return function


def _eager_apply(function: Any) -> Callable[..., Any]:
    """`Function.apply` only adds the handling of transforms to its base class's."""
    return super(torch.autograd.Function, function).apply


def recorder(declared: type[Op[Any]], value_only: bool = False) -> Callable[..., Any]:
    """Runs the kernel on plain tensors and records it. `value_only` leaves a residual unwrapped."""
    make, label = declared.schema.make, f"torchnnx::{declared.name}"
    marks_residual = declared.has_residual and not value_only

    def forward(ctx: Any, *args: Any) -> Any:
        op = make(*args)
        if profiler_enabled():
            with internals.profiler_event(label):
                result = op.compute()
        else:
            result = op.compute()
        save(ctx, op, args, result)
        if marks_residual:
            ctx.mark_non_differentiable(result[1])
        return result[0] if value_only else result

    return _eager_apply(function_of(declared, torch.autograd.Function, forward))


def overwrite_recorder(declared: type[Op[Tensor]]) -> Callable[..., Any]:
    """Records that the result replaces the first argument, without writing it yet.

    A further argument is a copy of the first for the rules to read, or None if the result will do.
    """

    def forward(ctx: Any, x: Tensor, *rest: Any) -> Tensor:
        *others, copy = rest
        args = (x if copy is None else copy, *others)
        ctx.mark_dirty(x)
        save(ctx, declared(*args), args, x)
        return x

    return _eager_apply(function_of(declared, torch.autograd.Function, forward, True))
