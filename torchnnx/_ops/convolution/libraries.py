"""Which convolutions run on torch's libraries in place of our kernels.

A library allocates its own result, so its functions return that and fill nothing.
"""

from collections.abc import Callable
from types import ModuleType

from torch import Tensor

from torchnnx._kernels import composed
from torchnnx._kernels.backend import backend_for, cpu
from torchnnx._ops.convolution import matmul, vendor
from torchnnx._ops.convolution.layer import Layer

# Up to this many input times output channels in a group, a layer is bound by memory.
MOST_DIRECT_CHANNEL_PAIRS = 128


def library_for(
    first: Tensor, second: Tensor, layer: Layer, channel_pairs: Callable[[], int]
) -> ModuleType | None:
    """`first` and `second` are the two factors."""
    if layer.algorithm == "auto":
        backend = backend_for(first)
        if backend is cpu or (backend is composed and not first.is_cuda):
            return None
        suits = (
            layer.window.kernel and not layer.channels_last and backend.conv is not composed.conv
        )
        if suits and channel_pairs() <= MOST_DIRECT_CHANNEL_PAIRS:
            return None
    elif layer.algorithm != "vendor":
        return None
    if first.numel() == 0 or second.numel() == 0:  # the libraries refuse some of these
        return None
    return vendor if layer.window.kernel else matmul
