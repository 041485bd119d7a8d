"""The pullback of a softmax as a function of its result y, as in stock's graph."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchnnx._core.declare import declare
from torchnnx._core.smooth import Derivative, Row, Smooth, scattered
from torchnnx._kernels import composed
from torchnnx._kernels.backend import backend_for
from torchnnx._kernels.composed.by_autograd import fill_by_autograd
from torchnnx._ops.activation.channels import channel_broadcast, channel_sum
from torchnnx._ops.normalization.grouping import Grouping


def _formula(grouping: Grouping, y: Tensor, g: Tensor, _: None) -> Tensor:
    def summed(values: Tensor) -> Tensor:
        moved = torch.atleast_1d(values).movedim(grouping.start, -1)
        rows = moved.reshape(-1, moved.shape[-1])
        sums = channel_broadcast(channel_sum(rows, 0), rows.shape, 0)
        return sums.view(moved.shape).movedim(-1, grouping.start).reshape(values.shape)

    return y * (g - summed(y * g)) if grouping.form == "softmax" else g - y.exp() * summed(g)


def _fill(
    results: Sequence[Any],
    point: Sequence[Tensor],
    cotangent: Tensor | None,
    directions: Sequence[Row],
    grouping: Grouping,
) -> None:
    """The parts of a `Derivative`. With no cotangent or direction, the first is the pullback."""
    (value, by_y, by_g), (y, g) = results, point
    kernels, form = backend_for(y), grouping.form + "_slope"

    def run(by_g: Any, by_y: Any, g: Any, direction: Any = None, form: str = form) -> Tensor:
        along = None if direction is None else (direction.contiguous(), None, None)
        operands = None, (y.contiguous(), None, None), g.contiguous(), along
        kernels.normalize((by_g, by_y, None, None), *operands, grouping.layout(y.shape), form, 0.0)
        return by_y

    if y.numel() == 0:
        return
    if kernels.normalize is composed.normalize or len(directions) + (cotangent is not None) > 1:
        formula = functools.partial(_formula, grouping)
        fill_by_autograd(results, formula, point, None, cotangent, directions)
    elif cotangent is not None:
        run(by_g, by_y, g, cotangent)
    elif directions and directions[0][0] is not None:
        moved_y, moved_g = directions[0]
        run(None, value, g, moved_y, form + "_moved" * (grouping.form == "softmax"))
        if moved_g is not None:
            value += run(None, torch.empty_like(value), moved_g)
    else:
        run(None, value, directions[0][1] if directions else g)


class SoftmaxSlope(Smooth[Tensor], name="softmax_slope"):
    y: Tensor
    g: Tensor
    constant: Tensor | None  # there is none
    grouping: Grouping

    def allocate(self) -> Tensor:
        return self.y.new_empty(self.y.shape)

    def fill(self, result: Tensor) -> None:
        _fill((result, None, None), (self.y, self.g), None, (), self.grouping)

    def derivative_at(self) -> tuple[Any, Row, Any]:
        return SoftmaxSlopeDerivative, self.tensors(), self.grouping

    def batch(self, size: int, dims: Any) -> tuple[Any, int]:
        return replace(self, grouping=self.grouping.mapped()).batch_in_front(size, dims)


class SoftmaxSlopeDerivative(Derivative, name="softmax_slope_derivative"):
    y: Tensor
    g: Tensor
    constant: Tensor | None
    cotangent: Tensor | None
    directions: Sequence[Tensor]
    grouping: Grouping
    present: Sequence[bool]
    parts: Sequence[bool]

    def allocate(self) -> tuple[Tensor, ...]:
        return tuple([self.y.new_empty(self.y.shape) for flag in self.parts if flag])

    def fill(self, result: tuple[Tensor, ...]) -> None:
        results, directions = scattered(result, self.parts), self.rows(self.directions)
        _fill(results, (self.y, self.g), self.cotangent, directions, self.grouping)

    def batch(self, size: int, dims: Any) -> tuple[Any, int]:
        return replace(self, grouping=self.grouping.mapped()).batch_in_front(size, dims)


softmax_slope = declare(SoftmaxSlope)
declare(SoftmaxSlopeDerivative)
