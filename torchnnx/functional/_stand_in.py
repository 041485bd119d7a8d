"""What lets a function of ours stand in for stock's, whatever it is called with."""

import functools
import re
import types
from collections.abc import Callable, Collection
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy
from torch.overrides import handle_torch_function

from torchnnx._checks import FLOATS, as_under_autocast
from torchnnx._core.internals import PLAIN_TYPES, redefines_ops
from torchnnx._core.redirection import has_redirection, without_redirection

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
        if not is_dynamo_compiling() and has_redirection():
            return without_redirection(function, *args, **kwargs)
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


def borrowed(function: Any, **names: Any) -> Any:
    """A function of torch's with other meanings for some of its global names.

    So its handling of options stays that of the installed release.
    """
    scope = {**function.__globals__, **names}
    del scope["__name__"]  # or Dynamo would look the names up in that module
    copy = types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__)
    copy.__kwdefaults__, copy.__doc__ = function.__kwdefaults__, function.__doc__
    copy.__annotations__ = function.__annotations__
    return copy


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


def in_autocast_dtype(tensor: Any) -> Any:
    """For the ops that stock's autocast runs in its low precision."""
    return as_under_autocast(tensor) if isinstance(tensor, Tensor) else tensor
