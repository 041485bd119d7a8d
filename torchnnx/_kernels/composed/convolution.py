"""Convolution as one matrix product per tap."""

import torch
from torch import Tensor

from torchnnx._base.dtypes import widened
from torchnnx._base.window import Window
from torchnnx._kernels.composed.activation import activation
from torchnnx._kernels.composed.taps import taps


def _grouped(tensor: Tensor, axis: int, groups: int) -> Tensor:
    return widened(tensor).unflatten(axis, (groups, tensor.shape[axis] // groups))


def _finish(result: Tensor, total: Tensor, bias: Tensor | None) -> None:
    total = total.flatten(1, 2)
    result.copy_(total if bias is None else total + bias.reshape(-1, *[1] * (total.ndim - 2)))


def conv(
    y: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, window: Window, groups: int, _: str
) -> None:
    total, x, weight = (
        _grouped(torch.zeros_like(y), 1, groups),
        _grouped(x, 1, groups),
        _grouped(weight, 0, groups),
    )
    for tap, read, written in taps(window):
        total[written] += torch.einsum("ngc...,goc->ngo...", x[read], weight[tap])
    _finish(y, total, bias)


def conv_act(
    y: Tensor,
    z: Tensor | None,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    parameter: Tensor | None,
    window: Window,
    groups: int,
    algorithm: str,
    name: str,
    first: float,
    second: float,
) -> None:
    total = widened(y)
    conv(total, x, weight, bias, window, groups, algorithm)
    if z is not None:
        z.copy_(total)
    activation(y, total, None, parameter, (), name, first, second, 1, 0, 0)


def conv_data_grad(
    x: Tensor, y: Tensor, weight: Tensor, bias: Tensor | None, window: Window, groups: int, _: str
) -> None:
    total, y, weight = (
        _grouped(torch.zeros_like(x), 1, groups),
        _grouped(y, 1, groups),
        _grouped(weight, 0, groups),
    )
    for tap, written, read in taps(window):
        total[written] += torch.einsum("ngo...,goc->ngc...", y[read], weight[tap])
    _finish(x, total, bias)


def conv_filter_grad(
    weight: Tensor, x: Tensor, y: Tensor, window: Window, groups: int, _: str
) -> None:
    x, y = _grouped(x, 1, groups), _grouped(y, 1, groups)
    weight.zero_()
    for tap, in_x, in_y in taps(window):
        weight[tap] = torch.einsum("ngo...,ngc...->goc", y[in_y], x[in_x]).flatten(0, 1)
