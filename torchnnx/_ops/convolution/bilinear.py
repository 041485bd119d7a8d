"""Convolution, its data gradient and its filter gradient: each one's derivatives are the others.

Throughout, `y` is a convolution's output or that output's cotangent.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.func import debug_unwrap

from torchnnx._base.internals import may_be_differentiated
from torchnnx._base.layout import empty
from torchnnx._core.batching import fold, unfold
from torchnnx._core.declare import declare
from torchnnx._core.gate import DISPATCH, way
from torchnnx._core.kinds import Bilinear
from torchnnx._core.op import Gradients
from torchnnx._kernels.backend import backend_for, lacks_kernels
from torchnnx._ops.activation.channels import channel_sum
from torchnnx._ops.convolution import vendor
from torchnnx._ops.convolution.layer import Layer
from torchnnx._ops.convolution.libraries import library_for

# A view made without gradients requires one, and yet has no edge to send it along.
with torch.inference_mode(False), torch.no_grad():
    _LOOSE_ZERO = torch.tensor(-0.0, device="cpu", requires_grad=True).view(())


def _as_in_stock(op: Any, gradients: Gradients) -> Gradients:
    """A convolution's gradients require a gradient if a factor does, even the constant ones."""
    if not (torch.is_grad_enabled() and op.layer.window.kernel and hasattr(op, "node")):
        return gradients

    def is_loose(gradient: Tensor | None) -> bool:
        plain = None if gradient is None else debug_unwrap(gradient)
        return type(plain) is Tensor and not plain.requires_grad

    if not any(map(is_loose, gradients)):
        return gradients
    factors = zip(op.tensors()[:2], op.node.needs_input_grad, strict=False)
    if not any(
        flag if each is None else debug_unwrap(each).requires_grad for each, flag in factors
    ):
        return gradients
    return tuple([g + _LOOSE_ZERO if g is not None and is_loose(g) else g for g in gradients])


def _in_one_call(op: Any, wanted: Any, cotangent: Tensor, transposed: bool) -> Gradients | None:
    """A plain backward pass on a device without kernels of ours, if both factors want one."""
    if not lacks_kernels(cotangent) or may_be_differentiated() or False in wanted.tensors()[:2]:
        return None
    data, weight, _ = op.tensors()
    is_plain = way((cotangent, data, weight), past_watchers=True) is not DISPATCH
    if not is_plain or library_for(op, data, weight) is not vendor:
        return None
    return vendor.gradients(cotangent, data, weight, wanted.bias, transposed, op.layer)


def _weight_pairs(weight: Tensor, layer: Layer) -> int:
    """A group's input channels times its output channels."""
    return weight.shape[0] * weight.shape[1] // max(layer.groups, 1)


def batch_filtering(op: Any, result_axis: int, size: int, dims: Any) -> tuple[Any, int]:
    """The vmap rule of an op on data, a weight and vectors with an entry per channel.

    The weight's `result_axis` makes the channels of the results.
    """
    (data, weight, *vectors), (data_dim, weight_dim, *vector_dims) = op.tensors(), dims.tensors()
    if weight_dim is None and vector_dims.count(None) == len(vectors):
        return unfold(op.over(fold(data, data_dim, size, 0), weight, *vectors), size, 0)
    if data_dim is None:  # more filters in each group
        split = op.layer.groups
        weight = fold(weight, weight_dim, size, result_axis, split if result_axis == 0 else 1)
    else:  # more groups
        split, op.layer = 1, op.layer._replace(groups=op.layer.groups * size)
        data, weight = fold(data, data_dim, size, 1), fold(weight, weight_dim, size, 0)
    vectors = [
        None if vector is None else fold(vector, dim, size, 0, split)
        for vector, dim in zip(vectors, vector_dims, strict=True)
    ]
    return unfold(op.over(data, weight, *vectors), size, 1, split)


