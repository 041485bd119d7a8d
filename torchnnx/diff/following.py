"""Follows the rows through a tape, for tiles and where autograd finds the derivatives."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torchnnx._ops.jet.plan import VALUE_ALONE
from torchnnx.diff.evaluation import Evaluation
from torchnnx.diff.jet import Jet, Rows, input_jet
from torchnnx.diff.tape import Record, Tape, Value

_MOST_KNOWN = 4096


class Following(Evaluation):
    """Carries the value alone. Where a rule puts the rows depends on shapes, so that is cached."""

    _known: dict[Any, list[Rows]] = {}  # noqa: RUF012

    def __init__(self, tape: Tape) -> None:
        super().__init__(tape, False)
        self._rows: dict[Value, Rows] = {}

    def rows_of(self, output: Value, x: Tensor) -> dict[Value, Rows]:
        """Those of the values before `output`, as far as the rules can follow them."""
        start = input_jet(x, VALUE_ALONE)
        self.jet_of(output, start)
        return {self._tape.input: start.rows, **self._rows}

    def _by_rule(self, record: Record, wanted: Sequence[Value]) -> list[Any]:
        if record.obstacle is not None:
            return super()._by_rule(record, wanted)
        values = [record.as_made[value.index] for value in wanted]
        call = (record.args, [*record.kwargs.items()], [value.index for value in wanted], values)
        try:
            key: Any = (record.function, self._signature(call))
            rows = self._known.get(key)
        except TypeError:  # an array, or a size that varies
            key = rows = None
        if rows is None:
            rows = [jet.rows for jet in super()._by_rule(record, wanted)]
            if len(self._known) > _MOST_KNOWN:
                self._known.clear()
            self._known[key] = rows
        return [
            Jet(value[None], VALUE_ALONE, each) for value, each in zip(values, rows, strict=True)
        ]

    def _keep(self, record: Record, inputs: Sequence[Value], jets: Sequence[Any]) -> None:
        self._rows.update(zip(self._results[record], [jet.rows for jet in jets], strict=True))
        super()._keep(record, inputs, jets)

    def _signature(self, argument: Any) -> Any:
        if isinstance(argument, Value):
            return self._jets[argument].shape, self._jets[argument].rows
        if isinstance(argument, Tensor):
            return argument.shape, argument.dtype
        if isinstance(argument, slice):
            return slice, self._signature((argument.start, argument.stop, argument.step))
        if isinstance(argument, (tuple, list)):
            return type(argument), *map(self._signature, argument)
        return float if type(argument) is float else (type(argument), argument)
