"""Losses whose backward pass has no forward rule, or no derivative at all."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchnnx._base.internals import in_forward_mode
from torchnnx._core.restated import FORWARD, REVERSE, restates
from torchnnx._ops.normalization.cross_entropy import cross_entropy
from torchnnx._ops.restated.lengths import distance
from torchnnx._ops.restated.pointwise import log_add, log_sum


def reduced(losses: Tensor, reduction: str) -> Tensor:
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.mean()


@restates(FORWARD, F.mse_loss)
def _mse(input: Tensor, target: Tensor, reduction: str = "mean", weight: Any = None) -> Tensor:
    losses = (input - target).square()
    if weight is not None:
        losses = losses * (weight / weight.mean() if reduction == "mean" else weight)
    return reduced(losses, reduction)


@restates(FORWARD, F.huber_loss)
def _huber(
    input: Tensor, target: Tensor, reduction: str = "mean", delta: float = 1, weight: Any = None
) -> Tensor:
    error = input - target
    slope = error.clamp(-delta, delta)
    losses = slope * (error - slope / 2)
    return reduced(losses if weight is None else losses * weight, reduction)


@restates(FORWARD, F.smooth_l1_loss, only=lambda beta=1, **_: beta > 0)
def _smooth_l1(input: Tensor, target: Tensor, reduction: str = "mean", beta: float = 1) -> Tensor:
    return _huber(input, target, reduction, beta) / beta


@restates(FORWARD, F.soft_margin_loss)
def _soft_margin(input: Tensor, target: Tensor, reduction: str = "mean") -> Tensor:
    return reduced(log_add(-input * target, input.new_zeros(())), reduction)


@restates(FORWARD, F.binary_cross_entropy)
def _binary_cross_entropy(
    input: Tensor, target: Tensor, weight: Any = None, reduction: str = "mean"
) -> Tensor:
    yes, no = [p.where(p > 0, 1).log().where(p > 0, -100) for p in (input, 1 - input)]
    losses = -target * yes - (1 - target) * no
    return reduced(losses if weight is None else losses * weight, reduction)


@restates(FORWARD, F.binary_cross_entropy_with_logits)
def _binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Any = None,
    reduction: str = "mean",
    pos_weight: Any = None,
) -> Tensor:
    yes, no = [log_add(x, x.new_zeros(())) for x in (-input, input)]
    losses = target * (yes if pos_weight is None else yes * pos_weight) + (1 - target) * no
    return reduced(losses if weight is None else losses * weight, reduction)


@restates(FORWARD, F.cosine_embedding_loss)
def _cosine_embedding(
    input1: Tensor, input2: Tensor, target: Tensor, margin: float = 0, reduction: str = "mean"
) -> Tensor:
    a, b = [x.square().sum(-1) + 1e-12 for x in (input1, input2)]
    cosine = (input1 * input2).sum(-1) * (a * b).rsqrt()
    return reduced((target == -1) * (cosine - margin).relu() - (target == 1) * cosine, reduction)


@restates(FORWARD, F.triplet_margin_loss)
def _triplet_margin(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    reduction: str = "mean",
) -> Tensor:
    near, far = distance(anchor, positive, p, eps), distance(anchor, negative, p, eps)
    far = far.minimum(distance(positive, negative, p, eps)) if swap else far
    return reduced((margin + near - far).relu(), reduction)


@restates(REVERSE, F.multi_margin_loss)
def _multi_margin(
    input: Tensor,
    target: Tensor,
    p: int = 1,
    margin: float = 1,
    weight: Any = None,
    reduction: str = "mean",
) -> Tensor:
    x, target = torch.atleast_2d(input), target.reshape(-1, 1)
    hinges = (margin - x.gather(1, target) + x).relu() ** p
    hinges = hinges.where(torch.arange(x.shape[1], device=x.device) != target, 0)
    return reduced((hinges if weight is None else hinges * weight[target]).mean(1), reduction)


@restates(REVERSE, F.multilabel_margin_loss)
def _multilabel_margin(input: Tensor, target: Tensor, reduction: str = "mean") -> Tensor:
    x, target = torch.atleast_2d(input, target)
    is_listed, target = (target < 0).cumsum(1) == 0, target.clamp(min=0)
    is_other = torch.zeros_like(target).scatter_add(1, target, is_listed.long()) == 0
    hinges = (1 - x.gather(1, target)[:, :, None] + x[:, None]).relu()
    return reduced(
        hinges.where(is_listed[:, :, None] & is_other[:, None], 0).sum(1).mean(1), reduction
    )


@restates(
    REVERSE,
    getattr(F, "linear_cross_entropy", None),
    only=lambda options=None, **_: options is not None or in_forward_mode(),
    alone=True,
)
def _linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    linear_bias: Any = None,
    weight: Any = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    options: Any = None,  # for stock's way in chunks, which has only a plain backward pass
) -> Tensor:
    bias = None if linear_bias is None else linear_bias.flatten()
    logits = F.linear(input, linear_weight.flatten(0, -2), bias)
    logits = logits.unflatten(-1, linear_weight.shape[:-1])
    return cross_entropy(
        logits, target, weight, None, ignore_index, None, reduction, label_smoothing
    )


def _lengths(lengths: Any, like: Tensor) -> Tensor:
    return torch.as_tensor(lengths, device=like.device).reshape(-1).long()


def _per_label(losses: Tensor, target_lengths: Any, reduction: str) -> Tensor:
    if reduction == "mean":
        losses = losses / _lengths(target_lengths, losses).clamp(min=1)
    return reduced(losses, reduction)


def _stock_ctc(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """Stock's gradient is too large by exp(log_probs), which only a `log_softmax` cancels."""
    operands = log_probs, targets, input_lengths, target_lengths, blank
    if reduction not in ("none", "sum", "mean"):
        return F.ctc_loss(*operands, reduction)  # which raises
    losses = F.ctc_loss(*operands, "none", zero_infinity)  # its mean raises under a transform
    x = log_probs.reshape(len(log_probs), losses.numel(), -1)
    is_read = torch.arange(len(x), device=x.device)[:, None] < _lengths(input_lengths, x)
    mass = x.where((is_read & (losses != 0))[..., None], -torch.inf).exp().sum((0, 2))
    return _per_label(losses - (mass - mass.detach()).view_as(losses), target_lengths, reduction)


