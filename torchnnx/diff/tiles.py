"""Takes the rows a few at a time, where the jets of all of them would be large.

Nested autograd takes one direction at a time, so its memory is about that of the tape.
"""

import collections
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from torchnnx._core.restated import mapped
from torchnnx._ops.activation.pointwise import Activation
from torchnnx._ops.convolution.activated import ConvAct, ConvActOutput
from torchnnx._ops.convolution.bilinear import Conv, ConvDataGrad
from torchnnx._ops.normalization.normalize import Normalize
from torchnnx.diff.jet import Jet, Rows, require
from torchnnx.diff.positions import numbers_rows
from torchnnx.diff.rules import RULES
from torchnnx.diff.rules.table import Layout, Rule, same_place, spellings
from torchnnx.diff.sparse import Sparse
from torchnnx.diff.tape import Record, Value

_SHARE_OF_TAPE = 1.4  # what the jets of a tile may hold, beside the half of the tape that stays
_SMALL = 16 << 20  # bytes that they may always hold: a smaller tile is mostly Python
_ACCELERATED = 64  # times as many on a GPU, where the same Python goes with more work
FEWEST_CHANNELS = 10
_FEWEST_ROWS = 2  # a jet of one row does not follow its axis
_WITH_WEIGHTS = (Conv, ConvDataGrad, ConvAct, ConvActOutput, Normalize)
_LAYERS = (Conv, ConvAct, ConvActOutput, Activation)
_PRODUCTS = {*spellings("linear matmul mm mv")}

Values: TypeAlias = Mapping[Record, Sequence[Value]]


def _bytes(values: Iterable[Value]) -> int:
    return sum(math.prod(value.shape) * value.dtype.itemsize for value in values)


def _joins(record: Record) -> bool:
    return bool(record.args) and type(record.args[0]) in (list, tuple)


def _computes(record: Record) -> bool:
    rule = RULES.get(record.function)
    return rule is None or _joins(record) or not isinstance(rule.reach, Layout)


def _may_wait(record: Record) -> bool:
    """Whether it may join a chain of layers, whose inner jets are never stored."""
    rule = RULES.get(record.function)
    is_layer = record.function is functional.linear or (rule and rule.declared in _LAYERS)
    return bool(is_layer or (rule and rule.reach is Layout.RESHAPED))


class Budget:
    """Says how many rows a tile may have. It expects dense jets until it has seen them."""

    def __init__(self, sources: Values, results: Values, x: Tensor, channels: int) -> None:
        self._sources, self._results, self._size = sources, results, len(x)
        self._small = _SMALL * (1 if x.is_cpu else _ACCELERATED)
        stored = [[*sources[r], *results[r]] for r in sources if not _may_wait(r)]
        self._channels = dict.fromkeys(itertools.chain(*stored), channels)
        for record, inputs in sources.items():  # an expanded jet takes no memory
            if not _computes(record) and _bytes(results[record]) > _bytes(inputs):
                self._channels.pop(results[record][0], None)

    def note(self, jets: Mapping[Value, Jet | Sparse]) -> None:
        for value in self._channels.keys() & jets.keys():
            jet = jets[value]
            self._channels[value] = len((jet.jet if isinstance(jet, Sparse) else jet).plan)

    def _peak(self) -> int:
        """The most bytes that the jets of all rows would hold at a time."""
        uses = collections.Counter(value for inputs in self._sources.values() for value in inputs)
        live, peak = dict[Value, int](), 0
        for record, inputs in self._sources.items():
            live |= {v: self._channels.get(v, 0) * _bytes([v]) for v in self._results[record]}
            copies = 0
            if record.function in _PRODUCTS:  # of the factors, and the terms of the result
                copies = sum(live.get(v, 0) for v in (*inputs, *2 * [*self._results[record]]))
            peak = max(peak, sum(live.values()) + copies) if _computes(record) else peak
            uses.subtract(inputs)
            live = {value: size for value, size in live.items() if uses[value] > 0}
        return peak

    def is_exceeded(self) -> bool:
        return self._size >= 2 * _FEWEST_ROWS and self._peak() > 1.5 * self._small

    def parts(self) -> Iterator[range]:
        made = (v for record in filter(_computes, self._sources) for v in self._results[record])
        allowed, done = max(_SHARE_OF_TAPE * _bytes(made), self._small, 1), 0
        while left := self._size - done:
            count = math.ceil(self._peak() * left / self._size / allowed)
            rows = left // max(1, min(count, left // _FEWEST_ROWS))
            yield range(done, done := done + rows)


