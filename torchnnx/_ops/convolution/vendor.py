"""PyTorch's own convolution kernels (oneDNN, cuDNN) behind the backend interface."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchnnx._kernels.backend import backend_for
from torchnnx._layout import empty, prefers_channels_last
from torchnnx._window import Window


def _options(window: Window, groups: int) -> tuple[tuple[Any, ...], list[int]]:
    """Stock's options, and the padding to apply by hand where its even padding does not fit."""
    padding, by_hand = list(window.low), list[int]()
    for i, (size, output, kernel, stride, dilation, low, _) in enumerate(window.axes()):
        needed = (output - 1) * stride + (kernel - 1) * dilation + 1
        if needed <= size + 2 * low < needed + stride:
            by_hand[:0] = [0, 0]
        else:
            by_hand[:0], padding[i] = [low, max(needed - size - low, -size)], 0
    zeros = [0] * len(padding)
    return (window.stride, padding, window.dilation, False, zeros, groups), by_hand


def _pad(tensor: Tensor, amounts: Sequence[int]) -> Tensor:
    if not any(amounts):
        return tensor
    grown = torch.constant_pad_nd(tensor, [max(amount, 0) for amount in amounts])
    return torch.constant_pad_nd(grown, [min(amount, 0) for amount in amounts])


def _refuses(window: Window, first: Tensor, second: Tensor) -> bool:
    """Stock's kernels refuse some empty tensors, and a window without axes."""
    return not window.kernel or first.numel() * second.numel() == 0


def _take(result: Tensor, value: Tensor) -> None:
    """Stock allocates for itself. Where the layouts agree, its memory replaces the result's."""
    if (value.shape, value.stride()) == (result.shape, result.stride()):
        result.set_(value)  # type: ignore[call-overload]
    else:
        result.copy_(value)


def conv(
    y: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, window: Window, groups: int, _: str
) -> None:
    if _refuses(window, x, weight):
        return backend_for(y).conv(y, x, weight, bias, window, groups, "auto")
    options, by_hand = _options(window, groups)
    _take(y, torch.ops.aten.convolution(_pad(x, by_hand), weight, bias, *options))


def conv_data_grad(
    x: Tensor, y: Tensor, weight: Tensor, bias: Tensor | None, window: Window, groups: int, _: str
) -> None:
    if _refuses(window, y, weight):
        return backend_for(x).conv_data_grad(x, y, weight, bias, window, groups, "auto")
    options, by_hand = _options(window, groups)
    sizes = [n + by_hand[-2 * i - 1] + by_hand[-2 * i - 2] for i, n in enumerate(window.input)]
    unread = empty(y, (len(y), weight.shape[1] * groups, *sizes), prefers_channels_last(y))
    wanted = (True, False, False)
    padded = torch.ops.aten.convolution_backward(y, unread, weight, None, *options, wanted)[0]
    _take(x, _pad(padded, [-amount for amount in by_hand]))
    if bias is not None:
        x.add_(bias.reshape(-1, *[1] * len(sizes)))


def conv_filter_grad(
    weight: Tensor, x: Tensor, y: Tensor, window: Window, groups: int, _: str
) -> None:
    if _refuses(window, x, y):
        return backend_for(x).conv_filter_grad(weight, x, y, window, groups, "auto")
    options, by_hand = _options(window, groups)
    x, wanted = _pad(x, by_hand), (False, True, False)
    _take(weight, torch.ops.aten.convolution_backward(y, x, weight, None, *options, wanted)[1])
