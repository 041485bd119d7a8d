"""Calls that keep the rows apart, but treat each by its number, as `y[0] = 0` does.

A tile numbers its rows from zero, and a pattern describes one row for all. So neither takes these.
"""

from typing import Any

import torch
from torch import Tensor

from torchnnx._ops.attention.attend import Attend
from torchnnx.diff.jet import Rows
from torchnnx.diff.rules import RULES
from torchnnx.diff.rules.table import spellings, with_in_place
from torchnnx.diff.tape import Record

# Each reads the positions on so many of its result's last axes.
_BY_POSITION = {
    **dict.fromkeys(with_in_place("triu tril"), 2),
    **dict.fromkeys(spellings("diagonal"), 1),
}


def numbers_rows(record: Record, rows: Rows) -> bool:
    """`rows` are those of its result."""
    rule = RULES[record.function]
    if rows.size == 1:
        return False
    if record.function is Tensor.__setitem__:
        return not _covers(record.args[1], record.as_made[0], rows.axis)
    if rule.declared is Attend:
        op = rule.arguments(record.args, record.kwargs)
        if rows.axis == -3:  # heads, which may share their keys in groups
            heads = {each.shape[-3] for each in (op.query, op.key, op.value) if each.ndim > 2}
            return len(heads - {1}) > 1
        return rows.axis == -2 and bool(op.weighting.is_causal or op.weighting.dropout)
    return -rows.axis <= _BY_POSITION.get(record.function, 0)


def _covers(index: Any, target: Tensor, axis: int) -> bool:
    """Whether the index takes all of this axis: then what it selects grows with the axis."""
    shape, size = [*target.shape], target.shape[axis]

    def selected(length: int) -> int:
        shape[axis] = length
        return target.new_zeros((), dtype=torch.bool).expand(shape)[index].numel()

    try:
        return selected(size) * (size + 1) == selected(size + 1) * size
    except IndexError:  # a mask has that axis
        return False
