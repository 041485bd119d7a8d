"""Interpolation, padding and adaptive average pooling with stock's signatures."""

from collections.abc import Callable, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from torchnnx._base.checks import sequence_length
from torchnnx._core.redirection import Ready
from torchnnx._ops.resampling import public as resampling
from torchnnx.functional._stand_in import check_rank, per_axis_or_one, stand_in, typed_as


def _interpolate(
    input: Tensor,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Ready[Tensor]:
    """Its namesake in `torch.nn.functional`, computed by `torchnnx.interpolate`."""
    options = mode, align_corners, recompute_scale_factor, antialias
    resampling.interpolation_plan(input, size, scale_factor, *options)
    return lambda: resampling.interpolate(input, size, scale_factor, *options)


def _pad(
    input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Ready[Tensor]:
    """Its namesake in `torch.nn.functional`, computed by `torchnnx.pad`."""
    resampling.padding_plan(input, pad, mode, value)
    return lambda: resampling.pad(input, pad, mode, value)


def _adaptive_avg_pool(rank: int) -> Callable[..., Tensor]:
    name = f"adaptive_avg_pool{rank}d"

    def adaptive_avg_pool(input: Tensor, output_size: Any) -> Ready[Tensor]:
        """Its namesake in `torch.nn.functional`, computed by `torchnnx.adaptive_meanpool`."""
        check_rank(name, "input", input, rank + 1, rank + 2)
        sizes = per_axis_or_one(output_size) if rank == 1 else output_size
        length = sequence_length(sizes)
        if length is not None and length != rank:
            raise ValueError(f"{name}: output_size has {length} entries; expected {rank}")
        sizes = (sizes,) * rank if length is None else sizes
        resampling.binning_plan(input, sizes)
        return lambda: resampling.adaptive_meanpool(input, sizes)

    return stand_in(name, adaptive_avg_pool, getattr(F, name))


interpolate = stand_in("interpolate", _interpolate, F.interpolate)
pad = stand_in("pad", _pad, F.pad)
adaptive_avg_pool1d = typed_as(F.adaptive_avg_pool1d, _adaptive_avg_pool(1))
adaptive_avg_pool2d = typed_as(F.adaptive_avg_pool2d, _adaptive_avg_pool(2))
adaptive_avg_pool3d = typed_as(F.adaptive_avg_pool3d, _adaptive_avg_pool(3))
