"""Neural network ops on hand-written kernels, differentiable to any order."""

from typing import TYPE_CHECKING

from torchnnx import functional, nn
from torchnnx._kernels.backend import build_info
from torchnnx._ops.jet import released as _released  # noqa: F401  (for older exported programs)
from torchnnx._version import __version__
from torchnnx.acceleration import accelerated
from torchnnx.activation import FUNCTIONS as _ACTIVATIONS
from torchnnx.activation import bias_act
from torchnnx.call_coverage import Coverage, coverage
from torchnnx.columns import col2im, im2col
from torchnnx.conversion import accelerate, convert, revert
from torchnnx.convolution import conv, conv_data_grad, conv_filter_grad, conv_transpose
from torchnnx.diff import (
    Laplacian,
    LaplacianFallbackWarning,
    batched_hessian,
    batched_jacobian,
    bilaplacian,
    divergence,
    gradient_penalty,
    laplacian,
    partials,
    taylor,
    value_and_jvp,
    value_and_vjp,
)
from torchnnx.linear import dense
from torchnnx.normalization import (
    batch_norm,
    group_norm,
    instance_norm,
    layer_norm,
    log_softmax,
    rms_norm,
    softmax,
)
from torchnnx.pooling import lpnormpool, maxpool, meanpool
from torchnnx.resampling import adaptive_meanpool, interpolate, pad
from torchnnx.scaled_attention import attention

__all__ = [
    "Coverage",
    "Laplacian",
    "LaplacianFallbackWarning",
    "__version__",
    "accelerate",
    "accelerated",
    "adaptive_meanpool",
    "attention",
    "batch_norm",
    "batched_hessian",
    "batched_jacobian",
    "bias_act",
    "bilaplacian",
    "build_info",
    "col2im",
    "conv",
    "conv_data_grad",
    "conv_filter_grad",
    "conv_transpose",
    "convert",
    "coverage",
    "dense",
    "divergence",
    "functional",
    "gradient_penalty",
    "group_norm",
    "im2col",
    "instance_norm",
    "interpolate",
    "laplacian",
    "layer_norm",
    "log_softmax",
    "lpnormpool",
    "maxpool",
    "meanpool",
    "nn",
    "pad",
    "partials",
    "revert",
    "rms_norm",
    "softmax",
    "taylor",
    "value_and_jvp",
    "value_and_vjp",
]

# The activations are made from their table.
globals().update(_ACTIVATIONS)
__all__ += list(_ACTIVATIONS)

if TYPE_CHECKING:
    from torchnnx._signatures import *  # noqa: F403