def _reads_results(rule: Rule) -> bool:
    return rule.takes_call or (rule.declared is not None and rule.declared not in _LAYERS)


def release(record: Record) -> None:
    """Lets go of the results of a call that has a rule, unless that may read their numbers."""
    rule = RULES[record.function]
    if not _reads_results(rule) or isinstance(rule.reach, Layout):
        record.results = ()
        record.as_made = [each.new_empty(()).expand(each.shape) for each in record.as_made]


def _cut(tensor: Tensor, rows: Rows, part: range) -> Tensor:
    size, axis, run = rows
    if tensor.shape[axis] == size * run:
        return tensor.narrow(axis, part.start * run, len(part) * run)
    apart = tensor.unflatten(axis, (-1, size, run))
    return apart.narrow(axis - 1, part.start, len(part)).flatten(axis - 2, axis)


def of_jet(whole: Jet | Sparse, part: range) -> Jet | Sparse:
    if isinstance(whole, Sparse):
        return whole._replace(jet=of_jet(whole.jet, part))  # type: ignore[arg-type]
    channels, rows = _cut(whole.before, whole.rows, part), whole.rows._replace(size=len(part))
    return Jet(channels, whole.plan, rows, *whole.pending)


def of_record(
    record: Record, wanted: Sequence[Value], rows: Mapping[Value, Rows], part: range
) -> Record:
    """The same call on these rows. It declines if a constant may have rows on an unknown axis."""
    rule, first = RULES[record.function], record.inputs[0]
    size, leads = rows[first].size, bool(record.args) and record.args[0] is first
    require(not numbers_rows(record, rows[wanted[0]]))
    has_weights = leads and rule.declared in _WITH_WEIGHTS and rows[first].axis == -first.ndim
    is_linear = record.function is functional.linear
    bias = rule.arguments(record.args, record.kwargs).bias if is_linear else None

    def aligned(tensor: Tensor, like: Value, more_axes: int = 0) -> Tensor:
        """The tensor has so many more axes after those of `like`."""
        own = rows[like]._replace(axis=rows[like].axis - more_axes)
        is_there = -tensor.ndim <= own.axis < 0
        has_rows = is_there and tensor.shape[own.axis] == like.shape[rows[like].axis]
        return _cut(tensor, own, part) if has_rows else tensor

    def constant(argument: Tensor) -> Tensor:
        if has_weights:
            return argument
        if rule.reach is same_place or argument is bias:
            return aligned(argument, wanted[0])
        if rule.reach is Layout.MOVED and _joins(record):  # a column may lack its last axis
            return aligned(argument, first, argument.ndim - first.ndim)
        is_weight = leads and record.function in _PRODUCTS and argument.ndim <= 2
        is_ignored = rule.reach in (Layout.RESHAPED, Layout.BROADCAST)
        require(is_weight or is_ignored or all(each % size for each in argument.shape))
        return argument

    args, kwargs = mapped(constant, (record.args, record.kwargs))
    own = {value.index: value for value in wanted}
    whole = record.as_made if _reads_results(rule) else ()
    made = [aligned(each, own.get(i, wanted[0])) for i, each in enumerate(whole)]
    return Record(record.function, args, kwargs, (), made, record.inputs)


def joined(jets: Sequence[Jet]) -> Jet:
    _, axis, run = jets[0].rows
    apart = [jet.channels.unflatten(axis, (-1, jet.rows.size, run)) for jet in jets]
    channels = torch.cat(apart, axis - 1)
    rows = Rows(channels.shape[axis - 1], axis, run)
    return Jet(channels.flatten(axis - 2, axis), jets[0].plan, rows)
