"""Columns, images and filters as the batches of matrices that torch.bmm takes."""

import functools
import math

import torch
from torch import Tensor

from torchnnx._kernels.settings import with_conv_precision

# From this many pixels on, one sample fills cuBLAS's tiles by itself.
PIXELS_OF_A_MATRIX = 256


def _sums_halves_in_float32(left: Tensor) -> bool:
    """Torch has no such product on the CPU, nor for bfloat16 before sm_80, and refuses one while it
    is told to accumulate in float16."""
    if not left.is_cuda or torch.backends.cuda.matmul.allow_fp16_accumulation:
        return False
    return left.dtype is not torch.bfloat16 or torch.cuda.get_device_capability(left.device)[0] >= 8


def multiply(result: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """result = left @ right, summed in the result's dtype. `left` may be one matrix for all."""
    # With a float32 result, torch's reduced-precision reductions do not apply.
    if not _sums_halves_in_float32(left):
        left, right = left.to(result.dtype), right.to(result.dtype)
    left = left.expand(result.shape[0], -1, -1)
    if left.dtype is result.dtype:
        return with_conv_precision(functools.partial(torch.bmm, out=result), left, right)
    return torch.bmm(left, right, out_dtype=result.dtype, out=result)


class Arrangement:
    """How columns, (N, C, *output, taps), lie in memory. An image is columns of one tap.

    Their matrices have a row per channel and tap of a group, and a column per position. The order
    follows the layout of x and y, so that those need no copy wherever that is possible.
    """

    def __init__(self, x: Tensor, y: Tensor, groups: int, *, sums_samples: bool) -> None:
        spatial, taps = range(2, x.ndim), x.ndim
        self.groups = groups
        self.taps_first = groups == 1 and x.stride(1) == 1
        self.positions_first = x.stride(1) == 1 or y.stride(1) == 1
        self.per_sample = (
            groups == 1 and not sums_samples and math.prod(y.shape[2:]) >= PIXELS_OF_A_MATRIX
        )
        if self.positions_first:
            self.order = (0, *spatial, *((taps, 1) if self.taps_first else (1, taps)))
        else:
            self.order = (0, 1, taps, *spatial) if self.per_sample else (1, taps, 0, *spatial)

    def empty(self, like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty_permuted(shape, self.order, dtype=dtype, device=like.device)

    def holds(self, columns: Tensor) -> bool:
        return columns.permute(self.order).is_contiguous()

    def matrices(self, columns: Tensor) -> Tensor:
        dense, rows = columns.permute(self.order), columns.shape[1] * columns.shape[-1]
        if self.positions_first:
            return dense.view(-1, self.groups, rows // self.groups).permute(1, 2, 0)
        if self.per_sample:
            return dense.view(columns.shape[0], rows, -1)
        return dense.view(self.groups, rows // self.groups, -1)

    def filter_order(self, weight: Tensor) -> Tensor:
        """A view of the weight whose trailing axes are in the order of the columns' rows."""
        return weight.movedim(1, -1) if self.taps_first else weight

    def filters(self, weight: Tensor) -> Tensor:
        return self.filter_order(weight).reshape(self.groups, weight.shape[0] // self.groups, -1)
