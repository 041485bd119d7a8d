"""Pooling, `unfold` and `fold` with stock's signatures."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from torchnnx._base.dtypes import in_float32_under_autocast
from torchnnx._base.window import Padding, Sizes, per_axis
from torchnnx._core.redirection import Ready
from torchnnx._ops.columns.public import col2im, col2im_window, im2col, im2col_window
from torchnnx._ops.pooling.public import ORDERED, checked_count, checked_pooling, maxpool, meanpool
from torchnnx.functional._stand_in import (
    check_rank,
    per_axis_or_one,
    stand_in,
    typed_as,
)


def _sizes(function: str, name: str, value: Any, rank: int) -> tuple[int, ...]:
    """As a tuple, whose length tells the top-level functions the number of spatial axes."""
    value = per_axis_or_one(value)
    return (value,) * rank if type(value) is int else per_axis(function, name, value, rank)


def _window(
    function: str, rank: int, input: Tensor, kernel_size: Sizes, stride: Any, padding: Padding
) -> tuple[Sizes, Sizes | None, Padding]:
    check_rank(function, "input", input, rank + 1, rank + 2)
    if isinstance(stride, (tuple, list)) and len(stride) == 0:
        stride = None
    kernel_size = _sizes(function, "kernel_size", kernel_size, rank)
    return kernel_size, per_axis_or_one(stride), per_axis_or_one(padding)


def _in_stock_dtype(x: Tensor, is_widened: bool) -> Tensor:
    return in_float32_under_autocast(x, "cpu") if is_widened else x


def _max_pool(rank: int, always_indices: bool = False) -> Callable[..., Any]:
    name = f"max_pool{rank}d" + "_with_indices" * always_indices

    def max_pool(
        input: Tensor,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Padding = 0,
        dilation: Sizes = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Ready[Any]:
        """Its namesake in `torch.nn.functional`, computed by `torchnnx.maxpool`."""
        window = _window(name, rank, input, kernel_size, stride, padding)
        indices = always_indices or bool(return_indices)
        dilation = per_axis_or_one(dilation)
        checked_pooling(input, "maxpool", *window, dilation, ceil_mode)
        return lambda: maxpool(
            _in_stock_dtype(input, rank == 3 and not indices),
            *window,
            dilation,
            ceil_mode=ceil_mode,
            return_indices=indices,
        )

    return stand_in(name, max_pool, getattr(F, name), ORDERED)


def _means(
    x: Tensor, window: tuple[Any, Any, Any], ceil_mode: bool, pads: bool, divisor: int | None
) -> Ready[Tensor]:
    checked_pooling(x, "meanpool", *window, 1, ceil_mode)
    checked_count(pads, divisor)
    return lambda: meanpool(
        _in_stock_dtype(x, len(window[0]) == 3),
        *window,
        ceil_mode=ceil_mode,
        count_include_pad=pads,
        divisor_override=divisor,
    )


def _avg_pool1d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Ready[Tensor]:
    """Its namesake in `torch.nn.functional`, computed by `torchnnx.meanpool`."""
    window = _window("avg_pool1d", 1, input, kernel_size, stride, padding)
    return _means(input, window, ceil_mode, count_include_pad, None)


def _avg_pool(rank: int) -> Callable[..., Tensor]:
    name = f"avg_pool{rank}d"

    def avg_pool(
        input: Tensor,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Padding = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Ready[Tensor]:
        """Its namesake in `torch.nn.functional`, computed by `torchnnx.meanpool`."""
        window = _window(name, rank, input, kernel_size, stride, padding)
        return _means(input, window, ceil_mode, count_include_pad, divisor_override)

    return stand_in(name, avg_pool, getattr(F, name))


def _unfold(
    input: Tensor, kernel_size: Sizes, dilation: Sizes = 1, padding: Padding = 0, stride: Sizes = 1
) -> Ready[Tensor]:
    """Its namesake in `torch.nn.functional`, computed by `torchnnx.im2col`."""
    check_rank("unfold", "input", input, 3, 4)
    arguments = input, _sizes("unfold", "kernel_size", kernel_size, 2), stride, padding, dilation
    im2col_window(*arguments)
    return lambda: im2col(*arguments)


def _fold(
    input: Tensor,
    output_size: Sizes,
    kernel_size: Sizes,
    dilation: Sizes = 1,
    padding: Padding = 0,
    stride: Sizes = 1,
) -> Ready[Tensor]:
    """Its namesake in `torch.nn.functional`, computed by `torchnnx.col2im`."""
    check_rank("fold", "input", input, 2, 3)
    output_size = _sizes("fold", "output_size", output_size, 2)
    arguments = input, output_size, kernel_size, stride, padding, dilation
    col2im_window(*arguments)
    return lambda: col2im(*arguments)


max_pool1d = typed_as(F.max_pool1d, _max_pool(1))
max_pool2d = typed_as(F.max_pool2d, _max_pool(2))
max_pool3d = typed_as(F.max_pool3d, _max_pool(3))
max_pool1d_with_indices = typed_as(F.max_pool1d_with_indices, _max_pool(1, True))
max_pool2d_with_indices = typed_as(F.max_pool2d_with_indices, _max_pool(2, True))
max_pool3d_with_indices = typed_as(F.max_pool3d_with_indices, _max_pool(3, True))
avg_pool1d = stand_in("avg_pool1d", _avg_pool1d, F.avg_pool1d)
avg_pool2d = typed_as(F.avg_pool2d, _avg_pool(2))
avg_pool3d = typed_as(F.avg_pool3d, _avg_pool(3))
unfold = stand_in("unfold", _unfold, F.unfold)
fold = stand_in("fold", _fold, F.fold)
