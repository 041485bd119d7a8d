"""Modules on our kernels. Each that has a namesake in `torch.nn` is a subclass of it."""

from typing import TYPE_CHECKING

from torchnnx.nn._activation import MODULES as _ACTIVATIONS
from torchnnx.nn._convolution import (
    Conv1d,
    Conv2d,
    Conv3d,
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
    LazyConv1d,
    LazyConv2d,
    LazyConv3d,
    LazyConvTranspose1d,
    LazyConvTranspose2d,
    LazyConvTranspose3d,
)
from torchnnx.nn._linear import Dense, LazyLinear, Linear
from torchnnx.nn._pooling import (
    AvgPool1d,
    AvgPool2d,
    AvgPool3d,
    Fold,
    MaxPool1d,
    MaxPool2d,
    MaxPool3d,
    Unfold,
)

__all__ = [
    "AvgPool1d",
    "AvgPool2d",
    "AvgPool3d",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "Dense",
    "Fold",
    "LazyConv1d",
    "LazyConv2d",
    "LazyConv3d",
    "LazyConvTranspose1d",
    "LazyConvTranspose2d",
    "LazyConvTranspose3d",
    "LazyLinear",
    "Linear",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
    "Unfold",
]

globals().update(_ACTIVATIONS)
__all__ += list(_ACTIVATIONS)

for _name in __all__:  # pickles refer to the public name, which outlives the file it is defined in
    globals()[_name].__module__ = __name__

if TYPE_CHECKING:
    from torchnnx.nn._signatures import *  # noqa: F403
