"""The window of a pooling call, and the one memory format that all its tensors are brought into."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchnnx._base.layout import empty, memory_format
from torchnnx._base.window import Window


class Geometry(NamedTuple):
    window: Window
    channels_last: bool

    def output(self, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        shape = like.shape
        return empty(like, (shape[0], shape[1], *self.window.output), self.channels_last, dtype)

    def input(self, like: Tensor) -> Tensor:
        shape = like.shape
        return empty(like, (shape[0], shape[1], *self.window.input), self.channels_last)

    def dense(self, tensor: Tensor | None) -> Any:
        if tensor is None:
            return None
        if self.channels_last:
            return tensor.contiguous(memory_format=memory_format(tensor.ndim, True))
        return tensor.contiguous()
