"""A tensor together with its Jacobian and Laplacian."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchnnx._core.internals import PLAIN_TYPES
from torchnnx._ops.laplacian.composed import parts


class NoRule(Exception):
    """A rule does not cover the arguments that it was given."""


# Arguments that a rule does not expect end in one of these. If they are wrong, the op will say so.
DECLINED = (NoRule, AttributeError, IndexError, RuntimeError, TypeError, ValueError)


def require(condition: bool) -> None:
    if not condition:
        raise NoRule


@dataclasses.dataclass(slots=True, eq=False)
class Jet:
    """Axes are counted from the end, so that one number names the same axis in `channels`, in the
    value, and in whatever the value broadcasts to.
    """

    # (d + 2, *shape): the value, its derivative by each of the d input coordinates, its Laplacian.
    channels: Tensor
    # The Laplacian sums over this many coordinates, which come first.
    summed: int
    # The batch's `rows` lie along `axis`, each an equal run of it.
    rows: int
    axis: int

    @property
    def shape(self) -> torch.Size:
        return self.channels.shape[1:]

    @property
    def ndim(self) -> int:
        return self.channels.ndim - 1

    def holding(self, channels: Tensor, axis: int | None = None) -> "Jet":
        return Jet(channels, self.summed, self.rows, self.axis if axis is None else axis)

    def require_rows_apart(self, condition: bool) -> None:
        """Forward and reverse mode sum different terms once rows mix, so nothing may mix them."""
        require(condition or self.rows == 1)

    def other_axis(self, dim: int) -> int:
        """`dim` counted from the end, if an op may work along it."""
        require(-self.ndim <= dim < self.ndim)
        axis = dim % self.ndim - self.ndim
        self.require_rows_apart(axis != self.axis)
        return axis


def input_jet(x: Tensor, order: list[int] | None, summed: int) -> Jet:
    """`order` lists a row's coordinates, the `summed` ones first; None keeps their order."""
    count = math.prod(x.shape[1:])
    directions = torch.zeros(count + 1, x.shape[0], count, dtype=x.dtype, device=x.device)
    directions.diagonal(0, 0, 2).fill_(1)
    if order is not None:
        directions = directions[[*order, count]]
    directions = directions.view(count + 1, *x.shape)
    return Jet(torch.cat([x[None], directions]), summed, x.shape[0], -x.ndim)


def is_ordinary(tensor: Tensor) -> bool:
    """Whether the rules can take this constant."""
    return (
        type(tensor) in PLAIN_TYPES and tensor.layout is torch.strided and not tensor.is_complex()
    )


def rank_of(operand: Any) -> int:
    if isinstance(operand, (Jet, Tensor)):
        return operand.ndim
    require(isinstance(operand, numbers.Real))
    return 0


def leader(operands: Sequence[Any]) -> Jet:
    """The first jet among operands that broadcast, whose rows must line up."""
    first, *others = [operand for operand in operands if isinstance(operand, Jet)]
    first.require_rows_apart(all(other.axis == first.axis for other in others))
    return first


def with_rank(channels: Tensor, rank: int) -> Tensor:
    """Channels of a value with `rank` axes, so that broadcasting leaves the channel axis alone."""
    missing = rank + 1 - channels.ndim
    return channels[(slice(None), *[None] * missing)] if missing else channels


def channels_of(operand: Any, like: Jet, rank: int) -> Tensor:
    """The channels of a jet, or of a constant: its value, then zeros."""
    if isinstance(operand, Jet):
        return with_rank(operand.channels, rank)
    value = operand if isinstance(operand, Tensor) else like.channels.new_full((), operand)
    if value.ndim == 0:  # a scalar has no say in the dtype
        value = value.to(like.channels)
    zeros = value.new_zeros(()).expand(len(like.channels) - 1, *value.shape)
    return with_rank(torch.cat([value[None], zeros]), rank)


def product_rule(
    multiply: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor, summed: int
) -> Tensor:
    """The channels of a bilinear function, which must broadcast over the channel axis."""
    (a_value, a_jacobian, a_laplacian), (b_value, b_jacobian, b_laplacian) = parts(a), parts(b)
    cross = multiply(a_jacobian[:summed], b_jacobian[:summed]).sum(0, keepdim=True)
    return torch.cat(
        [
            multiply(a_value, b_value),
            multiply(a_value, b_jacobian) + multiply(a_jacobian, b_value),
            multiply(a_value, b_laplacian) + multiply(a_laplacian, b_value) + 2 * cross,
        ]
    )
