"""Carries a jet along the records that a tape's output needs."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torchnnx._base.internals import dispatch_mode_count, write_count
from torchnnx.diff import sparse, tiles, unused
from torchnnx.diff.application import HIGHEST_NARROW_ORDER, Application
from torchnnx.diff.jet import MIXES_ROWS, Jet, NoRule, Rows, require
from torchnnx.diff.recovery import Region
from torchnnx.diff.selection import Batches, Mixed
from torchnnx.diff.sparse import Sparse, Start
from torchnnx.diff.tape import UNRECORDED, Record, Tape, Value

# The passes for an op without a rule search the whole graph before it, unless it is elementwise.
# Beyond so many, nested autograd keeps the time linear in their number.
_MOST_SEARCHES = 100


class Evaluation:
    """`missing` collects the ops without a rule. If it `recovers`, autograd gives their jets."""

    def __init__(
        self, tape: Tape, recovers: bool, follow: Callable[[], Mapping[Value, Rows]] = dict
    ) -> None:
        """`follow` gives the rows of every value, if it can, and tiles need them."""
        self._tape, self._recovers, self._follow = tape, recovers, follow
        self._jets: dict[Value, Any] = {}  # each a `Jet` or `Sparse`
        self._results: dict[Record, list[Value]] = {}  # those that the output needs
        self._uses = collections.Counter[Value]()
        self._used: dict[Record, Tensor] = {}
        self._directions, self._reads_numbers = 0, tape.variable.can_read_numbers()
        self.missing: dict[str, str] = {}
        self._searches_left = _MOST_SEARCHES

    def jet_of(self, output: Value, start: Jet | Start) -> Jet | None:
        """None if only nested autograd on the whole function will do."""
        sources, self._results = self._needed(output)
        if not self._recovers and (stuck := next((r for r in sources if r.obstacle), None)):
            self._note(self._results[stuck][0], str(stuck.obstacle))
            return None
        if torch.is_grad_enabled():
            self._used = unused.used_elements(sources, self._results, self._reads_numbers)
        plan, jet = start.plan, None
        first = start.sparse if isinstance(start, Start) else start
        self._directions = sparse.directions_of(plan)
        # A gradient would keep the jets of all tiles, and a capture plans its own memory.
        is_kept = torch.is_grad_enabled() or dispatch_mode_count() > 0
        if not is_kept and len(plan) >= tiles.FEWEST_CHANNELS:
            budget = tiles.Budget(sources, self._results, self._tape.variable.point, len(plan))
            jet = self._in_tiles(output, sources, first, budget) if budget.is_exceeded() else None
        if (jet := jet or self._at_once(output, sources, first)) is None:
            return None
        jet = Jet(jet.channels, plan, jet.rows)
        return jet.to(output.dtype) if plan.order > HIGHEST_NARROW_ORDER else jet

    def _begin(self, output: Value, sources: tiles.Values, first: Jet | Sparse) -> None:
        self._jets = {self._tape.input: first}
        self._uses = collections.Counter([output, *itertools.chain(*sources.values())])

    def _in_tiles(
        self, output: Value, sources: tiles.Values, first: Jet | Sparse, budget: tiles.Budget
    ) -> Jet | None:
        """None if some record cannot be split."""
        rows, found, size = self._follow(), [], self._tape.input.shape[0]
        values = [self._tape.input, *itertools.chain(*self._results.values())]
        if not all(value in rows and rows[value].size == size for value in values):
            return None
        for record in sources:
            tiles.release(record)
        try:
            for part in budget.parts():
                self._begin(output, sources, tiles.of_jet(first, part))
                cut = [tiles.of_record(r, self._results[r], rows, part) for r in sources]
                for (record, inputs), own in zip(sources.items(), cut, strict=True):
                    wanted = self._results[record]
                    self._keep(record, inputs, self._by_rule(own, wanted))
                    budget.note({value: self._jets[value] for value in wanted})
                found.append(self._dense(output))
                found[-1].settle()
        except NoRule:
            return None
        return tiles.joined(found)

    def _at_once(self, output: Value, sources: tiles.Values, first: Jet | Sparse) -> Jet | None:
        self._begin(output, sources, first)
        batches = Batches()
        for record, inputs in sources.items():
            wanted = self._results[record]
            try:
                moved = batches.followed(record, inputs, wanted, self._dense)
                jets = [moved] if moved else self._by_rule(record, wanted)
            except Mixed:
                self._note(wanted[0], MIXES_ROWS)
                return None
            except NoRule as refusal:
                jets = [self._recovered(value, str(refusal)) for value in wanted]
            if None in jets:
                return None
            self._keep(record, inputs, jets)
        if (selected := batches.origin(output)) is not None:
            self._note(selected, MIXES_ROWS)
            return None
        return self._dense(output)

    def _by_rule(self, record: Record, wanted: Sequence[Value]) -> list[Any]:
        call = Application(record, wanted, self._used.get(record))
        if all(type(self._jets[value]) is Sparse for value in record.inputs):
            with contextlib.suppress(NoRule):
                return call.sparse(self._jets, self._directions // 2, self._reads_numbers)
        return call.dense(self._dense)

    def _dense(self, value: Value) -> Jet:
        jet = self._jets[value]
        return sparse.spread(jet, self._directions) if isinstance(jet, Sparse) else jet

    def _keep(self, record: Record, inputs: Sequence[Value], jets: Sequence[Jet | Sparse]) -> None:
        for value, jet in zip(self._results[record], jets, strict=True):
            if self._uses[value] > 1:  # or else each use would run the pending layers again
                (jet.jet if isinstance(jet, Sparse) else jet).settle()
            self._jets[value] = jet
        for value in inputs:
            self._uses[value] -= 1
            if self._uses[value] == 0:
                del self._jets[value]

    def _needed(self, output: Value) -> tuple[dict[Record, list[Value]], dict[Record, list[Value]]]:
        """Each needed record's inputs, in running order, and its results that are used."""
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

    def _note(self, value: Value, reason: str) -> None:
        self.missing.update(dict.fromkeys(self._tape.frontier(value)[1], reason))

    def _recovered(self, value: Value, reason: str) -> Jet | None:
        record, (inputs, _) = value.record, self._tape.frontier(value)
        if not record.results:  # released for the tiles
            self._note(value, reason)
            return None
        tensor = record.results[value.index]
        is_intact = record.obstacle is not None or write_count(tensor) == value.writes
        try:
            require(self._recovers and is_intact and all(map(self._jets.get, inputs)), reason)
            jets = {each.edge: self._dense(each) for each in inputs}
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
