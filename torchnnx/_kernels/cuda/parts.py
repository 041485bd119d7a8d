"""Cuts a convolution into smaller ones, so that the columns of each fit in bounded scratch."""

import itertools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from torch import Tensor

from torchnnx._base.window import Axis, Window, window_of

Index = tuple[slice, ...]
Cut = tuple[slice, slice, Axis]  # of one axis: the inputs, the outputs, and the axis between them


class Part(NamedTuple):
    """A convolution of its own between parts of x and y. An empty index takes everything."""

    in_x: Index
    in_y: Index
    window: Window


def take(tensor: Tensor, index: Index) -> Tensor:
    return tensor[index] if index else tensor


def _cut_outputs(axis: Axis, start: int, stop: int) -> Cut:
    first = start * axis.stride - axis.low
    begin = min(max(first, 0), axis.input)
    end = min(max(first + (stop - start - 1) * axis.stride + axis.extent, begin), axis.input)
    part = axis._replace(input=end - begin, output=stop - start, low=max(begin - first, 0), high=0)
    return slice(begin, end), slice(start, stop), part


def _cut_inputs(axis: Axis, start: int, stop: int) -> Cut:
    begin = min(max((start + axis.low - axis.extent + 1) // axis.stride, 0), axis.output)
    end = min((stop - 1 + axis.low) // axis.stride + 1, axis.output)
    low = start + axis.low - begin * axis.stride
    part = axis._replace(input=stop - start, output=end - begin, low=low, high=0)
    return slice(start, stop), slice(begin, end), part


def _ranges(size: int, most: int) -> list[tuple[int, int]]:
    """As few as will do, of nearly equal length."""
    count = -(-size // most)
    return [(size * i // count, size * (i + 1) // count) for i in range(count)]


def _box(window: Window, limit: int, of_inputs: bool) -> list[int] | None:
    """The sides of a box of inputs or of outputs that involves at most `limit` outputs."""
    sides = list(window.input if of_inputs else window.output)

    def outputs(axis: Axis, side: int) -> int:
        return min((side + axis.extent - 2) // axis.stride + 2, axis.output) if of_inputs else side

    while math.prod(map(outputs, window.axes(), sides)) > limit:
        # A box of inputs that is narrower than the window would mostly repeat its neighbours' work.
        shortest = [axis.extent if of_inputs else 1 for axis in window.axes()]
        divisible = [i for i, side in enumerate(sides) if side > shortest[i]]
        if not divisible:
            return None
        longest = max(divisible, key=lambda i: sides[i] / shortest[i])
        sides[longest] = -(-sides[longest] // 2)
    return sides


def parts(batch: int, window: Window, limit: int, *, of_inputs: bool) -> Iterable[Part] | None:
    """Parts of at most `limit` outputs per channel each, or None if there is no sensible cut.

    They cover x exactly once if `of_inputs`, and otherwise y.
    """
    pixels = math.prod(window.output)
    if batch * pixels <= limit:
        return [Part((), (), window)]
    if pixels <= limit:
        samples = [(slice(*bounds),) for bounds in _ranges(batch, limit // pixels)]
        return [Part(index, index, window) for index in samples]
    sides = _box(window, limit, of_inputs)
    if sides is None:
        return None
    cut: Callable[[Axis, int, int], Cut] = _cut_inputs if of_inputs else _cut_outputs
    cuts = [
        [cut(axis, *bounds) for bounds in _ranges(axis.input if of_inputs else axis.output, side)]
        for axis, side in zip(window.axes(), sides, strict=True)
    ]

    def part(sample: int, *box: Cut) -> Part:
        in_x, in_y, axes = zip(*box, strict=True)
        leading = (slice(sample, sample + 1), slice(None))
        return Part(leading + in_x, leading + in_y, window_of(axes))

    return itertools.starmap(part, itertools.product(range(batch), *cuts))
