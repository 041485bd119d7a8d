"""Adding a vector along one axis, and its derivatives: a sum in a fixed order and its transpose."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchnnx._base.layout import along, elementwise_result, is_dense
from torchnnx._core.batching import fold, mapped_first, unfold
from torchnnx._core.declare import declare
from torchnnx._core.kinds import Linear
from torchnnx._core.op import Gradients, Op
from torchnnx._core.schema import Size
from torchnnx._kernels.backend import backend_for


class ChannelSum(Linear, name="channel_sum"):
    """The sum over all axes but `dim`."""

    x: Tensor
    dim: int

    reads_shape = True

    def allocate(self) -> Tensor:
        return self.x.new_empty(self.x.shape[self.dim])

    def fill(self, result: Tensor) -> None:
        x = self.x
        backend_for(x).channel_sum(result, x if is_dense(x) else x.clone(), self.dim)

    def transpose(self, cotangent: Tensor) -> Tensor:
        return channel_broadcast(cotangent, self.first_shape, self.dim)

    def batch(self, size: int, dims: Any) -> tuple[Any, int]:
        return unfold(self.over(fold(self.x, dims.x, size, self.dim)), size, 0)


class ChannelBroadcast(Linear, name="channel_broadcast"):
    values: Tensor
    shape: Sequence[Size]
    dim: int

    def allocate(self) -> Tensor:
        return self.values.new_empty(self.shape)

    def fill(self, result: Tensor) -> None:
        result.copy_(along(self.values, self.dim, result.ndim))

    def transpose(self, cotangent: Tensor) -> Tensor:
        return channel_sum(cotangent, self.dim)

    def batch(self, size: int, dims: Any) -> tuple[Any, int]:
        values, dim = fold(self.values, dims.values, size, 0), self.dim
        shape = [each * size if axis == dim else each for axis, each in enumerate(self.shape)]
        return unfold(channel_broadcast(values, shape, dim), size, dim)


class ChannelAdd(Op[Tensor], name="channel_add"):
    x: Tensor
    values: Tensor
    dim: int

    reads_shape = True
    unsaved = ("x", "values")

    def allocate(self) -> Tensor:
        return elementwise_result(self.x)

    def fill(self, result: Tensor) -> None:
        torch.add(self.x, along(self.values, self.dim, result.ndim), out=result)

    def backward(self, wanted: Any, cotangent: Tensor) -> Gradients:
        return cotangent, channel_sum(cotangent, self.dim) if wanted.values else None

    def jvp(self, tangent: Any) -> Tensor:
        return shifted(tangent.x, tangent.values, self.first_shape, self.dim).clone()

    def batch(self, size: int, dims: Any) -> tuple[Any, int]:
        if dims.values is None:
            return channel_add(mapped_first(self.x, dims.x, size), self.values, self.dim + 1), 0
        x, values = fold(self.x, dims.x, size, self.dim), fold(self.values, dims.values, size, 0)
        return unfold(self.over(x, values), size, self.dim)


channel_sum = declare(ChannelSum)
channel_broadcast = declare(ChannelBroadcast)
channel_add = declare(ChannelAdd)


def sum_like(values: Tensor, x: Tensor, dim: int) -> Tensor:
    """The gradient of `values`, which has one element or one per channel, from the cotangent x."""
    return channel_sum(x.unsqueeze(0), 0) if values.shape[0] == 1 else channel_sum(x, dim)


def spread(values: Tensor, shape: Sequence[int], dim: int) -> Tensor:
    """The transpose of `sum_like`."""
    if values.shape[0] == 1:
        return channel_broadcast(values, (1, *shape), 0).squeeze(0)
    return channel_broadcast(values, shape, dim)


def shifted(x: Tensor | None, bias: Tensor | None, shape: Sequence[int], dim: int) -> Any:
    """x + bias for two tangents, either or both of which may be absent."""
    if bias is None:
        return x
    return channel_broadcast(bias, shape, dim) if x is None else channel_add(x, bias, dim)
