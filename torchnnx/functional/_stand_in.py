"""What lets a function of ours stand in for stock's, whatever it is called with."""

import functools
import re
import types
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar, get_args

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling, is_exporting
from torch.fx import Proxy
from torch.overrides import handle_torch_function

from torchnnx._base.dtypes import FLOATS, as_under_autocast
from torchnnx._base.internals import PLAIN_TYPES, redefines_ops
from torchnnx._core.redirection import Declined, Ready, Route, has_redirection, without_redirection

Function = TypeVar("Function", bound=Callable[..., Any])
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def has_kernels(tensor: Tensor, dtypes: Collection[torch.dtype] = FLOATS) -> bool:
    if type(tensor) not in PLAIN_TYPES and redefines_ops(type(tensor)):
        return False
    return tensor.dtype in dtypes and tensor.layout is torch.strided and not tensor.is_nested


def _without_kernels(tensor: Tensor, dtypes: Collection[torch.dtype]) -> Declined:
    if redefines_ops(type(tensor)):  # first, since it may refuse to say anything else
        return Declined("a tensor's class gives torch's ops a meaning of its own")
    if tensor.dtype not in dtypes:
        return Declined(f"a tensor has dtype {tensor.dtype}")
    return Declined("a tensor is not dense")


def route_through(check: Callable[..., Any], dtypes: Collection[torch.dtype] = FLOATS) -> Route:
    """`check` takes stock's arguments and only looks at them. It returns the call to make.

    So the choice is made before anything runs, and an error in an op reaches the caller.
    """

    def route(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Ready[Any] | Declined:
        for value in (*args, *kwargs.values()):
            if isinstance(value, Tensor):
                if not has_kernels(value, dtypes):
                    return _without_kernels(value, dtypes)
            elif isinstance(value, Proxy):
                return Declined("torch.fx is tracing")
        if torch.jit.is_tracing() or (is_exporting() and torch.onnx.is_in_onnx_export()):
            return Declined("TorchScript and ONNX graphs must run without Python")
        try:
            return check(*args, **kwargs)
        except (TypeError, ValueError) as complaint:
            return Declined(complaint.with_traceback(None))

    return route


def _in_stock_terms(error: Exception, name: str) -> Exception:
    """A top-level function's complaint, with the names that the caller used."""
    complaint = re.sub(r"^\w+: ", "", str(error))
    return type(error)(f"{name}: " + re.sub(r"\b(x|columns)\b", "input", complaint))


def stand_in(
    name: str,
    check: Callable[Arguments, Ready[Result]],
    stock: Callable[..., Any] | None,
    dtypes: Collection[torch.dtype] = FLOATS,
) -> Callable[Arguments, Result]:
    """`torchnnx.functional.<name>`: what `check` makes ready, or else `stock`. It has a `route`."""
    route = route_through(check, dtypes)

    def function(*args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling() and has_redirection():
            return without_redirection(function, *args, **kwargs)
        ready = route(args, kwargs)
        if not isinstance(ready, Declined):
            return ready()
        if proxies := [each for each in (*args, *kwargs.values()) if isinstance(each, Proxy)]:
            return handle_torch_function(function, proxies, *args, **kwargs)  # as one node
        if stock is None:
            return check(*args, **kwargs)()
        if isinstance(ready.cause, str):
            return stock(*args, **kwargs)
        try:
            return stock(*args, **kwargs)
        except Exception:  # both sides refuse, and our message says more
            raise _in_stock_terms(ready.cause, name) from None

    # Dynamo counts recompilations per code object, so each function gets its own.
    function.__code__ = function.__code__.replace(co_name=name)
    check.__name__, check.__qualname__, check.__module__ = name, name, str(__package__)
    check.__annotations__["return"] = get_args(check.__annotations__["return"])[-1]
    vars(function)["route"] = route
    return functools.update_wrapper(function, check)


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
