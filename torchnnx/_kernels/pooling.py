"""The pooling kernels. All tensors of one call are brought into one memory format."""

import math
from typing import Any

import torch
from torch import Tensor

from torchnnx._kernels.backend import backend_for
from torchnnx._layout import empty, memory_format
from torchnnx._window import INPUT, KERNEL, OUTPUT, Window

MOST_TAPS_IN_A_BYTE = 255


def _dense(tensor: Tensor | None, channels_last: bool) -> Any:
    if tensor is None:
        return None
    if channels_last:
        return tensor.contiguous(memory_format=memory_format(tensor.ndim, True))
    return tensor.contiguous()


def allocate_output(like: Tensor, window: Window, last: bool) -> Tensor:
    shape = like.shape
    return empty(like, (shape[0], shape[1], *window[OUTPUT]), last)


def allocate_input(like: Tensor, window: Window, last: bool) -> Tensor:
    shape = like.shape
    return empty(like, (shape[0], shape[1], *window[INPUT]), last)


def allocate_maxpool(x: Tensor, window: Window, last: bool) -> tuple[Tensor, Tensor]:
    y = allocate_output(x, window, last)
    dtype = torch.uint8 if math.prod(window[KERNEL]) <= MOST_TAPS_IN_A_BYTE else torch.int32
    return y, torch.empty_like(y, dtype=dtype)


def maxpool(x: Tensor, window: Window, last: bool) -> tuple[Tensor, Tensor]:
    y, winners = allocate_maxpool(x, window, last)
    backend_for(x).maxpool(y, winners, _dense(x, last), window)
    return y, winners


def maxpool_without_winners(x: Tensor, window: Window, last: bool) -> Tensor:
    y = allocate_output(x, window, last)
    backend_for(x).maxpool(y, None, _dense(x, last), window)
    return y


def maxpool_gather(values: Tensor, winners: Tensor, _: Any, window: Window, last: bool) -> Tensor:
    y = allocate_output(values, window, last)
    backend_for(y).maxpool_gather(y, _dense(values, last), _dense(winners, last), window)
    return y


def maxpool_scatter(values: Tensor, winners: Tensor, _: Any, window: Window, last: bool) -> Tensor:
    x = allocate_input(values, window, last)
    backend_for(x).maxpool_scatter(x, _dense(values, last), _dense(winners, last), window)
    return x


def allocate_indices(winners: Tensor, window: Window, last: bool) -> Tensor:
    return empty(winners, (*winners.shape[:2], *window[OUTPUT]), last, torch.int64)


def maxpool_indices(winners: Tensor, window: Window, last: bool) -> Tensor:
    indices = allocate_indices(winners, window, last)
    backend_for(winners).maxpool_indices(indices, _dense(winners, last), window)
    return indices


def meanpool(x: Tensor, window: Window, last: bool, include_padding: bool, divisor: int) -> Tensor:
    y = allocate_output(x, window, last)
    backend_for(x).meanpool(y, _dense(x, last), window, include_padding, divisor)
    return y


def meanpool_transpose(
    y: Tensor, window: Window, last: bool, include_padding: bool, divisor: int
) -> Tensor:
    x = allocate_input(y, window, last)
    backend_for(y).meanpool_transpose(x, _dense(y, last), window, include_padding, divisor)
    return x


def allocate_lpnormpool(x: Tensor, window: Window, last: bool, p: float) -> tuple[Tensor, Tensor]:
    return allocate_output(x, window, last), allocate_output(x, window, last)


def lpnormpool(x: Tensor, window: Window, last: bool, p: float) -> tuple[Tensor, Tensor]:
    y, scale = allocate_lpnormpool(x, window, last, p)
    backend_for(x).lpnormpool(y, scale, _dense(x, last), window, p)
    return y, scale


def power_gather(
    values: Tensor | None, x: Tensor, scale: Tensor | None, window: Window, last: bool, *power: Any
) -> Tensor:
    y = allocate_output(x, window, last)
    operands = [_dense(tensor, last) for tensor in (values, x, scale)]
    backend_for(x).power_gather(y, *operands, window, *power)
    return y


def power_scatter(
    values: Tensor, x: Tensor, scale: Tensor | None, window: Window, last: bool, *power: Any
) -> Tensor:
    result = allocate_input(x, window, last)
    operands = [_dense(tensor, last) for tensor in (values, x, scale)]
    backend_for(x).power_scatter(result, *operands, window, *power)
    return result
