"""The functions of the backends, for mypy to check calls against. Each fills its first arguments.

The headers in csrc/core hold the contracts, and a test holds the binaries to this file.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor

from torchnnx._base.window import Window
from torchnnx._kernels.runner import Runner


class Kernels(Protocol):
    """What every backend has."""

    def conv(
        self,
        y: Tensor,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        window: Window,
        groups: int,
        algorithm: str,
        /,
    ) -> None: ...
    def conv_act(
        self,
        y: Tensor,
        z: Tensor | None,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        parameter: Tensor | None,
        window: Window,
        groups: int,
        algorithm: str,
        name: str,
        first: float,
        second: float,
        /,
    ) -> None: ...
    def conv_data_grad(
        self,
        x: Tensor,
        y: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        window: Window,
        groups: int,
        algorithm: str,
        /,
    ) -> None: ...
    def conv_filter_grad(
        self, weight: Tensor, x: Tensor, y: Tensor, window: Window, groups: int, algorithm: str, /
    ) -> None: ...
    def maxpool(self, y: Tensor, winners: Tensor | None, x: Tensor, window: Window, /) -> None: ...
    def maxpool_gather(self, y: Tensor, x: Tensor, winners: Tensor, window: Window, /) -> None: ...
    def maxpool_scatter(self, x: Tensor, y: Tensor, winners: Tensor, window: Window, /) -> None: ...
    def maxpool_indices(self, indices: Tensor, winners: Tensor, window: Window, /) -> None: ...
    def meanpool(
        self, y: Tensor, x: Tensor, window: Window, include_padding: bool, divisor: int, /
    ) -> None: ...
    def meanpool_transpose(
        self, x: Tensor, y: Tensor, window: Window, include_padding: bool, divisor: int, /
    ) -> None: ...
    def lpnormpool(
        self, y: Tensor, scale: Tensor, x: Tensor, window: Window, p: float, /
    ) -> None: ...
    def power_gather(
        self,
        y: Tensor,
        values: Tensor | None,
        x: Tensor,
        scale: Tensor | None,
        window: Window,
        exponent: float,
        odd: bool,
        /,
    ) -> None: ...
    def power_scatter(
        self,
        result: Tensor,
        values: Tensor,
        x: Tensor,
        scale: Tensor | None,
        window: Window,
        exponent: float,
        odd: bool,
        /,
    ) -> None: ...
    def im2col(self, columns: Tensor, x: Tensor, window: Window, /) -> None: ...
    def col2im(self, x: Tensor, columns: Tensor, window: Window, /) -> None: ...
    def activation(
        self,
        result: Tensor,
        x: Tensor,
        bias: Tensor | None,
        parameter: Tensor | None,
        multipliers: Sequence[Tensor | None],
        name: str,
        first: float,
        second: float,
        dim: int,
        order: int,
        parameter_order: int,
        /,
    ) -> None: ...
    def channel_sum(self, result: Tensor, x: Tensor, dim: int, /) -> None: ...
    def jet_program(
        self,
        results: Sequence[Tensor],
        operands: Sequence[Tensor],
        program: bytes,
        name: str,
        first: float,
        second: float,
        /,
    ) -> None: ...
    def normalize(
        self,
        results: Sequence[Tensor | None],
        statistics: Tensor | None,
        point: Sequence[Tensor | None],
        cotangent: Tensor | None,
        direction: Sequence[Tensor | None] | None,
        layout: Sequence[int],
        form: str,
        eps: float,
        /,
    ) -> None: ...
    def resample(
        self,
        result: Tensor,
        x: Tensor,
        mode: str,
        lows: Sequence[int],
        factors: Sequence[float],
        align_corners: bool,
        transposed: bool,
        first_axis: int,
        fill: float,
        /,
    ) -> None: ...


class CpuKernels(Kernels, Protocol):
    """The CPU binary."""

    runner: Runner

    def attend(
        self,
        result: Tensor | None,
        gradients: Sequence[Tensor | None],
        point: Sequence[Tensor | None],
        seeds: Tensor | None,
        cotangent: Tensor | None,
        direction: Sequence[Tensor | None] | None,
        scale: float,
        dropout: float,
        is_causal: bool,
        /,
    ) -> None: ...
    def jet_stack(
        self,
        result: Tensor,
        saved: Tensor | None,
        jet: Tensor,
        layers: Sequence[tuple[Tensor, Tensor | None, str, float, float]],
        program: bytes,
        /,
    ) -> None: ...
    def jet_stack_grad(
        self,
        jet_gradient: Tensor | None,
        gradients: Sequence[tuple[Tensor | None, Tensor | None]],
        cotangent: Tensor,
        saved: Tensor,
        jet: Tensor,
        layers: Sequence[tuple[Tensor, Tensor | None, str, float, float]],
        program: bytes,
        /,
    ) -> None: ...
    def slopes_and_sum(
        self,
        slopes: Tensor,
        sum: Tensor,
        z: Tensor,
        cotangent: Tensor,
        name: str,
        first: float,
        second: float,
        /,
    ) -> None: ...
    def signed_scale(
        self, result: Tensor, signs: Tensor, values: Tensor, slope: float, records: bool, /
    ) -> None: ...
    def resampling_taps(
        self,
        mode: str,
        inputs: int,
        outputs: int,
        low: int,
        factor: float,
        aligns: bool,
        double: bool,
        /,
    ) -> tuple[bytearray, bytearray, bytearray]: ...
    def has_matrix_units(self) -> bool: ...
    def saved_products(self) -> float: ...
    def multiply_in_registers(self, like: Tensor, products: int, /) -> None: ...
    def caches(self) -> tuple[int, int, int]: ...
    def assume_caches(self, first: int, second: int, last: int, /) -> None: ...
    def isa(self) -> str: ...
    def supported_isas(self) -> list[str]: ...
    def select_isa(self, name: str, /) -> None: ...
    def make_gate(self, fields: tuple[tuple[object, ...], ...], /) -> Callable[..., str]: ...
    def make_guards(
        self,
        rows: tuple[object, ...],
        kept: tuple[int, ...],
        written: tuple[int, ...],
        read: tuple[int, ...],
        missing: object,
        /,
    ) -> Callable[[tuple[object, ...]], list[object] | int]: ...
    def signature(self, arguments: tuple[object, ...], tensors: int, /) -> bytes | None: ...
    def threading(self) -> str: ...


class CudaKernels(Kernels, Protocol):
    """The CUDA binary, which adds the kernels that stand around a matrix product."""

    def require_usable_device(self, tensor: Tensor, /) -> None: ...
    def wants_product(
        self, x: Tensor, weight: Tensor, y: Tensor, window: Window, groups: int, algorithm: str, /
    ) -> bool: ...
    def unfold(self, columns: Tensor, x: Tensor, window: Window, /) -> None: ...
    def fold(self, x: Tensor, columns: Tensor, bias: Tensor | None, window: Window, /) -> None: ...
    def finish(
        self,
        y: Tensor,
        z: Tensor | None,
        sums: Tensor,
        bias: Tensor | None,
        parameter: Tensor | None,
        name: str | None,
        first: float,
        second: float,
        /,
    ) -> None: ...
