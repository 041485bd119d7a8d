"""Products, scans and scatters. Stock's rules divide by the factors, or branch on their zeros."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchnnx._core.restated import FORWARD, PLAIN, REVERSE, restates
from torchnnx._ops.restated.pointwise import log_add


def _scan(x: Tensor, dim: int, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Each step doubles the number of elements that an entry covers."""
    x, span = torch.atleast_1d(x).movedim(dim, 0), 1
    while span < len(x):
        x, span = torch.cat([x[:span], combine(x[:-span], x[span:])]), 2 * span
    return x.movedim(0, dim)


@restates(REVERSE, "cumprod")
def _cumprod(input: Tensor, dim: int, dtype: Any = None) -> Tensor:
    return _scan(input.to(dtype), dim, torch.mul)


@restates(FORWARD, "prod")
def _prod(input: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    x = (input.flatten() if dim is None or input.ndim == 0 else input.movedim(dim, 0)).to(dtype)
    while (half := len(x) // 2) > 0:
        x = torch.cat([x[:half] * x[half : 2 * half], x[2 * half :]])
    return x.sum(0)


@restates(REVERSE, "logcumsumexp")
def _logcumsumexp(input: Tensor, dim: int) -> Tensor:
    return _scan(input, dim, log_add)


def _scattered_product(x: Tensor, places: Tensor, factors: Tensor, include_self: bool) -> Tensor:
    """For flat tensors: a scan over the factors, sorted by place, that stops between places."""
    x = x if include_self else x.index_fill(0, places, 1)
    own = torch.arange(len(x), device=x.device)
    last = torch.ones_like(own).index_add(0, places, torch.ones_like(places)).cumsum(0) - 1
    places, order = torch.cat([own, places]).sort(stable=True)
    found, span = torch.cat([x, factors])[order], 1
    while span <= len(factors):
        earlier = found[:-span].where(places[:-span] == places[span:], 1)
        found, span = torch.cat([found[:span], earlier * found[span:]]), 2 * span
    return found[last]


@restates(REVERSE, "scatter_reduce", only=lambda reduce=None, **_: reduce == "prod")
def _scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, include_self: bool = True
) -> Tensor:
    if reduce != "prod" or index.numel() == 0:
        return input.scatter_reduce(dim, index, src, reduce, include_self=include_self)
    places = torch.arange(input.numel(), device=input.device).view(input.shape).gather(dim, index)
    factors = src[tuple([slice(size) for size in index.shape[: src.ndim]])]
    return _scattered_product(input.flatten(), places.flatten(), factors.flatten(), include_self)


@restates(REVERSE, "index_reduce")
def _index_reduce(
    input: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True
) -> Tensor:
    x, source = torch.atleast_1d(input, source)
    index = index.long().view([-1 if axis == dim % x.ndim else 1 for axis in range(x.ndim)])
    return _scatter_reduce(x, dim, index.expand_as(source), source, reduce, include_self)


@restates(REVERSE, torch.segment_reduce)
def _segment_reduce(
    data: Tensor,
    reduce: str,
    lengths: Any = None,
    offsets: Any = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: Any = None,
) -> Tensor:
    ends = F.pad(lengths.cumsum(-1), (1, 0)) if offsets is None else offsets.contiguous()
    axis, count = ends.ndim - 1, ends.shape[-1] - 1
    positions = torch.arange(data.shape[axis], device=data.device).repeat(*ends.shape[:-1], 1)
    index = torch.searchsorted(ends, positions, right=True)  # 0 and count + 1 are outside
    index = index.view(*index.shape, *[1] * (data.ndim - index.ndim)).expand_as(data)
    start = data.new_full((*data.shape[:axis], count + 2, *data.shape[axis + 1 :]), initial or 0)
    name, counts = {"max": "amax", "min": "amin"}.get(reduce, reduce), initial is not None
    found = _scatter_reduce(start, axis, index, data, name, counts and reduce != "mean")
    return found.view(start.shape).narrow(axis, 1, count)


@restates(PLAIN, "as_strided_scatter")
def _as_strided_scatter(
    input: Tensor, src: Tensor, size: Any, stride: Any, storage_offset: Any = None
) -> Tensor:
    """Stock sends `input` the gradient of the elements that are overwritten, and not the others."""
    y, marked = [
        torch.as_strided_scatter(input.detach(), each, size, stride, storage_offset)
        for each in (src, torch.full_like(src, torch.nan))
    ]
    return y.where(marked != input, input)


def _overlaps(kernel_size: Any, stride: Any = None, **_: Any) -> bool:
    sizes = [[each] * 3 if isinstance(each, int) else each for each in (kernel_size, stride or ())]
    return any(step < size for size, step in zip(*sizes, strict=False))


def _max_unpool(
    rank: int,
    input: Tensor,
    indices: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    output_size: Any = None,
) -> Tensor:
    """Where windows overlap, several elements go to one place, and here the last one stays.

    Stock gives each its gradient, and its threads race for the place.
    """
    unpool = getattr(F, f"max_unpool{rank}d")
    zeros = unpool(torch.zeros_like(input), indices, kernel_size, stride, padding, output_size)
    places, order = indices.flatten(-rank).sort(stable=True)
    is_last = places != F.pad(places, (0, 1), value=-1)[..., 1:]
    kept = input.flatten(-rank).gather(-1, order).where(is_last, 0)
    return zeros + zeros.flatten(-rank).scatter_add(-1, places, kept).view(zeros.shape)


for _rank in (1, 2, 3):
    _declare = restates(PLAIN, getattr(F, f"max_unpool{_rank}d"), only=_overlaps)
    _declare(functools.partial(_max_unpool, _rank))


@restates(
    REVERSE, F.embedding_bag, only=lambda scale_grad_by_freq=False, **_: not scale_grad_by_freq
)
def _embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Any = None,
    max_norm: Any = None,  # which stock has already applied, in place
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Any = None,
    include_last_offset: bool = False,
    padding_idx: Any = None,
) -> Tensor:
    indices = input.flatten()
    positions = torch.arange(len(indices), device=input.device)
    if input.ndim == 2:
        count, bags = len(input), positions // max(input.shape[1], 1)
    else:
        count = len(offsets) - include_last_offset
        bags = torch.bucketize(positions, offsets.long().contiguous(), right=True) - 1
    if padding_idx is not None:  # into a further bag, which is dropped
        bags = bags.masked_fill(indices == padding_idx % len(weight), count)
    rows = F.embedding(indices, weight, sparse=sparse)
    rows = rows if per_sample_weights is None else rows * per_sample_weights.reshape(-1, 1)
    empty, bags = rows.new_zeros(count + 1, rows.shape[1]), bags[:, None].expand_as(rows)
    if mode == "max":  # a tie goes to the first
        largest = empty.scatter_reduce(0, bags, rows.detach(), "amax", include_self=False)
        ranks = positions[:, None].where(rows == largest.gather(0, bags), len(rows))
        first = empty.long().scatter_reduce(0, bags, ranks, "amin", include_self=False)
        rows = rows.where(ranks == first.gather(0, bags), 0)
    sizes = empty.scatter_add(0, bags, torch.ones_like(rows)).clamp(min=1) if mode == "mean" else 1
    return (empty.scatter_add(0, bags, rows) / sizes)[:count]


def _has_tensor_of_places(tensor_indices_or_sections: Any = None, **_: Any) -> bool:
    return isinstance(tensor_indices_or_sections, Tensor)


@restates(FORWARD, "tensor_split", only=_has_tensor_of_places, alone=True)
def _tensor_split(input: Tensor, tensor_indices_or_sections: Tensor, dim: int = 0) -> Any:
    """Under a transform, stock cannot read the places from their tensor."""
    return input.tensor_split(tensor_indices_or_sections.tolist(), dim)
