"""im2col and its transpose. Columns are (N, C * taps, windows); a kernel sees the windows' axes."""

import math

from torch import Tensor

from torchnnx._base.window import Window
from torchnnx._core.declare import declare
from torchnnx._core.kinds import Linear
from torchnnx._kernels.backend import backend_for


class Im2Col(Linear, name="im2col"):
    x: Tensor
    window: Window

    def allocate(self) -> Tensor:
        rows = self.x.shape[1] * math.prod(self.window.kernel)
        return self.x.new_empty(self.x.shape[0], rows, math.prod(self.window.output))

    def fill(self, result: Tensor) -> None:
        columns = result.unflatten(2, self.window.output)
        backend_for(result).im2col(columns, self.x.contiguous(), self.window)

    def transpose(self, cotangent: Tensor) -> Tensor:
        return col2im(cotangent, self.window)


class Col2Im(Linear, name="col2im"):
    columns: Tensor
    window: Window

    def allocate(self) -> Tensor:
        channels = self.columns.shape[1] // max(math.prod(self.window.kernel), 1)
        return self.columns.new_empty(self.columns.shape[0], channels, *self.window.input)

    def fill(self, result: Tensor) -> None:
        columns = self.columns.contiguous().unflatten(2, self.window.output)
        backend_for(result).col2im(result, columns, self.window)

    def transpose(self, cotangent: Tensor) -> Tensor:
        return im2col(cotangent, self.window)


im2col = declare(Im2Col)
col2im = declare(Col2Im)