@restates(REVERSE, F.ctc_loss, stock=_stock_ctc)
def _ctc(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """The forward recursion, over the labels with a blank before, between and after them."""
    x = log_probs if log_probs.ndim == 3 else log_probs[:, None]
    steps, lengths = _lengths(input_lengths, x)[:, None], _lengths(target_lengths, x)[:, None]
    targets, never = targets.to(lengths), torch.finfo(x.dtype).min / 4
    states = torch.arange(2 * min(targets.shape[-1], len(x)) + 1, device=x.device)
    is_padded = targets.ndim == 2
    starts = torch.full_like(lengths, targets.shape[-1]) if is_padded else lengths
    places = (starts.cumsum(0) - starts + states // 2).clamp(max=targets.numel())
    labels = F.pad(targets.flatten(), (0, 1))[places]
    labels = labels.where((states % 2 == 1) & (states < 2 * lengths), blank)
    may_skip = labels != F.pad(labels, (2, 0), value=blank)[:, :-2]
    paths = torch.zeros_like(labels, dtype=x.dtype).where(states == 0, never)
    for t, emitted in enumerate(x.gather(2, labels.expand(len(x), -1, -1))):
        before = F.pad(paths, (2, 0), value=never)
        ways = torch.stack([paths, before[:, 1:-1], before[:, :-2].where(may_skip, never)])
        paths = (
            (log_sum(ways) + emitted.where(t < steps, 0)).clamp(min=never).where(t < steps, paths)
        )
    is_final = (states == 2 * lengths) | (states == 2 * lengths - 1)
    losses = -log_sum(paths.where(is_final, never), 1)
    return _per_label(losses.where(losses < -never / 2, 0), target_lengths, reduction)
