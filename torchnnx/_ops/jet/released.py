"""Ops that nothing here calls, but that exported programs may name.

Their jets hold a value, its derivatives by d coordinates, and its Laplacian over `summed` of them.
"""

import math
from typing import Any

import torch
from torch import Tensor

from torchnnx._activation_table import Formula
from torchnnx._core.declare import declare
from torchnnx._core.kinds import Fused
from torchnnx._core.op import Gradients, Op
from torchnnx._ops.jet.elementwise import after_channels, jet_function, jet_function_grad
from torchnnx._ops.jet.plan import laplacian_plan


class _Renamed(Fused[Tensor]):
    jet: Tensor

    def fits(self, records: bool) -> bool:
        return False

    def allocate(self) -> Tensor:
        return torch.empty_like(self.jet, memory_format=torch.contiguous_format)

    def compute(self) -> Tensor:
        return self.decompose()

    def plan(self, summed: int) -> str:
        if self.jet.ndim == 0 or not 0 <= summed <= len(self.jet) - 2:
            raise ValueError(f"{self.name}: a jet of shape {self.jet.shape} cannot sum {summed}")
        return laplacian_plan(len(self.jet) - 2, tuple(range(summed))).text


class JetActivation(_Renamed, name="jet_activation"):
    formula: Formula
    summed: int

    def decompose(self) -> Tensor:
        return jet_function(self.jet, None, self.formula, 0, self.plan(self.summed))


class JetActivationGrad(_Renamed, name="jet_activation_grad"):
    cotangent: Tensor
    formula: Formula
    summed: int

    def decompose(self) -> Tensor:
        plan = self.plan(self.summed)
        return jet_function_grad(self.jet, None, self.cotangent, self.formula, 0, plan)[0]


class Taylor(Op[Tensor], name="taylor"):
    """value + jacobian . offset + laplacian |offset|^2 / (2 summed), at an `offset` of zeros.

    `offset` is (B, d), and the B rows lie along the value's `axis`, counted from the end.
    """

    jet: Tensor
    offset: Tensor
    axis: int
    summed: int

    def allocate(self) -> Tensor:
        return torch.empty_like(self.jet[0])

    def fill(self, result: Tensor) -> None:
        result.copy_(self.jet[0])

    def backward(self, wanted: Any, cotangent: Tensor) -> Gradients:
        jet, summed, by_jet, by_offset = self.jet, self.summed, None, None
        by_row = (math.prod(jet.shape[1:][: self.axis]), len(self.offset), -1)
        cotangent, offset = cotangent.reshape(by_row), self.offset.t().to(jet.dtype)
        if wanted.jet:
            square = offset[:summed].square().sum(0, keepdim=True) / (2 * summed)
            terms = torch.cat([torch.ones_like(square), offset, square])
            by_jet = (terms[:, None, :, None] * cotangent).reshape(jet.shape)
        if wanted.offset:
            weights = (jet[1:].reshape(len(jet) - 1, *by_row) * cotangent).sum((1, 3))
            in_sum = torch.cat([offset[:summed], torch.zeros_like(offset[summed:])])
            by_offset = (weights[:-1] + weights[-1] * in_sum / summed).t()
        return by_jet, by_offset

    def jvp(self, tangent: Any) -> Tensor:
        if tangent.jet is None:  # the offset is private to one reverse-mode level: it never moves
            return torch.zeros_like(self.jet[0])
        return self.over(tangent.jet, self.offset)

    def batch(self, size: int, dims: Any) -> tuple[Any, int]:
        return self.over(after_channels(self.jet, dims.jet, size), self.offset), 0


declare(JetActivation)
declare(JetActivationGrad)
declare(Taylor)
