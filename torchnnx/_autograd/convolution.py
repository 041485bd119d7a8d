"""Convolution, its data gradient and its filter gradient: each one's derivatives are the others."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchnnx._autograd.activation import total
from torchnnx._autograd.batching import fold, unfold
from torchnnx._autograd.channels import channel_broadcast, channel_sum
from torchnnx._autograd.primitive import Primitive, needed, primals, register
from torchnnx._kernels import convolution as kernels
from torchnnx._kernels.activation import channel_sum as sum_channels

OPTIONS = "SymInt[] window, SymInt groups, str algorithm, bool channels_last"

# Asking whether `grad` wants a leaf's gradient takes an exception inside torch, which lasts longer
# than computing a gradient of this size.
_FEW_PRODUCTS = 1 << 15


def filter_tangent(
    op: Callable[..., Tensor], ctx: Any, data: Tensor, weight: Tensor, tangents: Sequence[Any]
) -> Tensor:
    """The tangent of `op(data, weight, bias)`, which is bilinear but for the bias."""
    data_tangent, weight_tangent, bias_tangent = tangents[:3]
    terms: list[Tensor] = []
    for pair in ((data_tangent, weight), (data, weight_tangent)):
        if pair[0] is not None and pair[1] is not None:
            terms.append(op(*pair, None if terms else bias_tangent, *ctx.options))
    return total(terms) if terms else channel_broadcast(bias_tangent, ctx.shape, 1)


def conv_gradients(
    ctx: Any, wanted: Sequence[bool], x: Tensor, weight: Tensor, y: Tensor
) -> tuple[Tensor | None, ...]:
    return (
        conv_data_grad(y, weight, None, *ctx.options) if wanted[0] else None,
        conv_filter_grad(x, y, *ctx.options) if wanted[1] else None,
        channel_sum(y, 1) if wanted[2] else None,
    )


def batch_filtering(
    op: Callable[..., Any], result_axis: int, size: int, dims: Sequence[int | None], *args: Any
) -> tuple[Any, Any]:
    """The vmap rule of `op(data, weight, *vectors)`, with an entry of each vector per channel.

    The weight's `result_axis` makes the channels of the result, or of several results.
    """
    data, weight, *vectors = args[: len(dims)]
    window, groups, *rest = args[len(dims) :]
    if all(dim is None for dim in dims[1:]):
        data, axis, split = fold(data, dims[0], size, 0), 0, 1
    else:
        if dims[0] is None:  # more filters in each group
            axis, split = 1, groups
            weight = fold(weight, dims[1], size, result_axis, groups if result_axis == 0 else 1)
        else:  # more groups
            axis, split, groups = 1, 1, groups * size
            data, weight = fold(data, dims[0], size, 1), fold(weight, dims[1], size, 0)
        vectors = [
            None if vector is None else fold(vector, dim, size, 0, split)
            for vector, dim in zip(vectors, dims[2:], strict=True)
        ]
    result = op(data, weight, *vectors, window, groups, *rest)
    if isinstance(result, Tensor):
        return unfold(result, size, axis, split)
    return tuple(unfold(part, size, axis, split)[0] for part in result), (axis,) * len(result)


def _save_filtering(ctx: Any, result: Tensor, *args: Any) -> Sequence[Tensor]:
    ctx.options, ctx.shape = args[3:], result.shape
    return args[:2]


class Conv(Primitive):
    schema = f"conv(Tensor x, Tensor weight, Tensor? bias, {OPTIONS}) -> Tensor"
    kernel = staticmethod(kernels.conv)
    allocate = staticmethod(kernels.allocate_output)
    follows_autocast = True
    save = staticmethod(_save_filtering)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        x, weight = ctx.saved_tensors
        return conv_gradients(ctx, needed(ctx), x, weight, *cotangents)

    @staticmethod
    def plain_backward(ctx: Any, y: Tensor) -> Any:
        (x, weight), options = ctx.saved_tensors, ctx.options
        is_small = y.numel() * weight.numel() < _FEW_PRODUCTS * weight.shape[0]
        wanted = (
            ctx.needs_input_grad if is_small and not torch.is_anomaly_enabled() else needed(ctx)
        )
        return (
            kernels.conv_data_grad(y, weight, None, *options) if wanted[0] else None,
            kernels.conv_filter_grad(x, y, *options) if wanted[1] else None,
            sum_channels(y, 1) if wanted[2] else None,
            *(None, None, None, None),
        )

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        x, weight = primals(ctx)
        return filter_tangent(conv, ctx, x, weight, tangents)

    @staticmethod
    def batch(size: int, dims: Sequence[int | None], *args: Any) -> tuple[Tensor, int]:
        return batch_filtering(conv, 0, size, dims, *args)


class ConvDataGrad(Primitive):
    schema = f"conv_data_grad(Tensor y, Tensor weight, Tensor? bias, {OPTIONS}) -> Tensor"
    kernel = staticmethod(kernels.conv_data_grad)
    allocate = staticmethod(kernels.allocate_input)
    follows_autocast = True
    save = staticmethod(_save_filtering)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        (x,), (y, weight), wanted = cotangents, ctx.saved_tensors, needed(ctx)
        return (
            conv(x, weight, None, *ctx.options) if wanted[0] else None,
            conv_filter_grad(x, y, *ctx.options) if wanted[1] else None,
            channel_sum(x, 1) if wanted[2] else None,
        )

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        y, weight = primals(ctx)
        return filter_tangent(conv_data_grad, ctx, y, weight, tangents)

    @staticmethod
    def batch(size: int, dims: Sequence[int | None], *args: Any) -> tuple[Tensor, int]:
        return batch_filtering(conv_data_grad, 1, size, dims, *args)


class ConvFilterGrad(Primitive):
    schema = f"conv_filter_grad(Tensor x, Tensor y, {OPTIONS}) -> Tensor"
    kernel = staticmethod(kernels.conv_filter_grad)
    allocate = staticmethod(kernels.allocate_weight)
    follows_autocast = True

    @staticmethod
    def save(ctx: Any, result: Tensor, *args: Any) -> Sequence[Tensor]:
        ctx.options = args[2:]
        return args[:2]

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        (weight,), (x, y), wanted = cotangents, ctx.saved_tensors, needed(ctx)
        return (
            conv_data_grad(y, weight, None, *ctx.options) if wanted[0] else None,
            conv(x, weight, None, *ctx.options) if wanted[1] else None,
        )

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        x, y = primals(ctx)
        pairs = [(a, b) for a, b in ((tangents[0], y), (x, tangents[1])) if a is not None]
        return total([conv_filter_grad(a, b, *ctx.options) for a, b in pairs if b is not None])

    @staticmethod
    def batch(size: int, dims: Sequence[int | None], *args: Any) -> tuple[Tensor, int]:
        x, y, window, groups, *rest = args
        if dims[1] is None:
            return unfold(conv_filter_grad(fold(x, dims[0], size, 1, groups), *args[1:]), size, 1)
        if dims[0] is None:
            y = fold(y, dims[1], size, 1, groups)
            return unfold(conv_filter_grad(x, y, *args[2:]), size, 0, groups)
        x, y = fold(x, dims[0], size, 1), fold(y, dims[1], size, 1)
        return unfold(conv_filter_grad(x, y, window, groups * size, *rest), size, 0)


conv = register(Conv)
conv_data_grad = register(ConvDataGrad)
conv_filter_grad = register(ConvFilterGrad)
