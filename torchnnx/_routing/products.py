"""torch's matrix products, where one factor is a single matrix and so a dense layer's weight."""

from typing import Any

from torch import Tensor

from torchnnx._base.checks import check_companion, check_tensor
from torchnnx._base.results import reshaped
from torchnnx._core.gate import spared
from torchnnx._core.redirection import Declined, Ready
from torchnnx._ops.convolution.bilinear import conv_data_grad
from torchnnx._ops.convolution.dense import as_rows, check_dense, dense
from torchnnx._ops.convolution.layer import DENSE
from torchnnx._ops.convolution.public import conv


def _times_matrix(x: Tensor, matrix: Tensor, bias: Tensor | None) -> Ready[Tensor]:
    """The matrix's gradient has the layout of the matrix, whether that is transposed or not."""
    check_dense(x, matrix, bias, True)

    def run() -> Tensor:
        vector = bias if bias is None or bias.ndim == 1 else bias.squeeze(0)
        if matrix.stride(0) < matrix.stride(1):
            return dense(x, matrix.t(), vector)
        if x.ndim == 2:
            return conv_data_grad(x, matrix, vector, DENSE)
        y = conv_data_grad(as_rows(x), matrix, vector, DENSE)
        return reshaped(y, (*x.shape[:-1], matrix.shape[1]))

    return run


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
    check_tensor("matmul", "input", input)
    check_companion("matmul", "other", other, "input", input, autocast=True)
    if other.shape[-2] != input.shape[1] or other.shape[-1] == 0:
        return Declined("the factors do not fit, or one is empty")

    def columns() -> Tensor:  # stock multiplies a transposed copy
        return (spared(other, input) if input.requires_grad else other).flatten(0, -3)

    shape = (*other.shape[:-2], input.shape[0], other.shape[-1])
    return lambda: reshaped(conv(columns(), input.unsqueeze(2)), shape)


def addmm(
    input: Any, mat1: Tensor, mat2: Tensor, *, beta: Any = 1, alpha: Any = 1
) -> Ready[Tensor] | Declined:
    for name, factor in (("mat1", mat1), ("mat2", mat2)):
        check_tensor("addmm", name, factor)
        if factor.ndim != 2:
            return Declined("a factor is not a matrix")
    if beta != 1 or alpha != 1:
        return Declined("alpha or beta is not 1")
    return _times_matrix(mat1, mat2, input)


def mm(input: Tensor, mat2: Tensor) -> Ready[Tensor] | Declined:
    return addmm(None, input, mat2)
