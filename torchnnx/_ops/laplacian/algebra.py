"""The chain rule on jets, in torch's ops."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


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
