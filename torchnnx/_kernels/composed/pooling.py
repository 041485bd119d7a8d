"""Pooling as a few elementwise operations per tap."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from torchnnx._base.dtypes import widened
from torchnnx._base.window import Window
from torchnnx._kernels.composed.taps import Index, taps


def _numbered_taps(window: Window) -> Iterator[tuple[int, Index, Index]]:
    for (_, *tap), in_x, in_y in taps(window):
        number = 0
        for position, size in zip(tap, window.kernel, strict=True):
            number = number * size + position
        yield number, in_x, in_y


def _lowest(dtype: torch.dtype) -> float:
    if dtype is torch.bool:
        return False
    return -math.inf if dtype.is_floating_point else torch.iinfo(dtype).min


def maxpool(y: Tensor, winners: Tensor | None, x: Tensor, window: Window) -> None:
    y.fill_(_lowest(y.dtype))
    found = torch.full_like(y, -1, dtype=torch.int32)
    for number, in_x, in_y in _numbered_taps(window):
        value = x[in_x]
        wins = (value > y[in_y]) | value.isnan() | (found[in_y] < 0)
        y[in_y] = torch.where(wins, value, y[in_y])
        found[in_y].masked_fill_(wins, number)
    if winners is not None:
        winners.copy_(found)


def maxpool_gather(y: Tensor, x: Tensor, winners: Tensor, window: Window) -> None:
    y.zero_()
    for number, in_x, in_y in _numbered_taps(window):
        y[in_y] = torch.where(winners[in_y] == number, x[in_x], y[in_y])


def maxpool_scatter(x: Tensor, y: Tensor, winners: Tensor, window: Window) -> None:
    total = widened(x.zero_())
    for number, in_x, in_y in _numbered_taps(window):
        total[in_x] += torch.where(winners[in_y] == number, y[in_y], 0)
    x.copy_(total)


def maxpool_indices(indices: Tensor, winners: Tensor, window: Window) -> None:
    size = window.input
    offsets = torch.arange(1, math.prod(size) + 1, device=indices.device).reshape(size)
    maxpool_gather(indices, offsets, winners, window)
    indices -= 1


def _divisors(like: Tensor, window: Window, include_padding: bool, divisor: int) -> Tensor | float:
    if divisor:
        return float(divisor)
    product = torch.ones((), dtype=torch.int64, device=like.device)
    for size, output, kernel, stride, dilation, low, high in window.axes():
        start, stop = (-low, size + high) if include_padding else (0, size)
        first = torch.arange(output, device=like.device) * stride - low
        begin, end = (-((first - bound) // dilation) for bound in (start, stop))
        product = product[..., None] * (end.clamp(max=kernel) - begin.clamp(min=0)).clamp(min=1)
    return product


def meanpool(y: Tensor, x: Tensor, window: Window, include_padding: bool, divisor: int) -> None:
    total = widened(y.zero_())
    for _, in_x, in_y in taps(window):
        total[in_y] += x[in_x]
    y.copy_(total / _divisors(y, window, include_padding, divisor))


def meanpool_transpose(
    x: Tensor, y: Tensor, window: Window, include_padding: bool, divisor: int
) -> None:
    total, shares = widened(x.zero_()), widened(y) / _divisors(y, window, include_padding, divisor)
    for _, in_x, in_y in taps(window):
        total[in_x] += shares[in_y]
    x.copy_(total)


def _power(ratio: Tensor, exponent: float, odd: bool) -> Tensor:
    # torch's pow rounds differently in its vector and scalar loops; exp and log do not.
    if exponent == 0:
        magnitude = torch.ones_like(ratio)
    else:
        magnitude = (ratio.abs().log() * exponent).exp().masked_fill(ratio == 0, 0)
    return magnitude * ratio.sign() if odd else magnitude


def lpnormpool(y: Tensor, scale: Tensor, x: Tensor, window: Window, p: float) -> None:
    maxpool(scale, None, x.abs(), window)
    scale.masked_fill_((scale == 0) | ~scale.isfinite(), 1)
    power_gather(y, None, x, scale, window, p, False)
    y.copy_(scale * _power(y, 1 / p, False))


def _powers(
    x: Tensor, scale: Tensor | None, window: Window, exponent: float, odd: bool
) -> Iterator[tuple[Tensor, Index, Index]]:
    for _, in_x, in_y in taps(window):
        yield _power(x[in_x] if scale is None else x[in_x] / scale[in_y], exponent, odd), in_x, in_y


def power_gather(
    y: Tensor,
    values: Tensor | None,
    x: Tensor,
    scale: Tensor | None,
    window: Window,
    exponent: float,
    odd: bool,
) -> None:
    y.zero_()
    for power, in_x, in_y in _powers(x, scale, window, exponent, odd):
        y[in_y] += power if values is None else values[in_x] * power


def power_scatter(
    result: Tensor,
    values: Tensor,
    x: Tensor,
    scale: Tensor | None,
    window: Window,
    exponent: float,
    odd: bool,
) -> None:
    result.zero_()
    for power, in_x, in_y in _powers(x, scale, window, exponent, odd):
        result[in_x] += values[in_y] * power
