"""A dense layer on a jet: one matrix product for all channels."""

import math
from typing import Any

import torch
from torch import Tensor

from torchnnx._core.batching import fold, mapped_first, unfold
from torchnnx._core.declare import declare
from torchnnx._core.kinds import Bilinear
from torchnnx._core.op import Gradients
from torchnnx._ops.activation.channels import channel_add, channel_sum
from torchnnx._ops.convolution.bilinear import Conv, conv, conv_data_grad, conv_filter_grad
from torchnnx._ops.convolution.layer import DENSE
from torchnnx._ops.jet.elementwise import after_channels


def _as_rows(jet: Tensor) -> Tensor:
    *leading, width = jet.shape
    return jet.reshape(math.prod(leading), width)


class JetDense(Bilinear, name="jet_dense"):
    """The bias belongs to the value alone."""

    jet: Tensor
    weight: Tensor
    bias: Tensor | None

    def allocate(self) -> Tensor:
        return self.jet.new_empty(*self.jet.shape[:-1], self.weight.shape[0])

    def compute(self) -> Tensor:
        rows = Conv(_as_rows(self.jet), self.weight, None, DENSE).compute()
        result = rows.resize_(*self.jet.shape[:-1], rows.shape[1])  # a view could not be changed
        if self.bias is not None:
            result[0].add_(self.bias)
        return result

    def products(self) -> int:
        return self.jet.numel() * self.weight.shape[0]

    def backward(self, wanted: Any, y: Tensor) -> Gradients:
        rows = _as_rows(y)
        by_bias = channel_sum(y[:1], y.ndim - 1) if wanted.bias else None
        by_weight = conv_filter_grad(_as_rows(self.jet), rows, DENSE) if wanted.weight else None
        if not wanted.jet:
            return None, by_weight, by_bias
        # Last, so that it is still in the cache when the activation reads it.
        by_jet = conv_data_grad(rows, self.weight, None, DENSE)
        return by_jet.view(self.jet.shape), by_weight, by_bias

    def batch(self, size: int, dims: Any) -> tuple[Any, int]:
        if dims.weight is None and dims.bias is None:
            return self.over(after_channels(self.jet, dims.jet, size), self.weight, self.bias), 1
        jet = mapped_first(self.jet, dims.jet, size).movedim(0, -2).flatten(-2)  # a group for each
        weight = fold(self.weight, dims.weight, size, 0)
        y = conv(_as_rows(jet), weight, None, DENSE._replace(groups=size))
        y, last = y.view(*jet.shape[:-1], y.shape[1]), jet.ndim - 1
        if self.bias is not None:
            y = torch.cat([channel_add(y[:1], fold(self.bias, dims.bias, size, 0), last), y[1:]])
        return unfold(y, size, last)


jet_dense = declare(JetDense)
