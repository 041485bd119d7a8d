"""The product rule on channels, for the rules of elementwise, bilinear and matrix products."""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from torchnnx._base import internals
from torchnnx._ops.jet.elementwise import jet_product
from torchnnx._ops.jet.plan import Plan
from torchnnx.diff.jet import picked

Multiply: TypeAlias = Callable[[Tensor, Tensor], Tensor]


def elementwise_product(a: Tensor, b: Tensor, plan: Plan) -> Tensor:
    """Of channels of one shape. The kernel is real, so it gets complex ones part by part."""
    a, b = (a, b) if a.is_complex() else (b, a)
    if not a.is_complex():
        return jet_product(b, a, plan.text, False)
    parts = [a.real.contiguous(), a.imag.contiguous()]

    def times(factor: Tensor) -> list[Tensor]:
        return [jet_product(part, factor, plan.text, False) for part in parts]

    if not b.is_complex():
        return torch.complex(*times(b.contiguous()))
    by_real, by_imaginary = times(b.real.contiguous()), times(b.imag.contiguous())
    return torch.complex(by_real[0] - by_imaginary[1], by_real[1] + by_imaginary[0])


def product_rule(multiply: Multiply, a: Tensor, b: Tensor, plan: Plan) -> Tensor:
    """The channels of a bilinear function, which must broadcast over the channel axis."""
    value, rest = multiply(a[:1], b).split_with_sizes([1, len(plan) - 1])
    total = torch.cat([value, rest + multiply(a[1:], b[:1])])
    return add_cross_terms(total, lambda x, y: multiply(x, y).sum(0), a, b, plan)


def add_cross_terms(total: Tensor, summed: Multiply, a: Tensor, b: Tensor, plan: Plan) -> Tensor:
    """Adds, in place, the terms of Leibniz's rule in which neither factor is a value.

    `summed` multiplies channels pair by pair, and adds the products up.
    """
    sums: list[Tensor] = []
    for every_term in plan.leibniz:
        if terms := [term for term in every_term if term[0] and term[1]]:
            left, right, weights = zip(*terms, strict=True)
            factors, weight = picked(a, left), weights[0]
            if len(set(weights)) > 1:
                factors, weight = torch.stack([*map(torch.mul, factors, weights)]), 1
            sums.append(summed(factors, picked(b, right)) * weight)
        elif sums:
            sums.append(torch.zeros_like(sums[0]))
    if sums:
        total[-len(sums) :].add_(torch.stack(sums))
    return total


def matrix_product(a: Tensor, b: Tensor, plan: Plan, is_transposed: bool) -> Tensor:
    """Of (channels, *batch, i, k) and (channels, *batch, k, j), which `is_transposed` in memory.

    Small matrices multiply slowly. So the channels join one of their axes, in a single copy of
    each factor that keeps its innermost axis.
    """
    (count, *batch, i, _), j, size = a.shape, b.shape[-1], a.shape[1:-2].numel()

    def laid_out(factor: Tensor) -> Tensor:
        return factor.movedim(0, -2).contiguous().view(size, factor.shape[-2], count, -1)

    def summed(x: Tensor, y: Tensor) -> Tensor:
        y = y.permute(1, 3, 0, 2).flatten(2).mT if is_transposed else y.movedim(0, 1).flatten(1, 2)
        return x.movedim(0, 2).flatten(2) @ y

    left, right = laid_out(a), laid_out(b.mT if is_transposed else b)
    if is_transposed:
        by_b = (left[:, :, 0] @ right.flatten(1, 2).mT).view(size, i, j, count)
        by_a = (right[:, :, 0] @ left.flatten(1, 2).mT).view(size, j, i, count).transpose(1, 2)
        total = (by_b + by_a).reshape(-1, count).t().contiguous().view(count, size, i, j)
        right = right.permute(2, 0, 3, 1)
    else:
        total = (left[:, :, 0] @ right.flatten(2)).view(size, i * count, j)
        if internals.transforms_active():  # vmap has no rule for the one in place
            total = total.baddbmm(left.flatten(1, 2), right[:, :, 0])
        else:
            total.baddbmm_(left.flatten(1, 2), right[:, :, 0])
        total, right = total.view(size, i, count, j).movedim(2, 0), right.movedim(2, 0)
    total[0] = left[:, :, 0] @ right[0]  # which both terms have
    return add_cross_terms(total, summed, left.movedim(2, 0), right, plan).view(count, *batch, i, j)
