"""The activations that stock has a kernel for."""

import inspect
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from torchnnx._base.activation_table import ROWS, Spec
from torchnnx._base.results import written_to
from torchnnx._core.stock import mended

_LINEAR_SOFTPLUS = 40  # from here on, the curve is within float64's rounding of its asymptote

_SPELLED_OTHERWISE: dict[str, Callable[[Tensor, float, float], Tensor]] = {
    "gelu": lambda x, *_: F.gelu(x),
    "gelu_tanh": lambda x, *_: F.gelu(x, approximate="tanh"),
    "lisht": lambda x, *_: x * x.tanh(),
    "sin": lambda x, *_: x.sin(),
    "softplus": lambda x, beta, threshold: F.softplus(x, beta, min(threshold, _LINEAR_SOFTPLUS)),
    "trelu": lambda x, theta, _: F.threshold(x, theta, 0),
}
_TAKE_INPLACE = {
    name
    for name, row in ROWS.items()
    if row.module and "inplace" in inspect.signature(getattr(torch.nn, row.module)).parameters
}


def has(spec: Spec) -> bool:
    name = spec.formula.name
    return spec.parameter is None and (name in _SPELLED_OTHERWISE or bool(ROWS[name].module))


def apply(spec: Spec, x: Tensor, inplace: bool = False) -> Tensor:
    name, *numbers = spec.formula
    hides_sign = ROWS[name].learns and spec.formula.first <= 0  # which stock reads in the result
    if inplace and (hides_sign or name not in _TAKE_INPLACE):
        return written_to(x, apply(spec, x.clone()))
    if name in _SPELLED_OTHERWISE:
        return _SPELLED_OTHERWISE[name](x, *numbers)
    return mended(getattr(F, name))(x, *numbers[: len(ROWS[name].defaults)], *[True] * inplace)
