"""Functions made from torch's own, so that they follow the installed release."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

from torch.fx import Proxy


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


_WRAPPER = """
def enclosing({enclosed}):
    def wrapper({parameters}):
        if False:
            ({enclosed})
        if {is_traced}:
            return traced_({every_name})
        return call_(({positional}), {{{keywords}}})
"""
_PACKS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS


def _parameter_names(code: types.CodeType) -> tuple[str, ...]:
    count = code.co_argcount + code.co_kwonlyargcount + (code.co_flags & _PACKS).bit_count()
    return code.co_varnames[:count]


def _wrapper_code(code: types.CodeType) -> types.CodeType:
    """With the same parameters and the same enclosed names."""
    names, rest, more = inspect.getargs(code)
    positional, named = names[: code.co_argcount], names[code.co_argcount :]
    parameters = [*positional, *[f"*{rest or ''}"] * bool(rest or named), *named]
    parameters[code.co_posonlyargcount : 0] = ["/"] * (code.co_posonlyargcount > 0)
    spread = [f"**{more}"] * bool(more)
    source = _WRAPPER.format(
        enclosed=", ".join({"call_", "traced_", "is_proxy_", *code.co_freevars}),
        parameters=", ".join(parameters + spread),
        is_traced=" or ".join(f"is_proxy_({name})" for name in (rest, more) if name) or False,
        every_name=", ".join(_parameter_names(code)),
        positional="".join(f"{name}, " for name in positional + [f"*{rest}"] * bool(rest)),
        keywords=", ".join([f"{name!r}: {name}" for name in named] + spread),
    )
    found = compile(source, "<torchnnx>", "exec")
    for _ in ("enclosing", "wrapper"):
        found = next(each for each in found.co_consts if isinstance(each, types.CodeType))
    return found.replace(co_name=code.co_name)


def in_place_of(method: Any, call: Callable[[tuple[Any, ...], dict[str, Any]], Any]) -> Any:
    """A function that runs `call(args, kwargs)`, and that tools which inspect it take for `method`.

    They read its parameters from its code, and its names from its globals and its closure. So
    TorchScript, which reads the source of `__wrapped__`, compiles `method` itself.
    """
    own, cells = method.__code__, method.__closure__ or ()

    def traced(*args: Any) -> Any:
        """`torch.fx` makes every parameter a plain one, and passes a proxy for `*` and for `**`."""
        plain = own.replace(
            co_argcount=len(args), co_kwonlyargcount=0, co_flags=own.co_flags & ~_PACKS
        )
        return types.FunctionType(plain, method.__globals__, closure=cells)(*args)

    helpers = {"call_": call, "traced_": traced, "is_proxy_": lambda x: isinstance(x, Proxy)}
    enclosed = dict(zip(own.co_freevars, cells, strict=True))
    enclosed |= {name: types.CellType(value) for name, value in helpers.items()}
    code = _wrapper_code(own)
    closure = tuple(enclosed[name] for name in code.co_freevars)
    wrapper = types.FunctionType(code, method.__globals__, None, method.__defaults__, closure)
    wrapper.__kwdefaults__ = method.__kwdefaults__
    return functools.update_wrapper(wrapper, method)
