"""Convolution on CUDA: the direct kernels, or our im2col and col2im around torch's matmul."""

import math
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from torchnnx._base.dtypes import accumulator
from torchnnx._base.window import Window, pointwise_window
from torchnnx._kernels.cuda.matrices import Arrangement, multiply
from torchnnx._kernels.cuda.parts import Part, parts, take
from torchnnx._kernels.interface import CudaKernels

# For one part's columns and products. Upcast half-type operands add half as much again.
SCRATCH_BYTES = 128 * 2**20

NO_ACTIVATION = (None, None, 0.0, 0.0)  # the parameter, the name and its two numbers


def _is_pointwise(window: Window) -> bool:
    return window.input == window.output and all(
        (axis.kernel, axis.stride, axis.low) == (1, 1, 0) for axis in window.axes()
    )


class Convolution:
    """A backend's convolution functions. Each part's scratch is freed before the next part's is
    allocated, and parts are taken in a fixed order."""

    def __init__(self, binary: CudaKernels) -> None:
        self.binary = binary

    def _parts(
        self, x: Tensor, weight: Tensor, y: Tensor, options: Any, *, of_inputs: bool = False
    ) -> Iterable[Part] | None:
        """None for a convolution that the direct kernels should take."""
        if not self.binary.wants_product(x, weight, y, *options):
            return None
        window = options[0]
        per_position = x.shape[1] * math.prod(window.kernel) + y.shape[1]
        limit = SCRATCH_BYTES // (per_position * accumulator(x.dtype).itemsize)
        return parts(x.shape[0], window, limit, of_inputs=of_inputs)

    def _unfolded(self, arrangement: Arrangement, image: Tensor, window: Window) -> Tensor:
        if _is_pointwise(window) and arrangement.holds(columns := image.unsqueeze(-1)):
            return arrangement.matrices(columns)
        shape = (*image.shape[:2], *window.output, math.prod(window.kernel))
        columns = arrangement.empty(image, shape, image.dtype)
        self.binary.unfold(columns, image, window)
        return arrangement.matrices(columns)

    def _filter(
        self,
        arrangement: Arrangement,
        results: tuple[Tensor, Tensor | None],
        filters: Tensor,
        columns: Tensor,
        bias: Tensor | None,
        activation: tuple[Any, ...] = NO_ACTIVATION,
    ) -> None:
        """Fills the result, and the pre-activation if there is one, from filters @ columns."""
        sums, dtype = results[0].unsqueeze(-1), accumulator(columns.dtype)
        in_place = sums.dtype is dtype and arrangement.holds(sums)
        if not in_place:
            sums = arrangement.empty(sums, sums.shape, dtype)
        multiply(arrangement.matrices(sums), filters, columns)
        if not in_place or bias is not None or activation is not NO_ACTIVATION:
            self.binary.finish(*results, sums.squeeze(-1), bias, *activation)

    def _forward(
        self,
        y: Tensor,
        z: Tensor | None,
        x: Tensor,
        weight: Tensor,
        options: Any,
        *epilogue: Any,
    ) -> bool:
        pieces = self._parts(x, weight, y, options)
        if pieces is None:
            return False
        arrangement = Arrangement(x, y, options[1], sums_samples=False)
        filters = arrangement.filters(weight)
        for in_x, in_y, window in pieces:
            columns = self._unfolded(arrangement, take(x, in_x), window)
            results = (take(y, in_y), None if z is None else take(z, in_y))
            self._filter(arrangement, results, filters, columns, *epilogue)
            del columns
        return True

    def conv(self, y: Tensor, x: Tensor, weight: Tensor, bias: Any, *options: Any) -> None:
        if not self._forward(y, None, x, weight, options, bias):
            self.binary.conv(y, x, weight, bias, *options)

    def conv_act(
        self, y: Tensor, z: Any, x: Tensor, weight: Tensor, bias: Any, parameter: Any, *rest: Any
    ) -> None:
        if not self._forward(y, z, x, weight, rest[:3], bias, (parameter, *rest[3:])):
            self.binary.conv_act(y, z, x, weight, bias, parameter, *rest)

    def conv_data_grad(
        self, x: Tensor, y: Tensor, weight: Tensor, bias: Any, *options: Any
    ) -> None:
        pieces = self._parts(x, weight, y, options, of_inputs=True)
        if pieces is None:
            return self.binary.conv_data_grad(x, y, weight, bias, *options)
        arrangement = Arrangement(x, y, options[1], sums_samples=False)
        filters = arrangement.filters(weight).mT

        def fill(x: Tensor, y: Tensor, window: Window) -> None:
            cotangent = self._unfolded(arrangement, y, pointwise_window(y.shape[2:]))
            if _is_pointwise(window):
                return self._filter(arrangement, (x, None), filters, cotangent, bias)
            shape = (*x.shape[:2], *window.output, math.prod(window.kernel))
            columns = arrangement.empty(x, shape, accumulator(x.dtype))
            multiply(arrangement.matrices(columns), filters, cotangent)
            self.binary.fold(x, columns, bias, window)

        for in_x, in_y, window in pieces:
            fill(take(x, in_x), take(y, in_y), window)

    def conv_filter_grad(self, weight: Tensor, x: Tensor, y: Tensor, *options: Any) -> None:
        pieces = self._parts(x, weight, y, options)
        if pieces is None:
            return self.binary.conv_filter_grad(weight, x, y, *options)
        groups, dtype = options[1], accumulator(x.dtype)
        arrangement = Arrangement(x, y, groups, sums_samples=True)
        ordered = arrangement.filter_order(weight)
        in_place = weight.dtype is dtype and ordered.is_contiguous()
        total = ordered if in_place else ordered.new_empty(ordered.shape, dtype=dtype)
        sums = total.view(groups, weight.shape[0] // groups, -1)

        def product(result: Tensor, x: Tensor, y: Tensor, window: Window) -> Tensor:
            cotangent = self._unfolded(arrangement, y, pointwise_window(y.shape[2:]))
            return multiply(result, cotangent, self._unfolded(arrangement, x, window).mT)

        for number, (in_x, in_y, window) in enumerate(pieces):
            operands = (take(x, in_x), take(y, in_y), window)
            if number == 0:
                product(sums, *operands)
            else:
                sums.add_(product(sums.new_empty(sums.shape), *operands))
        if not in_place:
            ordered.copy_(total)
