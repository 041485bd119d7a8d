"""Inverses and determinants, of a matrix A + d with d the jet less its value.

With M = A⁻¹ d, whose powers end at the plan's order, the inverse is Σ (-M)ʳ A⁻¹, and the
logarithm of the determinant grows by Σ -tr (-M)ʳ / r.
"""

import itertools
from typing import Any

import torch
from torch import Tensor

from torchnnx._ops.jet.elementwise import without_value
from torchnnx.diff.jet import Jet, Operand, channels_of, leader, require, value_of
from torchnnx.diff.rules.arithmetic import add, either, multiply, scaled
from torchnnx.diff.rules.functions import exp
from torchnnx.diff.rules.products import changed, matmul, transposed
from torchnnx.diff.rules.table import Call, computes

_LARGEST_EXPANDED = 4  # up to this size, a determinant is a polynomial that holds where it is 0


def _relative_change(matrix: Jet) -> tuple[Tensor, Jet]:
    """A⁻¹ and -M."""
    matrix.other_axes((-2, -1))
    inverse = torch.linalg.inv_ex(value_of(matrix)).inverse
    return inverse, matrix.holding(-inverse @ without_value(matrix.channels))


@computes("inv inverse")
def _inverse(input: Jet) -> Jet:
    inverse, change = _relative_change(input)
    total: Any = inverse
    for _ in range(input.plan.order):
        total = add(matmul(change, total), inverse)
    return total if isinstance(total, Jet) else input.holding(inverse[None])


@computes(torch.linalg.solve)
def _solve(A: Operand, B: Operand, *, left: bool = True) -> Jet:
    a: Any = A
    b: Any = B
    inverse = either(_inverse, torch.linalg.inv, a)
    if b.ndim > 1 and tuple(b.shape) != tuple(a.shape[:-1]):
        return matmul(inverse, b) if left else matmul(b, inverse)
    if isinstance(b, Jet):
        b.other_axis(-1)
    row = changed(
        b, lambda vector: vector.unsqueeze(-2), b.rows.axis - 1 if isinstance(b, Jet) else None
    )
    product = multiply(inverse, row)
    return product.holding(product.channels.sum(-1), product.rows.axis + 1)


def _scalar(matrix: Jet, channels: Tensor) -> Jet:
    return matrix.holding(channels, matrix.rows.axis + 2)


def _growth_of_logarithm(matrix: Jet) -> Jet:
    _, change = _relative_change(matrix)
    total, power = change.channels.diagonal(0, -2, -1).sum(-1), change
    for r in range(2, matrix.plan.order + 1):
        total = total + multiply(power, transposed(change)).channels.sum((-2, -1)) / r
        power = matmul(power, change) if r < matrix.plan.order else power
    return _scalar(matrix, -total)


@computes("slogdet")
def _slogdet(call: Call, input: Jet) -> tuple[Jet, Jet]:
    sign = _scalar(input, channels_of(call.results[0], input))
    logarithm = torch.linalg.slogdet(value_of(input))[1]
    return sign, add(_growth_of_logarithm(input), logarithm)


@computes("logdet")
def _logdet(input: Jet) -> Jet:
    return add(_growth_of_logarithm(input), value_of(input).logdet())


@computes("det")
def _det(input: Jet) -> Jet:
    size = input.shape[-1]
    require(size > 0)
    if size > _LARGEST_EXPANDED:
        return scaled(exp(_growth_of_logarithm(input)), value_of(input).det())
    input.other_axes((-2, -1))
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
