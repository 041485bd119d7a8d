"""Attention from our dense products and softmax, a block of queries at a time.

This gives what the CPU kernel does not: the orders above the second, and other devices.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchnnx._kernels.composed.by_autograd import Row, by_autograd
from torchnnx._ops.convolution.bilinear import conv, conv_data_grad
from torchnnx._ops.convolution.layer import DENSE
from torchnnx._ops.normalization.grouping import Grouping
from torchnnx._ops.normalization.normalize import normalized

_SOFTMAX = Grouping("softmax", 2, 3, 1, False, False, 0.0)
_CPU_SCORES, _GPU_SCORES = 1 << 20, 1 << 24  # in a block
_LEAST_QUERIES = 16
_WORD = 2**32


class Weighting(NamedTuple):
    """How scores become weights."""

    scale: float
    dropout: float
    is_causal: bool


def _draw(state: Tensor, index: Tensor) -> Tensor:
    """As in csrc/core/attention.h. The last factor is taken less 2³², so that int64 holds it."""
    state = (state + index * 0x9E3779B9) % _WORD
    state = (state ^ state >> 16) * 0x7FEB352D % _WORD
    state = (state ^ state >> 15) * (0x846CA68B - _WORD) % _WORD
    return state ^ state >> 16


def dropped(
    weighting: Weighting, seeds: Tensor, queries: Tensor, keys: Tensor, dtype: torch.dtype
) -> Tensor:
    """Dropout's factors, for seeds and the numbers of queries and keys that broadcast."""
    dropout = weighting.dropout
    is_kept = _draw(_draw(seeds, queries), keys) >> 8 >= math.ceil(dropout * 2**24)
    return is_kept.to(dtype) * (1 / (1 - dropout) if dropout < 1 else 0)


def _for_each_matrix(tensor: Tensor, batch: Sequence[int]) -> Tensor:
    """(matrices, rows, columns), from batch sizes that divide those of `batch`."""
    pairs = list(zip(tensor.shape[:-2], batch, strict=True))
    matrix = tensor.shape[-2:]
    apart = tensor.reshape(*[size for own, _ in pairs for size in (own, 1)], *matrix)
    shared = apart.expand(*[size for own, whole in pairs for size in (own, whole // own)], *matrix)
    return shared.reshape(-1, *matrix)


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


def fill_parts(
    results: Row,
    point: Sequence[Any],
    seeds: Tensor | None,
    cotangent: Tensor | None,
    directions: Sequence[Row],
    weighting: Weighting,
) -> None:
    query, key, *_ = point
    scores = _CPU_SCORES if query.is_cpu else _GPU_SCORES
    step = max(scores // (math.prod(query.shape[:-2]) * key.shape[-2]), _LEAST_QUERIES)
    parts = [each is not None for each in results]
    for result in results:
        if result is not None:
            result.zero_()
    for first in range(0, query.shape[-2], step):

        def own(tensor: Tensor | None, first: int = first) -> Any:
            if tensor is None or tensor.shape[-2] == 1:
                return tensor
            return tensor[..., first : first + step, :]

        def block(row: Row) -> list[Any]:
            query, key, value, mask = row
            return [own(query), key, value, own(mask)]

        formula, along = functools.partial(_formula, weighting, first), [*map(block, directions)]
        found = by_autograd(formula, block(point), seeds, own(cotangent), along, parts)
        for result, part in zip([own(results[0]), *block(results[1:])], found, strict=True):
            if part is not None:
                result.add_(part)
