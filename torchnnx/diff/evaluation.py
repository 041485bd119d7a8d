"""Carries a jet along the records that a tape's output needs."""

import collections
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchnnx._base.internals import write_count
from torchnnx.diff.jet import Jet, NoRule, channels_of, require
from torchnnx.diff.recovery import Region
from torchnnx.diff.rules import RULES, Call
from torchnnx.diff.tape import UNRECORDED, Record, Tape, Value

# The passes for an op without a rule search the whole graph before it, unless it is elementwise.
# Beyond so many, nested autograd keeps the time linear in their number.
_MOST_SEARCHES = 100


class Evaluation:
    """`missing` collects the ops without a rule, and why. Unless it `recovers`, one ends it."""

    def __init__(self, tape: Tape, recovers: bool) -> None:
        self._tape, self._recovers = tape, recovers
        self._jets: dict[Value, Jet] = {}
        self.missing: dict[str, str] = {}
        self._searches_left = _MOST_SEARCHES

    def jet_of(self, output: Value, start: Jet) -> Jet | None:
        """None if only nested autograd on the whole function will do."""
        sources, results = self._needed(output)
        uses = collections.Counter(value for each in sources.values() for value in each)
        if not self._recovers and (stuck := next((r for r in sources if r.obstacle), None)):
            self._note(results[stuck][0], str(stuck.obstacle))
            return None
        self._jets[self._tape.input] = start
        for record, inputs in sources.items():
            try:
                jets = self._by_rule(record, results[record], start)
            except NoRule as refusal:
                jets = [self._recovered(value, str(refusal)) for value in results[record]]
            for value, jet in zip(results[record], jets, strict=True):
                if jet is None:
                    return None
                if uses[value] > 1:
                    jet.settle()  # or else each use would run the pending layers again
                self._jets[value] = jet
            for value in inputs:
                uses[value] -= 1
                if uses[value] == 0:
                    del self._jets[value]
        self._jets[output].settle()
        return self._jets.pop(output)

    def _needed(self, output: Value) -> tuple[dict[Record, list[Value]], dict[Record, list[Value]]]:
        """In an order to run them in, the records' inputs. And their results that are used."""
        sources: dict[Record, list[Value]] = {}
        results = collections.defaultdict[Record, list[Value]](list)
        seen, pending = {self._tape.input}, list[tuple[Value, list[Value] | None]]([(output, None)])
        while pending:
            value, inputs = pending.pop()
            record = value.record
            if inputs is not None:
                sources.setdefault(record, inputs)
            elif value not in seen:
                seen.add(value)
                results[record].append(value)
                inputs = self._tape.frontier(value)[0] if record.obstacle else record.inputs
                pending += [(value, inputs), *[(each, None) for each in reversed(inputs)]]
        return sources, results

    def _by_rule(self, record: Record, wanted: Sequence[Value], like: Jet) -> list[Any]:
        require(record.obstacle is None, str(record.obstacle))
        rule, first = RULES[record.function], record.results[wanted[0].index]
        dtype = first.dtype if rule.casts else None
        if rule.widens:
            dtype = torch.promote_types(first.dtype, torch.float32)
        args = [self._operand(arg, dtype) for arg in record.args]
        kwargs = {name: self._operand(arg, dtype) for name, arg in record.kwargs.items()}
        found = rule.run(Call(record.function, record.as_made), args, kwargs)
        found = found.to(first.dtype) if rule.widens else found
        jets = [found[value.index] if isinstance(found, Sequence) else found for value in wanted]
        return [
            jet if isinstance(jet, Jet) else like.holding(channels_of(jet.detach(), like))
            for jet in jets
        ]

    def _operand(self, argument: Any, dtype: Any) -> Any:
        """In the result's `dtype`, which settles both promotion and autocast."""
        if isinstance(argument, Value):
            return self._jets[argument].to(dtype)
        if type(argument) in (list, tuple):
            return type(argument)(self._operand(each, dtype) for each in argument)
        if isinstance(argument, Tensor) and dtype not in (None, argument.dtype):
            return argument.to(dtype) if argument.is_floating_point() else argument
        return argument

    def _note(self, value: Value, reason: str) -> None:
        self.missing.update(dict.fromkeys(self._tape.frontier(value)[1], reason))

    def _recovered(self, value: Value, reason: str) -> Jet | None:
        record, (inputs, _) = value.record, self._tape.frontier(value)
        tensor = record.results[value.index]
        is_intact = record.obstacle is not None or write_count(tensor) == value.writes
        try:
            require(self._recovers and is_intact and all(map(self._jets.get, inputs)), reason)
            jets = {each.edge: self._jets[each] for each in inputs}
            region = Region(tensor, jets, self._tape.variable.graph)
            jet = region.jet(may_be_nonlinear=record.function is None)
            self._searches_left -= not region.is_elementwise
            require(self._searches_left >= 0, f"more than {_MOST_SEARCHES} ops have none")
        except NoRule as refusal:
            self._note(value, str(refusal))
            return None
        # An op of ours has rules of every order, and these are what autograd has just applied.
        if getattr(record.function, "namespace", None) != "torchnnx" or reason == UNRECORDED:
            self._note(value, reason)
        return jet
