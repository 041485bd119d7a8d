"""The op that turns a jet into an ordinary tensor."""

import math
from typing import Any

import torch
from torch import Tensor

from torchnnx._core.declare import declare
from torchnnx._core.op import Gradients, Op
from torchnnx._ops.laplacian.activation import after_channels
from torchnnx._ops.laplacian.composed import only_summed, summed_product


class Taylor(Op[Tensor], name="taylor"):
    """value + jacobian . offset + laplacian |offset|^2 / (2 summed), at an `offset` of zeros.

    That is the jet's value, but as a function of the offset it also has the jet's gradient and
    Laplacian, and those two decide the gradient and Laplacian of anything computed from it.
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
            square = summed_product(offset, offset, summed) / (2 * summed)
            terms = torch.cat([torch.ones_like(square), offset, square])
            by_jet = (terms[:, None, :, None] * cotangent).reshape(jet.shape)
        if wanted.offset:
            weights = (jet[1:].reshape(len(jet) - 1, *by_row) * cotangent).sum((1, 3))
            by_offset = (weights[:-1] + weights[-1] * only_summed(offset, summed) / summed).t()
        return by_jet, by_offset

    def jvp(self, tangent: Any) -> Tensor:
        if tangent.jet is None:  # the offset is private to one reverse-mode level: it never moves
            return torch.zeros_like(self.jet[0])
        return self.over(tangent.jet, self.offset)

    def batch(self, size: int, dims: Any) -> tuple[Any, int]:
        return self.over(after_channels(self.jet, dims.jet, size), self.offset), 0


taylor = declare(Taylor)
