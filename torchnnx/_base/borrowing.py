"""Functions made from torch's own, so that they follow the installed release."""

import functools
import types
from collections.abc import Callable
from typing import Any


def borrowed(function: Any, **names: Any) -> Any:
    """A copy of `function` with other meanings for some of its global names.

    The same goes for the private functions of its module that it calls.
    """
    scope = {**function.__globals__, **names}
    del scope["__name__"]  # or Dynamo would look the names up in that module
    for name in set(function.__code__.co_names) - names.keys():
        helper: Any = scope.get(name)
        is_own = getattr(helper, "__globals__", None) is function.__globals__
        if (
            is_own
            and name.startswith("_")
            and not names.keys().isdisjoint(helper.__code__.co_names)
        ):
            scope[name] = borrowed(helper, **names)
    copy = types.FunctionType(
        function.__code__, scope, function.__name__, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__, copy.__doc__ = function.__kwdefaults__, function.__doc__
    copy.__annotations__ = function.__annotations__
    return copy


def in_place_of(method: Any, wrapper: Any) -> Callable[..., Any]:
    """`wrapper`, which must use no global name, with the name and the signature of `method`.

    TorchScript compiles `method` itself: it reads the source of `__wrapped__`, and looks that
    source's names up in the wrapper's globals.
    """
    cells = zip(method.__code__.co_freevars, method.__closure__ or (), strict=True)
    enclosed = {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}
    scope = method.__globals__ | enclosed if enclosed else method.__globals__
    code = wrapper.__code__.replace(co_name=method.__name__)  # Dynamo counts compilations by code
    copy = types.FunctionType(code, scope, closure=wrapper.__closure__)
    return functools.update_wrapper(copy, method)
