"""im2col and col2im as one strided copy per tap."""

import math

from torch import Tensor

from torchnnx._base.dtypes import widened
from torchnnx._base.window import Window
from torchnnx._kernels.composed.taps import taps


def _taps_last(columns: Tensor, window: Window) -> Tensor:
    """A view of shape (N, C, *output, *kernel)."""
    kernel = window.kernel
    split = columns.unflatten(1, (columns.shape[1] // math.prod(kernel), *kernel))
    return split.movedim(tuple(range(2, 2 + len(kernel))), tuple(range(-len(kernel), 0)))


def im2col(columns: Tensor, x: Tensor, window: Window) -> None:
    by_tap = _taps_last(columns.zero_(), window)
    for tap, read, written in taps(window):
        by_tap[tap][written] = x[read]


def col2im(x: Tensor, columns: Tensor, window: Window) -> None:
    total, by_tap = widened(x.zero_()), _taps_last(columns, window)
    for tap, written, read in taps(window):
        total[written] += by_tap[tap][read]
    x.copy_(total)
