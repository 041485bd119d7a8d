"""`torch.nn.functional`'s names and signatures, on our kernels.

A call that they do not cover, such as one on a complex or sparse tensor, goes to stock, and
so does every name that is not listed here.
"""

from typing import TYPE_CHECKING, Any

import torch

from torchnnx.functional._activation import FUNCTIONS as _ACTIVATIONS
from torchnnx.functional._attention import (
    multi_head_attention_forward,
    scaled_dot_product_attention,
)
from torchnnx.functional._convolution import (
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
    linear,
)
from torchnnx.functional._normalization import (
    batch_norm,
    group_norm,
    instance_norm,
    layer_norm,
    log_softmax,
    rms_norm,
    softmax,
)
from torchnnx.functional._pooling import (
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    fold,
    max_pool1d,
    max_pool1d_with_indices,
    max_pool2d,
    max_pool2d_with_indices,
    max_pool3d,
    max_pool3d_with_indices,
    unfold,
)
from torchnnx.functional._resampling import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
    interpolate,
    pad,
)

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "batch_norm",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "fold",
    "group_norm",
    "instance_norm",
    "interpolate",
    "layer_norm",
    "linear",
    "log_softmax",
    "max_pool1d",
    "max_pool1d_with_indices",
    "max_pool2d",
    "max_pool2d_with_indices",
    "max_pool3d",
    "max_pool3d_with_indices",
    "multi_head_attention_forward",
    "pad",
    "rms_norm",
    "scaled_dot_product_attention",
    "softmax",
    "unfold",
]

globals().update(_ACTIVATIONS)
__all__ += list(_ACTIVATIONS)


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(torch.nn.functional, name)


if TYPE_CHECKING:
    from torchnnx.functional._signatures import *  # noqa: F403
