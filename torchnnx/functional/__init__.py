"""`torch.nn.functional`'s names and signatures, on our kernels.

A call that they do not cover, such as one on a complex or sparse tensor, goes to stock.
"""

from typing import TYPE_CHECKING

from torchnnx.functional._activation import FUNCTIONS as _ACTIVATIONS
from torchnnx.functional._convolution import (
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
    linear,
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

__all__ = [
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "fold",
    "linear",
    "max_pool1d",
    "max_pool1d_with_indices",
    "max_pool2d",
    "max_pool2d_with_indices",
    "max_pool3d",
    "max_pool3d_with_indices",
    "unfold",
]

globals().update(_ACTIVATIONS)
__all__ += list(_ACTIVATIONS)

if TYPE_CHECKING:
    from torchnnx.functional._signatures import *  # noqa: F403
