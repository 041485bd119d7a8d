"""Which elements share their statistics, in one call and in the calls that `vmap` stacks."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from torchnnx._core.batching import fold, mapped_first
from torchnnx._core.schema import Size
from torchnnx._kernels.composed.normalization import SOFTMAXES, STATISTICS


class Grouping(NamedTuple):
    """x is (*samples, *channels, *positions). Each channel has its own weight and bias.

    A norm's group is some of a sample's channels, at all positions. A softmax's is all of them, at
    one position.
    """

    form: str  # as in csrc/core/normalization.h
    start: int  # the first axis of the channels
    end: int
    groups: Size
    across: bool  # whether a group takes in all samples
    channels_last: bool
    eps: float

    def sizes(self, shape: Sequence[int]) -> tuple[int, int, int]:
        start, end = self.start, self.end
        return math.prod(shape[:start]), math.prod(shape[start:end]), math.prod(shape[end:])

    def statistics_shape(self, shape: Sequence[int]) -> tuple[int, int, int]:
        samples, _, positions = self.sizes(shape)
        groups = positions if self.form in SOFTMAXES else self.groups
        return STATISTICS, 1 if self.across else samples, groups

    def layout(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The kernels' blocks, rows, columns, width and repeat."""
        samples, channels, positions = self.sizes(shape)
        if self.form in SOFTMAXES:
            if positions > 1:
                return samples, channels, positions, 1, 1
            return samples, 1, channels, channels, 1
        blocks, rows = (1, samples) if self.across else (samples, 1)
        width = channels // max(self.groups, 1)
        if self.channels_last:
            return blocks, rows * positions, channels, width, 1
        return blocks, rows, channels * positions, width * positions, positions

    def mapped(self) -> "Grouping":
        """For one more axis of samples in front."""
        return self._replace(start=self.start + 1, end=self.end + 1)

    def in_memory_order(self, data: Tensor | None) -> Any:
        if data is None:
            return None
        return (data.movedim(1, -1) if self.channels_last else data).contiguous()


class Stacking:
    """The mapped axis as more samples or, if each call needs sums of its own, as more channels."""

    def __init__(self, grouping: Grouping, x: Tensor, size: int, as_channels: bool) -> None:
        """`x` has the mapped axis first."""
        self.size, self.shape = size, x.shape
        self.sizes = grouping.sizes(x.shape[1:])
        self.as_channels = as_channels or grouping.across
        self.statistics_axis = 2 if self.as_channels else 1
        groups = grouping.groups * size if self.as_channels else grouping.groups
        self.grouping = grouping._replace(start=1, end=2, groups=groups, channels_last=False)

    def data(self, tensor: Tensor | None, dim: int | None) -> Any:
        if tensor is None:
            return None
        tensor = mapped_first(tensor, dim, self.size).reshape(self.size, *self.sizes)
        return fold(tensor, 0, self.size, 1 if self.as_channels else 0)

    def parameter(self, tensor: Tensor | None, dim: int | None) -> Any:
        if tensor is None or not self.as_channels:
            return tensor
        return mapped_first(tensor, dim, self.size).flatten()

    def row(self, tensors: Sequence[Any], dims: Sequence[Any]) -> list[Any]:
        """x, the weight and the bias, or their directions."""
        changes = (self.data, self.parameter, self.parameter)
        return [change(t, dim) for change, t, dim in zip(changes, tensors, dims, strict=True)]

    def unstacked(self, result: Tensor) -> Tensor:
        if self.as_channels:
            result = result.unflatten(1, (self.size, self.sizes[1])).transpose(0, 1)
        return result.reshape(self.shape)
