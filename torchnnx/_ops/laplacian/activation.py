"""An activation of a jet, and its gradient.

Both are single kernels. Their further derivatives are written with the activation op and
arithmetic, which have every order.
"""

from typing import Any

import torch
from torch import Tensor

from torchnnx._activation_table import Formula
from torchnnx._core.batching import mapped_first
from torchnnx._core.declare import declare
from torchnnx._core.kinds import total
from torchnnx._core.op import Gradients, Op
from torchnnx._kernels.backend import backend_for
from torchnnx._ops.activation.pointwise import at
from torchnnx._ops.laplacian.composed import chain, chain_grad, only_summed, parts, summed_product


def after_channels(jet: Tensor, dim: int | None, size: int) -> Tensor:
    """The jet with its mapped axis second."""
    return mapped_first(jet, dim, size).transpose(0, 1)


def _derivatives(jet: Tensor, formula: Formula, orders: range) -> list[Tensor]:
    value = at(jet[:1], formula, dim=0)
    return [value.along((), order) for order in orders]


class _OnJets(Op[Tensor]):
    jet: Tensor

    def allocate(self) -> Tensor:
        return torch.empty_like(self.jet, memory_format=torch.contiguous_format)

    def batch(self, size: int, dims: Any) -> tuple[Any, int]:
        pairs = zip(self.tensors(), dims.tensors(), strict=True)
        return self.over(*[after_channels(jet, dim, size) for jet, dim in pairs]), 1


class JetActivation(_OnJets, name="jet_activation"):
    formula: Formula
    summed: int

    def fill(self, result: Tensor) -> None:
        jet = self.jet.contiguous()
        backend_for(jet).jet_activation(result, jet, *self.formula, self.summed)

    def backward(self, wanted: Any, cotangent: Tensor) -> Gradients:
        return (jet_activation_grad(self.jet, cotangent, self.formula, self.summed),)

    def change(self, direction: Tensor) -> Tensor:
        jet, (t, t_jacobian, t_laplacian) = self.jet, parts(direction)
        f1, f2, f3 = _derivatives(jet, self.formula, range(1, 4))
        cross = 2 * f2 * summed_product(parts(jet).jacobian, t_jacobian, self.summed)
        rest = torch.cat([torch.zeros_like(t), f1 * t_jacobian, f1 * t_laplacian + cross])
        return t * chain(jet, (f1, f2, f3), self.summed) + rest

    def jvp(self, tangent: Any) -> Tensor:
        return self.change(tangent.jet)


class JetActivationGrad(_OnJets, name="jet_activation_grad"):
    cotangent: Tensor
    formula: Formula
    summed: int

    def fill(self, result: Tensor) -> None:
        jet, cotangent = self.jet.contiguous(), self.cotangent.contiguous()
        backend_for(jet).jet_activation_grad(result, jet, cotangent, *self.formula, self.summed)

    def change(self, direction: Tensor) -> Tensor:
        """As the jet moves along `direction`: a product with a Hessian, so its own transpose."""
        jet, cotangent, summed = self.jet, self.cotangent, self.summed
        (t, t_jacobian, _), g_laplacian = parts(direction), cotangent[-1:]
        f2, f3, f4 = _derivatives(jet, self.formula, range(2, 5))
        rest = [
            f2 * (cotangent[1:] * direction[1:]).sum(0, keepdim=True)
            + 2 * f3 * g_laplacian * summed_product(parts(jet).jacobian, t_jacobian, summed),
            2 * f2 * g_laplacian * only_summed(t_jacobian, summed),
            torch.zeros_like(t),
        ]
        return t * chain_grad(jet, cotangent, (f2, f3, f4), summed) + torch.cat(rest)

    def backward(self, wanted: Any, direction: Tensor) -> Gradients:
        forward = JetActivation(self.jet, self.formula, self.summed)
        return (
            self.change(direction) if wanted.jet else None,
            forward.change(direction) if wanted.cotangent else None,
        )

    def jvp(self, tangent: Any) -> Tensor:
        terms = [] if tangent.jet is None else [self.change(tangent.jet)]
        terms += [] if tangent.cotangent is None else [self.over(self.jet, tangent.cotangent)]
        return total(terms)


jet_activation = declare(JetActivation)
jet_activation_grad = declare(JetActivationGrad)
