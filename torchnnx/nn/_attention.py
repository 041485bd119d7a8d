"""`MultiheadAttention`."""

from typing import Any

import torch
from torch import Tensor, nn

from torchnnx import functional
from torchnnx.functional._stand_in import borrowed
from torchnnx.nn._drop_in import as_one_node, as_stock_method


class MultiheadAttention(nn.MultiheadAttention):
    """`torch.nn.MultiheadAttention`, computed by `torchnnx.dense` and `torchnnx.attention`.

    As in stock, only `need_weights=False` spares it from holding all the scores.
    """

    _stock = as_stock_method(nn.MultiheadAttention.forward)
    # While it believes that it is traced, stock's method leaves its fused inference kernel out.
    _borrowed = borrowed(
        nn.MultiheadAttention.forward, F=functional, _is_make_fx_tracing=lambda: True
    )

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        masks = key_padding_mask, need_weights, attn_mask
        if torch.jit.is_scripting():
            return self._stock(query, key, value, *masks, average_attn_weights, is_causal)
        else:
            return self._run(query, key, value, *masks, average_attn_weights, is_causal)

    def _run(self, query: Tensor, *rest: Any) -> Any:
        if (node := as_one_node(self, query, *rest)) is not None:
            return node
        return (self._stock if query.is_nested else self._borrowed)(query, *rest)
