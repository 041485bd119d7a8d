"""The CPU binary's functions for compiled steps. csrc/core/runner.h holds their contract."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

from torch import Tensor

Ints: TypeAlias = Sequence[int]
Kernel: TypeAlias = Any  # with all but its addresses bound


class Plan(Protocol):
    """`tensors` are the arena, and then the section's own."""

    arena_bytes: int

    def run(self, section: int, tensors: tuple[Tensor, ...], /) -> None: ...
    def time(self, section: int, tensors: tuple[Tensor, ...], /) -> list[float]: ...
    def as_kernel(self, constants: object, /) -> Kernel: ...


class Runner(Protocol):
    def elementwise(self, sizes: Ints, program: Sequence[tuple[Any, ...]], /) -> Kernel: ...
    def reduction(self, fold: str, dtype: str, outer: int, count: int, inner: int, /) -> Kernel: ...
    def product(
        self, dtype: str, sizes: Ints, strides: Sequence[Ints], splits_sums: bool, /
    ) -> Kernel: ...
    def indexing(
        self, transfer: str, dtype: str, axes: Sequence[Ints], indices: Any, wraps: bool, /
    ) -> Kernel: ...
    def tiling(
        self,
        whole: Kernel | None,
        last: Kernel | None,
        tiles: int,
        slabs: int,
        steps: Ints,
        sums: Any,
        cycles: float,
        /,
    ) -> Kernel: ...
    def python_kernel(self, function: Callable[[list[int]], None], reaches: Ints, /) -> Kernel: ...
    def record_calls(self, function: Callable[[Callable[[], list[Any]]], Any], /) -> Any: ...
    def make_plan(self, kernels: Sequence[Kernel], buffers: Ints, sections: Any, /) -> Plan: ...
