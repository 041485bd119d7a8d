"""Which op computes a convolution or a dense layer together with its activation."""

from torch import Tensor

from torchnnx._base.activation_table import Spec
from torchnnx._core.gate import RUN, way
from torchnnx._ops.convolution.activated import conv_act, conv_act_output
from torchnnx._ops.convolution.bilinear import conv
from torchnnx._ops.convolution.layer import Layer


def activated_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, layer: Layer, spec: Spec | None, saves_y: bool
) -> Tensor:
    """`saves_y` allows the op to save its result, which the caller then must not reshape."""
    if spec is None:
        return conv(x, weight, bias, layer)
    tensors = (x, weight, bias, spec.parameter)
    if (saves_y and spec.output_suffices()) or way(tensors) is RUN:
        return conv_act_output(*tensors, layer, spec.formula)
    y, _ = conv_act(*tensors, layer, spec.formula)
    return y
