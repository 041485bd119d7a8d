"""`torch.nn.functional`'s names and signatures, on our kernels.

A call that they do not cover, such as one on a complex or sparse tensor, goes to stock, and
so does every name that is not in `__all__`.
"""

from typing import TYPE_CHECKING, Any

import torch

from torchnnx.functional import (  # noqa: F401  (each adds its family to FUNCTIONS)
    _activation,
    _attention,
    _columns,
    _convolution,
    _normalization,
    _pooling,
    _resampling,
)
from torchnnx.functional._stand_in import FUNCTIONS as _FUNCTIONS

globals().update(_FUNCTIONS)
__all__ = list(_FUNCTIONS)


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(torch.nn.functional, name)


if TYPE_CHECKING:
    from torchnnx.functional._signatures import *  # noqa: F403
