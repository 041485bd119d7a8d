"""Which directions each element of a sparse jet depends on.

A pattern is an array (slots, *shape). It lists an element's directions in rising order, and then
`EMPTY`. It describes one row of the batch, and has the size 1 on each axis along which it does not
change. Patterns follow from shapes and indices, so they are NumPy's, which no tracer sees.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

Pattern: TypeAlias = NDArray[np.int64]
Function = TypeVar("Function", bound=Callable[..., Pattern])
EMPTY = 1 << 40
_MOST_KNOWN, _LARGEST_KNOWN = 256, 1 << 13


def _cached(function: Function) -> Function:
    """Each call of a model has the same patterns. Large ones cost little beside their jets."""
    known: dict[Any, Any] = {}

    def key_of(argument: Any) -> Any:
        if type(argument) is np.ndarray:
            return argument.shape, argument.tobytes()
        return argument if type(argument) is int else tuple(map(key_of, argument))

    def call(*args: Any) -> Any:
        if (found := known.get(key := key_of(args))) is None:
            found = function(*args)
            if len(known) >= _MOST_KNOWN:
                known.clear()
            if found.size <= _LARGEST_KNOWN:
                known[key] = found
        return found

    return cast(Function, call)


def _compressed(array: Pattern) -> Pattern:
    for axis in range(1, array.ndim):
        if array.shape[axis] > 1:
            first = array[(slice(None),) * axis + (slice(1),)]
            array = first if array.strides[axis] == 0 or (array == first).all() else array
    return array


def with_rank(pattern: Pattern, rank: int) -> Pattern:
    return pattern.reshape(len(pattern), *[1] * (rank + 1 - pattern.ndim), *pattern.shape[1:])


def padded(pattern: Pattern, slots: int) -> Pattern:
    return np.concatenate([pattern, np.full((slots - len(pattern), *pattern.shape[1:]), EMPTY)])


def _pooled(pattern: Pattern, axes: Sequence[int]) -> Pattern:
    """With the slots of all the elements along these axes."""
    kept = [1 if i in axes else pattern.shape[i] for i in range(1 - pattern.ndim, 0)]
    return np.moveaxis(pattern, axes, range(len(axes))).reshape(-1, *kept)


def _distinct(slots: Pattern) -> Pattern:
    slots = np.sort(slots, 0)
    slots[1:][slots[1:] == slots[:-1]] = EMPTY
    slots.sort(0)
    return _compressed(slots[: max(1, (slots < EMPTY).sum(0).max())])


def is_same(a: Pattern, b: Pattern) -> bool:
    return a is b or (a.shape == b.shape and a.tobytes() == b.tobytes())


def union(patterns: Sequence[Pattern], axes: Sequence[int]) -> Pattern:
    """Of operands that broadcast, and of their elements along the axes."""
    if len(patterns) == 1 and all(patterns[0].shape[i] == 1 for i in axes):
        return patterns[0]
    return _union(patterns, axes)


@_cached
def _union(patterns: Sequence[Pattern], axes: Sequence[int]) -> Pattern:
    rank = max(each.ndim for each in patterns) - 1
    first, *others = parts = [
        part if all(part.shape[i] == 1 for i in axes) else _distinct(_pooled(part, axes))
        for part in [each if each.ndim > rank else with_rank(each, rank) for each in patterns]
    ]
    if all(is_same(first, other) for other in others):
        return first
    shape = np.broadcast_shapes(*[part.shape[1:] for part in parts])
    return _distinct(np.concatenate([np.broadcast_to(p, (len(p), *shape)) for p in parts]))


@_cached
def destinations(pattern: Pattern, target: Pattern | int, order: int) -> Pattern:
    """For each channel of a jet, its channel under the target, or in a dense jet of that width.

    An empty slot goes to a spare channel after the last.
    """
    if isinstance(target, int):
        places, spare = pattern, target + order
    else:
        pattern, spare = with_rank(pattern, target.ndim - 1), len(target) + order
        places = np.where(pattern < EMPTY, (target[:, None] < pattern).sum(0), EMPTY)
    index = np.zeros((len(pattern) + order, *places.shape[1:]), np.int64)
    index[1 : 1 + len(places)] = np.minimum(places + 1, spare)
    index[1 + len(places) :] = spare - 1
    return index


@_cached
def reshaped(pattern: Pattern, before: Sequence[int], after: Sequence[int]) -> Pattern:
    if before and before[-1:] == after[-1:] and pattern.shape[-1] == 1 != before[-1]:
        before, after = [*before[:-1], 1], [*after[:-1], 1]  # most of the elements are features
    whole = np.broadcast_to(pattern, (len(pattern), *before))
    return _compressed(whole.reshape(len(pattern), *after))


class Labels:
    """Numbers for the elements of some patterns, which an op can move in the elements' place.

    Zero is for a constant.
    """

    def __init__(self, slots: int) -> None:
        self._columns, self._count = [np.full((slots, 1), EMPTY)], 1

    def of(self, pattern: Pattern) -> Any:
        self._columns.append(pattern.reshape(len(pattern), -1))
        first, self._count = self._count, self._count + pattern[0].size
        return np.arange(first, self._count).reshape(pattern.shape[1:])

    def pattern(self, labels: Any) -> Pattern:
        return _compressed(np.concatenate(self._columns, 1)[:, _compressed(labels[None])[0]])
