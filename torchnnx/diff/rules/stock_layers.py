"""Stock's convolutions, pooling, resampling and padding, which take the channels as samples."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torchnnx.diff.jet import Jet, fixed, require
from torchnnx.diff.rules.activations import add_along
from torchnnx.diff.rules.table import Call, computes


def _for_ranks(*names: str) -> str:
    return " ".join(f"{name}{rank}d" for name in names for rank in (1, 2, 3))


def _as_samples(call: Call, input: Jet, *args: Any, **kwargs: Any) -> Jet:
    input.require_rows_apart(input.rows.axis == -input.ndim)
    channels = call.function(input.channels.flatten(0, 1), *args, **kwargs)
    return input.holding(channels.unflatten(0, input.channels.shape[:2]), -channels.ndim)


@computes(_for_ranks("conv", "conv_transpose"))
def _stock_conv(
    call: Call, input: Jet, weight: Tensor, bias: Tensor | None = None, *args: Any, **kwargs: Any
) -> Any:
    require(input.ndim == weight.ndim, "it has no batch axis")
    return add_along(_as_samples(call, input, weight, None, *args, **kwargs), bias, 1, input.ndim)


@computes(_for_ranks("avg_pool", "adaptive_avg_pool"), "interpolate pixel_shuffle pixel_unshuffle")
def _stock_linear(call: Call, input: Jet, *args: Any, **kwargs: Any) -> Jet:
    require(input.ndim > 3 or "shuffle" not in call.function.__name__, "it has no batch axis")
    return _as_samples(call, input, *args, **kwargs)


@computes(functional.pad)
def _stock_pad(
    call: Call, input: Jet, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Jet:
    for i, amount in enumerate(pad):
        if amount != 0:
            input.other_axis(-1 - i // 2)
    if mode != "constant":
        return _as_samples(call, input, pad, mode)
    value_part, rest = input.channels.split([1, len(input.plan) - 1])
    parts = [functional.pad(value_part, pad, value=value), functional.pad(rest, pad)]
    return input.holding(torch.cat(parts))


def _register_max_pool(rank: int) -> None:
    stock = getattr(functional, f"max_pool{rank}d")

    @computes(stock)
    def rule(input: Jet, *args: Any, **kwargs: Any) -> Jet:
        input.require_rows_apart(input.rows.axis < -rank)
        _, indices = stock(fixed(input), *args, **kwargs | {"return_indices": True})
        found = input.channels.flatten(-rank).take_along_dim(indices.flatten(-rank)[None], -1)
        return input.holding(found.unflatten(-1, indices.shape[-rank:]))


for _rank in (1, 2, 3):
    _register_max_pool(_rank)
