"""Which rule belongs to which torch function.

A rule takes the function's own arguments, with a `Jet` for each tensor that depends on the input,
and returns a `Jet` for each result. Its annotations say where a jet must or may be. It declines a
call with `NoRule`, and any other exception is a bug.
"""

import functools
import inspect
import itertools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor

from torchnnx.diff.jet import Jet, NoRule, Operand, require

R = TypeVar("R", bound=Callable[..., Any])
Operands: TypeAlias = Sequence[Jet | Tensor]

_NAMESPACES = (torch, Tensor, torch.nn.functional, torch.special, torch.linalg)
_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}
_SETTLED = ("inplace", "out", "dtype")  # by the call itself, and by the operands' casts


class Call(NamedTuple):
    """What a rule gets first, if it asks for it."""

    function: Any
    results: Sequence[Tensor]


def _has_jet(value: Any) -> bool:
    if isinstance(value, dict):
        value = [*value.values()]
    return any(map(_has_jet, value)) if type(value) in (list, tuple) else isinstance(value, Jet)


class Rule(NamedTuple):
    run: Callable[[Call, Sequence[Any], dict[str, Any]], Any]
    casts: bool = True  # its operands come in the dtype of the result
    widens: bool = False  # that is float32 at least, since its steps would leave a half's range
    declared: Any = None  # for an op of ours, which then takes its arguments as `schema.make` does


def checked(function: Callable[..., Any]) -> Callable[[Call, Sequence[Any], dict[str, Any]], Any]:
    """Declines the calls that do not fit the function's signature."""
    signature = inspect.signature(function)
    kinds = {name: parameter.annotation for name, parameter in signature.parameters.items()}

    def run(call: Call, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        args = [call, *args] if kinds.get("call") is Call else args
        kwargs = {_NUMPY_NAMES.get(k, k): v for k, v in kwargs.items() if k not in _SETTLED}
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError:
            raise NoRule("its rule does not take these arguments") from None
        for name, value in bound.arguments.items():
            if kinds[name] is Jet:
                require(isinstance(value, Jet), f"its {name} does not depend on x, but others do")
            elif _has_jet(value):
                require(
                    kinds[name] in (Operand, Operand | None, Operands), f"its {name} depends on x"
                )
        return function(*args, **kwargs)

    return run


RULES: dict[Any, Rule] = {}


def spellings(names: str) -> Iterator[Any]:
    """Each function, method and property getter with one of these names."""
    for name, namespace in itertools.product(names.split(), _NAMESPACES):
        found: Any = getattr(namespace, name, None)
        if isinstance(found, types.GetSetDescriptorType):
            yield found.__get__
        elif callable(found):
            yield found


def computes(*functions: Any, widens: bool = False) -> Callable[[R], R]:
    """Each is a callable, or some names, whose in-place spellings get the rule too."""

    def decorate(function: R) -> R:
        rule = Rule(checked(function), widens=widens)
        for each in functions:
            if isinstance(each, str):
                in_place = "_ ".join([*each.split(), ""])
                RULES.update(dict.fromkeys(spellings(in_place + each), rule))
            else:
                RULES[each] = rule
        return function

    return decorate


def computes_ours(*declarations: Any) -> Callable[[R], R]:
    """The rule gets the call as an instance of the declaration, and then the call's results."""

    def decorate(function: R) -> R:
        def run(make: Any, call: Call, args: Sequence[Any], _: Any) -> Any:
            return function(make(*args), call.results)

        for declared in declarations:
            rule = functools.partial(run, declared.schema.make)
            overload = getattr(torch.ops.torchnnx, declared.name).default
            RULES[overload] = Rule(rule, declared.follows_autocast, declared=declared)
        return function

    return decorate
