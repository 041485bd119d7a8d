"""Keeps the elements that a `where`, a mask or an index discards out of the gradient.

Their cotangent is zero, but zero times an infinite slope is NaN. So the masks are followed back
along the tape, and an op that may have such a slope gets no gradient through these elements and
hands on no NaN in them.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from torchnnx.diff.jet import Jet, with_rank
from torchnnx.diff.rules import RULES
from torchnnx.diff.rules.table import Layout, out_of_place, spellings, with_in_place
from torchnnx.diff.tape import Record, Value

Mask: TypeAlias = Tensor | None  # of the elements that are used; None means all

_CHOICES = with_in_place("where masked_fill")
_DISCARDING = _CHOICES | with_in_place("triu tril index_select __setitem__")
_PRODUCTS = RULES[torch.mul]
# With finite operands, these have finite slopes. So have our own ops.
_TAME = {
    RULES[each]
    for each in spellings(
        "add sub rsub neg square sin cos where masked_fill sum mean cumsum linear matmul einsum "
        "__setitem__"
    )
}


def _discards(record: Record) -> bool:
    if record.obstacle is None and record.function is Tensor.__getitem__:
        index = record.args[1] if type(record.args[1]) is tuple else record.args[1:]
        return any(isinstance(each, (Tensor, list)) for each in index)
    return record.obstacle is None and record.function in _DISCARDING


def used_elements(
    sources: Mapping[Record, Sequence[Value]],
    results: Mapping[Record, Sequence[Value]],
    reads_numbers: bool,
) -> dict[Record, Tensor]:
    """The mask of its result, for each record that needs a guard. `sources` is in running order."""
    if not any(map(_discards, sources)):
        return {}
    at_risk: dict[Record, None] = {}  # a singular op, or one after it
    for record, inputs in sources.items():
        if _may_be_singular(record) or any(value.record in at_risk for value in inputs):
            at_risk[record] = None
    used: dict[Value, Mask] = {}
    guards: dict[Record, Tensor] = {}
    for record in reversed(at_risk):
        masks = {value: used.get(value) for value in results[record]}
        partial = [mask for mask in masks.values() if mask is not None]
        found = [*_of_operands(record, masks)] if partial or _discards(record) else []
        if found and partial and _may_be_singular(record):
            guards[record] = functools.reduce(torch.logical_or, partial)
        for value, mask in found or [(value, None) for value in sources[record]]:
            others = used.get(value, mask)
            mask = None if mask is None or others is None else mask | others
            used[value] = None if reads_numbers and mask is not None and mask.all() else mask
    return guards


def _may_be_singular(record: Record) -> bool:
    if record.obstacle is not None:
        return False
    rule = RULES[record.function]
    if rule.run is _PRODUCTS.run:  # data may be NaN where it is missing
        return any(isinstance(each, Tensor) for each in record.args)
    return not (rule.declared or isinstance(rule.reach, Layout) or rule in _TAME)


def _of_operands(record: Record, masks: dict[Value, Mask]) -> Iterator[tuple[Value, Mask]]:
    """The operands' masks from the results', if the op's reach is known."""
    if record.obstacle is not None:
        return
    rule = RULES[record.function]
    if rule.reach is Layout.MOVED:
        yield from _before_moving(record, masks)
        return
    (result, mask), *others = masks.items()
    if record.function in _CHOICES:
        given = rule.arguments(record.args, record.kwargs)
        if hasattr(given, "mask"):
            branches = [(given.value, given.mask), (given.input, ~given.mask)]
        else:
            branches = [(given.input, given.condition != 0), (given.other, given.condition == 0)]
        for value, is_chosen in branches:
            if isinstance(value, Value):
                yield value, _fitted(is_chosen if mask is None else is_chosen & mask, value.shape)
    elif record.function is Tensor.__setitem__:
        target, index, source = record.args
        kept = torch.ones(result.shape, dtype=torch.bool, device=record.as_made[0].device)
        kept[index] = False
        if isinstance(target, Value):
            yield target, kept if mask is None else kept & mask
        if isinstance(source, Value):
            yield source, None
    elif mask is None or any(each is None for _, each in others):
        return
    elif isinstance(rule.reach, Layout):
        first = record.args[0] if record.args else None
        if isinstance(first, Value):
            is_reshaped = rule.reach is Layout.RESHAPED
            mask = mask.expand(result.shape).reshape(first.shape) if is_reshaped else mask
            yield first, _fitted(mask, first.shape)
            yield from [(value, None) for value in record.inputs if value is not first]
    elif (axes := rule.axes(record.args, record.kwargs)) is not None:
        mask = functools.reduce(torch.logical_or, [each for _, each in others], mask)  # type: ignore[arg-type]
        rank = max(value.ndim for value in record.inputs)
        yield from [
            (v, _fitted(_along(mask, axes, result.ndim, rank), v.shape)) for v in record.inputs
        ]


def _along(mask: Tensor, axes: Sequence[int], rank_after: int, rank_before: int) -> Tensor:
    """For the operands of an op along these axes, from the mask of its result."""
    mask = mask[(None,) * (rank_after - mask.ndim)]
    if rank_after >= rank_before:
        return mask.any(tuple(axes), True) if axes else mask
    for axis in sorted(axes, reverse=True):
        mask = mask.unsqueeze(axis)
    return mask


def _fitted(mask: Tensor, shape: Sequence[int]) -> Tensor:
    """An element that is broadcast is used if any of its copies is."""
    extra = mask.ndim - len(shape)
    mask = mask.any(tuple(range(extra))) if extra > 0 else mask
    axes = [i for i in range(-mask.ndim, 0) if shape[i] == 1 and mask.shape[i] != 1]
    return mask.any(tuple(axes), True) if axes else mask


def _before_moving(record: Record, masks: dict[Value, Mask]) -> Iterator[tuple[Value, Mask]]:
    """Runs the op on the elements' numbers, which start at 1, to see which of them are used."""
    if not record.args or record.as_made[0].is_meta:
        return
    first, device = record.args[0], record.as_made[0].device
    operands = first if type(first) in (list, tuple) else [first]
    ends = [*itertools.accumulate([math.prod(each.shape) for each in operands], initial=1)]
    parts = [*map(slice, ends, ends[1:])]
    numbers = torch.arange(ends[-1], device=device)
    given = [numbers[part].view(each.shape) for part, each in zip(parts, operands, strict=True)]
    found = out_of_place(record.function)(
        given if operands is first else given[0], *record.args[1:], **record.kwargs
    )
    is_used = torch.zeros_like(numbers, dtype=torch.bool)
    for value, mask in masks.items():
        kept = found if isinstance(found, Tensor) else found[value.index]
        is_used = is_used.index_fill(0, (kept if mask is None else kept * mask).flatten(), True)
    for part, each in zip(parts, operands, strict=True):
        if isinstance(each, Value):
            yield each, is_used[part].view(each.shape)


def guarded_operand(operand: Any, used: Tensor, axes: Sequence[int], ranks: tuple[int, int]) -> Any:
    """`ranks` are those of the result and of the largest jet."""
    mask = _along(used, axes, *ranks)
    if isinstance(operand, Jet):
        return guarded(operand, mask)
    is_trained = isinstance(operand, Tensor) and operand.requires_grad
    return torch.where(mask, operand, 1) if is_trained and not axes else operand


def guarded(jet: Jet, used: Tensor) -> Jet:
    return jet.holding(torch.where(used, with_rank(jet.channels, used.ndim), 0))
