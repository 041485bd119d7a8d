"""`grid_sample`, as weighted gathers."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from torchnnx._core.kinds import total
from torchnnx._core.restated import REVERSE, restates

BILINEAR, NEAREST, BICUBIC = range(3)
ZEROS, BORDER, REFLECTION = range(3)
_CUBIC = -0.75  # the slope of stock's cubic kernel at 1


def _folded(at: Tensor, size: int, padding: int, align_corners: bool) -> Tensor:
    """A coordinate, brought into the image unless that is padded with zeros."""
    low, span = (0, size - 1) if align_corners else (-0.5, size)
    if padding == REFLECTION and span > 0:
        at = (at - low).remainder(2 * span)
        at = low + at.where(at < span, 2 * span - at)
    if padding == ZEROS:
        return at
    return at.where((at > 0) & (at < size - 1), at.detach().clamp(0, size - 1))


def _taps(
    at: Tensor, size: int, mode: int, padding: int, align_corners: bool
) -> list[tuple[Tensor, Tensor]]:
    """Along one axis: each index that is read, with its weight."""
    at = (at + 1) / 2 * (size - 1) if align_corners else ((at + 1) * size - 1) / 2
    at = at if mode == BICUBIC else _folded(at, size, padding, align_corners)
    left = at.detach().round() if mode == NEAREST else at.detach().floor()
    t = at - left
    if mode == BICUBIC:
        near = [((_CUBIC + 2) * d - _CUBIC - 3) * d * d + 1 for d in (t, 1 - t)]
        far = [_CUBIC * d * (1 - d) * (1 - d) for d in (t, 1 - t)]
        places = [_folded(left + k, size, padding, align_corners) for k in (-1, 0, 1, 2)]
        taps = [*zip(places, [far[0], *near, far[1]], strict=True)]
    else:
        taps = [(left, t * 0 + 1)] if mode == NEAREST else [(left, 1 - t), (left + 1, t)]
    return [(i.long().clamp(0, size - 1), w.where((i >= 0) & (i < size), 0)) for i, w in taps]


@restates(REVERSE, torch.grid_sampler, torch.grid_sampler_2d, torch.grid_sampler_3d)
def _grid_sampler(
    input: Tensor, grid: Tensor, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> Tensor:
    sizes, points = input.shape[2:], grid.flatten(1, -2).unsqueeze(1).unbind(-1)[::-1]
    options = interpolation_mode, padding_mode, align_corners
    axes = [_taps(at, size, *options) for at, size in zip(points, sizes, strict=True)]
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
    interpolation = ["bilinear", "nearest", "bicubic"].index(mode)
    padding = ["zeros", "border", "reflection"].index(padding_mode)
    return _grid_sampler(input, grid, interpolation, padding, align_corners)
