"""`grid_sample`, as weighted gathers."""

import itertools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchnnx._core.kinds import total
from torchnnx._core.restated import REVERSE, restates

MODES, PADDINGS = ["bilinear", "nearest", "bicubic"], ["zeros", "border", "reflection"]
BILINEAR, NEAREST, BICUBIC = range(3)
ZEROS, BORDER, REFLECTION = range(3)
_A = -0.75  # the slope of stock's cubic kernel at 1
# Each tap's weight as a polynomial in the distance from the left one, the highest power first.
WEIGHTS: dict[int, list[list[float]]] = {
    NEAREST: [[0, 1]],
    BILINEAR: [[-1, 1], [1, 0]],
    BICUBIC: [
        [_A, -2 * _A, _A, 0],
        [_A + 2, -_A - 3, 0, 1],
        [-_A - 2, 2 * _A + 3, -_A, 0],
        [-_A, _A, 0, 0],
    ],
}


class Axis(NamedTuple):
    """A spatial axis of the image, and how it is sampled."""

    size: int
    mode: int
    padding: int
    align_corners: bool

    def _folded(self, at: Tensor) -> Tensor:
        """A position, brought into the image unless that is padded with zeros."""
        low, span = (0, self.size - 1) if self.align_corners else (-0.5, self.size)
        if self.padding == REFLECTION and span > 0:
            at = (at - low).remainder(2 * span)
            at = low + at.where(at < span, 2 * span - at)
        if self.padding == ZEROS:
            return at
        return at.where((at > 0) & (at < self.size - 1), at.detach().clamp(0, self.size - 1))

    def position(self, at: Tensor) -> Tensor:
        """In elements, of a coordinate from -1 to 1."""
        size = self.size
        at = (at + 1) / 2 * (size - 1) if self.align_corners else ((at + 1) * size - 1) / 2
        return at if self.mode == BICUBIC else self._folded(at)

    def left(self, position: Tensor) -> Tensor:
        return position.detach().round() if self.mode == NEAREST else position.detach().floor()

    def places(self, left: Tensor) -> list[Tensor]:
        """Of the taps, which may lie outside."""
        if self.mode == BICUBIC:
            return [self._folded(left + k) for k in (-1, 0, 1, 2)]
        return [left] if self.mode == NEAREST else [left, left + 1]

    def nearest_index(self, place: Tensor) -> Tensor:
        return place.long().clamp(0, self.size - 1)

    def holds(self, place: Tensor) -> Tensor:
        return (place >= 0) & (place < self.size)


def _taps(coordinate: Tensor, axis: Axis) -> list[tuple[Tensor, Tensor]]:
    """Each index that is read, with its weight."""
    at = axis.position(coordinate)
    left, taps = axis.left(at), []
    t = at - left
    for place, coefficients in zip(axis.places(left), WEIGHTS[axis.mode], strict=True):
        weight: Any = coefficients[0]
        for coefficient in coefficients[1:]:
            weight = t * weight + coefficient
        taps.append((axis.nearest_index(place), weight.where(axis.holds(place), 0)))
    return taps


@restates(REVERSE, torch.grid_sampler, torch.grid_sampler_2d, torch.grid_sampler_3d)
def _grid_sampler(
    input: Tensor, grid: Tensor, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> Tensor:
    sizes, points = input.shape[2:], grid.flatten(1, -2).unsqueeze(1).unbind(-1)[::-1]
    options = interpolation_mode, padding_mode, align_corners
    axes = [_taps(at, Axis(size, *options)) for at, size in zip(points, sizes, strict=True)]
    image, terms = input.flatten(2), []
    for corner in itertools.product(*axes):
        index, weight = corner[0]
        for axis in range(1, len(sizes)):
            index, weight = index * sizes[axis] + corner[axis][0], weight * corner[axis][1]
        terms.append(image.gather(2, index.expand(-1, input.shape[1], -1)) * weight)
    return total(terms)


@restates(REVERSE, F.grid_sample)
def _grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool = False,
) -> Tensor:
    options = MODES.index(mode), PADDINGS.index(padding_mode)
    return _grid_sampler(input, grid, *options, align_corners)
