"""Inverses and determinants, of a matrix A + d with d the jet less its value.

With M = A⁻¹ d, whose powers end at the plan's order, the inverse is Σ (-M)ʳ A⁻¹, and the
logarithm of the determinant grows by Σ -tr (-M)ʳ / r.
"""

import cmath
import functools
import itertools
from typing import Any

import torch
from torch import Tensor

from torchnnx._base import internals
from torchnnx.diff.jet import (
    Jet,
    Operand,
    channels_of,
    fixed,
    is_complex,
    leader,
    require,
    value_of,
)
from torchnnx.diff.rules.arithmetic import add, either, multiply, scaled
from torchnnx.diff.rules.functions import exp
from torchnnx.diff.rules.leibniz import add_cross_terms
from torchnnx.diff.rules.products import matmul, unsqueezed
from torchnnx.diff.rules.table import Call, holomorphic

_LARGEST_EXPANDED = 4  # up to this size, a determinant is a polynomial that holds where it is 0
_on_matrices = functools.partial(holomorphic, reach=lambda _: (-2, -1))


def _relative_change(matrix: Jet) -> tuple[Tensor, Jet]:
    """A⁻¹ and -M."""
    matrix.other_axes((-2, -1))
    inverse = torch.linalg.inv_ex(value_of(matrix)).inverse
    change = torch.einsum("...ik,c...kj->c...ij", -inverse, matrix.channels[1:])
    return inverse, matrix.holding(torch.cat([torch.zeros_like(inverse)[None], change]))


@_on_matrices("inv inverse")
def _inverse(input: Jet) -> Jet:
    inverse, change = _relative_change(input)
    total: Any = inverse
    for _ in range(input.plan.order):
        total = add(matmul(change, total), inverse)
    return total if isinstance(total, Jet) else input.holding(inverse[None])


@holomorphic(torch.linalg.solve)
def _solve(call: Call, A: Operand, B: Operand, *, left: bool = True) -> Jet:
    a: Any = A
    b: Any = B
    inverse = either(_inverse, torch.linalg.inv, a)
    if call.results[0].ndim >= a.ndim:  # the shapes of a tile could make a matrix look like vectors
        return matmul(inverse, b) if left else matmul(b, inverse)
    if isinstance(b, Jet):
        b.other_axis(-1)
    product = multiply(inverse, unsqueezed(b, -2))
    return product.holding(product.channels.sum(-1), product.rows.axis + 1)


def _scalar(matrix: Jet, channels: Tensor) -> Jet:
    return matrix.holding(channels, matrix.rows.axis + 2)


def _trace(divisor: int, a: Tensor, transposed_b: Tensor) -> Tensor:
    return (a * transposed_b).sum(0).sum((-2, -1)) / divisor


def _growth_of_logarithm(matrix: Jet) -> Jet:
    _, change = _relative_change(matrix)
    total, power = change.channels.diagonal(0, -2, -1).sum(-1), change
    for r in range(2, matrix.plan.order + 1):
        factors = (power.channels, change.channels.mT, matrix.plan)  # whose values are zero
        total = add_cross_terms(total, functools.partial(_trace, r), *factors)
        power = matmul(power, change) if r < matrix.plan.order else power
    return _scalar(matrix, -total)


@_on_matrices("slogdet")
def _slogdet(call: Call, input: Jet) -> tuple[Jet, Jet]:
    (sign, logarithm), growth = torch.linalg.slogdet(value_of(input)), _growth_of_logarithm(input)
    if not is_complex(input):
        return _scalar(input, channels_of(call.results[0], input)), add(growth, logarithm)
    phase = exp(growth.holding(growth.channels.imag * 1j))
    return scaled(phase, sign), add(growth.holding(growth.channels.real), logarithm)


@_on_matrices("logdet")
def _logdet(input: Jet) -> Jet:
    return add(_growth_of_logarithm(input), value_of(input).logdet())


def _regular_det(matrix: Jet) -> Jet:
    return scaled(exp(_growth_of_logarithm(matrix)), value_of(matrix).det())


def _lift(matrix: Jet) -> tuple[Tensor, int]:
    """A constant that lifts the singular values whose inverses would cancel, and its rank.

    The rank is the largest in the batch, or the matrices' size where no number can be read.
    """
    sizes = matrix.channels.detach().abs().amax(0).nan_to_num(1, 1)
    by_row = sizes.amax(-1, True)
    by_row = by_row.masked_fill(by_row == 0, 1)
    by_column = (sizes / by_row).amax(-2, True)
    scale = by_row * by_column.masked_fill(by_column == 0, 1)
    u, values, vh = torch.linalg.svd((fixed(matrix) / scale).nan_to_num(0, 0, 0))
    # A derivative of order n, and its gradient, lack the n + 1 smallest singular values at most.
    eps, order = torch.finfo(values.dtype).eps, max(matrix.plan.order, 1)
    radius = torch.nn.functional.pad(values, (order, 0), value=1)[..., -order - 1, None]
    radius = torch.where(radius > eps * values.shape[-1] ** 2, radius, 1)
    is_small = values < radius * min(eps ** (1 / (2 * order)), 0.5)
    lift = (u * (is_small * radius).unsqueeze(-2)) @ vh * scale
    if not internals.may_read(lift) or lift.numel() == 0:
        return lift, values.shape[-1]
    return lift, int(torch.func.debug_unwrap(is_small.sum(-1)).max())


def _large_det(matrix: Jet) -> Jet:
    """det(A + t E) is a polynomial in t, whose degree is the rank of E.

    So det A is its mean over more roots of unity than that, where each matrix is regular.
    """
    lift, rank = _lift(matrix)
    if rank == 0:
        return _regular_det(matrix)
    roots = [cmath.exp(2j * cmath.pi * k / (rank + 1)) for k in range(rank + 1)]
    wide = matrix.to(torch.complex128)  # the terms cancel
    terms = [_regular_det(add(wide, lift * root)) for root in roots]
    mean = functools.reduce(add, terms).channels / len(roots)
    return _scalar(matrix, (mean if is_complex(matrix) else mean.real).to(lift.dtype))


@_on_matrices("det")
def _det(input: Jet) -> Jet:
    size = input.shape[-1]
    require(size > 0)
    input.other_axes((-2, -1))
    if size > _LARGEST_EXPANDED:
        return _large_det(input)
    minors: dict[tuple[int, ...], Any] = {(): 1.0}  # of the first rows, by Laplace's expansion
    for count, row in enumerate(input.channels.unbind(-2), 1):
        entries = [_scalar(input, entry) for entry in row.unbind(-1)]
        for columns in itertools.combinations(range(size), count):
            total: Any = 0.0
            for i, column in enumerate(columns):
                term = multiply(entries[column], minors[columns[:i] + columns[i + 1 :]])
                total = add(total, term, alpha=(-1) ** (count - 1 - i))
            minors[columns] = total
    return leader([minors[tuple(range(size))]])
