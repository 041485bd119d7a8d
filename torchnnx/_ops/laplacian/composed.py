"""The chain rule on jets, as csrc/core/laplacian.h defines it, in torch's ops."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchnnx._ops.activation.composed import activation
from torchnnx._ops.taps import widened


class Parts(NamedTuple):
    """Each keeps its channel axis."""

    value: Tensor
    jacobian: Tensor
    laplacian: Tensor


def parts(jet: Tensor) -> Parts:
    return Parts(*jet.split_with_sizes([1, jet.shape[0] - 2, 1]))


def summed_product(a: Tensor, b: Tensor, summed: int) -> Tensor:
    """The inner product of two Jacobians, over the coordinates that the Laplacian sums."""
    return (a[:summed] * b[:summed]).sum(0, keepdim=True)


def only_summed(jacobian: Tensor, summed: int) -> Tensor:
    return torch.cat([jacobian[:summed], torch.zeros_like(jacobian[summed:])])


def chain(jet: Tensor, derivatives: Sequence[Tensor], summed: int) -> Tensor:
    """The jet of f, from f, f' and f'' at the value."""
    (_, jacobian, laplacian), (f0, f1, f2) = parts(jet), derivatives
    squares = summed_product(jacobian, jacobian, summed)
    return torch.cat([f0, f1 * jacobian, f1 * laplacian + f2 * squares])


def chain_grad(
    jet: Tensor, cotangent: Tensor, derivatives: Sequence[Tensor], summed: int
) -> Tensor:
    """The gradient of `chain`, from f', f'' and f''' at the value."""
    jacobian, (g, g_jacobian, g_laplacian) = parts(jet).jacobian, parts(cotangent)
    f1, f2, f3 = derivatives
    products = (cotangent[1:] * jet[1:]).sum(0, keepdim=True)
    return torch.cat(
        [
            f1 * g + f2 * products + f3 * g_laplacian * summed_product(jacobian, jacobian, summed),
            f1 * g_jacobian + 2 * f2 * g_laplacian * only_summed(jacobian, summed),
            f1 * g_laplacian,
        ]
    )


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
