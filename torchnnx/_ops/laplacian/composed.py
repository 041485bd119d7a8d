"""An activation of a jet, and its gradient, as csrc/core/laplacian.h defines them."""

import torch
from torch import Tensor

from torchnnx._ops.activation.composed import activation
from torchnnx._ops.laplacian.algebra import chain, chain_grad
from torchnnx._ops.taps import widened


def _derivatives(
    jet: Tensor, orders: range, name: str, first: float, second: float
) -> list[Tensor]:
    results = [torch.empty_like(jet[:1]) for _ in orders]
    for result, order in zip(results, orders, strict=True):
        activation(result, jet[:1], None, None, (), name, first, second, 0, order, 0)
    return results


def jet_activation(
    result: Tensor, jet: Tensor, name: str, first: float, second: float, summed: int
) -> None:
    jet = widened(jet)
    result.copy_(chain(jet, _derivatives(jet, range(3), name, first, second), summed))


def jet_activation_grad(
    result: Tensor,
    jet: Tensor,
    cotangent: Tensor,
    name: str,
    first: float,
    second: float,
    summed: int,
) -> None:
    jet = widened(jet)
    derivatives = _derivatives(jet, range(1, 4), name, first, second)
    result.copy_(chain_grad(jet, widened(cotangent), derivatives, summed))
