"""From what a caller wrote (parameters, a name, a module) to a checked activation."""

import math
import numbers
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchnnx._base.activation_table import PUBLIC_ROWS, ROWS, Formula, Row, Spec
from torchnnx._base.checks import check_companion, choice, describe
from torchnnx._base.internals import autocast_enabled, has_hooks
from torchnnx._core.gate import RUN, way

# The module classes whose effect is exactly a row's. torchnnx.nn adds its own.
FUSIBLE_MODULES: dict[type, str] = {
    torch.nn.PReLU: "leaky_relu",
    **{getattr(torch.nn, row.module): row.name for row in ROWS.values() if row.module},
}


def parameter_value(function: str, name: str, value: Any, expected: str = "a number") -> float:
    if type(value) is float:
        return value
    constant = isinstance(value, Tensor) and value.ndim == 0 and not value.requires_grad
    if isinstance(value, bool) or not (
        isinstance(value, (int, numbers.Real, torch.SymFloat, torch.SymInt))
        or (constant and not value.is_complex())
    ):
        raise TypeError(f"{function}: {name} must be {expected}, got {describe(value)}")
    if isinstance(value, int) and abs(value) > sys.float_info.max:
        raise ValueError(f"{function}: {name} is a {value.bit_length()}-bit int; expected a float")
    return float(value)


def as_companion(function: str, name: str, value: Any, x: Tensor) -> Tensor:
    """`value` in the dtype of x, if autocast or torch's rule for scalars would convert it."""
    if isinstance(value, Tensor) and value.is_floating_point():
        if value.ndim == 0 and value.is_cpu and not x.is_cpu:
            # A copy from the host waits for the device, and cannot be captured in a CUDA graph.
            constant = way((value,)) is RUN
            value = x.new_full((), value.to(x.dtype).item()) if constant else value.to(x.device)
        if value.dtype != x.dtype and (value.ndim == 0 or autocast_enabled()):
            value = value.to(x.dtype)
    check_companion(function, name, value, "x", x)
    return value


def check_learned(function: str, name: str, value: Tensor, x: Tensor, channels: int | None) -> None:
    if channels is None:
        channels = x.shape[1] if x.ndim > 1 else 1
    if not (value.ndim == 1 and value.shape[0] == channels) and value.numel() != 1:
        raise ValueError(
            f"{function}: {name} has shape {tuple(value.shape)}; expected one element"
            + (f", or shape ({channels},) for one per channel" if channels != 1 else "")
        )


def make_spec(
    function: str, row: Row, values: Sequence[Any], x: Tensor, channels: int | None = None
) -> Spec:
    """`values` are the row's parameters in order, with or without its `stock_only` ones.

    The channels are those on axis 1 of x unless given.
    """
    if not values:
        return Spec(Formula(row.name))
    name, value = row.defaults[0][0], values[0]
    if row.variants:
        variants = dict(row.variants)
        return Spec(Formula(variants[choice(function, name, value, variants)]))
    if row.learns and type(value) is not float and isinstance(value, Tensor):
        check_learned(function, name, value, x, channels)
        value = as_companion(function, name, value, x)
        return Spec(Formula(row.name), value if value.ndim == 1 else value.reshape(1))
    first = parameter_value(
        function, name, value, "a number or a tensor" if row.learns else "a number"
    )
    second = math.inf if row.stock_only else 0.0
    if len(values) > 1:
        second = parameter_value(function, parameter_names(row)[1], values[1])
    if row.requires is not None and not row.requires[1](first, second):
        got = ", ".join(f"{n}={v}" for n, v in zip(parameter_names(row), values, strict=False))
        raise ValueError(f"{function}: got {got}; expected {row.requires[0]}")
    return Spec(Formula(row.name, first, second))


def parameter_names(row: Row) -> list[str]:
    return [name for name, _ in row.defaults] + list(row.stock_only)


def fusible_spec(function: str, activation: Any, x: Tensor, channels: int) -> Spec | None:
    """The `activation` argument of a fused op, or None if a kernel cannot stand in for it."""
    if isinstance(activation, str):
        row = PUBLIC_ROWS.get(activation)
        if row is None:
            return None
        return make_spec(function, row, [value for _, value in row.defaults], x, channels)
    name = FUSIBLE_MODULES.get(type(activation))
    if name is None or has_hooks(activation):
        return None
    row = ROWS[name]
    names = ["weight"] if isinstance(activation, torch.nn.PReLU) else parameter_names(row)
    if isinstance(activation, torch.nn.Hardtanh):  # nn.ReLU6 is one, and obeys its bounds
        row, names = ROWS["hardtanh"], ["min_val", "max_val"]
    spec = make_spec(function, row, [getattr(activation, each) for each in names], x, channels)
    return spec.in_place() if getattr(activation, "inplace", False) else spec
