"""Mean pooling and its transpose."""

from typing import NamedTuple

from torch import Tensor

from torchnnx._core.declare import declare
from torchnnx._core.kinds import Linear
from torchnnx._core.schema import Size
from torchnnx._kernels.backend import backend_for
from torchnnx._ops.pooling.geometry import Geometry


class Count(NamedTuple):
    """What a window's sum is divided by."""

    include_padding: bool
    divisor: Size  # in place of the count, unless it is 0


class MeanPool(Linear, name="meanpool"):
    x: Tensor
    geometry: Geometry
    count: Count

    def allocate(self) -> Tensor:
        return self.geometry.output(self.x)

    def fill(self, y: Tensor) -> None:
        geometry = self.geometry
        backend_for(y).meanpool(y, geometry.dense(self.x), geometry.window, *self.count)

    def transpose(self, cotangent: Tensor) -> Tensor:
        return meanpool_transpose(cotangent, self.geometry, self.count)


class MeanPoolTranspose(Linear, name="meanpool_transpose"):
    y: Tensor
    geometry: Geometry
    count: Count

    def allocate(self) -> Tensor:
        return self.geometry.input(self.y)

    def fill(self, x: Tensor) -> None:
        geometry = self.geometry
        backend_for(x).meanpool_transpose(x, geometry.dense(self.y), geometry.window, *self.count)

    def transpose(self, cotangent: Tensor) -> Tensor:
        return meanpool(cotangent, self.geometry, self.count)


meanpool = declare(MeanPool)
meanpool_transpose = declare(MeanPoolTranspose)
