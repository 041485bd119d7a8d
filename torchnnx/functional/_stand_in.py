"""What lets a function of ours stand in for stock's, whatever it is called with."""

import functools
import re
from collections.abc import Callable, Collection
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.fx import Proxy
from torch.overrides import handle_torch_function

from torchnnx._checks import FLOATS, as_under_autocast
from torchnnx._core.internals import PLAIN_TYPES, redefines_ops

Function = TypeVar("Function", bound=Callable[..., Any])


def has_kernels(tensor: Tensor, dtypes: Collection[torch.dtype] = FLOATS) -> bool:
    if type(tensor) not in PLAIN_TYPES and redefines_ops(type(tensor)):
        return False
    return tensor.dtype in dtypes and tensor.layout is torch.strided and not tensor.is_nested


def _in_stock_terms(error: Exception, name: str) -> Exception:
    """A top-level function's complaint, with the names that the caller used."""
    complaint = re.sub(r"^\w+: ", "", str(error))
    return type(error)(f"{name}: " + re.sub(r"\b(x|columns)\b", "input", complaint))


def stand_in(
    name: str,
    ours: Function,
    stock: Callable[..., Any] | None,
    dtypes: Collection[torch.dtype] = FLOATS,
) -> Function:
    """`torchnnx.functional.<name>`: `ours`, unless the call is one that only `stock` can take."""

    def function(*args: Any, **kwargs: Any) -> Any:
        for value in (*args, *kwargs.values()):
            if isinstance(value, Tensor):
                if stock is not None and not has_kernels(value, dtypes):
                    return stock(*args, **kwargs)
            elif isinstance(value, Proxy):  # torch.fx records the call as one node
                return handle_torch_function(function, (value,), *args, **kwargs)
        if stock is not None and torch.jit.is_tracing():  # its graphs must run without Python
            return stock(*args, **kwargs)
        try:
            return ours(*args, **kwargs)
        except (TypeError, ValueError) as refusal:
            if stock is None:
                raise
            try:
                return stock(*args, **kwargs)
            except Exception:
                raise _in_stock_terms(refusal, name) from None

    # Dynamo counts recompilations per code object, so each function gets its own.
    function.__code__ = function.__code__.replace(co_name=name)
    ours.__name__, ours.__qualname__, ours.__module__ = name, name, str(__package__)
    return cast(Function, functools.update_wrapper(function, ours))


def typed_as(stock: Function, ours: Any) -> Function:
    """For a function that a factory made, whose signature type checkers could not see."""
    return ours


def per_axis_or_one(value: Any) -> Any:
    """Stock reads a sequence of one element as that element on every axis."""
    return value[0] if isinstance(value, (tuple, list)) and len(value) == 1 else value


def check_rank(function: str, name: str, tensor: Any, *ranks: int) -> None:
    if isinstance(tensor, Tensor) and tensor.ndim not in ranks:
        raise ValueError(
            f"{function}: {name} has shape {tuple(tensor.shape)}; "
            f"expected {' or '.join(map(str, ranks))} axes"
        )


def in_float32_under_autocast(tensor: Any, *device_types: str) -> Any:
    """For the ops that stock's autocast runs in float32 on these devices."""
    if not isinstance(tensor, Tensor) or tensor.dtype not in (torch.float16, torch.bfloat16):
        return tensor
    device_type = tensor.device.type
    casts = device_type in device_types and torch.is_autocast_enabled(device_type)
    return tensor.float() if casts else tensor


def in_autocast_dtype(tensor: Any) -> Any:
    """For the ops that stock's autocast runs in its low precision."""
    return as_under_autocast(tensor) if isinstance(tensor, Tensor) else tensor
