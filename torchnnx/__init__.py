"""Neural network ops on hand-written kernels, differentiable to any order."""

import sys
import types
from typing import TYPE_CHECKING

from torchnnx import functional, nn
from torchnnx._compile.errors import CompileError, CompileWarning
from torchnnx._compile.public import compile
from torchnnx._kernels.backend import build_info
from torchnnx._ops.activation.public import FUNCTIONS as _ACTIVATIONS
from torchnnx._ops.activation.public import bias_act
from torchnnx._ops.attention.public import attention
from torchnnx._ops.columns.public import col2im, im2col
from torchnnx._ops.convolution.dense import dense
from torchnnx._ops.convolution.public import conv, conv_data_grad, conv_filter_grad, conv_transpose
from torchnnx._ops.normalization.cross_entropy import cross_entropy
from torchnnx._ops.normalization.public import (
    batch_norm,
    group_norm,
    instance_norm,
    layer_norm,
    log_softmax,
    rms_norm,
    softmax,
)
from torchnnx._ops.pooling.public import lpnormpool, maxpool, meanpool
from torchnnx._ops.resampling.public import adaptive_meanpool, interpolate, pad
from torchnnx._routing.acceleration import accelerate, accelerated
from torchnnx._routing.coverage import Coverage, coverage
from torchnnx._routing.modules import mark_of_format_2
from torchnnx._version import __version__
from torchnnx.diff.batched import batched_hessian, batched_jacobian
from torchnnx.diff.check.public import Checked, DerivativeError, check
from torchnnx.diff.engine import LaplacianFallbackWarning
from torchnnx.diff.operators import Laplacian, bilaplacian, divergence, laplacian, partials, taylor
from torchnnx.diff.products import gradient_penalty, value_and_jvp, value_and_vjp
from torchnnx.nn._conversion import convert, revert

__all__ = [
    "Checked",
    "CompileError",
    "CompileWarning",
    "Coverage",
    "DerivativeError",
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
    "check",
    "col2im",
    "compile",
    "conv",
    "conv_data_grad",
    "conv_filter_grad",
    "conv_transpose",
    "convert",
    "coverage",
    "cross_entropy",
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

# Pickles name these as `torchnnx.<name>`, which outlives the file that defines them.
for _name in __all__:
    if callable(globals()[_name]):
        globals()[_name].__module__ = __name__

# Pickles of releases 0.1 and 0.2 name the files of that time.
_former = types.ModuleType("pickled names")
vars(_former).update({name: globals()[name] for name in __all__}, AcceleratedCall=mark_of_format_2)
for _name in (
    *("acceleration", "activation", "call_coverage", "columns", "conversion", "convolution"),
    *("diff.forward_laplacian", "diff.helpers"),
    *("linear", "normalization", "pooling", "resampling", "scaled_attention"),
):
    sys.modules[f"{__name__}.{_name}"] = _former

if TYPE_CHECKING:
    from torchnnx._ops.activation._signatures import *  # noqa: F403
