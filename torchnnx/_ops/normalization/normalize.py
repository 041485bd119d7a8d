"""Every norm and softmax as one op, and all their derivatives as another."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchnnx._base.dtypes import HALVES, accumulator, widened
from torchnnx._base.internals import has_storage, may_be_differentiated
from torchnnx._base.layout import empty
from torchnnx._core.batching import fold, mapped_first
from torchnnx._core.declare import declare, without_residual
from torchnnx._core.gate import spared
from torchnnx._core.kinds import Fused
from torchnnx._core.op import Gradients
from torchnnx._core.smooth import Derivative, Row, Smooth, scattered
from torchnnx._kernels.backend import backend_for
from torchnnx._kernels.composed.normalization import MOMENTS, SOFTMAXES, Sums, fill_parts
from torchnnx._ops.activation.channels import channel_broadcast, channel_sum
from torchnnx._ops.normalization.grouping import Grouping, Stacking
from torchnnx._ops.normalization.slopes import softmax_slope

_ORDERED_SUMS = Sums(channel_sum, channel_broadcast)
_NOT_DIFFERENTIABLE = "torchnnx: a norm has no derivative by its running_mean or running_var"


def _for_kernel(grouping: Grouping, row: Row) -> list[Any]:
    x, weight, bias = row
    return [
        grouping.in_memory_order(x),
        None if weight is None else weight.contiguous(),
        None if bias is None else bias.contiguous(),
    ]


class Normalize(Smooth[tuple[Tensor, Tensor]], name="normalize"):
    """The result, and each group's statistics. All but x have the type that sums are taken in."""

    x: Tensor
    weight: Tensor | None
    bias: Tensor | None
    moments: Tensor | None  # (2, channels): the mean and the variance of the form "fixed"
    grouping: Grouping

    has_residual = keeps = True
    unsaved = ("moments",)

    def allocate(self) -> tuple[Tensor, Tensor]:
        x, grouping = self.x, self.grouping
        y = empty(x, shape := x.shape, grouping.channels_last)
        return y, x.new_empty(*grouping.statistics_shape(shape), dtype=accumulator(x.dtype))

    def fill(self, result: tuple[Tensor, Tensor]) -> None:
        (y, statistics), grouping = result, self.grouping
        if y.numel() == 0:
            statistics.zero_()
            return
        if self.moments is not None:
            statistics[MOMENTS, 0] = self.moments
        results = (grouping.in_memory_order(y), None, None, None)
        point = _for_kernel(grouping, (self.x, self.weight, self.bias))
        options = grouping.layout(y.shape), grouping.form, grouping.eps
        backend_for(y).normalize(results, statistics, point, None, None, *options)

    def goes_through_result(self) -> bool:
        return self.grouping.form in SOFTMAXES

    def derivative_at(self) -> tuple[Any, Row, Any]:
        return NormalizeDerivative, (self.x, self.weight, self.bias, self.kept), self.grouping

    def spares_asking(self, flags: Sequence[bool], cotangent: Tensor) -> bool:
        return has_storage(cotangent)  # one sweep finds them all, but not for a batch of cotangents

    def backward(self, wanted: Any, cotangent: Tensor) -> Gradients:
        if wanted.moments:
            raise RuntimeError(_NOT_DIFFERENTIABLE)
        if self.edge is None or not may_be_differentiated():
            return super().backward(wanted, cotangent)
        y, dtype = self.edge, self.x.dtype
        if dtype in HALVES or not self.node.edge_is_intact:  # rounded, or perhaps changed
            y = y.to(accumulator(dtype), copy=True)
            y.detach().copy_(normalized(widened(self.x.detach()), None, None, None, self.grouping))
        by_x = softmax_slope(y, widened(cotangent), None, self.grouping)
        return by_x.to(dtype), None, None, None

    def jvp(self, tangent: Any) -> Tensor:
        if tangent.moments is not None:
            raise RuntimeError(_NOT_DIFFERENTIABLE)
        if self.grouping.form != "softmax" or not torch.is_grad_enabled():
            return super().jvp(tangent)
        # As in stock, the result times its logarithm's tangent, which is a function of x.
        self.grouping = self.grouping._replace(form="log_softmax")
        return self.edge * super().jvp(tangent)

    def batch(self, size: int, dims: Any) -> tuple[Any, int]:
        as_channels = dims.weight is not None or dims.bias is not None
        stacking = Stacking(self.grouping, mapped_first(self.x, dims.x, size), size, as_channels)
        x, weight, bias = stacking.row(self.tensors()[:3], dims.tensors()[:3])
        moments = None if self.moments is None else fold(self.moments, dims.moments, size, 1)
        y, statistics = normalize(x, weight, bias, moments, stacking.grouping)
        axis = stacking.statistics_axis
        statistics = statistics.unflatten(axis, (size, statistics.shape[axis] // size))
        return (stacking.unstacked(y), statistics.movedim(axis, 0)), 0


class NormalizeDerivative(Derivative, name="normalize_derivative"):
    x: Tensor
    weight: Tensor | None
    bias: Tensor | None
    statistics: Tensor
    cotangent: Tensor | None
    directions: Sequence[Tensor]
    grouping: Grouping
    present: Sequence[bool]
    parts: Sequence[bool]

    def allocate(self) -> tuple[Tensor, ...]:
        models: Any = (self.x, self.x, self.weight, self.bias)
        layouts = (self.grouping.channels_last,) * 2 + (False, False)
        return tuple(
            [
                empty(model, model.shape, channels_last)
                for model, channels_last, flag in zip(models, layouts, self.parts, strict=True)
                if flag
            ]
        )

    def fill(self, result: tuple[Tensor, ...]) -> None:
        x, grouping = self.x, self.grouping
        if x.numel() == 0:
            for part in result:
                part.zero_()
            return
        value, *gradients = scattered(result, self.parts)
        results = [grouping.in_memory_order(value), *_for_kernel(grouping, gradients)]
        point = _for_kernel(grouping, (x, self.weight, self.bias))
        operands = self.statistics.contiguous(), point, grouping.in_memory_order(self.cotangent)
        rows = self.rows(self.directions) if self.present else ()
        directions = [_for_kernel(grouping, row) for row in rows]
        options = grouping.layout(x.shape), grouping.form, grouping.eps
        if len(directions) > 1:
            fill_parts(results, *operands, directions, options, _ORDERED_SUMS)
        elif directions or self.cotangent is not None:
            direction = directions[0] if directions else None
            backend_for(x).normalize(results, *operands, direction, *options)
        else:
            raise ValueError("torchnnx: a derivative needs a cotangent or a direction")

    def batch(self, size: int, dims: Any) -> tuple[Any, int]:
        rows = [self.tensors()[:3], *self.rows(self.directions)]
        row_dims = [dims.tensors()[:3], *self.rows(dims.directions)]
        as_channels = True in self.parts[2:] or any(
            dim is not None for _, *parameters in row_dims for dim in parameters
        )
        stacking = Stacking(self.grouping, mapped_first(self.x, dims.x, size), size, as_channels)
        point, *directions = map(stacking.row, rows, row_dims)
        found = normalize_derivative(
            point[0],
            point[1],
            point[2],
            fold(self.statistics, dims.statistics, size, stacking.statistics_axis),
            stacking.data(self.cotangent, dims.cotangent),
            [each for row in directions for each in row if each is not None],
            stacking.grouping,
            self.present,
            self.parts,
        )
        data, channels = sum(self.parts[:2]), self.grouping
        shape = (size, *stacking.shape[1:][channels.start : channels.end])
        parameters = [each.view(shape) for each in found[data:]]
        return (*map(stacking.unstacked, found[:data]), *parameters), 0


class SoftmaxSparingInput(Fused[Tensor], name="softmax_sparing_input"):
    """Keeps only its result, as stock does. But for a half type, that holds all that x does."""

    x: Tensor
    grouping: Grouping

    keeps = True
    unsaved = ("x",)

    def fits(self, records: bool) -> bool:
        return self.x.dtype not in HALVES

    def decompose(self) -> Tensor:
        return normalized(spared(self.x), None, None, None, self.grouping)

    def allocate(self) -> Tensor:
        return self.x.new_empty(self.x.shape)

    def compute(self) -> Tensor:
        return Normalize(self.x, None, None, None, self.grouping).compute_value()

    def backward(self, wanted: Any, cotangent: Tensor) -> Gradients:
        return (softmax_slope(self.kept, cotangent, None, self.grouping),)


softmax_sparing_input = declare(SoftmaxSparingInput)
normalize = declare(Normalize)
normalized = without_residual(Normalize)
normalize_derivative = declare(NormalizeDerivative)
