"""Attention a block of scores at a time.

This gives what the CPU kernel does not: the orders above the second, and other devices.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torchnnx._base.internals import without_autocast
from torchnnx._kernels.composed.by_autograd import Row, parts_by_autograd
from torchnnx._kernels.settings import with_matmul_precision
from torchnnx._ops.attention.low_orders import Block
from torchnnx._ops.attention.weighting import Weighting, dropped
from torchnnx._ops.convolution.bilinear import conv, conv_data_grad
from torchnnx._ops.convolution.layer import DENSE
from torchnnx._ops.normalization.grouping import Grouping
from torchnnx._ops.normalization.normalize import normalized

_SOFTMAX = Grouping("softmax", 2, 3, 1, False, False, 0.0)
_CPU_SCORES, _GPU_SCORES = 1 << 20, 1 << 26  # in a block
_LEAST_QUERIES = 16
_ALL = slice(None)


def _for_each_matrix(tensor: Tensor, batch: Sequence[int]) -> Tensor:
    """(matrices, rows, columns), from batch sizes that divide those of `batch`."""
    pairs = list(zip(tensor.shape[:-2], batch, strict=True))
    matrix = tensor.shape[-2:]
    apart = tensor.reshape(*[size for own, _ in pairs for size in (own, 1)], *matrix)
    shared = apart.expand(*[size for own, whole in pairs for size in (own, whole // own)], *matrix)
    return shared.reshape(-1, *matrix)


def _sum_into(result: Tensor, total: Tensor) -> None:
    """The transpose of `_for_each_matrix`, for a total that has the batch's axes."""
    pairs = zip(result.shape[:-2], total.shape, strict=False)
    sizes = [size for own, whole in pairs for size in (own, whole // own)]
    if result.shape != total.shape:
        total = total.view(*sizes, *result.shape[-2:]).sum([*range(1, len(sizes), 2)])
    result.copy_(total)


def _batched(tensor: Tensor | None) -> Any:
    return None if tensor is None else tensor[None]


def _formula(
    weighting: Weighting,
    first: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    seeds: Any,
) -> Tensor:
    """For the queries from number `first` on. The scores are (queries, matrices, keys)."""
    *batch, queries, _ = query.shape
    matrices, keys = math.prod(batch), key.shape[-2]
    layer = DENSE._replace(groups=matrices)
    rows = (query * weighting.scale).movedim(-2, 0).reshape(queries, -1)
    key, value = (_for_each_matrix(each, batch).flatten(0, 1) for each in (key, value))
    scores = conv(rows, key, None, layer).view(queries, matrices, keys)
    if mask is not None:
        scores = scores + _for_each_matrix(mask, batch).transpose(0, 1)
    query_numbers = torch.arange(first, first + queries, device=query.device).view(-1, 1, 1)
    key_numbers = torch.arange(keys, device=query.device)
    if weighting.is_causal:
        scores = scores.masked_fill(key_numbers > query_numbers, -math.inf)
    is_hidden = (scores == -math.inf).all(2, keepdim=True)
    weights = normalized(scores.masked_fill(is_hidden, 0), None, None, None, _SOFTMAX)
    weights = weights.masked_fill(is_hidden, 0)
    if weighting.dropout > 0:
        seeds = _for_each_matrix(seeds, batch).transpose(0, 1)
        weights = weights * dropped(weighting, seeds, query_numbers, key_numbers, weights.dtype)
    result = conv_data_grad(weights.reshape(queries, -1), value, None, layer)
    return result.view(queries, *batch, -1).movedim(0, -2)


def _boxes(batch: Sequence[int], most: int) -> Iterator[tuple[slice, ...]]:
    """Runs of at most so many neighbouring matrices, as a slice for each axis of the batch."""
    runs = []
    for size in reversed(batch):
        step = max(min(most, size), 1)
        runs.append([slice(start, start + step) for start in range(0, size, step)])
        most //= size
    return itertools.product(*reversed(runs))


def _within(box: Sequence[slice], queries: slice, tensor: Tensor | None) -> Any:
    """An axis of one element serves every block."""
    if tensor is None:
        return None
    cuts = zip((*box, queries), tensor.shape, strict=False)
    return tensor[tuple([cut if size > 1 else _ALL for cut, size in cuts])]


def _add_by_autograd(
    weighting: Weighting, first: int, results: Sequence[Any], *operands: Any
) -> None:
    formula, parts = functools.partial(_formula, weighting, first), [r is not None for r in results]
    point, seeds, cotangent, directions = operands
    found = parts_by_autograd(formula, point, seeds, cotangent, directions, parts)
    for result, part in zip(results, found, strict=True):
        if part is not None:
            result.add_(part)


def _add_directly(
    weighting: Weighting,
    first: int,
    results: Row,
    point: Row,
    seeds: Tensor | None,
    cotangent: Tensor | None,
    directions: Sequence[Row],
) -> None:
    with without_autocast(), torch.no_grad():
        block = Block(weighting, first, point, seeds)
        block.add_parts(results, cotangent, directions[0] if directions else None)


def fill_parts(
    results: Row,
    point: Sequence[Any],
    seeds: Tensor | None,
    cotangent: Tensor | None,
    directions: Sequence[Row],
    weighting: Weighting,
) -> None:
    """A block has whole matrices if it can: its products are then large, and read keys once."""
    *batch, queries, _ = point[0].shape
    if not batch:
        results, point, *directions = [[*map(_batched, r)] for r in (results, point, *directions)]
        batch, seeds, cotangent = [1], _batched(seeds), _batched(cotangent)
    keys, scores = point[1].shape[-2], _CPU_SCORES if point[0].is_cpu else _GPU_SCORES
    step = min(max(scores // keys, _LEAST_QUERIES), queries)

    def whole(tensor: Tensor | None) -> Any:
        if tensor is None:
            return None
        return _for_each_matrix(tensor, batch).contiguous().view(*batch, *tensor.shape[-2:])

    def zeros(result: Tensor | None, is_mask: bool) -> Any:
        if result is None or is_mask or (result.is_contiguous() and [*result.shape[:-2]] == batch):
            return None if result is None else result.zero_()
        return result.new_zeros(*batch, *result.shape[-2:])

    sums = [zeros(result, i == len(results) - 1) for i, result in enumerate(results)]
    point, *directions = [[*map(whole, row[:3]), row[3]] for row in (point, *directions)]
    seeds, cotangent = whole(seeds), whole(cotangent)
    directly = functools.partial(with_matmul_precision, _add_directly)
    add = directly if len(directions) < 2 else _add_by_autograd
    for box in _boxes(batch, scores // (step * keys)):
        for first in range(0, queries, step):
            cuts = [own := slice(first, first + step), own, _ALL, _ALL, own]
            within = functools.partial(_within, box)
            add(
                weighting,
                first,
                [*map(within, cuts, sums)],
                [*map(within, cuts[1:], point)],
                within(_ALL, seeds),
                within(own, cotangent),
                [[*map(within, cuts[1:], row)] for row in directions],
            )
    for result, total in zip(results, sums, strict=True):
        if result is not None and total is not result:
            _sum_into(result, total)
