"""Attention with stock's signatures."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchnnx._base.borrowing import borrowed
from torchnnx._base.dtypes import FLOATS
from torchnnx._core.redirection import Ready
from torchnnx._ops.attention.public import attention, checked_attention
from torchnnx.functional._convolution import linear
from torchnnx.functional._normalization import softmax
from torchnnx.functional._stand_in import stand_in, typed_as

_WITH_MASKS = (*FLOATS, torch.bool)


def _scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Ready[Tensor]:
    """Its namesake in `torch.nn.functional`, computed by `torchnnx.attention`."""
    operands = query, key, value, attn_mask
    checked_attention(*operands, dropout_p, is_causal, scale, enable_gqa)
    return lambda: attention(*operands, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)


scaled_dot_product_attention = stand_in(
    "scaled_dot_product_attention",
    _scaled_dot_product_attention,
    F.scaled_dot_product_attention,
    _WITH_MASKS,
)

_borrowed = borrowed(
    F.multi_head_attention_forward,
    linear=linear,
    softmax=softmax,
    scaled_dot_product_attention=scaled_dot_product_attention,
    has_torch_function=lambda _: False,  # a mode is to see the ops inside
)


def _multi_head_attention_forward(*args: Any, **kwargs: Any) -> Ready[Any]:
    """Its namesake in `torch.nn.functional`, on our `linear`, `softmax` and attention."""
    return lambda: _borrowed(*args, **kwargs)


vars(_multi_head_attention_forward)["__signature__"] = inspect.signature(_borrowed)
multi_head_attention_forward = typed_as(
    F.multi_head_attention_forward,
    stand_in(
        "multi_head_attention_forward",
        _multi_head_attention_forward,
        F.multi_head_attention_forward,
        _WITH_MASKS,
    ),
)
