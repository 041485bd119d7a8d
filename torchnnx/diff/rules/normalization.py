"""The norms, softmax and attention, put together from the other rules."""

import math
from typing import Any

import torch
from torch import Tensor

from torchnnx._ops.attention import blocks
from torchnnx._ops.attention.attend import Attend
from torchnnx._ops.normalization.normalize import Normalize, normalize
from torchnnx.diff.jet import Jet, require
from torchnnx.diff.rules.arithmetic import add, divide, multiply, pointwise, square, subtract, where
from torchnnx.diff.rules.products import matmul
from torchnnx.diff.rules.reductions import logsumexp
from torchnnx.diff.rules.table import computes_ours


def _value(operand: Any) -> Any:
    return operand.channels[0].detach() if isinstance(operand, Jet) else operand


def _below_largest(x: Jet, axis: int) -> Jet:
    return subtract(x, _value(x).amax(x.other_axis(axis), keepdim=True))


def _softmax(x: Jet, axis: int) -> Jet:
    weights = pointwise(torch.exp, _below_largest(x, axis))
    return divide(weights, weights.holding(weights.channels.sum(x.other_axis(axis), keepdim=True)))


def _standardized(x: Jet, start: int, groups: int, centres: bool, eps: float) -> Jet:
    x.require_rows_apart(x.axis + x.ndim < start)
    grouped = x.channels.reshape(*x.channels.shape[: start + 1], groups, -1)
    z = x.holding(grouped - grouped.mean(-1, keepdim=True) if centres else grouped)
    variance = z.holding(square(z).channels.mean(-1, keepdim=True))
    z = multiply(z, pointwise(lambda variance: (variance + eps).rsqrt(), variance))
    return x.holding(z.channels.reshape(x.channels.shape))


@computes_ours(Normalize)
def _normalize(op: Any) -> tuple[Jet, Tensor]:
    x, (form, start, end, groups, across, _, eps) = op.x, op.grouping
    require(isinstance(x, Jet) and not any(isinstance(t, Jet) for t in op.tensors()[1:]))

    def by_channel(values: Tensor) -> Tensor:
        return values.reshape(*values.shape, *[1] * (x.ndim - end))

    if form == "softmax":
        z = _softmax(x, start)
    elif form == "log_softmax":
        shifted = _below_largest(x, start)
        z = subtract(shifted, logsumexp(shifted, start, keepdim=True))
    elif form == "fixed":
        mean, variance = map(by_channel, op.moments)
        z = multiply(subtract(x, mean), (variance + eps).rsqrt())
    else:
        x.require_rows_apart(not across)
        z = _standardized(x, start, groups, form != "rms", eps)
    z = z if op.weight is None else multiply(z, by_channel(op.weight))
    z = z if op.bias is None else add(z, by_channel(op.bias))
    _, statistics = normalize(_value(x), None, None, op.moments, op.grouping)
    return z.holding(z.channels.to(x.channels.dtype)), statistics


def _changed(operand: Any, change: Any) -> Any:
    return (
        operand.holding(change(operand.channels)) if isinstance(operand, Jet) else change(operand)
    )


@computes_ours(Attend)
def _attend(op: Any) -> Jet:
    query, weighting = op.query, op.weighting
    for operand in (op.key, op.value):
        if isinstance(operand, Jet):
            operand.require_rows_apart(operand.axis < -2)

    def for_each_head(tensor: Tensor) -> Tensor:
        if query.ndim < 3 or tensor.shape[-3] in (1, query.shape[-3]):
            return tensor
        return tensor.repeat_interleave(query.shape[-3] // tensor.shape[-3], -3)

    def product(a: Any, b: Any) -> Any:
        return matmul(a, b) if isinstance(a, Jet) or isinstance(b, Jet) else a @ b

    key, value = (_changed(each, for_each_head) for each in (op.key, op.value))
    scores = product(_changed(query, lambda q: q * weighting.scale), _changed(key, lambda k: k.mT))
    like = _value(query)
    queries, keys = (torch.arange(size, device=like.device) for size in scores.shape[-2:])
    causal = blocks.causal_mask(queries[:, None], keys, like.dtype) if weighting.is_causal else None
    for mask in (op.mask, causal):
        if mask is not None:
            scores = add(scores, mask) if Jet in (type(scores), type(mask)) else scores + mask
    is_seen = (_value(scores) != -math.inf).any(-1, keepdim=True)
    if isinstance(scores, Jet):
        weights: Any = _softmax(where(is_seen, scores, 0), -1)
    else:
        weights = torch.where(is_seen, scores, 0).softmax(-1)
    factors = is_seen
    if weighting.dropout > 0:
        factors = factors * blocks.dropped(weighting, op.seeds, queries[:, None], keys, like.dtype)
    return product(_changed(weights, lambda w: (w * factors).to(like.dtype)), value)
