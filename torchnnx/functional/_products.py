"""torch's matrix products, where one factor is a single matrix and so a dense layer's weight."""

from typing import Any

from torch import Tensor

from torchnnx._base.checks import check_tensor
from torchnnx._base.results import reshaped
from torchnnx._core.redirection import Declined, Ready
from torchnnx._core.remembered import remembered
from torchnnx._ops.convolution.bilinear import conv_data_grad
from torchnnx._ops.convolution.dense import as_rows, check_dense, dense
from torchnnx._ops.convolution.layer import DENSE
from torchnnx._ops.convolution.public import checked_conv, conv


@remembered(tensors=3)
def _check_factors(x: Tensor, matrix: Tensor, bias: Tensor | None) -> None:
    check_dense(x, matrix.t(), bias)


def _times_matrix(x: Tensor, matrix: Tensor, bias: Tensor | None) -> Ready[Tensor]:
    """The matrix's gradient has the layout of the matrix, whether that is transposed or not."""
    _check_factors(x, matrix, bias)
    if matrix.stride(0) < matrix.stride(1):
        return lambda: dense(x, matrix.t(), bias)
    if x.ndim == 2:
        return lambda: conv_data_grad(x, matrix, bias, DENSE)
    shape = (*x.shape[:-1], matrix.shape[1])
    return lambda: reshaped(conv_data_grad(as_rows(x), matrix, bias, DENSE), shape)


def matmul(input: Tensor, other: Tensor) -> Ready[Tensor] | Declined:
    if not (isinstance(input, Tensor) and isinstance(other, Tensor)):
        return Declined("a factor is not a tensor")
    if other.ndim == 2:
        return _times_matrix(input, other, None)
    if input.ndim != 2 or other.ndim == 0:
        return Declined("neither factor is a single matrix")
    if other.ndim == 1:
        check_dense(other, input, None)
        return lambda: dense(other, input)
    columns, filters = other.flatten(0, -3), input.unsqueeze(2)
    checked_conv(columns, filters, None, 1, 0, 1, 1, "auto")
    shape = (*other.shape[:-2], input.shape[0], other.shape[-1])
    return lambda: reshaped(conv(columns, filters), shape)


def addmm(
    input: Any, mat1: Tensor, mat2: Tensor, *, beta: Any = 1, alpha: Any = 1
) -> Ready[Tensor] | Declined:
    for name, factor in (("mat1", mat1), ("mat2", mat2)):
        check_tensor("addmm", name, factor)
        if factor.ndim != 2:
            return Declined("a factor is not a matrix")
    if beta != 1 or alpha != 1:
        return Declined("alpha or beta is not 1")
    is_row = isinstance(input, Tensor) and input.ndim == 2 and input.shape[0] == 1
    return _times_matrix(mat1, mat2, input.squeeze(0) if is_row else input)


def mm(input: Tensor, mat2: Tensor) -> Ready[Tensor] | Declined:
    return addmm(None, input, mat2)
