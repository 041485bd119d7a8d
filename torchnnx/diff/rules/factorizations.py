"""Factors and solutions for a matrix A + d, with d the jet less its value.

Each is the fixed point of an equation in d, and each turn of it gets one more order right.
"""

from typing import Any

import torch
from torch import Tensor

from torchnnx._ops.jet.elementwise import without_value
from torchnnx.diff.jet import Jet, Operand, channels_of, leader, value_of
from torchnnx.diff.rules.arithmetic import add, multiply, subtract
from torchnnx.diff.rules.products import matmul, transposed
from torchnnx.diff.rules.table import computes


def _symmetric_change(matrix: Jet) -> Tensor:
    """As in autograd, only that part of d counts."""
    matrix.other_axes((-2, -1))
    change = without_value(matrix.channels)
    return (change + change.mT) / 2


def _identity(like: Tensor) -> Tensor:
    return torch.eye(like.shape[-1], dtype=like.dtype, device=like.device)


@computes("cholesky", widens=True)
def _cholesky(input: Jet, upper: bool = False) -> Jet:
    """The factor is L (I + X), where the lower triangle X has X + Xᵀ = L⁻¹ d L⁻ᵀ - X Xᵀ."""
    change, value = _symmetric_change(input), value_of(input)
    factor = torch.linalg.cholesky_ex(value.mT if upper else value).L
    identity = _identity(factor)
    inverse = torch.linalg.solve_triangular(factor, identity, upper=False)
    relative, halves = inverse @ change @ inverse.mT, 1 - identity / 2
    x = input.holding(relative.tril() * halves)
    for _ in range(input.plan.order - 1):
        x = input.holding((relative - matmul(x, transposed(x)).channels).tril() * halves)
    lower = add(input.holding(factor @ x.channels), factor)
    return transposed(lower) if upper else lower


@computes(torch.linalg.solve_triangular, widens=True)
def _solve_triangular(
    input: Operand, B: Operand, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Jet:
    """X = A⁻¹ (B - d X)."""
    like, matrix = leader((input, B)), value_of(input)
    options: Any = {"upper": upper, "left": left, "unitriangular": unitriangular}

    def solved(side: Operand) -> Jet:
        channels = channels_of(side, like, matrix.ndim)
        return like.holding(torch.linalg.solve_triangular(matrix, channels, **options))

    like.other_axes((-2, -1) if like is input else -2 if left else -1)
    x = first = solved(B)
    if like is input:
        whole, diagonal = without_value(like.channels), int(unitriangular)
        change = like.holding(whole.triu(diagonal) if upper else whole.tril(-diagonal))
        for _ in range(like.plan.order):
            x = subtract(first, solved(matmul(change, x) if left else matmul(x, change)))
    return x


def _lost_to_rounding(d: Jet, values: Tensor, gaps: Tensor) -> Tensor:
    """NaN for the higher derivatives of coupled eigenvalues that only rounding parts, else zero.

    Their poles would cancel to a number that looks right.
    """
    first = next(i for i, terms in enumerate(d.plan.leibniz) if any(t[0] and t[1] for t in terms))
    rounding = 4 * values.shape[-1] * torch.finfo(values.dtype).eps
    slopes = d.channels[1:first].abs()
    is_tied = (gaps != 0) & (gaps.abs() <= rounding * values.abs().amax(-1)[..., None, None])
    is_coupled = (slopes > rounding * slopes.amax((-2, -1), True)).any(0)
    lost = torch.zeros_like(values).masked_fill((is_tied & is_coupled).any(-1), torch.nan)
    parts = [(torch.zeros_like(lost), first), (lost, len(d.plan) - first)]
    return torch.cat([each.expand(count, *each.shape) for each, count in parts])


@computes(torch.linalg.eigvalsh, widens=True)
def _eigvalsh(input: Jet, UPLO: str = "L") -> Jet:
    """In A's eigenvectors, the new ones are I + X and the eigenvalues move by D = diag(d + d X).

    X has no diagonal, and elsewhere it is d + d X - X D over the gaps between the eigenvalues.
    """
    change, value = _symmetric_change(input), value_of(input)
    values, vectors = torch.linalg.eigh(value, UPLO)
    d = moved = input.holding(vectors.mT @ change @ vectors)
    gaps, is_diagonal = values.unsqueeze(-2) - values.unsqueeze(-1), _identity(values) == 1
    rest = moved.channels
    for turn in range(input.plan.order - 1):
        # Equal eigenvalues are no pole for a change that does not couple them.
        rest = rest.masked_fill(is_diagonal, 0)
        x = input.holding(rest / gaps.where((gaps != 0) | (rest != 0), 1))
        moved = add(d, matmul(d, x))
        if turn < input.plan.order - 2:
            shifts = input.holding(moved.channels.diagonal(0, -2, -1).unsqueeze(-2))
            rest = subtract(moved, multiply(x, shifts)).channels
    growth = moved.channels.diagonal(0, -2, -1)
    if input.plan.order > 1 and growth.numel() > 0:
        growth = growth + _lost_to_rounding(d, values, gaps)
    return add(input.holding(growth, input.rows.axis + 1), torch.linalg.eigvalsh(value, UPLO))
