"""Jets that carry only the directions which each element depends on.

First derivatives and a Laplacian treat all directions alike. So channel k may mean another
direction in each element, as a pattern says, and a rule need not know: it is enough that the
elements which it combines have the same pattern. Their channels are moved until they do.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchnnx._base import internals
from torchnnx._ops.jet.plan import VALUE, Plan, single
from torchnnx.diff import patterns
from torchnnx.diff.jet import Jet, NoRule, Rows, input_jet, require, with_rank
from torchnnx.diff.patterns import EMPTY, Pattern

_FEWEST_DIRECTIONS = 8  # with fewer, keeping patterns costs more than it saves
_DENSE = "its result is dense"


class Sparse(NamedTuple):
    jet: Jet
    pattern: Pattern


@functools.lru_cache(128)
def _plan(coordinates: Sequence[int], order: int) -> Plan:
    laplacian = [tuple(((i, i), 1.0) for i in coordinates)] * (order == 2)
    return Plan([VALUE, *[single((i,)) for i in coordinates], *laplacian])


def _plan_like(plan: Plan, directions: int) -> Plan:
    return _plan(range(directions), plan.order)


def directions_of(plan: Plan) -> int:
    return len(plan) - plan.order


@functools.lru_cache(128)
def _coordinates(plan: Plan) -> tuple[int, ...]:
    """The coordinate of each direction, or none if the plan does not treat them alike."""
    found = tuple(coordinate for _, coordinate, _ in plan.first_order)
    return found if [*plan.channels] == _plan(found, plan.order).channels else ()


class Start(NamedTuple):
    """The input's jet, and the plan that its directions belong to."""

    sparse: Sparse
    plan: Plan


def started(x: Tensor, plan: Plan) -> Start | Jet:
    coordinates = _coordinates(plan)
    if len(coordinates) < _FEWEST_DIRECTIONS or internals.in_cuda_graph(x):
        return input_jet(x, plan)
    shape = [int(size) for size in x.shape[1:]]
    pattern = np.full(math.prod(shape), EMPTY)
    pattern[[*coordinates]] = np.arange(len(coordinates))
    pattern = pattern.reshape(1, 1, *shape)
    slope = torch.tensor(pattern[0] < EMPTY, device=x.device).to(x.dtype).expand_as(x)
    channels = torch.stack([x, slope, *[torch.zeros_like(x)] * (plan.order - 1)])
    return Start(Sparse(Jet(channels, _plan_like(plan, 1), Rows(len(x), -x.ndim)), pattern), plan)


def spread(sparse: Sparse, target: Pattern | int, summed: Sequence[int] = ()) -> Jet:
    """With the slots of a wider pattern, or dense in so many directions.

    The axes that are `summed` get the size 1.
    """
    jet, pattern = sparse
    if isinstance(target, int):
        if len(pattern) == target and pattern.max() < EMPTY:
            return jet
    elif not summed and _fits(pattern, target):
        return jet
    plan = _plan_like(jet.plan, target if isinstance(target, int) else len(target))
    index, spare = patterns.destinations(pattern, target, plan.order), len(plan)
    channels, numbers = with_rank(jet.channels, index.ndim - 1), _for_all_rows(index, jet)
    channels = torch.broadcast_tensors(channels, numbers)[0]
    # Features along which nothing changes move together, as one row of a matrix.
    cut = 1 + max([0, *[i for i, size in enumerate(index.shape) if size > 1]])
    fused = summed if channels.is_cpu else ()  # elsewhere the order of the additions would vary
    shape = [1 if i in fused else channels.shape[i] for i in range(1 - channels.ndim, 0)]
    count, width = math.prod(shape[: cut - 1]), math.prod(shape[cut - 1 :])
    rows = torch.arange(count, device=channels.device).view(shape[: cut - 1])
    rows = (numbers.view(numbers.shape[:cut]) * count + rows).expand(channels.shape[:cut]).flatten()
    result = channels.new_zeros((spare + 1) * count, width)
    result = result.index_add_(0, rows, channels.reshape(rows.shape[0], width))
    result = result.view(spare + 1, *shape)[:spare]
    return Jet(result.sum(summed, True) if summed and not fused else result, plan, jet.rows)


