"""Norms and distances. Where one is 0, so is every derivative of it, as stock's first is.

Stock's rules for the norms change their own results in place, so some nestings raise.
"""

import math
from typing import Any

import torch
from torch import Tensor, linalg

from torchnnx._core.restated import FORWARD, REVERSE, restates

_FEW_COORDINATES = 16  # with more, the differences of all pairs take too much memory
_FEW_ROWS = 25  # with more, stock takes a matrix product


def power(x: Tensor, exponent: float) -> Tensor:
    return x.where(x > 0, 1).pow(exponent).where(x > 0, 0)


@restates(FORWARD, linalg.vector_norm)
def length(
    input: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Tensor:
    x = input.to(dtype)
    if ord == 0:
        return (x.real * 0).sum(dim, keepdim)
    if math.isinf(ord):
        return (torch.amax if ord > 0 else torch.amin)(x.abs(), () if dim is None else dim, keepdim)
    terms = (
        (x * x.conj()).real.pow(ord / 2) if ord % 2 == 0 else power(torch.atleast_1d(x).abs(), ord)
    )
    return power(terms.sum(dim, keepdim), 1 / ord)


@restates(FORWARD, linalg.matrix_norm)
def _matrix_norm(
    input: Tensor, ord: Any = "fro", dim: Any = (-2, -1), keepdim: bool = False, dtype: Any = None
) -> Tensor:
    x = input.to(dtype).movedim(tuple(dim), (-2, -1))
    if ord == "fro":
        return length(x, 2, (-2, -1))
    if ord == "nuc":
        return linalg.svdvals(x).sum(-1)
    sums = linalg.svdvals(x) if abs(ord) == 2 else x.abs().sum(-2 if abs(ord) == 1 else -1)
    return sums.amax(-1) if ord > 0 else sums.amin(-1)


@restates(FORWARD, linalg.norm)
def _norm(
    input: Tensor, ord: Any = None, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Tensor:
    axes = [*range(input.ndim)] if dim is None else [dim] if isinstance(dim, int) else dim
    if ord is not None and len(axes) == 2:
        return _matrix_norm(input, ord, axes, dtype=dtype)
    return length(input, 2 if ord is None else ord, dim, dtype=dtype)


@restates(FORWARD, "dist")
def _dist(input: Tensor, other: Tensor, p: float = 2) -> Tensor:
    return length(input - other, p)


@restates(FORWARD, "renorm")
def _renorm(input: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    lengths = length(input, p, [i for i in range(input.ndim) if i != dim % input.ndim], True)
    return input * (maxnorm / (lengths + 1e-7)).where(lengths > maxnorm, 1)


@restates(FORWARD, "pairwise_distance")
def distance(
    x1: Tensor, x2: Tensor, p: float = 2, eps: float = 1e-6, keepdim: bool = False
) -> Tensor:
    return length(x1 - x2 + eps, p, -1)


@restates(FORWARD, "cosine_similarity")
def _cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    a, b = [x / length(x, 2, dim, True).clamp(min=eps) for x in torch.broadcast_tensors(x1, x2)]
    return (a * b).sum(dim)


@restates(FORWARD, "std", "std_mean")
def _std(
    input: Tensor,
    dim: Any = None,
    unbiased: Any = True,
    keepdim: bool = False,
    correction: Any = None,
) -> tuple[Tensor, Tensor]:
    dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
    variance = input.var(dim, correction=int(unbiased) if correction is None else correction)
    return power(variance, 1 / 2), input.mean(dim)


@restates(REVERSE, torch.cdist)
def _cdist(
    x1: Tensor, x2: Tensor, p: float = 2, compute_mode: str = "use_mm_for_euclid_dist_if_necessary"
) -> Tensor:
    is_large = x1.shape[-1] > _FEW_COORDINATES and max(x1.shape[-2], x2.shape[-2]) > _FEW_ROWS
    if p == 2 and is_large and compute_mode.startswith("use_mm"):
        squares = x1.square().sum(-1)[..., None] + x2.square().sum(-1)[..., None, :]
        return power(squares - 2 * x1 @ x2.mT, 1 / 2)
    return length(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, -1)


@restates(REVERSE, torch.pdist)
def _pdist(input: Tensor, p: float = 2) -> Tensor:
    first, second = torch.triu_indices(len(input), len(input), 1, device=input.device)
    return length(input[first] - input[second], p, -1)
