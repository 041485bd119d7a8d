"""Which op computes a convolution or a dense layer together with its activation."""

from collections.abc import Sequence

from torch import Tensor

from torchnnx._base.activation_table import Spec, bend_of
from torchnnx._base.results import reshaped
from torchnnx._core.gate import RUN, way
from torchnnx._ops.activation.pointwise import apply
from torchnnx._ops.convolution.activated import conv_act, conv_act_output
from torchnnx._ops.convolution.bilinear import conv
from torchnnx._ops.convolution.layer import Layer


def activated_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    layer: Layer,
    spec: Spec | None,
    shape: Sequence[int] | None = None,
) -> Tensor:
    """`shape` is the result's, if that is not the op's own."""
    tensors = (x, weight, bias, None if spec is None else spec.parameter)
    if spec is None:
        y = conv(x, weight, bias, layer)
    elif (shape is None and spec.output_suffices()) or way(tensors) is RUN:
        y = conv_act_output(*tensors, layer, spec.formula)
    elif shape is not None and (bend_of(spec.formula) or spec.formula.name == "softsign"):
        # Higher orders have to pass through the very tensor that the caller gets.
        return apply(spec, reshaped(conv(x, weight, bias, layer), shape))
    else:
        y, _ = conv_act(*tensors, layer, spec.formula)
    return y if shape is None else reshaped(y, shape)
