"""Resampling, one axis after another."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchnnx._base.dtypes import widened


def _mapped(x: Tensor, axis_map: Sequence[Any], fill: float) -> Tensor:
    """Along the last axis."""
    starts, sources, weights, first_plain, plain, source = axis_map
    taps = torch.arange(len(sources), device=x.device)
    rows = torch.searchsorted(starts, taps, right=True) - 1  # unused taps get one of their own
    sums = x.new_full((*x.shape[:-1], len(starts)), -0.0)
    if x.shape[-1] > 0:
        sums.index_add_(-1, rows, x[..., sources] * weights)
    listed = torch.where(starts.diff() > 0, sums[..., :-1], x.new_full((), fill))
    copied = x[..., source : source + plain]
    return torch.cat([listed[..., :first_plain], copied, listed[..., first_plain:]], -1)


def resample(
    result: Tensor, x: Tensor, maps: Sequence[Sequence[Any]], first_axis: int, fill: float
) -> None:
    x = widened(x)
    for axis, axis_map in enumerate(maps, first_axis):
        x = _mapped(x.movedim(axis, -1), axis_map, fill).movedim(-1, axis)
    result.copy_(x)
