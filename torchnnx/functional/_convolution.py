"""Convolutions and `linear` with stock's signatures."""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchnnx._base import internals
from torchnnx._base.layout import prefers_channels_last
from torchnnx._base.window import Padding, Sizes
from torchnnx._core.gate import spared
from torchnnx._core.redirection import Declined, Ready
from torchnnx._core.stock import WITHOUT_KERNELS, leaves_to_stock
from torchnnx._ops.convolution import public as ours
from torchnnx._ops.convolution.dense import check_dense, dense
from torchnnx._ops.convolution.layer import Layer
from torchnnx.functional._stand_in import check_rank, for_ranks, per_axis_or_one, stands_in


def _in_stock_layout(y: Tensor, weight: Tensor, layer: Layer, transposed: bool) -> Tensor:
    """With one axis, stock's layout is the weight's. With three, it depends on stock's kernel."""
    if weight.ndim == 3:
        is_last = weight.stride(1) == 1 and prefers_channels_last(weight, 2)
        return y.mT.contiguous().mT.clone() if is_last else y
    if not layer.channels_last or is_dynamo_compiling() or y.numel() == 0:
        return y
    window, last = layer.window, torch.channels_last_3d
    channels = weight.shape[0] if transposed else weight.shape[1] * layer.groups
    shape = (
        len(y) if y.ndim == 5 else 1,
        channels,
        *(window.output if transposed else window.input),
    )
    x, filters = (
        torch.empty(size, dtype=y.dtype, device=y.device, memory_format=last)
        for size in (shape, weight.shape)
    )
    options = window.stride, window.low, window.dilation, transposed, [0] * 3, layer.groups
    chosen = internals.convolution_backend(x, filters, None, *options)
    return y if internals.convolution_format(x, filters, chosen) is last else y.contiguous()


@for_ranks("conv{}d")
def _conv(
    name: str,
    rank: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    algorithm: str = "auto",
) -> Ready[Tensor] | Declined:
    check_rank(name, "weight", weight, rank + 2)
    stride, padding, dilation = map(per_axis_or_one, (stride, padding, dilation))
    arguments = input, weight, bias, stride, padding, dilation, groups
    _, layer = ours.checked_conv(*arguments, algorithm)
    if weight.shape[1] == 0:
        raise ValueError(f"{name}: stock's result has no channels if the input has none")
    is_copied = layer.window.low != layer.window.high  # stock pads a copy
    if (
        is_copied
        and padding == "same"
        and set(layer.window.stride) == {1}
        and leaves_to_stock(input)
    ):
        return WITHOUT_KERNELS  # the library would need that copy in each pass

    def run() -> Tensor:
        x = spared(input, weight) if is_copied else input
        y = ours.conv(x, *arguments[1:], algorithm=algorithm)
        return y if rank == 2 else _in_stock_layout(y, weight, layer, False)

    return run


@for_ranks("conv_transpose{}d")
def _conv_transpose(
    name: str,
    rank: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
    *,
    algorithm: str = "auto",
) -> Ready[Tensor]:
    check_rank(name, "weight", weight, rank + 2)
    stride, padding, extra, dilation = map(
        per_axis_or_one, (stride, padding, output_padding, dilation)
    )
    arguments = input, weight, bias, stride, padding, extra, groups, dilation
    _, layer = ours.checked_conv_transpose(*arguments, algorithm)

    def run() -> Tensor:
        y = ours.conv_transpose(*arguments, algorithm=algorithm)
        return y if rank == 2 else _in_stock_layout(y, weight, layer, True)

    return run


@stands_in
def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Ready[Tensor]:
    check_dense(input, weight, bias)
    return lambda: dense(input, weight, bias)
