"""When reverse passes may stand in for a jet's first derivatives."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from torchnnx._base import internals
from torchnnx._ops.jet.plan import VALUE_ALONE, laplacian_plan
from torchnnx.diff.evaluation import Evaluation
from torchnnx.diff.jet import Jet, NoRule, Rows, input_jet
from torchnnx.diff.rules.table import with_in_place
from torchnnx.diff.tape import Record, Tape, Value

LEAST_COST = 2  # of reverse mode, in channels: the pass forward, and one back
# Reverse passes run more Python than jets. For a layer, it costs as much as a channel this large.
_OVERHEAD = 1 << 17

_POWERS, _QUOTIENTS = with_in_place("pow __pow__"), with_in_place("div divide true_divide")
# A slope of these may be infinite, or they may hide one that is. Zero times that is NaN in reverse.
_HAZARDS = _POWERS | _QUOTIENTS
_HAZARDS |= with_in_place("""
    sqrt rsqrt reciprocal __rtruediv__ __ipow__ addcdiv log log2 log10 log1p logit asin arcsin acos
    arccos acosh arccosh atanh arctanh atan2 arctan2 angle hypot norm vector_norm normalize std
    cdist pairwise_distance det logdet slogdet where masked_fill clamp clamp_max clamp_min clip
    minimum maximum nan_to_num
""")
# Stock shares an extreme's derivative with an equal element of the input, even an excluded one.
_SCATTERS = with_in_place("scatter_reduce")


def reverse_cost(outputs: int, sizes: Iterable[int]) -> float:
    """In channels of a jet, for a row's `outputs` and the counts of elements in the layers."""
    is_traced = internals.dispatch_mode_count() > 0  # then the Python is not what counts
    return 1 + outputs + (0 if is_traced else _OVERHEAD / max(sizes))


def _is_hazard(record: Record) -> bool:
    if record.obstacle is not None or record.function not in _HAZARDS:
        return False
    other = record.args[1] if len(record.args) == 2 else None
    if record.function in _QUOTIENTS:
        return other is None or isinstance(other, Value)
    is_whole = isinstance(other, (int, float)) and other >= 0 and other % 1 == 0
    return not (record.function in _POWERS and is_whole)


def _miscounts_ties(record: Record) -> bool:
    if record.obstacle is not None or record.function not in _SCATTERS:
        return False
    reduce = record.kwargs.get("reduce") or record.args[-1]
    return reduce in ("amax", "amin") and not record.kwargs.get("include_self", True)


class _Smoothness(Evaluation):
    def is_smooth(self, result: Value) -> bool:
        """Whether its operands and its first two derivatives are finite, for all elements."""
        record, plan = result.record, laplacian_plan(1, (0,))
        for value in record.inputs:
            point = (value.record.results or [self._tape.variable.point])[value.index]
            channels = torch.stack([point, torch.ones_like(point), torch.zeros_like(point)])
            self._jets[value] = Jet(channels, plan, Rows(1, -1))
        try:
            found = self._by_rule(record, [result])
        except NoRule:
            return True
        jets = [*found, *[self._jets[value] for value in record.inputs]]
        return all(bool(jet.channels.isfinite().all()) for jet in jets)


def agrees_with_jets(tape: Tape) -> bool:
    """Whether the graph that `f` made gives the derivatives that jets would."""
    hazards = [value for value in tape.values() if _is_hazard(value.record)]
    if tape.has_exposed_memory() or any(_miscounts_ties(value.record) for value in tape.values()):
        return False
    if not tape.variable.can_read_numbers():
        return not hazards
    with torch.no_grad():
        return all(_Smoothness(tape, False).is_smooth(value) for value in hazards)


def has_nan(results: Sequence[Tensor]) -> bool:
    """An element that overflows and is then dropped leaves one in reverse, but none in a jet."""
    return any(math.isnan(each.detach().sum()) for each in results)


def replayed(tape: Tape, point: Tensor, y: Tensor) -> Tensor:
    """`y` once more, by the rules. Unlike `f`'s graph, theirs leaves unused branches out."""
    output, evaluation = tape.value_of(y), Evaluation(tape, tape.variable.can_read_numbers())
    with internals.without_autocast():
        jet = None if output is None else evaluation.jet_of(output, input_jet(point, VALUE_ALONE))
    return y if jet is None else jet.channels[0]
