"""The options that a convolution shares with all its derivatives."""

from typing import NamedTuple

from torchnnx._base.window import Window
from torchnnx._core.schema import Size


class Layer(NamedTuple):
    window: Window
    groups: Size
    algorithm: str
    channels_last: bool

    def for_kernels(self) -> tuple[Window, int, str]:
        """Of the calls that ask for the vendor's library, kernels get those that it refuses."""
        return self.window, self.groups, "auto" if self.algorithm == "vendor" else self.algorithm


DENSE = Layer(Window(), 1, "auto", False)
