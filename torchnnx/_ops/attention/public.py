"""Scaled dot-product attention."""

import inspect
import math
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from torchnnx._base.checks import check_companion, check_tensor, flag, number
from torchnnx._base.dtypes import FLOATS, as_under_autocast, dtype_under_autocast
from torchnnx._base.internals import FUSED_RANKS, FUSES_SHARED_HEAD, autocast_enabled
from torchnnx._core.gate import spared
from torchnnx._core.remembered import remembered
from torchnnx._core.restated import REVERSE, Restated, mapped
from torchnnx._core.stock import leaves_to_stock
from torchnnx._ops.attention import redraw, stock
from torchnnx._ops.attention.attend import attend
from torchnnx._ops.attention.weighting import Weighting

_FUNCTION = "attention"


def _batch(query: Tensor, key: Tensor, value: Tensor, is_grouped: bool) -> tuple[int, ...]:
    """The leading sizes of the result."""
    batch = [1] * (max(query.ndim, key.ndim, value.ndim) - query.ndim) + [*query.shape[:-2]]
    for tensor in (key, value):
        for axis in range(-1, 1 - tensor.ndim, -1):
            size = tensor.shape[axis - 2]
            if is_grouped and axis == -1:
                fits = size == batch[axis] or (size > 0 and batch[axis] % size == 0)
            else:
                batch[axis] = size if batch[axis] == 1 else batch[axis]
                fits = size == batch[axis] or size == 1
            if not fits:
                raise ValueError(
                    f"{_FUNCTION}: {_shapes(query, key, value)}; expected leading axes that "
                    "broadcast, or with enable_gqa, query heads that are a multiple of the others"
                )
    return tuple(batch)


def _shapes(query: Tensor, key: Tensor, value: Tensor) -> str:
    shapes = [tuple(each.shape) for each in (query, key, value)]
    return "query, key and value have shapes {}, {} and {}".format(*shapes)


def _check_mask(mask: Any, query: Tensor, scores: tuple[int, ...]) -> None:
    check_tensor(_FUNCTION, "attn_mask", mask, (torch.bool, *FLOATS))
    if mask.device != query.device:
        raise ValueError(
            f"{_FUNCTION}: attn_mask is on {mask.device} but query is on {query.device}; "
            "expected one device"
        )
    is_like_query = dtype_under_autocast(mask) == dtype_under_autocast(query)
    if mask.dtype not in (torch.bool, torch.float32) and not is_like_query:
        raise TypeError(
            f"{_FUNCTION}: attn_mask has dtype {mask.dtype}; expected torch.bool, torch.float32 "
            f"or the query's, {query.dtype}"
        )
    pairs = zip(mask.shape[::-1], scores[::-1], strict=False)
    if mask.ndim > len(scores) or not all(size == whole or size == 1 for size, whole in pairs):
        raise ValueError(
            f"{_FUNCTION}: attn_mask has shape {tuple(mask.shape)}; expected one that broadcasts "
            f"to the scores', {scores}"
        )


@remembered(tensors=4)
def checked_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    dropout_p: Any,
    is_causal: Any,
    scale: Any,
    enable_gqa: Any,
) -> tuple[tuple[int, ...], Weighting]:
    check_tensor(_FUNCTION, "query", query)
    check_companion(_FUNCTION, "key", key, "query", query, autocast=True)
    check_companion(_FUNCTION, "value", value, "query", query, autocast=True)
    is_grouped = flag(_FUNCTION, "enable_gqa", enable_gqa)
    if (
        min(query.ndim, key.ndim, value.ndim) < 2 + is_grouped
        or query.shape[-1] != key.shape[-1]
        or key.shape[-2] != value.shape[-2]
    ):
        heads = "heads, " * is_grouped
        raise ValueError(
            f"{_FUNCTION}: {_shapes(query, key, value)}; expected (..., {heads}L, E), "
            f"(..., {heads}S, E) and (..., {heads}S, Ev)"
        )
    batch = _batch(query, key, value, is_grouped)
    if mask is not None:
        _check_mask(mask, query, (*batch, query.shape[-2], key.shape[-2]))
    dropout = number(_FUNCTION, "dropout_p", dropout_p)
    if not 0 <= dropout <= 1:
        raise ValueError(f"{_FUNCTION}: dropout_p must be between 0 and 1, got {dropout_p}")
    if scale is None:
        scale = 1 / math.sqrt(max(int(query.shape[-1]), 1))
    is_causal = flag(_FUNCTION, "is_causal", is_causal)
    return batch, Weighting(number(_FUNCTION, "scale", scale), dropout, is_causal)


def _with_rank(tensor: Tensor, rank: int) -> Tensor:
    return tensor if tensor.ndim == rank else tensor[(None,) * (rank - tensor.ndim)]


def _stock_fuses(
    query: Tensor, key: Tensor, value: Tensor, mask: Any, dropout: float, is_grouped: bool
) -> bool:
    """Where stock does not fuse, its result is contiguous, and it saves none of the operands."""
    rank = query.ndim
    if not rank == key.ndim == value.ndim or rank not in FUSED_RANKS:
        return False
    if not query.is_cpu:
        return query.dtype is not torch.float64
    shares_heads = is_grouped or (FUSES_SHARED_HEAD and key.shape[-3] == value.shape[-3] == 1)
    leading = rank - 3 if shares_heads else rank - 2
    return (
        dropout == 0
        # This is the CPU's switch too. Dynamo cannot read it.
        and (torch.compiler.is_dynamo_compiling() or torch.backends.cuda.flash_sdp_enabled())
        and query.shape[:leading] == key.shape[:leading] == value.shape[:leading]
        and query.shape[-1] == value.shape[-1]
        and query.stride(-1) == key.stride(-1) == value.stride(-1) == 1
        and (mask is None or (mask.ndim in (2, rank) and not mask.requires_grad))
    )


