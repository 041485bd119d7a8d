"""The gated linear unit, whose backward joins two halves where autograd would pad each and add."""

from typing import Any

import torch
from torch import Tensor

from torchnnx._core.declare import declare
from torchnnx._core.kinds import Fused
from torchnnx._core.op import Gradients
from torchnnx._ops.activation.formula import Formula
from torchnnx._ops.activation.pointwise import Activation


class Glu(Fused[Tensor], name="glu"):
    x: Tensor
    dim: int

    def _gate(self) -> Activation:
        """gain * sigmoid(gate), with the gain as its one direction."""
        half = self.x.shape[self.dim] // 2
        gain, gate = self.x.narrow(self.dim, 0, half), self.x.narrow(self.dim, half, half)
        return Activation(gate, None, None, gain, None, None, None, Formula("sigmoid"), 1, 0, 0)

    def fits(self, records: bool) -> bool:
        return True

    def decompose(self) -> Tensor:
        gate = self._gate()
        return gate.over(*gate.tensors())

    def allocate(self) -> Tensor:
        return self._gate().allocate()

    def compute(self) -> Tensor:
        return self._gate().compute()

    def backward(self, wanted: Any, cotangent: Tensor) -> Gradients:
        gate: Any = self._gate()
        halves = gate.along((cotangent,)), gate.along((cotangent, gate.m0), 1)
        return (torch.cat(halves, self.dim),)


glu = declare(Glu)
