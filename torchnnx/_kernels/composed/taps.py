"""A window as a list of strided slices, one per tap."""

import itertools
from collections.abc import Iterator
from typing import Any

from torchnnx._base.window import Window

Index = tuple[Any, ...]


def taps(window: Window) -> Iterator[tuple[Index, Index, Index]]:
    """Indices into (kernel, input, output) for each tap that meets the input, in order."""
    per_axis = []
    for size, output, kernel, stride, dilation, low, _ in window.axes():
        entries = []
        lowest = max(0, (low - (output - 1) * stride) // dilation)
        for tap in range(lowest, min(kernel, (size - 1 + low) // dilation + 1)):
            offset = tap * dilation - low
            first, last = (
                max(0, -(offset // stride)),
                min(output - 1, (size - 1 - offset) // stride),
            )
            if first <= last:
                read = slice(first * stride + offset, last * stride + offset + 1, stride)
                entries.append((tap, read, slice(first, last + 1)))
        per_axis.append(entries)
    for entry in itertools.product(*per_axis):
        kernel_index, input_index, output_index = (
            (..., *[axis[part] for axis in entry]) for part in range(3)
        )
        yield kernel_index, input_index, output_index