class Conv(Bilinear, name="conv"):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    layer: Layer

    has_factors = True

    def allocate(self) -> Tensor:
        shape = (self.x.shape[0], self.weight.shape[0], *self.layer.window.output)
        return empty(self.x, shape, self.layer.channels_last)

    def compute(self) -> Tensor:
        x, weight, layer = self.x, self.weight, self.layer
        if library := library_for(self, x, weight):
            return library.conv(x, weight, self.bias, layer)
        backend_for(x).conv(y := self.allocate(), x, weight, self.bias, *layer.for_kernels())
        return y

    def channel_pairs(self) -> int:
        return _weight_pairs(self.weight, self.layer)

    def products(self) -> int:
        return self.x.shape[0] * math.prod(self.layer.window.output) * self.weight.numel()

    def backward(self, wanted: Any, y: Tensor) -> Gradients:
        if gradients := _in_one_call(self, wanted, y, transposed=False):
            return gradients
        by_x = conv_data_grad(y, self.weight, None, self.layer) if wanted.x else None
        by_weight = conv_filter_grad(self.x, y, self.layer) if wanted.weight else None
        return _as_in_stock(self, (by_x, by_weight, channel_sum(y, 1) if wanted.bias else None))

    def batch(self, size: int, dims: Any) -> tuple[Any, int]:
        return batch_filtering(self, 0, size, dims)


class ConvDataGrad(Bilinear, name="conv_data_grad"):
    y: Tensor
    weight: Tensor
    bias: Tensor | None
    layer: Layer

    has_factors = True

    def allocate(self) -> Tensor:
        channels = self.weight.shape[1] * self.layer.groups
        shape = (self.y.shape[0], channels, *self.layer.window.input)
        return empty(self.y, shape, self.layer.channels_last)

    def compute(self) -> Tensor:
        y, weight, bias, layer = self.y, self.weight, self.bias, self.layer
        if library := library_for(self, y, weight):
            return library.conv_data_grad(y, weight, bias, layer)
        backend_for(y).conv_data_grad(x := self.allocate(), y, weight, bias, *layer.for_kernels())
        return x

    def channel_pairs(self) -> int:
        return _weight_pairs(self.weight, self.layer)

    def products(self) -> int:
        return self.y.numel() * math.prod(self.weight.shape[1:])

    def backward(self, wanted: Any, x: Tensor) -> Gradients:
        if gradients := _in_one_call(self, wanted, x, transposed=True):
            return gradients
        by_y = conv(x, self.weight, None, self.layer) if wanted.y else None
        by_weight = conv_filter_grad(x, self.y, self.layer) if wanted.weight else None
        return _as_in_stock(self, (by_y, by_weight, channel_sum(x, 1) if wanted.bias else None))

    def batch(self, size: int, dims: Any) -> tuple[Any, int]:
        return batch_filtering(self, 1, size, dims)


class ConvFilterGrad(Bilinear, name="conv_filter_grad"):
    x: Tensor
    y: Tensor
    layer: Layer

    has_factors = True

    def allocate(self) -> Tensor:
        per_group = self.x.shape[1] // max(self.layer.groups, 1)
        shape = (self.y.shape[1], per_group, *self.layer.window.kernel)
        return empty(self.x, shape, self.layer.channels_last)

    def compute(self) -> Tensor:
        x, y, layer = self.x, self.y, self.layer
        if library := library_for(self, x, y):
            return library.conv_filter_grad(x, y, layer)
        backend_for(x).conv_filter_grad(weight := self.allocate(), x, y, *layer.for_kernels())
        return weight

    def channel_pairs(self) -> int:
        return self.x.shape[1] * self.y.shape[1] // max(self.layer.groups, 1) ** 2

    def products(self) -> int:
        terms = self.x.shape[1] // self.layer.groups * math.prod(self.layer.window.kernel)
        return self.y.numel() * terms

    def backward(self, wanted: Any, weight: Tensor) -> Gradients:
        return (
            conv_data_grad(self.y, weight, None, self.layer) if wanted.x else None,
            conv(self.x, weight, None, self.layer) if wanted.y else None,
        )

    def batch(self, size: int, dims: Any) -> tuple[Any, int]:
        groups = self.layer.groups
        if dims.y is None:
            return unfold(self.over(fold(self.x, dims.x, size, 1, groups), self.y), size, 1)
        if dims.x is None:
            return unfold(self.over(self.x, fold(self.y, dims.y, size, 1, groups)), size, 0, groups)
        x, y = fold(self.x, dims.x, size, 1), fold(self.y, dims.y, size, 1)
        return unfold(conv_filter_grad(x, y, self.layer._replace(groups=groups * size)), size, 0)


conv = declare(Conv)
conv_data_grad = declare(ConvDataGrad)
conv_filter_grad = declare(ConvFilterGrad)
