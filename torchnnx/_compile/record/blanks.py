"""Tensors that are made empty, and that C++ may then fill through their address, with no op."""

import torch
from torch import Tensor

from torchnnx._compile.record.memory import Memory

_MARK = 1  # in each byte


def _bytes_of(real: Tensor) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=real.device).set_(real.untyped_storage())


class Blanks:
    def __init__(self) -> None:
        # Whether torch is in a call that fills a tensor from numbers that the guards hold.
        self.are_constants = False
        self.memories: dict[Memory, bool] = {}  # with that flag

    def add(self, memory: Memory, real: Tensor) -> None:
        if not real.is_meta:
            _bytes_of(real).fill_(_MARK)
            self.memories[memory] = self.are_constants

    def was_filled(self, memory: Memory, real: Tensor) -> bool:
        return not memory.writes and bool((_bytes_of(real) != _MARK).any())
