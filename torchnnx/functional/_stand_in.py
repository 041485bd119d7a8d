"""What lets a function of ours stand in for stock's, whatever it is called with."""

import functools
import inspect
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling, is_exporting
from torch.fx import Proxy
from torch.overrides import handle_torch_function

from torchnnx._base.dtypes import FLOATS
from torchnnx._base.internals import (
    PLAIN_TYPES,
    has_function_handler,
    is_tracer_class,
    redefines_ops,
)
from torchnnx._base.window import per_axis
from torchnnx._core.redirection import Declined, Route, has_redirection, without_redirection
from torchnnx._core.stock import WITHOUT_KERNELS, leaves_to_stock, mended

Function = TypeVar("Function", bound=Callable[..., Any])
Check = Callable[..., Any]

FUNCTIONS: dict[str, Any] = {}  # the names of `torchnnx.functional`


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


def _is_subclass(value: Any) -> bool:
    kind = type(value)
    return kind not in PLAIN_TYPES and isinstance(value, Tensor) and not is_tracer_class(kind)


def _for_subclass(
    route: Route, args: Sequence[Any], kwargs: Mapping[str, Any], algorithm: str
) -> Any:
    """As in stock, none of its overridden methods runs, and the results take its class."""
    given = [*args, *kwargs.values()]
    plain = [Tensor.as_subclass(each, Tensor) if _is_subclass(each) else each for each in given]
    ready = route(plain[: len(args)], dict(zip(kwargs, plain[len(args) :], strict=True)), algorithm)
    kinds = [type(each) for each, own in zip(given, plain, strict=True) if each is not own]
    kinds = [kind for kind in kinds if has_function_handler(kind)]
    kind = next((k for k in kinds if not any(issubclass(o, k) and o is not k for o in kinds)), None)

    def restored(result: Any) -> Any:
        if isinstance(result, tuple):
            return type(result)([*map(restored, result)])
        result = given[0] if result is plain[0] else result  # changed in place
        is_done = kind is None or result is None or isinstance(result, kind)
        return result if is_done else Tensor.as_subclass(result, cast(Any, kind))

    return ready if isinstance(ready, Declined) else lambda: restored(ready())


def route_through(
    check: Check, dtypes: Collection[torch.dtype] = FLOATS, *, anywhere: bool = False
) -> Route:
    """`check` takes stock's arguments and only looks at them. It returns the call to make.

    So the choice is made before anything runs, and an error in an op reaches the caller. A check
    that has an `algorithm` keyword gets the scope's. That is a convolution's, which also takes
    calls on a device without kernels of ours, as any other does only with `anywhere`.
    """
    takes_algorithm = "algorithm" in inspect.signature(check).parameters
    needs_kernels = not (anywhere or takes_algorithm)

    def route(args: Sequence[Any], kwargs: Mapping[str, Any], algorithm: str = "auto") -> Any:
        has_subclass, tensor = False, None
        for value in (*args, *kwargs.values()):
            if isinstance(value, Tensor):
                if not has_kernels(value, dtypes):
                    return _without_kernels(value, dtypes)
                has_subclass |= type(value) not in PLAIN_TYPES and _is_subclass(value)
                tensor = value if tensor is None else tensor
            elif isinstance(value, Proxy):
                return Declined("torch.fx is tracing")
        if torch.jit.is_tracing() or (is_exporting() and torch.onnx.is_in_onnx_export()):
            return Declined("TorchScript and ONNX graphs must run without Python")
        if has_subclass:
            return _for_subclass(route, args, kwargs, algorithm)
        if needs_kernels and tensor is not None and leaves_to_stock(tensor):
            return WITHOUT_KERNELS
        try:
            if takes_algorithm:
                return check(*args, **kwargs, algorithm=algorithm)
            return check(*args, **kwargs)
        except (TypeError, ValueError) as complaint:
            return Declined(complaint.with_traceback(None))

    return route


def _in_stock_terms(error: Exception, name: str) -> Exception:
    """A top-level function's complaint, with the names that the caller used."""
    complaint = re.sub(r"^\w+: ", "", str(error))
    return type(error)(f"{name}: " + re.sub(r"\b(x|columns)\b", "input", complaint))


def stand_in(
    name: str, check: Check, dtypes: Collection[torch.dtype] = FLOATS, *, anywhere: bool = False
) -> Any:
    """A function that runs what `check` makes ready, or else its namesake in `torch.nn.functional`.

    It has its `route`, and `using(algorithm)` gives the same function with another algorithm.
    """
    route = route_through(check, dtypes, anywhere=anywhere)
    stock = getattr(torch.nn.functional, name, None)

    def using(algorithm: str) -> Any:
        def function(*args: Any, **kwargs: Any) -> Any:
            if not is_dynamo_compiling() and has_redirection():
                return without_redirection(function, *args, **kwargs)
            ready = route(args, kwargs, algorithm)
            if not isinstance(ready, Declined):
                return ready()
            if proxies := [each for each in (*args, *kwargs.values()) if isinstance(each, Proxy)]:
                return handle_torch_function(public, proxies, *args, **kwargs)  # as one node
            if stock is None:
                return check(*args, **kwargs)()
            if ready.cause == WITHOUT_KERNELS.cause:
                return mended(stock)(*args, **kwargs)
            if isinstance(ready.cause, str):
                return stock(*args, **kwargs)
            try:
                return stock(*args, **kwargs)
            except Exception:  # both sides refuse, and our message says more
                raise _in_stock_terms(ready.cause, name) from None

        # Dynamo counts recompilations per code object, so each function gets its own.
        function.__code__ = function.__code__.replace(co_name=name)
        return function

    public = using("auto")
    public.__name__, public.__qualname__, public.__module__ = name, name, __package__
    public.__doc__ = f"`torch.nn.functional.{name}`, on our ops." if stock else check.__doc__
    shown = [p for p in inspect.signature(check).parameters.values() if p.name != "algorithm"]
    vars(public).update(route=route, using=using, __signature__=inspect.Signature(shown))
    return public


def stands_in(check: Function) -> Function:
    """Makes `_name` the check of `torchnnx.functional.name`."""
    name = check.__name__.removeprefix("_")
    FUNCTIONS[name] = stand_in(name, check)
    return check


def for_ranks(
    pattern: str, *, ranks: Sequence[int] = (1, 2, 3), dtypes: Collection[torch.dtype] = FLOATS
) -> Callable[[Function], Function]:
    """The same for each number of spatial axes. The check takes the name and that number first."""

    def decorate(check: Function) -> Function:
        for rank in ranks:
            name = pattern.format(rank)
            FUNCTIONS[name] = stand_in(name, functools.partial(check, name, rank), dtypes)
        return check

    return decorate


def per_axis_or_one(value: Any) -> Any:
    """Stock reads a sequence of one element as that element on every axis."""
    return value[0] if isinstance(value, (tuple, list)) and len(value) == 1 else value


def sizes(function: str, name: str, value: Any, rank: int) -> tuple[int, ...]:
    """As a tuple, whose length tells the top-level functions the number of spatial axes."""
    value = per_axis_or_one(value)
    return (value,) * rank if type(value) is int else per_axis(function, name, value, rank)


def check_rank(function: str, name: str, tensor: Any, *ranks: int) -> None:
    if isinstance(tensor, Tensor) and tensor.ndim not in ranks:
        raise ValueError(
            f"{function}: {name} has shape {tuple(tensor.shape)}; "
            f"expected {' or '.join(map(str, ranks))} axes"
        )
