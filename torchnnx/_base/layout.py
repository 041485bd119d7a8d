"""Memory formats."""

from collections.abc import Sequence

import torch
from torch import Tensor

MAX_STRIDED_RANK = 6  # as in csrc/core/activation.h; a tensor with more axes must be contiguous

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def prefers_channels_last(tensor: Tensor, new_axis: int | None = None) -> bool:
    """Whether stock PyTorch gives a channels-last result for this input, once unsqueezed there."""
    rank = tensor.ndim + (new_axis is not None)
    if rank != 4 and rank != 5:
        return False
    sizes, strides, span = [*tensor.shape], [*tensor.stride()], 0
    if new_axis is not None:
        strides.insert(new_axis, sizes[new_axis] * strides[new_axis])
        sizes.insert(new_axis, 1)
    if strides[-1] < strides[1] or strides[1] == 0:
        return False
    for axis in (1, *range(rank - 1, 1, -1), 0):
        if sizes[axis] == 0 or strides[axis] < span or (axis == 0 and span == strides[1]):
            return False
        span = strides[axis] * sizes[axis]
    return True


def memory_format(rank: int, channels_last: bool) -> torch.memory_format:
    return _CHANNELS_LAST[rank] if channels_last and rank > 3 else torch.contiguous_format


def empty(
    like: Tensor, shape: Sequence[int], channels_last: bool, dtype: torch.dtype | None = None
) -> Tensor:
    if dtype is None and not channels_last and shape:
        return like.new_empty(*shape)  # half the time of the general call
    return torch.empty(
        shape,
        dtype=dtype or like.dtype,
        device=like.device,
        memory_format=memory_format(len(shape), channels_last),
    )


def as_channels_last(result: Tensor) -> Tensor:
    """A copy that is no view. Neither vmap has `contiguous(memory_format=...)`."""
    return result.movedim(1, -1).contiguous().movedim(-1, 1).clone()


def elementwise_result(x: Tensor) -> Tensor:
    return torch.empty_like(x) if x.ndim <= MAX_STRIDED_RANK else x.new_empty(x.shape)


def is_dense(tensor: Tensor) -> bool:
    """Whether the tensor is contiguous in some order of its axes."""
    if tensor.is_contiguous():
        return True
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True


def along(values: Tensor, dim: int, rank: int) -> Tensor:
    """A vector of one element, or of one per channel, ready to broadcast along axis `dim`."""
    if values.shape[0] == 1:
        return values.reshape(())
    if not 0 <= dim < rank:
        raise ValueError(f"torchnnx: dim is {dim}; expected one of {rank} axes, counted from 0")
    return values.reshape(values.shape[0], *[1] * (rank - dim - 1))
