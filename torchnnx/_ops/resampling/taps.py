"""The inputs that each output of an axis reads, and their weights, for every mode.

Positions are computed as stock computes them, in float32 unless the data are float64, so that an
output which lies between two inputs reads the same one here.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

PADDINGS = ("constant", "reflect", "replicate", "circular")


class Line(NamedTuple):
    """One axis."""

    mode: str
    inputs: int
    outputs: int
    low: int  # the padding before the inputs
    factor: float  # the scale factor, or 0 to take it from the sizes
    align_corners: bool

    @property
    def high(self) -> int:
        return self.outputs - self.inputs - self.low


class Taps(NamedTuple):
    """Each is (outputs, taps)."""

    sources: Tensor
    weights: Tensor
    is_used: Tensor | None = None  # all are, by default


def _step(line: Line, like: Tensor) -> Tensor:
    """The inputs from one output to the next."""
    if line.align_corners:
        return like.new_full((), (line.inputs - 1) / (line.outputs - 1) if line.outputs > 1 else 0)
    return like.new_full((), 1 / line.factor if line.factor > 0 else line.inputs / line.outputs)


def _position(line: Line, outputs: Tensor) -> Tensor:
    step = _step(line, outputs)
    return step * outputs if line.align_corners else step * (outputs + 0.5) - 0.5


def _nearest(line: Line, outputs: Tensor) -> Taps:
    if line.mode == "nearest":
        position = _step(line, outputs) * outputs
    else:
        position = _step(line, outputs) * (outputs + 0.5)
    return Taps(position.float().floor().long(), torch.ones_like(outputs))


def _triangle(distance: Tensor) -> Tensor:
    return (1 - distance).clamp(min=0)


def _keys(distance: Tensor, a: float = -0.5) -> Tensor:
    """Keys's cubic convolution kernel."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return torch.where(distance < 1, near, torch.where(distance < 2, far, 0))


def _lanczos(distance: Tensor) -> Tensor:
    return torch.where(distance < 3, distance.sinc() * (distance / 3).sinc(), 0)


def _between(line: Line, outputs: Tensor) -> Taps:
    position, is_linear = _position(line, outputs), line.mode == "linear"
    position = position.clamp(min=0) if is_linear else position
    before = position.floor().clamp(max=line.inputs - 1)
    offsets = torch.arange(*(0, 2) if is_linear else (-1, 3), device=outputs.device)
    distance = ((position - before).clamp(0, 1) - offsets).abs()
    weights = _triangle(distance) if is_linear else _keys(distance, -0.75)
    return Taps(before.long() + offsets, weights)


_FILTERS: dict[str, tuple[Callable[[Tensor], Tensor], int]] = {
    "antialiased linear": (_triangle, 1),
    "antialiased cubic": (_keys, 2),
    "antialiased lanczos": (_lanczos, 3),
}


def _filtered(line: Line, outputs: Tensor) -> Taps:
    """A filter that widens with the step, cut off at the ends and scaled to a sum of 1."""
    (shape, radius), step = _FILTERS[line.mode], _step(line, outputs)
    stretch, centre = step.clamp(min=1), step * (outputs + 0.5)
    first = (centre - radius * stretch + 0.5).long().clamp(min=0)
    end = (centre + radius * stretch + 0.5).long().clamp(max=line.inputs)
    widest = max(float(_step(line, torch.empty(0, dtype=outputs.dtype, device="cpu"))), 1)
    count = min(2 * math.ceil(radius * widest) + 1, line.inputs)
    sources = first + torch.arange(count, device=outputs.device)
    weights = shape(((sources - centre + 0.5) / stretch).abs()) * (sources < end)
    total = weights.cumsum(1)[:, -1:]  # `sum` may choose its order by the number of threads
    return Taps(sources, weights / torch.where(total == 0, 1, total), sources < end)


def _bins(line: Line, outputs: Tensor, dtype: torch.dtype) -> Taps:
    first = outputs * line.inputs // line.outputs
    end = ((outputs + 1) * line.inputs + line.outputs - 1) // line.outputs
    sources = first + torch.arange(line.inputs // line.outputs + 2, device=outputs.device)
    return Taps(sources, (1 / (end - first).to(dtype)).expand_as(sources), sources < end)


def _padded(line: Line, outputs: Tensor, dtype: torch.dtype) -> Taps:
    sources, ones = outputs - line.low, torch.ones_like(outputs, dtype=dtype)
    if line.mode == "constant":
        return Taps(sources, ones, (sources >= 0) & (sources < line.inputs))
    if line.mode == "reflect":
        sources = line.inputs - 1 - (line.inputs - 1 - sources.abs()).abs()
    elif line.mode == "circular":  # around what cropping leaves
        first = max(-line.low, 0)
        sources = first + (sources - first) % max(line.inputs - first - max(-line.high, 0), 1)
    return Taps(sources, ones)


def copies(line: Line) -> bool:
    """Whether the axis stays as it is, whatever the factor, as in stock."""
    is_blended = line.mode == "linear" or line.mode == "mean" or line.mode in _FILTERS
    return is_blended and line.inputs == line.outputs


def taps_of(line: Line, outputs: Tensor, dtype: torch.dtype) -> Taps:
    """For a vector of the outputs' numbers. Sources beyond either end read the end."""
    outputs = outputs[:, None]
    if line.mode in PADDINGS:
        taps = _padded(line, outputs, dtype)
    elif line.mode == "mean":
        taps = _bins(line, outputs, dtype)
    elif line.mode in ("nearest", "nearest-exact"):
        taps = _nearest(line, outputs.to(dtype))
    elif line.mode in ("linear", "cubic"):
        taps = _between(line, outputs.to(dtype))
    else:
        taps = _filtered(line, outputs.to(dtype))
    return taps._replace(sources=taps.sources.clamp(0, max(line.inputs - 1, 0)))
