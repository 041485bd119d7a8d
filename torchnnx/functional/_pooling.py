"""Pooling with stock's signatures."""

from typing import Any

from torch import Tensor

from torchnnx._base.dtypes import in_float32_under_autocast
from torchnnx._base.window import Padding, Sizes
from torchnnx._core.redirection import Ready
from torchnnx._ops.pooling.public import ORDERED, checked_count, checked_pooling, maxpool, meanpool
from torchnnx.functional._stand_in import check_rank, for_ranks, per_axis_or_one, sizes, stands_in


def _window(
    name: str, rank: int, input: Tensor, kernel_size: Sizes, stride: Any, padding: Padding
) -> tuple[Sizes, Sizes | None, Padding]:
    check_rank(name, "input", input, rank + 1, rank + 2)
    if isinstance(stride, (tuple, list)) and len(stride) == 0:
        stride = None
    kernel_size = sizes(name, "kernel_size", kernel_size, rank)
    return kernel_size, per_axis_or_one(stride), per_axis_or_one(padding)


@for_ranks("max_pool{}d", dtypes=ORDERED)
@for_ranks("max_pool{}d_with_indices", dtypes=ORDERED)
def _max_pool(
    name: str,
    rank: int,
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Ready[Any]:
    window = *_window(name, rank, input, kernel_size, stride, padding), per_axis_or_one(dilation)
    indices = name.endswith("indices") or bool(return_indices)
    checked_pooling(input, "maxpool", *window, ceil_mode)

    def run() -> Any:
        x = in_float32_under_autocast(input, "cpu") if rank == 3 and not indices else input
        return maxpool(x, *window, ceil_mode=ceil_mode, return_indices=indices)

    return run


@for_ranks("avg_pool{}d", ranks=(2, 3))
def _avg_pool(
    name: str,
    rank: int,
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Ready[Tensor]:
    window = _window(name, rank, input, kernel_size, stride, padding)
    checked_pooling(input, "meanpool", *window, 1, ceil_mode)
    checked_count(count_include_pad, divisor_override)
    return lambda: meanpool(
        in_float32_under_autocast(input, "cpu") if rank == 3 else input,
        *window,
        ceil_mode=ceil_mode,
        count_include_pad=count_include_pad,
        divisor_override=divisor_override,
    )


@stands_in
def _avg_pool1d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Ready[Tensor]:
    window = kernel_size, stride, padding, ceil_mode
    return _avg_pool("avg_pool1d", 1, input, *window, count_include_pad)
