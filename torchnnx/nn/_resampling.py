"""Upsampling, padding and adaptive average pooling."""

from torch import nn

from torchnnx.nn._drop_in import Borrowing


class Upsample(Borrowing, nn.Upsample):
    """`torch.nn.Upsample`, computed by `torchnnx.interpolate`."""


class UpsamplingNearest2d(Borrowing, nn.UpsamplingNearest2d):
    """`torch.nn.UpsamplingNearest2d`, computed by `torchnnx.interpolate`."""


class UpsamplingBilinear2d(Borrowing, nn.UpsamplingBilinear2d):
    """`torch.nn.UpsamplingBilinear2d`, computed by `torchnnx.interpolate`."""


class ConstantPad1d(Borrowing, nn.ConstantPad1d):
    """`torch.nn.ConstantPad1d`, computed by `torchnnx.pad`."""


class ConstantPad2d(Borrowing, nn.ConstantPad2d):
    """`torch.nn.ConstantPad2d`, computed by `torchnnx.pad`."""


class ConstantPad3d(Borrowing, nn.ConstantPad3d):
    """`torch.nn.ConstantPad3d`, computed by `torchnnx.pad`."""


class ZeroPad1d(Borrowing, nn.ZeroPad1d):
    """`torch.nn.ZeroPad1d`, computed by `torchnnx.pad`."""


class ZeroPad2d(Borrowing, nn.ZeroPad2d):
    """`torch.nn.ZeroPad2d`, computed by `torchnnx.pad`."""


class ZeroPad3d(Borrowing, nn.ZeroPad3d):
    """`torch.nn.ZeroPad3d`, computed by `torchnnx.pad`."""


class ReflectionPad1d(Borrowing, nn.ReflectionPad1d):
    """`torch.nn.ReflectionPad1d`, computed by `torchnnx.pad`."""


class ReflectionPad2d(Borrowing, nn.ReflectionPad2d):
    """`torch.nn.ReflectionPad2d`, computed by `torchnnx.pad`."""


class ReflectionPad3d(Borrowing, nn.ReflectionPad3d):
    """`torch.nn.ReflectionPad3d`, computed by `torchnnx.pad`."""


class ReplicationPad1d(Borrowing, nn.ReplicationPad1d):
    """`torch.nn.ReplicationPad1d`, computed by `torchnnx.pad`."""


class ReplicationPad2d(Borrowing, nn.ReplicationPad2d):
    """`torch.nn.ReplicationPad2d`, computed by `torchnnx.pad`."""


class ReplicationPad3d(Borrowing, nn.ReplicationPad3d):
    """`torch.nn.ReplicationPad3d`, computed by `torchnnx.pad`."""


class CircularPad1d(Borrowing, nn.CircularPad1d):
    """`torch.nn.CircularPad1d`, computed by `torchnnx.pad`."""


class CircularPad2d(Borrowing, nn.CircularPad2d):
    """`torch.nn.CircularPad2d`, computed by `torchnnx.pad`."""


class CircularPad3d(Borrowing, nn.CircularPad3d):
    """`torch.nn.CircularPad3d`, computed by `torchnnx.pad`."""


class AdaptiveAvgPool1d(Borrowing, nn.AdaptiveAvgPool1d):
    """`torch.nn.AdaptiveAvgPool1d`, computed by `torchnnx.adaptive_meanpool`."""


class AdaptiveAvgPool2d(Borrowing, nn.AdaptiveAvgPool2d):
    """`torch.nn.AdaptiveAvgPool2d`, computed by `torchnnx.adaptive_meanpool`."""


class AdaptiveAvgPool3d(Borrowing, nn.AdaptiveAvgPool3d):
    """`torch.nn.AdaptiveAvgPool3d`, computed by `torchnnx.adaptive_meanpool`."""
