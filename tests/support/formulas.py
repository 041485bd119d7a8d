"""The norms, softmax and attention from elementary ops, with right derivatives of any order."""

import math

import torch


def _standardized(x, axes, eps):
    centred = x - x.mean(axes, keepdim=True)
    return centred * (centred.square().mean(axes, keepdim=True) + eps).rsqrt()


def _affine(z, weight, bias, trailing=0):
    def aligned(values):
        return values.reshape(*values.shape, *[1] * trailing)

    z = z if weight is None else z * aligned(weight)
    return z if bias is None else z + aligned(bias)


def layer_norm(x, normalized_shape, weight=None, bias=None, eps=1e-5):
    return _affine(_standardized(x, list(range(-len(normalized_shape), 0)), eps), weight, bias)


def rms_norm(x, normalized_shape, weight=None, eps=1e-5):
    squares = x.square().mean(list(range(-len(normalized_shape), 0)), keepdim=True)
    return _affine(x * (squares + eps).rsqrt(), weight, None)


def group_norm(x, num_groups, weight=None, bias=None, eps=1e-5):
    groups = x.reshape(x.shape[0], num_groups, math.prod(x.shape[1:]) // num_groups)
    return _affine(_standardized(groups, 2, eps).reshape(x.shape), weight, bias, x.ndim - 2)


def batch_norm(x, mean, var, weight=None, bias=None, training=False, momentum=0.1, eps=1e-5):
    if training:
        z = _standardized(x, [0, *range(2, x.ndim)], eps)
    else:
        z = _affine(_affine(x, None, -mean, x.ndim - 2), (var + eps).rsqrt(), None, x.ndim - 2)
    return _affine(z, weight, bias, x.ndim - 2)


def instance_norm(x, mean=None, var=None, weight=None, bias=None, eps=1e-5):
    return group_norm(x, x.shape[1], weight, bias, eps)


def softmax(x, dim=-1):
    powers = (x - x.detach().amax(dim, keepdim=True)).exp()
    return powers / powers.sum(dim, keepdim=True)


def log_softmax(x, dim=-1):
    shifted = x - x.detach().amax(dim, keepdim=True)
    return shifted - shifted.exp().sum(dim, keepdim=True).log()


def cross_entropy(x, target, weight=None, reduction="mean", label_smoothing=0.0):
    """For logits shaped (N, C, ...). A class of -100 is ignored."""
    classes = torch.arange(x.shape[1], device=x.device).view(-1, *[1] * (x.ndim - 2))
    weight = 1 if weight is None else weight.view(classes.shape)
    has_classes = not target.is_floating_point()
    shares = (target[:, None] == classes).to(x.dtype) if has_classes else target
    counted = shares.sum(1, keepdim=True) if has_classes else 1
    smoothed = shares * (1 - label_smoothing) + counted * label_smoothing / x.shape[1]
    losses = -(log_softmax(x, 1) * smoothed * weight).sum(1)
    count = (shares * weight).sum() if has_classes else losses.numel()
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / count}[reduction]


def attention(q, k, v, attn_mask=None, is_causal=False, scale=None, enable_gqa=False, factors=None):
    """`factors` are dropout's."""
    if enable_gqa:
        k, v = (each.repeat_interleave(q.shape[-3] // each.shape[-3], -3) for each in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    causal = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).tril()
    for mask in (attn_mask, causal if is_causal else None):
        if mask is not None:
            scores = scores + (
                torch.where(mask, 0, -math.inf) if mask.dtype is torch.bool else mask
            )
    is_hidden = (scores == -math.inf).all(-1, keepdim=True)
    weights = torch.where(is_hidden, 0, softmax(torch.where(is_hidden, 0, scores)))
    return (weights if factors is None else weights * factors).to(v.dtype) @ v
