"""Argument checks shared by the public functions.

Every message names the function, the argument, what it got and what would fit.
"""

import operator
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from torchnnx._base.dtypes import FLOATS, INTEGERS, dtype_under_autocast


def describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    return f"{value!r:.60} ({type(value).__name__})"


def check_tensor(
    function: str, name: str, value: Any, dtypes: Collection[torch.dtype] = FLOATS
) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{function}: {name} must be a torch.Tensor, got {describe(value)}")
    if value.dtype not in dtypes:
        choices = ", ".join(str(dtype) for dtype in dtypes)
        raise TypeError(f"{function}: {name} has dtype {value.dtype}; expected one of {choices}")
    if value.layout is not torch.strided or value.is_nested:
        kind = "is nested" if value.is_nested else f"has layout {value.layout}"
        raise TypeError(f"{function}: {name} {kind}; expected a dense tensor (torch.strided)")


def check_companion(
    function: str, name: str, value: Any, lead_name: str, lead: Tensor, *, autocast: bool = False
) -> None:
    """`value` must be a float tensor with the device and dtype of `lead`."""
    check_tensor(function, name, value)
    if value.device != lead.device:
        raise ValueError(
            f"{function}: {name} is on {value.device} but {lead_name} is on {lead.device}; "
            "expected one device"
        )
    if value.dtype != lead.dtype and not (
        autocast and dtype_under_autocast(value) == dtype_under_autocast(lead)
    ):
        raise TypeError(
            f"{function}: {name} has dtype {value.dtype} but {lead_name} has {lead.dtype}; "
            "expected one dtype"
        )


def check_bias(function: str, bias: Tensor | None, x: Tensor, channels: int) -> None:
    if bias is not None:
        check_companion(function, "bias", bias, "x", x, autocast=True)
        if bias.ndim != 1 or bias.shape[0] != channels:
            raise ValueError(
                f"{function}: bias has shape {tuple(bias.shape)}; expected ({channels},), "
                "one element per output channel"
            )


def is_integer(value: Any) -> bool:
    """Python, NumPy and symbolic ints, but not bools or arrays."""
    if isinstance(value, (int, torch.SymInt)):
        return not isinstance(value, bool)
    if isinstance(value, Tensor):
        return value.ndim == 0 and value.dtype in INTEGERS
    return hasattr(value, "__index__") and getattr(value, "ndim", 0) == 0


def sequence_length(value: Any) -> int | None:
    """The number of entries of a per-axis option, or None if it is not a sequence."""
    if isinstance(value, (int, torch.SymInt)):  # Dynamo cannot ask a symbolic one for `ndim`
        return None
    if isinstance(value, (tuple, list, range)) or getattr(value, "ndim", 0) > 0:
        return len(value)
    return None


def integer(function: str, name: str, value: Any, minimum: int | None = None) -> int:
    if type(value) is not int:
        if not is_integer(value):
            raise TypeError(f"{function}: {name} must be an int, got {describe(value)}")
        if not isinstance(value, torch.SymInt):
            value = operator.index(value)
    if minimum is not None and value < minimum:
        raise ValueError(f"{function}: {name} must be at least {minimum}, got {value}")
    return value


def number(function: str, name: str, value: Any) -> float:
    """A Python or NumPy number, or a tensor that holds one and needs no gradient."""
    if isinstance(value, (int, float, torch.SymInt, torch.SymFloat)):
        return torch.sym_float(value)
    if getattr(value, "ndim", None) != 0 or getattr(value, "requires_grad", False):
        raise TypeError(f"{function}: {name} must be a number, got {describe(value)}")
    return float(value)


def flag(function: str, name: str, value: Any) -> bool:
    if value is True or value is False:
        return value
    if (is_integer(value) and value in (0, 1)) or type(value).__name__ in ("bool", "bool_"):
        return bool(value)
    raise TypeError(f"{function}: {name} must be True or False, got {describe(value)}")


def choice(function: str, name: str, value: Any, choices: Collection[str]) -> str:
    if isinstance(value, str) and value in choices:
        return value
    error = ValueError if isinstance(value, str) else TypeError
    expected = ", ".join(repr(option) for option in choices)
    raise error(f"{function}: {name} must be one of {expected}, got {describe(value)}")


def reduction_of(reduction: str, size_average: Any, reduce: Any) -> str:
    """A loss's `reduction`, which stock's two older arguments override."""
    if size_average is None and reduce is None:
        return reduction
    if reduce is not None and not reduce:
        return "none"
    return "mean" if size_average is None or size_average else "sum"
