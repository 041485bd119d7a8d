"""Max and mean pooling.

Max pooling finds each window's winner once. Gathering from the winners and scattering to them are
each other's transpose; both take the pooled tensor `x` without reading it, which keeps their zero
derivative with respect to it on the graph.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchnnx._autograd.internals import is_plain_eager, profiler_enabled
from torchnnx._autograd.primitive import Primitive, eager_apply, needed, primals, register
from torchnnx._autograd.transposes import Op, over_samples, register_transposes
from torchnnx._autograd.zeros import zero_gradient
from torchnnx._kernels import pooling as kernels
from torchnnx._window import Window

GEOMETRY = "SymInt[] window, bool channels_last"
AT_WINNERS = f"Tensor values, Tensor winners, Tensor x, {GEOMETRY}"
DIVISOR = "bool include_padding, SymInt divisor"


class MaxPool(Primitive):
    schema = f"maxpool(Tensor x, {GEOMETRY}) -> (Tensor, Tensor)"
    kernel = staticmethod(kernels.maxpool)
    allocate = staticmethod(kernels.allocate_maxpool)

    @staticmethod
    def save(ctx: Any, result: Sequence[Tensor], *args: Any) -> Sequence[Tensor]:
        ctx.options = args[1:]
        return result[1], args[0]

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        return (maxpool_scatter(cotangents[0], *ctx.saved_tensors, *ctx.options),)

    @staticmethod
    def plain_backward(ctx: Any, y: Tensor, _: Any = None) -> Any:
        return kernels.maxpool_scatter(y, *ctx.saved_tensors, *ctx.options), None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> tuple[Tensor, None]:
        return maxpool_gather(tangents[0], *primals(ctx), *ctx.options), None

    @staticmethod
    def batch(size: int, dims: Sequence[int | None], *args: Any) -> tuple[Any, Any]:
        return over_samples(maxpool, size, dims, *args)


def _save_winners(ctx: Any, result: Tensor, *args: Any) -> Sequence[Tensor]:
    ctx.options, ctx.values_shape = args[3:], args[0].shape
    return args[1:3]


def _winner_gradients(transpose: Op, ctx: Any, cotangent: Tensor) -> Any:
    (winners, x), wanted = ctx.saved_tensors, needed(ctx)
    return (
        transpose(cotangent, winners, x, *ctx.options) if wanted[0] else None,
        None,
        zero_gradient(ctx, 2, x) if wanted[2] else None,
    )


def _winner_tangent(op: Op, ctx: Any, tangent: Tensor | None) -> Tensor:
    winners, x = primals(ctx)
    if tangent is None:
        tangent = x.new_zeros(ctx.values_shape)
    return op(tangent, winners, x, *ctx.options)


class MaxPoolGather(Primitive):
    schema = f"maxpool_gather({AT_WINNERS}) -> Tensor"
    kernel = staticmethod(kernels.maxpool_gather)
    allocate = staticmethod(lambda values, _, x, *args: kernels.allocate_output(values, *args))
    save = staticmethod(_save_winners)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        return _winner_gradients(maxpool_scatter, ctx, *cotangents)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        return _winner_tangent(maxpool_gather, ctx, tangents[0])

    @staticmethod
    def batch(size: int, dims: Sequence[int | None], *args: Any) -> tuple[Any, Any]:
        return over_samples(maxpool_gather, size, dims[:2], *args)


class MaxPoolScatter(Primitive):
    schema = f"maxpool_scatter({AT_WINNERS}) -> Tensor"
    kernel = staticmethod(kernels.maxpool_scatter)
    allocate = staticmethod(lambda values, _, x, *args: kernels.allocate_input(values, *args))
    save = staticmethod(_save_winners)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        return _winner_gradients(maxpool_gather, ctx, *cotangents)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        return _winner_tangent(maxpool_scatter, ctx, tangents[0])

    @staticmethod
    def batch(size: int, dims: Sequence[int | None], *args: Any) -> tuple[Any, Any]:
        return over_samples(maxpool_scatter, size, dims[:2], *args)


class MaxPoolIndices(Primitive):
    """From integers to integers, so it has no derivative rules."""

    schema = f"maxpool_indices(Tensor winners, {GEOMETRY}) -> Tensor"
    kernel = staticmethod(kernels.maxpool_indices)
    allocate = staticmethod(kernels.allocate_indices)

    @staticmethod
    def save(ctx: Any, result: Tensor, *args: Any) -> Sequence[Tensor]:
        return ()

    @staticmethod
    def batch(size: int, dims: Sequence[int | None], *args: Any) -> tuple[Any, Any]:
        return over_samples(maxpool_indices, size, dims, *args)


class MeanPool(Primitive):
    schema = f"meanpool(Tensor x, {GEOMETRY}, {DIVISOR}) -> Tensor"
    kernel = staticmethod(kernels.meanpool)
    allocate = staticmethod(lambda *args: kernels.allocate_output(*args[:3]))


class MeanPoolTranspose(Primitive):
    schema = f"meanpool_transpose(Tensor y, {GEOMETRY}, {DIVISOR}) -> Tensor"
    kernel = staticmethod(kernels.meanpool_transpose)
    allocate = staticmethod(lambda *args: kernels.allocate_input(*args[:3]))


maxpool = register(MaxPool)
maxpool_gather = register(MaxPoolGather)
maxpool_scatter = register(MaxPoolScatter)
maxpool_indices = register(MaxPoolIndices)
meanpool, meanpool_transpose = register_transposes(MeanPool, MeanPoolTranspose)
_record_maxpool = eager_apply(MaxPool, first_result=True)


def maxpool_values(x: Tensor, window: Window, channels_last: bool) -> Tensor:
    """The maxima alone; winners are recorded only if a derivative may read them."""
    if not is_plain_eager((x,)) or profiler_enabled():
        return maxpool(x, window, channels_last)[0]
    if x.requires_grad and torch.is_grad_enabled():
        return _record_maxpool(x, window, channels_last)
    return kernels.maxpool_without_winners(x, window, channels_last)
