"""The norms and softmax."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from torchnnx import functional
from torchnnx.functional._stand_in import borrowed
from torchnnx.nn._drop_in import Borrowing, as_stock_method

# The mixin calls into a later base, and torch's lazy classes retype their parameters.
# mypy: disable-error-code="misc,assignment"


class _InstanceNorm(Borrowing):
    """Stock's `forward` leaves the norm itself to another method."""

    _stock_norm: Callable[..., Tensor]
    _norm: Callable[..., Tensor]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        method = super()._apply_instance_norm
        cls._stock_norm = as_stock_method(method, "_stock_norm")
        cls._norm = borrowed(method, F=functional)

    def _apply_instance_norm(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return self._stock_norm(input)
        else:
            return self._norm(input)


class BatchNorm1d(Borrowing, nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d`, computed by `torchnnx.batch_norm`."""


class BatchNorm2d(Borrowing, nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d`, computed by `torchnnx.batch_norm`."""


class BatchNorm3d(Borrowing, nn.BatchNorm3d):
    """`torch.nn.BatchNorm3d`, computed by `torchnnx.batch_norm`."""


class InstanceNorm1d(_InstanceNorm, nn.InstanceNorm1d):
    """`torch.nn.InstanceNorm1d`, computed by `torchnnx.instance_norm`."""


class InstanceNorm2d(_InstanceNorm, nn.InstanceNorm2d):
    """`torch.nn.InstanceNorm2d`, computed by `torchnnx.instance_norm`."""


class InstanceNorm3d(_InstanceNorm, nn.InstanceNorm3d):
    """`torch.nn.InstanceNorm3d`, computed by `torchnnx.instance_norm`."""


class GroupNorm(Borrowing, nn.GroupNorm):
    """`torch.nn.GroupNorm`, computed by `torchnnx.group_norm`."""


class LayerNorm(Borrowing, nn.LayerNorm):
    """`torch.nn.LayerNorm`, computed by `torchnnx.layer_norm`."""


class Softmax(Borrowing, nn.Softmax):
    """`torch.nn.Softmax`, computed by `torchnnx.softmax`."""


class Softmax2d(Borrowing, nn.Softmax2d):
    """`torch.nn.Softmax2d`, computed by `torchnnx.softmax`."""


class LogSoftmax(Borrowing, nn.LogSoftmax):
    """`torch.nn.LogSoftmax`, computed by `torchnnx.log_softmax`."""


class RMSNorm(Borrowing, nn.RMSNorm):
    """`torch.nn.RMSNorm`, computed by `torchnnx.rms_norm`."""

    def forward(self, x: Tensor) -> Tensor:  # stock's argument has this name
        if torch.jit.is_scripting():
            return self._stock(x)
        else:
            return self._run(x)


class LazyBatchNorm1d(Borrowing, nn.LazyBatchNorm1d):
    """Becomes a `BatchNorm1d` when it first runs."""

    cls_to_become = BatchNorm1d


class LazyBatchNorm2d(Borrowing, nn.LazyBatchNorm2d):
    """Becomes a `BatchNorm2d` when it first runs."""

    cls_to_become = BatchNorm2d


class LazyBatchNorm3d(Borrowing, nn.LazyBatchNorm3d):
    """Becomes a `BatchNorm3d` when it first runs."""

    cls_to_become = BatchNorm3d


class LazyInstanceNorm1d(_InstanceNorm, nn.LazyInstanceNorm1d):
    """Becomes an `InstanceNorm1d` when it first runs."""

    cls_to_become = InstanceNorm1d


class LazyInstanceNorm2d(_InstanceNorm, nn.LazyInstanceNorm2d):
    """Becomes an `InstanceNorm2d` when it first runs."""

    cls_to_become = InstanceNorm2d


class LazyInstanceNorm3d(_InstanceNorm, nn.LazyInstanceNorm3d):
    """Becomes an `InstanceNorm3d` when it first runs."""

    cls_to_become = InstanceNorm3d
