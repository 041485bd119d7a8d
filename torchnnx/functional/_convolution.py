"""Convolutions and `linear` with stock's signatures."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from torchnnx._base.window import Padding, Sizes
from torchnnx._core.redirection import Ready
from torchnnx._ops.convolution import public as ours
from torchnnx._ops.convolution.dense import check_dense, dense
from torchnnx.functional._stand_in import check_rank, per_axis_or_one, stand_in, typed_as


def _conv(rank: int) -> Callable[..., Tensor]:
    name = f"conv{rank}d"

    def conv(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: Padding = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        *,
        algorithm: str = "auto",
    ) -> Ready[Tensor]:
        """Its namesake in `torch.nn.functional`, computed by `torchnnx.conv`."""
        check_rank(name, "weight", weight, rank + 2)
        stride, padding, dilation = map(per_axis_or_one, (stride, padding, dilation))
        arguments = input, weight, bias, stride, padding, dilation, groups
        ours.checked_conv(*arguments, algorithm)
        return lambda: ours.conv(*arguments, algorithm=algorithm)

    return stand_in(name, conv, getattr(F, name))


def _conv_transpose(rank: int) -> Callable[..., Tensor]:
    name = f"conv_transpose{rank}d"

    def conv_transpose(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: Padding = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        dilation: Sizes = 1,
        *,
        algorithm: str = "auto",
    ) -> Ready[Tensor]:
        """Its namesake in `torch.nn.functional`, computed by `torchnnx.conv_transpose`."""
        check_rank(name, "weight", weight, rank + 2)
        stride, padding, extra, dilation = map(
            per_axis_or_one, (stride, padding, output_padding, dilation)
        )
        arguments = input, weight, bias, stride, padding, extra, groups, dilation
        ours.checked_conv_transpose(*arguments, algorithm)
        return lambda: ours.conv_transpose(*arguments, algorithm=algorithm)

    return stand_in(name, conv_transpose, getattr(F, name))


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Ready[Tensor]:
    """Its namesake in `torch.nn.functional`, computed by `torchnnx.dense`."""
    check_dense(input, weight, bias)
    return lambda: dense(input, weight, bias)


linear = stand_in("linear", _linear, F.linear)
conv1d = typed_as(F.conv1d, _conv(1))
conv2d = typed_as(F.conv2d, _conv(2))
conv3d = typed_as(F.conv3d, _conv(3))
conv_transpose1d = typed_as(F.conv_transpose1d, _conv_transpose(1))
conv_transpose2d = typed_as(F.conv_transpose2d, _conv_transpose(2))
conv_transpose3d = typed_as(F.conv_transpose3d, _conv_transpose(3))
