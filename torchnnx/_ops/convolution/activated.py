"""A convolution whose kernel also applies an activation.

The pre-activation z is a differentiable second result: the pullback reads it, so a second
derivative has to flow back through it.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchnnx._base.activation_table import Formula, Spec, bend_of
from torchnnx._base.layout import is_dense
from torchnnx._core.declare import declare
from torchnnx._core.gate import RUN, observed, way
from torchnnx._core.kinds import total
from torchnnx._core.op import Gradients, Op, Result
from torchnnx._kernels.backend import backend_for, cpu, runs_cpu_kernels
from torchnnx._ops.activation.channels import sum_like
from torchnnx._ops.activation.pointwise import Activation, at
from torchnnx._ops.convolution.bilinear import Conv, batch_filtering
from torchnnx._ops.convolution.layer import Layer
from torchnnx._ops.convolution.libraries import library_for


class _Activated(Op[Result]):
    """Its rules are those of its two halves."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    parameter: Tensor | None
    layer: Layer
    formula: Formula

    follows_autocast = has_factors = keeps = True
    unsaved = ("bias",)

    def conv(self) -> Conv:
        return Conv(self.x, self.weight, self.bias, self.layer)

    def activation(self) -> Activation:
        activation: Any = at(self.kept, self.formula, self.parameter)
        activation.edge = self.edge
        return activation

    def compute(self) -> Any:
        conv, has_z = self.conv(), isinstance(self, ConvAct)
        x, weight, bias, parameter = self.x, self.weight, self.bias, self.parameter
        if library := library_for(conv, x, weight):
            z = library.conv(x, weight, bias, self.layer)
            at(z, self.formula, parameter).fill(y := torch.empty_like(z) if has_z else z)
        else:
            y, z = conv.allocate(), conv.allocate() if has_z else None
            parameter = None if parameter is None else parameter.expand(weight.shape[0])
            options = (*self.layer.for_kernels(), *self.formula)
            backend_for(y).conv_act(y, z, x, weight, bias, parameter, *options)
        return (y, z) if has_z else y

    def products(self) -> int:
        return self.conv().products()

    def backward(self, wanted: Any, y: Tensor | None, z: Tensor | None = None) -> Gradients:
        gradients: Gradients = (None, None, None)
        if y is not None and z is None and wanted.bias and self._fuses_backward(y):
            slopes, by_bias = observed("torchnnx::slopes_and_sum", self._slopes_and_sum, y)
            *by_factors, _ = self.conv().backward(replace(wanted, bias=False), slopes)
            gradients = *by_factors, by_bias
        elif wanted.x or wanted.weight or wanted.bias:
            terms = [] if z is None else [z]
            terms += [] if y is None else [self.activation().along((y,), 1)]
            gradients = self.conv().backward(wanted, total(terms))
        if y is None or self.parameter is None or not wanted.parameter:
            return *gradients, None
        return *gradients, sum_like(self.parameter, self.activation().along((y,), 0, 1), 1)

    def _fuses_backward(self, cotangent: Tensor) -> bool:
        kept = self.kept
        if self.parameter is not None or way((kept, cotangent)) is not RUN:
            return False
        is_alike = cotangent.stride() == kept.stride() and is_dense(kept)
        return is_alike and runs_cpu_kernels(kept) and kept.itemsize >= 4

    def _slopes_and_sum(self, cotangent: Tensor) -> tuple[Tensor, Tensor]:
        """The pre-activation's cotangent and the bias's gradient, in one pass over memory."""
        z, formula = self.activation().x, self.formula
        slopes, by_bias = torch.empty_like(z), z.new_empty(z.shape[1])
        cpu.slopes_and_sum(slopes, by_bias, z, cotangent, *formula)
        return slopes, by_bias

    def _tangents(self, tangent: Any) -> tuple[Tensor, Tensor | None]:
        moves = any(each is not None for each in (tangent.x, tangent.weight, tangent.bias))
        z = self.conv().jvp(tangent.conv()) if moves else None
        return total(self.activation().terms(z, tangent.parameter)), z

    def batch(self, size: int, dims: Any) -> tuple[Any, int]:
        if self.parameter is not None:
            channels, axes = self.weight.shape[int(dims.weight == 0)], range(self.parameter.ndim)
            shape = [size if axis == dims.parameter else channels for axis in axes]
            self.parameter = self.parameter.expand(shape)
        return batch_filtering(self, 0, size, dims)


class ConvAct(_Activated[tuple[Tensor, Tensor]], name="conv_act"):
    def allocate(self) -> tuple[Tensor, Tensor]:
        return self.conv().allocate(), self.conv().allocate()

    def goes_through_result(self) -> bool:
        return self.parameter is None and bend_of(self.formula) is not None

    def jvp(self, tangent: Any) -> tuple[Tensor, Tensor]:
        y, z = self._tangents(tangent)
        return y, self.kept.new_zeros(self.kept.shape) if z is None else z


class ConvActOutput(_Activated[Tensor], name="conv_act_output"):
    """Without z: for inference, and for activations whose output gives their derivatives."""

    def allocate(self) -> Tensor:
        return self.conv().allocate()

    def activation(self) -> Activation:
        if not Spec(self.formula, self.parameter).output_suffices():
            raise ValueError(
                f"conv_act_output: the derivative of {self.formula.name} needs the "
                "pre-activation; expected a call of conv_act"
            )
        return super().activation()

    def jvp(self, tangent: Any) -> Tensor:
        y, _ = self._tangents(tangent)
        return y


conv_act = declare(ConvAct)
conv_act_output = declare(ConvActOutput)
