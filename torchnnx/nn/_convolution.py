"""Convolutions and their transposes."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from torchnnx import functional
from torchnnx._base.checks import choice
from torchnnx.functional._convolution import CONV, CONV_TRANSPOSE
from torchnnx.nn._drop_in import as_stock_method

# The mixins call into a later base, and torch's lazy classes retype `weight` and `bias`.
# mypy: disable-error-code=misc


class Convolution(nn.Module):
    """A layer whose `algorithm` attribute is passed to `torchnnx.conv` or `conv_transpose`."""

    algorithm = "auto"
    _spatial_axes: int

    if TYPE_CHECKING:  # the stock class, a later base, has the other attributes

        def __getattr__(self, name: str) -> Any: ...

    def _function(self, table: dict[str, list[Callable[..., Tensor]]]) -> Callable[..., Tensor]:
        algorithm = choice(type(self).__name__, "algorithm", self.algorithm, table)
        return table[algorithm][self._spatial_axes - 1]


class _Conv(Convolution):
    """Overrides `_conv_forward`, which subclasses call with a weight of their own making."""

    _stock: Callable[..., Tensor]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls._stock = as_stock_method(super()._conv_forward)

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if torch.jit.is_scripting():
            return self._stock(input, weight, bias)
        else:
            padding = self.padding
            if self.padding_mode != "zeros":
                input = functional.pad(
                    input, self._reversed_padding_repeated_twice, self.padding_mode
                )
                padding = 0
            conv = self._function(CONV)
            return conv(input, weight, bias, self.stride, padding, self.dilation, self.groups)


class _ConvTranspose(Convolution):
    _stock: Callable[..., Tensor]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls._stock = as_stock_method(super().forward)

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        if torch.jit.is_scripting() or self.padding_mode != "zeros":  # which stock refuses
            return self._stock(input, output_size)
        else:
            stride, padding, kernel_size = self.stride, self.padding, self.kernel_size
            extra = self._output_padding(
                input, output_size, stride, padding, kernel_size, self._spatial_axes, self.dilation
            )
            return self._function(CONV_TRANSPOSE)(
                input, self.weight, self.bias, stride, padding, extra, self.groups, self.dilation
            )


class Conv1d(_Conv, nn.Conv1d):
    """`torch.nn.Conv1d`, computed by `torchnnx.conv`."""

    _spatial_axes = 1


class Conv2d(_Conv, nn.Conv2d):
    """`torch.nn.Conv2d`, computed by `torchnnx.conv`."""

    _spatial_axes = 2


class Conv3d(_Conv, nn.Conv3d):
    """`torch.nn.Conv3d`, computed by `torchnnx.conv`."""

    _spatial_axes = 3


class ConvTranspose1d(_ConvTranspose, nn.ConvTranspose1d):
    """`torch.nn.ConvTranspose1d`, computed by `torchnnx.conv_transpose`."""

    _spatial_axes = 1


class ConvTranspose2d(_ConvTranspose, nn.ConvTranspose2d):
    """`torch.nn.ConvTranspose2d`, computed by `torchnnx.conv_transpose`."""

    _spatial_axes = 2


class ConvTranspose3d(_ConvTranspose, nn.ConvTranspose3d):
    """`torch.nn.ConvTranspose3d`, computed by `torchnnx.conv_transpose`."""

    _spatial_axes = 3


class LazyConv1d(Conv1d, nn.LazyConv1d):
    """Becomes a `Conv1d` when it first runs."""

    cls_to_become = Conv1d


class LazyConv2d(Conv2d, nn.LazyConv2d):
    """Becomes a `Conv2d` when it first runs."""

    cls_to_become = Conv2d


class LazyConv3d(Conv3d, nn.LazyConv3d):
    """Becomes a `Conv3d` when it first runs."""

    cls_to_become = Conv3d


class LazyConvTranspose1d(ConvTranspose1d, nn.LazyConvTranspose1d):
    """Becomes a `ConvTranspose1d` when it first runs."""

    cls_to_become = ConvTranspose1d


class LazyConvTranspose2d(ConvTranspose2d, nn.LazyConvTranspose2d):
    """Becomes a `ConvTranspose2d` when it first runs."""

    cls_to_become = ConvTranspose2d


class LazyConvTranspose3d(ConvTranspose3d, nn.LazyConvTranspose3d):
    """Becomes a `ConvTranspose3d` when it first runs."""

    cls_to_become = ConvTranspose3d
