"""Determinants, solves and factorizations. Stock's forward rules take saved factors as constant."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, linalg

from torchnnx._core.restated import FORWARD, REVERSE, restates
from torchnnx._ops.restated.lengths import length

_NEWTON_STEPS = 4  # right to order 15
_EXPANDED = 4  # a determinant of up to this size is written out as a polynomial


def _pivots(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """U's diagonal, and the sign of the permutation."""
    factors, rows, _ = linalg.lu_factor_ex(matrix)
    swaps = (rows != torch.arange(1, rows.shape[-1] + 1, device=rows.device)).sum(-1)
    return factors.diagonal(0, -2, -1), 1 - 2 * (swaps % 2)


@restates(FORWARD, "slogdet")
def _slogdet(input: Tensor) -> tuple[Tensor | None, Tensor]:
    diagonal, sign = _pivots(input)
    if not input.is_complex():
        return None, diagonal.abs().log().sum(-1)
    logarithm = diagonal.log().sum(-1)
    return sign * (1j * logarithm.imag).exp(), logarithm.real


@restates(FORWARD, "logdet")
def _logdet(input: Tensor) -> Tensor:
    return _pivots(input)[0].log().sum(-1) if input.is_complex() else _slogdet(input)[1]


def _expanded(matrix: Tensor) -> Tensor:
    """By Laplace's expansion, through the minors of the first rows."""
    size = matrix.shape[-1]
    minors: dict[tuple[int, ...], Any] = {(): matrix.new_ones(matrix.shape[:-2])}
    for count, row in enumerate(matrix.unbind(-2), 1):
        entries = row.unbind(-1)
        for columns in itertools.combinations(range(size), count):
            terms = [
                entries[c] * minors[columns[:i] + columns[i + 1 :]] for i, c in enumerate(columns)
            ]
            minors[columns] = sum(terms[::-2]) - sum(terms[-2::-2])
    return minors[tuple(range(size))]


@restates(REVERSE, "det")
def _det(input: Tensor) -> Tensor:
    """Right at singular matrices too: the smallest singular values are never divided by."""
    if (k := input.shape[-1] - _EXPANDED) <= 0:
        return _expanded(input)
    scale: Any = 1
    for axis in (-1, -2):  # or else rows of very different sizes would look singular
        largest = input.detach().abs().amax(axis, keepdim=True)
        largest = largest.where(largest > 0, 1)
        input, scale = input / largest, scale * largest.prod(-1).prod(-1)
    u, values, vh = linalg.svd(input.detach().where(input.detach().isfinite(), 0))
    turned = u.mH @ input @ vh.mH
    # With a still lower rank, every derivative up to the order `_EXPANDED` vanishes.
    is_regular = values[..., k - 1] > values[..., 0] * torch.finfo(input.dtype).eps
    identity = torch.eye(k, dtype=input.dtype, device=input.device)
    large = turned[..., :k, :k].where(is_regular[..., None, None], identity)
    small = turned[..., k:, k:] - turned[..., k:, :k] @ _solve(
        large, turned[..., :k, k:], is_matrix=True
    )
    diagonal, sign = _pivots(large)
    return scale * is_regular * sign * linalg.det(u @ vh) * diagonal.prod(-1) * _expanded(small)


@restates(FORWARD, linalg.solve, linalg.solve_ex)
def _solve(
    input: Tensor, B: Tensor, left: bool = True, check_errors: bool = False, is_matrix: bool = False
) -> Tensor:
    is_vector = not is_matrix and (B.ndim == 1 or B.shape == input.shape[:-1])
    factors, rows, _ = linalg.lu_factor_ex(input)
    return linalg.lu_solve(factors, rows, B.unsqueeze(-1) if is_vector else B, left=left)


@restates(FORWARD, linalg.lu_solve, only=lambda LU, **_: LU.is_complex())
def _lu_solve(
    LU: Tensor, pivots: Tensor, B: Tensor, left: bool = True, adjoint: bool = False
) -> Tensor:
    """Stock's backward pass makes views whose tangents fail an assertion."""
    order, lower, upper = torch.lu_unpack(LU, pivots)
    x = B if left else B.mH
    if left == adjoint:
        x = linalg.solve_triangular(upper.mH, x, upper=False)
        x = order @ linalg.solve_triangular(lower.mH, x, upper=True)
    else:
        x = linalg.solve_triangular(lower, order.mT @ x, upper=False)
        x = linalg.solve_triangular(upper, x, upper=True)
    return x if left else x.mH