def _unexpanded(mask: Tensor) -> Tensor:
    """So that a copy is no larger than the mask's own memory."""
    if mask.requires_grad:
        return mask
    return mask[tuple([slice(1 if stride == 0 else None) for stride in mask.stride()])]


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """dropout(softmax(scale * query @ key.mT + mask)) @ value, without holding all the scores.

    The operands are (..., L, E), (..., S, E) and (..., S, Ev), and their leading axes broadcast.
    With `enable_gqa`, neighbouring query heads share a head of `key` and `value`. A boolean
    `attn_mask` is True where a query may look; a float one is added to the scores. `is_causal`
    hides the keys after a query's own position. A query that sees no key gives 0. `scale=None`
    means 1 / sqrt(E).
    """
    run = on_stock if isinstance(query, Tensor) and leaves_to_stock(query) else _on_our_ops
    return run(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)


def _stock_takes_mask(mask: Tensor, query: Tensor, batch: tuple[int, ...], is_causal: bool) -> bool:
    """Its fused kernels refuse or misread a mask of another floating type than the query's."""
    if mask.dtype is not torch.bool and dtype_under_autocast(mask) != dtype_under_autocast(query):
        return False
    return mask.ndim > 1 and not is_causal and query.shape[:-2] == batch


def on_stock(*arguments: Any) -> Tensor:
    """`attention` by stock's own call, with our higher derivatives, where stock takes the call."""
    query, key, value, mask, _, is_causal, scale, enable_gqa = arguments
    batch, weighting = checked_attention(*arguments)
    takes_mask = mask is None or _stock_takes_mask(mask, query, batch, is_causal)
    is_taken = (
        takes_mask and weighting.scale > 0 and all(x.numel() > 0 for x in (query, key, value))
    )
    options = {"scale": scale, "enable_gqa": enable_gqa}
    if weighting.dropout > 0:
        return _with_dropout(arguments[:4], weighting, options if is_taken else None)
    if is_taken:
        return _ON_STOCK.call(*arguments[:4], 0.0, is_causal, **options)
    return _on_our_ops(*arguments)


def _with_dropout(operands: Any, weighting: Weighting, options: dict[str, Any] | None) -> Tensor:
    """`options` are for stock's call, if it takes these operands."""
    if options is not None and weighting.dropout < 1:
        call = *mapped(as_under_autocast, operands), weighting.dropout, weighting.is_causal
        if (backend := redraw.fused_backend(*call, **options)) is not None:
            drawn = redraw.Redraw(backend, *call, **options)

            def formula(
                query: Any, key: Any, value: Any, attn_mask: Any = None, **_: Any
            ) -> Tensor:
                return stock.with_dropout(query, key, value, attn_mask, weighting, drawn.kept)

            return _ON_STOCK._replace(formula=formula).call(*call, **options)
    query, key, value, mask = operands
    dtype, device = dtype_under_autocast(query), query.device.type
    # As in stock, the scores stay in float32: those of float16 could overflow.
    with torch.autocast(device, enabled=False) if autocast_enabled() else nullcontext():
        return stock.with_dropout(query, key, value, mask, weighting).to(dtype)


def _on_our_ops(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    options = dropout_p, is_causal, scale, enable_gqa
    batch, weighting = checked_attention(query, key, value, attn_mask, *options)
    if not _stock_fuses(query, key, value, attn_mask, weighting.dropout, enable_gqa):
        operands = query, key, value, attn_mask
        query = spared(query, *operands) if query.is_contiguous() else query.contiguous()
        key, value = spared(key, *operands), spared(value, *operands)
        if attn_mask is not None and attn_mask.is_floating_point():
            attn_mask = spared(_unexpanded(attn_mask), *operands)
    if autocast_enabled():
        query, key, value = map(as_under_autocast, (query, key, value))
        attn_mask = None if attn_mask is None else as_under_autocast(attn_mask)
    if query.shape[-1] == 0:  # all scores are 0, as they are for one column of zeros
        query, key = (each.sum(-1, keepdim=True, dtype=each.dtype) for each in (query, key))
    rank, seeds = len(batch) + 2, None
    if query.shape[:-2] != batch:
        query = query.expand(*batch, *query.shape[-2:])
    if attn_mask is not None:
        if attn_mask.dtype is torch.bool:
            attn_mask = torch.where(attn_mask, query.new_zeros(()), -math.inf)
        attn_mask = _with_rank(attn_mask, rank)
    if weighting.dropout > 0:
        seeds = torch.randint(2**32, (*batch, 1, 1), device=query.device)
    return attend(
        query, _with_rank(key, rank), _with_rank(value, rank), attn_mask, seeds, weighting
    )


_NAMES = [*inspect.signature(_on_our_ops).parameters]
_ON_STOCK = Restated(stock.restatable, _on_our_ops, _NAMES, _NAMES, REVERSE, None, True)
