"""A dense layer and its two gradients, each as one call of cuBLAS."""

import torch
from torch import Tensor, mm
from torch.nn.functional import linear

from torchnnx._kernels.settings import with_matmul_precision
from torchnnx._ops.convolution.layer import Layer


def _by_group(rows: Tensor, groups: int) -> Tensor:
    return rows.unflatten(-1, (groups, -1)).transpose(0, 1)


def _grouped(rows: Tensor, matrices: Tensor, bias: Tensor | None) -> Tensor:
    """Each group's columns of `rows` times its own matrix, as under `vmap`."""
    groups, _, width = matrices.shape
    result = rows.new_empty(len(rows), groups * width)
    left, out = _by_group(rows, groups), _by_group(result, groups)
    if bias is None:
        torch.bmm(left, matrices, out=out)
    else:
        torch.baddbmm(_by_group(bias[None], groups), left, matrices, out=out)
    return result


def _grouped_outer(y: Tensor, x: Tensor, groups: int) -> Tensor:
    result = x.new_empty(y.shape[1], x.shape[1] // groups)
    out = result.unflatten(0, (groups, -1))
    torch.bmm(_by_group(y, groups).mT, _by_group(x, groups), out=out)
    return result


def conv(x: Tensor, weight: Tensor, bias: Tensor | None, layer: Layer) -> Tensor:
    if layer.groups > 1:
        return with_matmul_precision(_grouped, x, weight.unflatten(0, (layer.groups, -1)).mT, bias)
    return with_matmul_precision(linear, x, weight, bias)


def conv_data_grad(y: Tensor, weight: Tensor, bias: Tensor | None, layer: Layer) -> Tensor:
    if layer.groups > 1:
        return with_matmul_precision(_grouped, y, weight.unflatten(0, (layer.groups, -1)), bias)
    if bias is None:
        return with_matmul_precision(mm, y, weight)
    return with_matmul_precision(torch.addmm, bias, y, weight)


def conv_filter_grad(x: Tensor, y: Tensor, layer: Layer) -> Tensor:
    if layer.groups > 1:
        return with_matmul_precision(_grouped_outer, y, x, layer.groups)
    return with_matmul_precision(mm, y.t(), x)
