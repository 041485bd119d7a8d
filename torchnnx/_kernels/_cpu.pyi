"""The CPU binary: the common kernels, and what it alone has."""

from collections.abc import Sequence

from torch import Tensor

from torchnnx._kernels._common import *  # noqa: F403

def jet_stack(
    result: Tensor,
    saved: Tensor | None,
    jet: Tensor,
    layers: Sequence[tuple[Tensor, Tensor | None, str, float, float]],
    summed: int,
    /,
) -> None: ...
def jet_stack_grad(
    jet_gradient: Tensor | None,
    gradients: Sequence[tuple[Tensor | None, Tensor | None]],
    cotangent: Tensor,
    saved: Tensor,
    jet: Tensor,
    layers: Sequence[tuple[Tensor, Tensor | None, str, float, float]],
    summed: int,
    /,
) -> None: ...
def signed_scale(
    result: Tensor, signs: Tensor, values: Tensor, slope: float, records: bool, /
) -> None: ...
def isa() -> str: ...
def supported_isas() -> list[str]: ...
def select_isa(name: str, /) -> None: ...
def signature(arguments: tuple[object, ...], tensors: int, /) -> bytes | None: ...
def threading() -> str: ...