@restates(FORWARD, linalg.tensorsolve)
def _tensorsolve(input: Tensor, B: Tensor, dims: Sequence[int] = ()) -> Tensor:
    moved = input.movedim([*dims], [*range(-len(dims), 0)])
    size = math.prod(B.shape)
    return _solve(moved.reshape(size, size), B.flatten())


@restates(FORWARD, "cholesky_inverse")
def _cholesky_inverse(input: Tensor, upper: bool = False) -> Tensor:
    identity = torch.eye(input.shape[-1], dtype=input.dtype, device=input.device)
    lower = (input.mH if upper else input).tril()
    inverse = linalg.solve_triangular(lower, identity, upper=False)
    return inverse.mH @ inverse


@restates(FORWARD, *[getattr(space, "cholesky", None) for space in (torch, Tensor)])
def _cholesky(input: Tensor, upper: bool = False) -> Tensor:
    return linalg.cholesky(input, upper=upper)


@restates(FORWARD, "triangular_solve")
def _triangular_solve(
    input: Tensor,
    A: Tensor,
    upper: bool = True,
    transpose: bool = False,
    unitriangular: bool = False,
) -> tuple[Tensor, Tensor]:
    matrix, upper = (A.mT, not upper) if transpose else (A, upper)
    solution = linalg.solve_triangular(matrix, input, upper=upper, unitriangular=unitriangular)
    return solution, A.expand(*solution.shape[:-2], -1, -1)


@restates(FORWARD, "ormqr")
def _ormqr(
    input: Tensor, input2: Tensor, input3: Tensor, left: bool = True, transpose: bool = False
) -> Tensor:
    """Applies each Householder reflection in turn."""
    count = input2.shape[-1]
    vectors = input.tril(-1) + torch.eye(*input.shape[-2:], dtype=input.dtype, device=input.device)
    x, is_adjoint = (input3 if left else input3.mH), left == transpose
    for i in range(count) if is_adjoint else reversed(range(count)):
        v, tau = vectors[..., i, None], input2[..., i, None, None]
        x = x - (tau.conj() if is_adjoint else tau) * v * (v.mH @ x)
    return x if left else x.mH


@restates(FORWARD, "householder_product", "orgqr")
def _householder_product(input: Tensor, tau: Tensor) -> Tensor:
    identity = torch.eye(*input.shape[-2:], dtype=input.dtype, device=input.device)
    return _ormqr(input, tau, identity.expand_as(input))


@restates(FORWARD, linalg.eigh, linalg.eigvalsh)
def _eigh(input: Tensor, UPLO: str = "L") -> tuple[Tensor, Tensor]:
    """By the SVD of a constant less the matrix. As in stock, only Hermitian changes count."""
    values, vectors = linalg.eigh(input.detach(), UPLO)
    change = input - input.detach()
    spread = values[..., -1:] - values[..., :1]
    falling = values[..., -1:] - values + spread.where(spread > 0, 1)
    u, singular, _ = linalg.svd(
        falling.diag_embed() - vectors.mH @ (change + change.mH) @ vectors / 2
    )
    return -singular, vectors @ (u / u.detach().diagonal(0, -2, -1).unsqueeze(-2))


@restates(FORWARD, linalg.eig, linalg.eigvals)
def _eig(input: Tensor) -> tuple[Tensor, Tensor]:
    """Each of Newton's steps from the solution doubles the number of orders that are right."""
    vectors = start = linalg.eig(input.detach())[1]
    for _ in range(_NEWTON_STEPS):
        turned = _solve(vectors, input.to(start.dtype) @ vectors, is_matrix=True)
        values = turned.diagonal(0, -2, -1)
        gaps = values.unsqueeze(-2) - values.unsqueeze(-1)
        vectors = vectors + vectors @ (turned / gaps.where(gaps != 0, 1)).where(gaps != 0, 0)
    # As in stock, each has length 1, and its largest element keeps its phase.
    largest = start.abs().argmax(-2, keepdim=True)
    vectors = vectors / vectors.gather(-2, largest) * start.gather(-2, largest)
    return values, vectors / length(vectors, 2, -2, True)
