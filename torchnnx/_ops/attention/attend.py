"""Attention, and all its derivatives. csrc/core/attention.h has the shapes that they take."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchnnx._base.dtypes import accumulator
from torchnnx._base.internals import FUSED_RANKS
from torchnnx._core.declare import declare
from torchnnx._core.op import Op
from torchnnx._core.smooth import Derivative, Row, Smooth, scattered
from torchnnx._kernels import backend, composed
from torchnnx._ops.attention import blocks, vendor
from torchnnx._ops.attention.weighting import Weighting


def _result(query: Tensor, value: Tensor) -> Tensor:
    """As in stock, heads that were split off a query's last axis join again without a copy."""
    if query.ndim in FUSED_RANKS and query.shape[-1] == value.shape[-1]:
        return torch.empty_like(query)
    return query.new_empty(*query.shape[:-1], value.shape[-1])


def _fill(
    results: Row,
    point: Sequence[Any],
    seeds: Tensor | None,
    cotangent: Tensor | None,
    directions: Sequence[Row],
    weighting: Weighting,
) -> None:
    query, key, value, _ = point
    if 0 in (query.numel(), key.numel(), value.numel()):
        for result in results:
            if result is not None:
                result.zero_()
        return
    kernels = backend.backend_for(query)
    has_vendor = kernels not in (backend.cpu, composed)
    if has_vendor and not directions and vendor.takes(results, point, weighting):
        return vendor.fill_parts(results, point, cotangent, weighting)

    dtype = accumulator(query.dtype)

    def wide(row: Row) -> list[Any]:
        return [each if each is None or each.dtype is dtype else each.to(dtype) for each in row]

    sums = [
        each if each is None or each.dtype is dtype else torch.empty_like(each, dtype=dtype)
        for each in results
    ]
    operands, along = (wide(point), seeds, wide([cotangent])[0]), [*map(wide, directions)]
    if kernels is backend.cpu and len(along) < 2:
        backend.cpu.attend(sums[0], sums[1:], *operands, along[0] if along else None, *weighting)
    else:
        blocks.fill_parts(sums, *operands, along, weighting)
    for result, own in zip(results, sums, strict=True):
        if result is not None and own is not None and own is not result:
            result.copy_(own)
    return None


def _scores(query: Tensor, key: Tensor) -> int:
    return math.prod(query.shape[:-1]) * key.shape[-2]


class Attend(Smooth[Tensor], name="attend"):
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    seeds: Tensor | None
    weighting: Weighting

    def allocate(self) -> Tensor:
        return _result(self.query, self.value)

    def fill(self, result: Tensor) -> None:
        *point, seeds = self.tensors()
        _fill([result, None, None, None, None], point, seeds, None, [], self.weighting)

    def products(self) -> int:
        return _scores(self.query, self.key) * (self.key.shape[-1] + self.value.shape[-1])

    def derivative_at(self) -> tuple[Any, Row, Any]:
        return AttendDerivative, self.tensors(), self.weighting

    batch = Op.batch_in_front


class AttendDerivative(Derivative, name="attend_derivative"):
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    seeds: Tensor | None
    cotangent: Tensor | None
    directions: Sequence[Tensor]
    weighting: Weighting
    present: Sequence[bool]
    parts: Sequence[bool]

    def allocate(self) -> tuple[Tensor, ...]:
        wants_value, *flags = self.parts
        point: Any = (self.query, self.key, self.value, self.mask)
        gradients = [torch.empty_like(x) for x, flag in zip(point, flags, strict=True) if flag]
        return (_result(self.query, self.value), *gradients) if wants_value else (*gradients,)

    def fill(self, result: tuple[Tensor, ...]) -> None:
        *point, seeds, cotangent, directions = self.tensors()
        results = scattered(result, self.parts)
        _fill(results, point, seeds, cotangent, self.rows(directions), self.weighting)

    def products(self) -> int:
        """As stock counts a backward pass. A direction makes three products of each, at most."""
        keys, values = (1, 1) if self.cotangent is None else (3, 2)
        widths = keys * self.key.shape[-1] + values * self.value.shape[-1]
        return _scores(self.query, self.key) * widths * 3 ** len(self.rows(self.directions))

    batch = Op.batch_in_front


attend = declare(Attend)
attend_derivative = declare(AttendDerivative)
