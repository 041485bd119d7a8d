"""The dtypes that the ops take, sum in, and get under autocast."""

from typing import Any

import torch
from torch import Tensor

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (torch.float32, torch.float64, *HALVES)
_AUTOCAST = (torch.float32, torch.float16, torch.bfloat16)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """Half types sum in float32."""
    return dtype if dtype is torch.float64 else torch.float32


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(accumulator(tensor.dtype))


def dtype_under_autocast(tensor: Tensor) -> torch.dtype:
    dtype = tensor.dtype
    device = "cuda" if tensor.is_cuda else "cpu" if tensor.is_cpu else tensor.device.type
    if dtype in _AUTOCAST and device != "meta" and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return dtype


def as_under_autocast(tensor: Tensor) -> Tensor:
    return tensor.to(dtype=dtype_under_autocast(tensor))


def in_float32_under_autocast(tensor: Any, *device_types: str) -> Any:
    """For the ops that stock's autocast runs in float32 on these devices."""
    if not isinstance(tensor, Tensor) or tensor.dtype not in HALVES:
        return tensor
    device_type = tensor.device.type
    casts = device_type in device_types and torch.is_autocast_enabled(device_type)
    return tensor.float() if casts else tensor
