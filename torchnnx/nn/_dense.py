"""`Dense`: a linear layer fused with an activation."""

from typing import Any

import torch
from torch import Tensor, nn

from torchnnx import functional
from torchnnx._ops.activation.public import Activation, check_activation
from torchnnx._ops.convolution.dense import dense
from torchnnx.functional._stand_in import has_kernels


class Dense(nn.Linear):
    """activation(input @ weight.T + bias) in one kernel, with the parameters of a `Linear`.

    `activation` is a name such as "tanh", an activation module, or any other callable. A module
    becomes a child, so its own parameters are trained and saved.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        activation: Activation = None,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_activation("Dense", activation)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.activation = activation

    def forward(self, input: Tensor) -> Tensor:
        weight, activation = self.weight, self.activation
        ours = isinstance(input, Tensor) and has_kernels(input) and has_kernels(weight)
        if ours and not torch.jit.is_tracing():
            return dense(input, weight, self.bias, activation)
        z = functional.linear(input, weight, self.bias)
        if isinstance(activation, str):
            return getattr(functional, activation)(z)
        return z if activation is None else activation(z)

    def extra_repr(self) -> str:
        unlisted = self.activation is not None and not isinstance(self.activation, nn.Module)
        return super().extra_repr() + f", activation={self.activation!r}" * unlisted
