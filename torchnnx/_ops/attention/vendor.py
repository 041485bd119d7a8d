"""Attention's value and plain backward on stock's fused kernels, as parts of our ops."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from torchnnx._base.internals import attention_backend
from torchnnx._kernels.composed.by_autograd import Row, fill_by_autograd
from torchnnx._ops.attention.weighting import Weighting


def _arguments(weighting: Weighting, point: Sequence[Any]) -> dict[str, Any]:
    query, key, value, mask = point
    return {
        "query": query,
        "key": key,
        "value": value,
        "attn_mask": mask,
        "is_causal": weighting.is_causal,
        "scale": weighting.scale,
        "enable_gqa": query.shape[1] != key.shape[1],
    }


def takes(results: Row, point: Sequence[Any], weighting: Weighting) -> bool:
    """Stock's dropout cannot be drawn again for the higher orders."""
    query, key, value, mask = point
    if weighting.dropout > 0 or query.ndim != 4 or not weighting.scale > 0:
        return False
    if query.device.type not in ("cuda", "cpu", "meta"):  # the others may not say what they fuse
        return False
    if key.shape[:2] != value.shape[:2] or key.shape[0] != query.shape[0]:
        return False
    if mask is not None and (weighting.is_causal or results[-1] is not None):
        return False
    if mask is not None and mask.dtype != query.dtype:
        return False
    detached = [None if each is None else each.detach() for each in point]
    return attention_backend(**_arguments(weighting, detached)) > 0


def fill_parts(results: Row, point: Row, cotangent: Tensor | None, weighting: Weighting) -> None:
    def formula(*point_and_constant: Any) -> Tensor:
        return scaled_dot_product_attention(**_arguments(weighting, point_and_constant[:-1]))

    fill_by_autograd(results, formula, point, None, cotangent, [])