def _fits(pattern: Pattern, target: Pattern) -> bool:
    return pattern is target or patterns.is_same(
        patterns.with_rank(pattern, target.ndim - 1), target
    )


def _for_all_rows(array: Pattern, jet: Jet) -> Tensor:
    size, axis, run = jet.rows
    tensor = torch.tensor(array, device=jet.before.device)
    if size == 1 or array.shape[axis] == 1:
        return tensor
    runs = tensor.unflatten(axis, (-1, 1, run))
    shape = [size if i == axis - 1 else -1 for i in range(-runs.ndim, 0)]
    return runs.expand(shape).flatten(axis - 2, axis)


def _one_row(shape: Sequence[Any], rows: Rows) -> list[int]:
    sizes = [*shape]
    if rows.size > 1:
        sizes[rows.axis] = int(sizes[rows.axis] // rows.size)
    # A size that varies between the calls of a compiled step is not to be pinned for a pattern.
    require(all(type(size) is int and size > 0 for size in sizes), _DENSE)
    return sizes


def common(operands: Sequence[Sparse], axes: Sequence[int]) -> Pattern:
    """The pattern for an op along these axes."""
    rows = operands[0].jet.rows
    require(all(jet.rows == rows for jet, _ in operands), _DENSE)
    require(rows.size == 1 or rows.axis not in axes, _DENSE)
    return patterns.union([each.pattern for each in operands], axes)


def after(pattern: Pattern, axes: Sequence[int], result: Jet) -> Pattern:
    """Of the result of an op along these axes, which it may have dropped."""
    if result.ndim == pattern.ndim - 1:
        return pattern
    is_reduced = result.ndim < pattern.ndim - 1
    return patterns.with_rank(pattern.squeeze(tuple(axes)) if is_reduced else pattern, result.ndim)


def reshaped(operand: Sparse, result: Jet) -> Pattern:
    shapes = [_one_row(each.shape, each.rows) for each in (operand.jet, result)]
    return patterns.reshaped(operand.pattern, *shapes)


def of_one_width(operands: Sequence[Sparse]) -> list[Sparse]:
    slots = max(len(each.pattern) for each in operands)
    targets = [patterns.padded(each.pattern, slots) for each in operands]
    return [Sparse(spread(*pair), pair[1]) for pair in zip(operands, targets, strict=True)]


def moved(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], reads_numbers: bool
) -> Sequence[Pattern]:
    """For each result of an op that moves the elements of its first argument, a list or a jet."""
    first = args[0] if type(args[0]) in (list, tuple) else [args[0]]
    jet, pattern = next(each for each in first if isinstance(each, Sparse))
    labels = patterns.Labels(len(pattern))

    def labelled(operand: Any) -> Tensor:
        if isinstance(operand, Sparse):
            numbers, operand = labels.of(operand.pattern), operand.jet
        else:
            numbers = np.zeros((), np.int64)
        require(operand.ndim == jet.ndim, _DENSE)
        return torch.from_numpy(numbers).expand(_one_row(operand.shape, jet.rows))

    def plain(argument: Any) -> Any:
        if type(argument) in (list, tuple):
            return type(argument)(map(plain, argument))
        if isinstance(argument, slice):
            return slice(*plain((argument.start, argument.stop, argument.step)))
        is_tensor = isinstance(argument, Tensor)  # whose numbers a replay or a transform may change
        require(reads_numbers if is_tensor else not isinstance(argument, torch.SymInt), _DENSE)
        return argument.cpu() if is_tensor else argument

    rest, options = plain(args[1:]), {name: plain(each) for name, each in kwargs.items()}
    with internals.unobserved():
        given = [*map(labelled, first)]
        try:
            found = function(given if first is args[0] else given[0], *rest, **options)
        except (IndexError, RuntimeError):  # an argument names the rows
            raise NoRule(_DENSE) from None
        results: Iterable[Tensor] = [found] if isinstance(found, Tensor) else found
        require(all(each.numel() > 0 for each in results), _DENSE)
        return [labels.pattern(each.numpy()) for each in results]
