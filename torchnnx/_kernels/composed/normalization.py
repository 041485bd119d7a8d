"""The norms and softmax as formulas. csrc/core/normalization.h explains the arguments."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchnnx._base.dtypes import widened
from torchnnx._kernels.composed.by_autograd import Row, fill_by_autograd

SOFTMAXES = ("softmax", "log_softmax")
STATISTICS = 6
MOMENTS = slice(4, 6)  # the statistics' rows for the mean and the variance


class Sums(NamedTuple):
    """A sum over all axes but one, and its transpose."""

    add_up: Callable[[Tensor, int], Tensor]
    spread: Callable[[Tensor, Sequence[int], int], Tensor]


_STOCK_SUMS = Sums(
    lambda x, dim: x.movedim(dim, 0).flatten(1).sum(1),
    lambda values, shape, dim: values.view(-1, *[1] * (len(shape) - dim - 1)).expand(shape),
)


def _by_group(x: Tensor, layout: Sequence[int]) -> Tensor:
    blocks, rows, _, width, _ = layout
    return widened(x).reshape(blocks, rows, -1, width).transpose(1, 2).reshape(-1, rows * width)


def _measure(statistics: Tensor, x: Tensor, form: str, eps: float) -> None:
    """Fills the statistics for an x with a row for each group."""
    scale, shift, gain, lift, mean, variance = statistics.view(STATISTICS, -1)
    scale.fill_(1)
    lift.zero_()
    if form == "fixed":
        shift.copy_(-mean)
        gain.copy_((variance + eps).rsqrt())
        return
    low, high = x.aminmax(dim=1)
    if form in SOFTMAXES:  # `_formula` reads no more
        statistics.zero_()
        scale.fill_(1)
        shift.copy_(-high)
        return
    centres = form != "rms"
    centre = x.mean(1).nan_to_num().maximum(low).minimum(high) if centres else torch.zeros_like(low)
    reach = high / 2 - low / 2 if centres else high.maximum(-low)
    limits = torch.finfo(x.dtype).tiny, 1 / torch.finfo(x.dtype).tiny
    power = reach.clamp(min=math.sqrt(abs(eps))).clamp(*limits).log2().floor()
    scale.copy_(torch.where(reach > 0, (-power).exp2(), 1))
    shift.copy_(-centre * scale)
    scaled = x * scale[:, None] + shift[:, None]
    offset = scaled.mean(1) if centres else torch.zeros_like(low)
    spread = (scaled - offset[:, None]).square().mean(1)
    gain.copy_((spread + eps * scale * scale).rsqrt())
    lift.copy_(-offset * gain)
    mean.copy_((offset - shift) / scale)
    variance.copy_(spread / scale / scale)


def _formula(
    sums: Sums,
    layout: Sequence[int],
    form: str,
    eps: float,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    statistics: Tensor,
) -> Tensor:
    """No result depends on the scale and the shift, so they may be constants."""
    blocks, rows, columns, width, repeat = layout
    scale, shift, gain, *_ = statistics.view(STATISTICS, -1)
    z = _by_group(x, layout) * scale[:, None] + shift[:, None]

    def spread(values: Tensor) -> Tensor:
        return sums.spread(values, z.shape, 0)

    if form == "fixed":
        z = z * gain[:, None]
    elif form in SOFTMAXES:
        powers = z.exp()
        total = sums.add_up(powers, 0)
        z = powers * spread(1 / total) if form == "softmax" else z - spread(total.log())
    else:
        if form != "rms":
            z = z - spread(sums.add_up(z, 0) / (rows * width))
        z = z * spread((sums.add_up(z * z, 0) / (rows * width) + eps * scale * scale).rsqrt())
    z = z.view(blocks, -1, rows, width).transpose(1, 2).reshape(-1, columns // repeat, repeat)
    if weight is not None:
        z = z * sums.spread(weight.flatten(), z.shape, 1)
    if bias is not None:
        z = z + sums.spread(bias.flatten(), z.shape, 1)
    return z.reshape(x.shape).to(x.dtype)


def fill_parts(
    results: Row,
    statistics: Tensor | None,
    point: Row,
    cotangent: Tensor | None,
    directions: Sequence[Row],
    options: tuple[Sequence[int], str, float],
    sums: Sums,
) -> None:
    """`normalize` along any number of directions."""
    formula = functools.partial(_formula, sums, *options)
    point, *directions = [
        [None if each is None else widened(each) for each in row] for row in (point, *directions)
    ]
    cotangent = None if cotangent is None else widened(cotangent)
    fill_by_autograd(results, formula, point, statistics, cotangent, directions)


def normalize(
    results: Row,
    statistics: Tensor | None,
    point: Row,
    cotangent: Tensor | None,
    direction: Row | None,
    layout: Sequence[int],
    form: str,
    eps: float,
) -> None:
    if cotangent is None and direction is None:
        assert statistics is not None and point[0] is not None
        _measure(statistics, _by_group(point[0].detach(), layout), form, eps)
    directions = [] if direction is None else [direction]
    fill_parts(results, statistics, point, cotangent, directions, (layout, form, eps), _STOCK_SUMS)
