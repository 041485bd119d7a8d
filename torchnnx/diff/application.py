"""Applies the rule of one record to jets, dense or sparse."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torchnnx._core.restated import mapped
from torchnnx.diff import patterns, sparse, unused
from torchnnx.diff.jet import Jet, channels_of, require
from torchnnx.diff.positions import numbers_rows
from torchnnx.diff.rules import RULES, Call
from torchnnx.diff.rules.table import Layout, out_of_place
from torchnnx.diff.sparse import Sparse
from torchnnx.diff.tape import Record, Value

# Above this order, factorials and powers leave float32's range where their products do not.
HIGHEST_NARROW_ORDER = 8
_SUM, _MEAN = RULES[torch.sum], RULES[torch.mean]


class Application:
    """`wanted` are the results that are read, and `used` masks their elements."""

    def __init__(self, record: Record, wanted: Sequence[Value], used: Tensor | None) -> None:
        require(record.obstacle is None, str(record.obstacle))
        self._record, self._wanted, self._used = record, wanted, used
        self._rule = rule = RULES[record.function]
        self._axes = rule.axes(record.args, record.kwargs) if used is not None else None
        if not rule.takes_complex:
            is_real = not any(each.dtype.is_complex for each in (*record.inputs, *wanted))
            require(is_real, "its rule is for real numbers")

    def dense(self, jet_of: Callable[[Value], Jet]) -> list[Jet]:
        return self._run({value: jet_of(value) for value in dict.fromkeys(self._record.inputs)})

    def sparse(self, jets: Mapping[Value, Any], most: int, reads_numbers: bool) -> list[Sparse]:
        """Declines where the result would have more than `most` slots."""
        record, reach = self._record, self._rule.reach
        operands: dict[Value, Sparse] = {value: jets[value] for value in record.inputs}
        require(all(len(each.pattern) <= most for each in operands.values()))
        if isinstance(reach, Layout):
            return self._laid_out(operands, reads_numbers)
        axes: Any = self._rule.axes(record.args, record.kwargs)
        require(axes is not None)
        pattern, summed = sparse.common([*operands.values()], axes), self._summed()
        require(len(pattern) <= most or bool(summed))  # a sum is no larger than its operand
        found = self._run({v: self._spread(each, pattern, summed) for v, each in operands.items()})
        return [Sparse(jet, sparse.after(pattern, axes, jet)) for jet in found]

    def _laid_out(self, operands: dict[Value, Sparse], reads_numbers: bool) -> list[Sparse]:
        record, reach = self._record, self._rule.reach
        first = record.args[0] if record.args else None
        if type(first) in (list, tuple):
            operands = dict(zip(operands, sparse.of_one_width([*operands.values()]), strict=True))
        else:
            require(isinstance(first, Value))
        found = self._run({value: each.jet for value, each in operands.items()})
        require(all(jet.rows.size == operands[record.inputs[0]].jet.rows.size for jet in found))
        if reach is Layout.MOVED:
            require(not numbers_rows(record, found[0].rows))
            args = mapped(operands.__getitem__, record.args, Value)
            moved = sparse.moved(out_of_place(record.function), args, record.kwargs, reads_numbers)
            return [Sparse(jet, moved[v.index]) for jet, v in zip(found, self._wanted, strict=True)]
        (jet,), operand = found, operands[record.inputs[0]]
        if reach is Layout.RESHAPED:
            return [Sparse(jet, sparse.reshaped(operand, jet))]
        return [Sparse(jet, patterns.with_rank(operand.pattern, jet.ndim))]

    def _summed(self) -> Sequence[int]:
        """The axes of a sum, which is taken as its operand's channels are moved."""
        is_sum = self._rule is _SUM or self._rule is _MEAN
        if not is_sum or self._wanted[0].dtype.itemsize < 4:
            return ()
        return self._rule.axes(self._record.args, self._record.kwargs) or ()

    def _spread(self, operand: Sparse, target: patterns.Pattern, summed: Sequence[int]) -> Jet:
        jet, pattern = operand
        axes = [axis for axis in summed if pattern.shape[axis] > 1]
        if not axes or self._record.inputs[0].dtype != self._wanted[0].dtype:
            return sparse.spread(operand, target)
        total = sparse.spread(operand, target, axes)
        count = math.prod(jet.shape[axis] for axis in axes)
        return total.holding(total.channels / count) if self._rule is _MEAN else total

    def _run(self, jets: Mapping[Value, Jet]) -> list[Jet]:
        record, rule, wanted = self._record, self._rule, self._wanted
        like = next(iter(jets.values()))
        is_high = like.plan.order > HIGHEST_NARROW_ORDER
        dtype = wanted[0].dtype
        if rule.widens or is_high:
            dtype = torch.promote_types(dtype, torch.float64 if is_high else torch.float32)

        def operand(argument: Any) -> Any:
            if type(argument) is Value:
                argument = jets[argument]
            elif not isinstance(argument, Tensor):
                return argument
            if rule.casts or is_high:
                argument = self._cast(argument, dtype)
            if self._used is None:
                return argument
            ranks = wanted[0].ndim, max(value.ndim for value in record.inputs)
            return unused.guarded_operand(argument, self._used, self._axes or (), ranks)

        call = Call(record.function, record.as_made)
        found = rule.run(call, *mapped(operand, (record.args, record.kwargs), object))

        def result(value: Value) -> Jet:
            jet = found[value.index] if isinstance(found, Sequence) else found
            jet = jet if isinstance(jet, Jet) else like.holding(channels_of(jet.detach(), like))
            if jet.before.is_complex() and not value.dtype.is_complex:  # a cast that drops a part
                jet = jet.holding(jet.channels.real)
            jet = jet.to(value.dtype) if rule.widens and not is_high else jet
            return jet if self._used is None else unused.guarded(jet, self._used)

        return [*map(result, wanted)]

    def _cast(self, operand: Any, dtype: torch.dtype) -> Any:
        """To the result's `dtype`, which settles both promotion and autocast."""
        own = (operand.before if type(operand) is Jet else operand).dtype
        if own.is_complex:
            return operand.to(torch.promote_types(dtype, torch.complex64))
        if own.is_floating_point and own != dtype:
            return operand.to(dtype if self._rule.promotes else dtype.to_real())
        return operand
