"""Pooling, convolution and activations on hand-written kernels, differentiable to any order."""

from typing import TYPE_CHECKING

from torchnnx import functional, nn
from torchnnx._kernels.backend import build_info
from torchnnx._version import __version__
from torchnnx.activation import FUNCTIONS as _ACTIVATIONS
from torchnnx.activation import bias_act
from torchnnx.columns import col2im, im2col
from torchnnx.conversion import convert, revert
from torchnnx.convolution import conv, conv_data_grad, conv_filter_grad, conv_transpose
from torchnnx.diff import (
    Laplacian,
    LaplacianFallbackWarning,
    batched_hessian,
    batched_jacobian,
    gradient_penalty,
    laplacian,
    value_and_jvp,
    value_and_vjp,
)
from torchnnx.linear import dense
from torchnnx.pooling import lpnormpool, maxpool, meanpool

__all__ = [
    "Laplacian",
    "LaplacianFallbackWarning",
    "__version__",
    "batched_hessian",
    "batched_jacobian",
    "bias_act",
    "build_info",
    "col2im",
    "conv",
    "conv_data_grad",
    "conv_filter_grad",
    "conv_transpose",
    "convert",
    "dense",
    "functional",
    "gradient_penalty",
    "im2col",
    "laplacian",
    "lpnormpool",
    "maxpool",
    "meanpool",
    "nn",
    "revert",
    "value_and_jvp",
    "value_and_vjp",
]

# The activations are made from their table.
globals().update(_ACTIVATIONS)
__all__ += list(_ACTIVATIONS)

if TYPE_CHECKING:
    from torchnnx._signatures import *  # noqa: F403
