"""Ops that are a few steps of other rules."""

import string
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchnnx.diff.jet import Jet, Operand, channels_of, fixed, leader, require, with_rank
from torchnnx.diff.rules.arithmetic import add, multiply, scaled, square, subtract, where
from torchnnx.diff.rules.functions import sqrt
from torchnnx.diff.rules.products import changed, contract, matmul, transposed, unsqueezed
from torchnnx.diff.rules.reductions import summed, vector_norm
from torchnnx.diff.rules.structure import gather, scatter_add
from torchnnx.diff.rules.table import Call, along_dim, computes, holomorphic

_FEW_COORDINATES = 16  # with more, the differences of all pairs take too much memory


@holomorphic(torch.tensordot)
def _tensordot(a: Operand, b: Operand, dims: Any = 2) -> Jet:
    operands: list[Any] = [a, b]
    dims = dims.squeeze(-1).tolist() if isinstance(dims, Tensor) else dims
    pair: Any = (range(-dims, 0), range(dims)) if isinstance(dims, int) else dims
    left, right = [[each] if isinstance(each, int) else each for each in pair]
    require(max(each.ndim for each in operands) < 26)
    first = string.ascii_lowercase[: operands[0].ndim]
    second = [*string.ascii_uppercase[: operands[1].ndim]]
    for i, j in zip(left, right, strict=True):
        second[j] = first[i]
    both = first + "".join(second)
    return contract(
        [first, "".join(second)], "".join(c for c in both if both.count(c) == 1), operands
    )


def _vecdot_reach(given: Any) -> Sequence[int] | None:
    """A constant with more axes would give the result others than the jet's."""
    rank = max(each.ndim for each in (given.x, given.y) if not isinstance(each, Tensor))
    return [-1] if given.dim == -1 and rank == max(given.x.ndim, given.y.ndim) else None


@holomorphic(torch.linalg.vecdot, widens=True, reach=_vecdot_reach)
def _vecdot(x: Operand, y: Operand, *, dim: int = -1) -> Jet:
    return summed(multiply(changed(x, torch.conj_physical), y), dim)


@holomorphic(torch.broadcast_tensors)
def _broadcast_tensors(call: Call, *tensors: Operand) -> list[Any]:
    shape = call.results[0].shape
    return [
        each.holding(with_rank(each.channels, len(shape)).expand(-1, *shape))
        if isinstance(each, Jet)
        else each
        for each in tensors
    ]


@computes("sort", reach=along_dim)
def _sort(
    call: Call, input: Jet, dim: int = -1, descending: Any = False, stable: Any = False
) -> Jet:
    return gather(input, dim, call.results[1])


@computes("topk", reach=along_dim)
def _topk(
    call: Call, input: Jet, k: Any, dim: int = -1, largest: Any = True, sorted: Any = True
) -> Jet:
    return gather(input, dim, call.results[1])


def _running_product(jet: Jet, axis: int, groups: Tensor | None = None) -> Jet:
    """Each step doubles the elements that an entry covers. None reaches beyond its group."""
    size, span = jet.shape[axis], 1

    def part(operand: Any, start: int, length: int) -> Any:
        return changed(operand, lambda tensor: tensor.narrow(axis, start, length))

    while span < size:
        earlier = part(jet, 0, size - span)
        if groups is not None:
            is_same = part(groups, 0, size - span) == part(groups, span, size - span)
            earlier = where(is_same, earlier, 1)
        parts = [part(jet, 0, span), multiply(earlier, part(jet, span, size - span))]
        jet, span = jet.holding(torch.cat([each.channels for each in parts], axis)), 2 * span
    return jet


@holomorphic("cumprod", widens=True, reach=along_dim)
def _cumprod(input: Jet, dim: int) -> Jet:
    return _running_product(input, input.other_axis(dim))


@computes("scatter_reduce", widens=True)
def _scatter_reduce(
    call: Call,
    input: Operand,
    dim: int,
    index: Tensor,
    src: Operand,
    reduce: str,
    *,
    include_self: bool = True,
) -> Jet:
    like = leader((input, src))
    axis, zeros = like.other_axis(dim), torch.zeros_like(call.results[0], dtype=torch.int64)
    own, values = [like.holding(channels_of(each, like)) for each in (input, src)]
    require(index.numel() > 0)
    like.require_rows_apart(values.shape[like.rows.axis] == index.shape[like.rows.axis])
    values = like.holding(values.channels[(slice(None), *map(slice, index.shape))])
    takes_own = (zeros.scatter(axis, index, 1) == 0) | include_self
    if reduce == "prod":
        index, order = index.sort(dim=axis, stable=True)
        ends = torch.full_like(index.narrow(axis, 0, 1), -1)
        is_last = index.diff(dim=axis, append=ends) != 0
        products = where(is_last, _running_product(gather(values, axis, order), axis, index), 0)
        untouched = torch.ones_like(fixed(own)).scatter(axis, index, 0)
        return multiply(where(takes_own, own, 1), scatter_add(untouched, axis, index, products))
    takes = torch.ones_like(index, dtype=torch.bool)
    if reduce in ("amax", "amin"):  # as in stock, ties share the derivative
        best = fixed(own).scatter_reduce(
            axis, index, fixed(values), reduce, include_self=include_self
        )
        takes_own = takes_own & (fixed(own) == best)
        takes = fixed(values) == best.gather(axis, index)
    total = scatter_add(where(takes_own, own, 0), axis, index, where(takes, values, 0))
    counts = takes_own.long().scatter_add(axis, index, takes.long())
    return total if reduce == "sum" else scaled(total, 1 / counts.to(total.before.dtype))


@computes(torch.cdist, widens=True)
def _cdist(x1: Operand, x2: Operand, p: float = 2, compute_mode: Any = None) -> Jet:
    jet = x1 if isinstance(x1, Jet) else leader([x2])
    if p != 2 or jet.shape[-1] <= _FEW_COORDINATES or isinstance(x1, Jet) == isinstance(x2, Jet):
        return vector_norm(subtract(unsqueezed(x1, -2), unsqueezed(x2, -3)), p, -1)
    centres: Any = x2 if jet is x1 else x1
    squares = add(summed(square(jet), -1, True), matmul(jet, centres.mT), alpha=-2)
    # The value is taken from the differences, since a zero must not round to another number.
    value = (jet.channels[0].unsqueeze(-2) - centres.unsqueeze(-3)).square().sum(-1)
    distances = sqrt(squares.holding(torch.cat([value[None], squares.channels[1:]])))
    return distances if jet is x1 else transposed(distances)


@computes("pairwise_distance", widens=True)
def _pairwise_distance(
    x1: Operand, x2: Operand, p: float = 2, eps: float = 1e-6, keepdim: bool = False
) -> Jet:
    return vector_norm(add(subtract(x1, x2), eps), p, -1, keepdim)
