"""A tensor together with some of its derivatives."""

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from torchnnx._base.activation_table import Formula
from torchnnx._base.internals import PLAIN_TYPES
from torchnnx._ops.jet.plan import Plan
from torchnnx._ops.jet.stack import Formulas, jet_stack

MISFIT = "its rule does not take these arguments"
MIXES_ROWS = "it may mix the rows of the batch"


class NoRule(Exception):
    """A rule does not cover the arguments that it was given. The text says why."""


def require(condition: bool, reason: str = MISFIT) -> None:
    if not condition:
        raise NoRule(reason)


class Rows(NamedTuple):
    """Element i along `axis` belongs to row `i // run % size` of the batch.

    Axes are counted from the end, so that one number names the same axis in a jet's channels, in
    its value, and in whatever the value broadcasts to.
    """

    size: int
    axis: int
    run: int = 1


_ONE_ROW = Rows(1, -1)  # which owns every element, and outlives the axis that it came on


class Layer(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    formula: Formula  # of the activation after it, which has no name if there is none


class Jet:
    """Dense layers wait in `pending` until the channels are read, and then run as one kernel."""

    __slots__ = ("before", "pending", "plan", "rows")

    def __init__(self, channels: Tensor, plan: Plan, rows: Rows, *pending: Layer) -> None:
        self.before, self.plan, self.pending = channels, plan, pending
        self.rows = _ONE_ROW if rows.size == 1 else rows

    def settle(self) -> None:
        if self.pending:
            before = self.before
            parameters = [each for layer in self.pending for each in layer[:2]]
            formulas = Formulas(*zip(*[layer.formula for layer in self.pending], strict=True))
            points = before.flatten(1, -2) if before.ndim > 2 else before[:, None]
            after = jet_stack(points, parameters, formulas, self.plan.text)
            self.before = after if before.ndim == 3 else after.reshape(len(after), *self.shape)
            self.pending = ()

    @property
    def channels(self) -> Tensor:
        """(len(plan), *shape): the value, then the plan's other channels."""
        self.settle()
        return self.before

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.before.shape[1:]
        return (*shape[:-1], len(self.pending[-1].weight)) if self.pending else shape

    @property
    def ndim(self) -> int:
        return self.before.ndim - 1

    def holding(self, channels: Tensor, axis: int | None = None) -> "Jet":
        return Jet(
            channels, self.plan, self.rows if axis is None else self.rows._replace(axis=axis)
        )

    def to(self, dtype: torch.dtype | None) -> "Jet":
        return self if dtype in (None, self.before.dtype) else self.holding(self.channels.to(dtype))

    def then(self, layer: Layer) -> "Jet":
        return Jet(self.before, self.plan, self.rows, *self.pending, layer)

    def open_layer(self) -> Layer | None:
        """The last pending layer, unless it has an activation."""
        return self.pending[-1] if self.pending and not self.pending[-1].formula.name else None

    def with_last(self, layer: Layer) -> "Jet":
        return Jet(self.before, self.plan, self.rows, *self.pending[:-1], layer)

    def require_rows_apart(self, condition: bool) -> None:
        """Forward and reverse mode sum different terms once rows mix, so nothing may mix them."""
        require(condition or self.rows.size == 1, MIXES_ROWS)

    def other_axis(self, dim: Any) -> int:
        """`dim` counted from the end, if an op may work along it."""
        require(isinstance(dim, int) and self.ndim > 0)
        axis: int = dim % self.ndim - self.ndim
        self.require_rows_apart(axis != self.rows.axis)
        return axis

    def other_axes(self, dims: Any) -> list[int]:
        """No `dims` stand for all."""
        given = dims if isinstance(dims, Sequence) else [] if dims is None else [dims]
        return [self.other_axis(dim) for dim in given or range(self.ndim)]


Operand: TypeAlias = Jet | Tensor | float


def input_jet(x: Tensor, plan: Plan) -> Jet:
    seeds = torch.zeros(len(plan) - 1, x.shape[1:].numel(), dtype=x.dtype, device=x.device)
    if plan.first_order == [(i + 1, i, 1) for i in range(seeds.shape[1])]:
        seeds.diagonal().fill_(1)
    else:
        for channel, coordinate, weight in plan.first_order:
            seeds[channel - 1, coordinate].fill_(weight)  # assigning would copy from the host
    seeds = seeds.view(len(seeds), 1, *x.shape[1:]).expand(-1, *x.shape)
    return Jet(torch.cat([x[None], seeds]), plan, Rows(len(x), -x.ndim))


def is_ordinary(tensor: Tensor) -> bool:
    """Whether the rules can take this tensor."""
    return type(tensor) in PLAIN_TYPES and tensor.layout is torch.strided


def is_complex(operand: Any) -> bool:
    operand = operand.before if isinstance(operand, Jet) else operand
    return operand.is_complex() if isinstance(operand, Tensor) else isinstance(operand, complex)


def rank_of(operand: Any) -> int:
    if isinstance(operand, (Jet, Tensor)):
        return operand.ndim
    require(isinstance(operand, numbers.Complex))
    return 0


def value_of(operand: Any) -> Any:
    return operand.channels[0] if isinstance(operand, Jet) else operand


def fixed(operand: Any) -> Any:
    """The value, as a constant."""
    return operand.channels.detach()[0] if isinstance(operand, Jet) else operand


def leader(operands: Sequence[Any]) -> Jet:
    """The first jet among operands that broadcast, whose rows must line up."""
    first, *others = [operand for operand in operands if isinstance(operand, Jet)]
    first.require_rows_apart(all(other.rows == first.rows for other in others))
    return first


def with_rank(channels: Tensor, rank: int) -> Tensor:
    """Channels of a value with `rank` axes, so that broadcasting leaves the channel axis alone."""
    missing = rank + 1 - channels.ndim
    return channels[(slice(None), *[None] * missing)] if missing > 0 else channels


def channels_of(operand: Any, like: Jet, rank: int = 0) -> Tensor:
    """The channels of a jet, or of a constant: its value, then zeros."""
    if isinstance(operand, Jet):
        return with_rank(operand.channels, rank)
    model = like.before
    value = operand.to(model) if isinstance(operand, Tensor) else model.new_full((), operand)
    zeros = value.new_zeros(()).expand(len(model) - 1, *value.shape)
    return with_rank(torch.cat([value[None], zeros]), rank)


def picked(channels: Tensor, indices: Sequence[int]) -> Tensor:
    """Unlike a gather's, this gradient is summed in a fixed order on every device."""
    if [*indices] == [*range(indices[0], indices[-1] + 1)]:
        return channels[indices[0] : indices[-1] + 1]
    each = channels.unbind()
    return torch.stack([each[i] for i in indices])
