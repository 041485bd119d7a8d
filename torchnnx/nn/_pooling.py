"""Pooling, `Unfold` and `Fold`."""

from typing import Any

from torch import Tensor, nn

from torchnnx import functional
from torchnnx.nn._drop_in import DropIn


def _max_pool_options(pool: Any) -> tuple[Any, ...]:
    window = pool.kernel_size, pool.stride, pool.padding, pool.dilation
    return *window, pool.ceil_mode, pool.return_indices


def _avg_pool_options(pool: Any) -> tuple[Any, Any, Any, bool, bool]:
    return pool.kernel_size, pool.stride, pool.padding, pool.ceil_mode, pool.count_include_pad


class MaxPool1d(DropIn, nn.MaxPool1d):
    """`torch.nn.MaxPool1d`, computed by `torchnnx.maxpool`."""

    def _run(self, input: Tensor) -> Any:
        return functional.max_pool1d(input, *_max_pool_options(self))


class MaxPool2d(DropIn, nn.MaxPool2d):
    """`torch.nn.MaxPool2d`, computed by `torchnnx.maxpool`."""

    def _run(self, input: Tensor) -> Any:
        return functional.max_pool2d(input, *_max_pool_options(self))


class MaxPool3d(DropIn, nn.MaxPool3d):
    """`torch.nn.MaxPool3d`, computed by `torchnnx.maxpool`."""

    def _run(self, input: Tensor) -> Any:
        return functional.max_pool3d(input, *_max_pool_options(self))


class AvgPool1d(DropIn, nn.AvgPool1d):
    """`torch.nn.AvgPool1d`, computed by `torchnnx.meanpool`."""

    def _run(self, input: Tensor) -> Tensor:
        return functional.avg_pool1d(input, *_avg_pool_options(self))


class AvgPool2d(DropIn, nn.AvgPool2d):
    """`torch.nn.AvgPool2d`, computed by `torchnnx.meanpool`."""

    def _run(self, input: Tensor) -> Tensor:
        return functional.avg_pool2d(input, *_avg_pool_options(self), self.divisor_override)


class AvgPool3d(DropIn, nn.AvgPool3d):
    """`torch.nn.AvgPool3d`, computed by `torchnnx.meanpool`."""

    def _run(self, input: Tensor) -> Tensor:
        return functional.avg_pool3d(input, *_avg_pool_options(self), self.divisor_override)


class Unfold(DropIn, nn.Unfold):
    """`torch.nn.Unfold`, computed by `torchnnx.im2col`."""

    def _run(self, input: Tensor) -> Tensor:
        return functional.unfold(input, self.kernel_size, self.dilation, self.padding, self.stride)


class Fold(DropIn, nn.Fold):
    """`torch.nn.Fold`, computed by `torchnnx.col2im`."""

    def _run(self, input: Tensor) -> Tensor:
        window = self.kernel_size, self.dilation, self.padding, self.stride
        return functional.fold(input, self.output_size, *window)
