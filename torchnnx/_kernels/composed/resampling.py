"""Resampling, one axis after another, with the taps that the CPU binary lists."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchnnx._base.dtypes import widened
from torchnnx._kernels.binaries import load_cpu


def resample(
    result: Tensor,
    x: Tensor,
    mode: str,
    lows: Sequence[int],
    factors: Sequence[float],
    align_corners: bool,
    transposed: bool,
    first_axis: int,
    fill: float,
) -> None:
    x, order = widened(x), -1 if transposed else 1
    for axis, line in enumerate(zip(lows, factors, strict=True), first_axis):
        x, size = x.movedim(axis, -1), result.shape[axis]
        sizes = (x.shape[-1], size)[::order]
        arrays = load_cpu().resampling_taps(mode, *sizes, *line, align_corners, x.itemsize == 8)
        sums = x.new_full((*x.shape[:-1], size), 0.0 if transposed else fill)
        if arrays[0]:
            *ends, weights = [
                torch.frombuffer(array, dtype=dtype).to(x.device)
                for array, dtype in zip(arrays, (torch.int64, torch.int64, x.dtype), strict=True)
            ]
            rows, sources = ends[::order]
            sums.index_fill_(-1, rows, -0.0).index_add_(-1, rows, x[..., sources] * weights)
        x = sums.movedim(-1, axis)
    result.copy_(x)
