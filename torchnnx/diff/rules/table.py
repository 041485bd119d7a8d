"""Which rule belongs to which torch function.

A rule takes the function's own arguments, with a `Jet` for each tensor that depends on the input,
and returns a `Jet` for each result. Its annotations say where a jet must or may be. It declines a
call with `NoRule`, and any other exception is a bug.

A rule gets real and dense jets, unless it `takes_complex` ones or states its `reach`.
"""

import enum
import functools
import inspect
import itertools
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor

from torchnnx.diff.jet import MISFIT, Jet, NoRule, Operand, require

R = TypeVar("R", bound=Callable[..., Any])
Operands: TypeAlias = Sequence[Jet | Tensor]

_MAY_BE_JETS = (Operand, Operand | None, Operands)
_NAMESPACES = (torch, Tensor, torch.nn.functional, torch.special, torch.linalg)
_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}
_SETTLED = ("inplace", "out", "dtype")  # by the call itself, and by the operands' casts


class Call(NamedTuple):
    """What a rule gets first, if it asks for it."""

    function: Any
    results: Sequence[Tensor]


def _has_jet(value: Any) -> bool:
    return any(map(_has_jet, value)) if type(value) in (list, tuple) else isinstance(value, Jet)


class Layout(enum.Enum):
    """What an op that computes nothing does with the elements of its first argument."""

    MOVED = enum.auto()  # anywhere, with constants beside them, and integers go the same way
    RESHAPED = enum.auto()
    BROADCAST = enum.auto()


# Which elements of the operands an element of the result is made from. A function gets the rule's
# arguments, with a `Tensor` for each constant, and gives the axes that the op works along, from
# the end. On the other axes the operands broadcast. The result has all axes, or lacks just these.
Reach: TypeAlias = Layout | Callable[[Any], Sequence[int] | None]


def same_place(_: Any) -> Sequence[int]:
    return ()


def along_dim(given: Any) -> Sequence[int] | None:
    """No `dim` stands for all."""
    rank, dim = given.input.ndim, given.dim
    dims = dim if isinstance(dim, Sequence) else [] if dim is None else [dim]
    if rank == 0 or not all(type(each) is int for each in dims):
        return None
    return [each % rank - rank for each in dims or range(rank)]


class Rule(NamedTuple):
    run: Callable[[Call, Sequence[Any], dict[str, Any]], Any]
    casts: bool = True  # its operands come in the dtype of the result
    widens: bool = False  # that is float32 at least, since its steps would leave a half's range
    declared: Any = None  # for an op of ours, which then takes its arguments as `schema.make` does
    takes_complex: bool = False
    promotes: bool = True  # a real operand comes as a complex one, if the result is complex
    reach: Reach | None = None
    signature: Any = None

    @property
    def takes_call(self) -> bool:
        return self.signature is not None and "call" in self.signature.parameters

    def arguments(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """As attributes, by the names that the rule gives them."""
        if self.declared:
            return self.declared.schema.make(*args)
        try:
            bound = self.signature.bind(*[None] * self.takes_call, *args, **_renamed(kwargs))
        except TypeError:
            raise NoRule(MISFIT) from None
        bound.apply_defaults()
        return types.SimpleNamespace(**bound.arguments)

    def axes(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Sequence[int] | None:
        """Those that this call works along, if they are known."""
        if self.reach is same_place:
            return ()
        try:
            return self.reach(self.arguments(args, kwargs)) if callable(self.reach) else None
        except NoRule:
            return None


def _renamed(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {_NUMPY_NAMES.get(k, k): v for k, v in kwargs.items() if k not in _SETTLED}


def _members(bound: Any) -> Iterable[Any]:
    """Of `*args` or `**kwargs`, or else the one argument."""
    return bound.values() if type(bound) is dict else bound if type(bound) is tuple else [bound]


def checked(function: Callable[..., Any]) -> Callable[[Call, Sequence[Any], dict[str, Any]], Any]:
    """Declines the calls that do not fit the function's signature."""
    signature = inspect.signature(function)
    kinds = {name: parameter.annotation for name, parameter in signature.parameters.items()}

    @functools.lru_cache(64)
    def names(count: int, *keywords: str) -> list[str]:
        """The parameter that each argument goes to."""
        try:
            bound = signature.bind(*range(count), **{k: count + i for i, k in enumerate(keywords)})
        except TypeError:
            raise NoRule(MISFIT) from None
        places = {i: name for name, given in bound.arguments.items() for i in _members(given)}
        return [places[i] for i in sorted(places)]

    def run(call: Call, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        args, kwargs = [call, *args] if "call" in kinds else args, _renamed(kwargs)
        for name, value in zip(names(len(args), *kwargs), [*args, *kwargs.values()], strict=True):
            if kinds[name] is Jet:
                require(isinstance(value, Jet), f"its {name} does not depend on x, but others do")
            elif _has_jet(value):
                require(kinds[name] in _MAY_BE_JETS, f"its {name} depends on x")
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


def with_in_place(names: str) -> set[Any]:
    """The spellings of these names, and those that work in place."""
    return {each for name in names.split() for each in spellings(f"{name} {name}_")}


def out_of_place(function: Any) -> Any:
    name = function.__name__
    return getattr(Tensor, name[:-1]) if name.endswith("_") and name[-2] != "_" else function


def computes(*functions: Any, **traits: Any) -> Callable[[R], R]:
    """Each is a callable, or some names, whose in-place spellings get the rule too."""

    def decorate(function: R) -> R:
        rule = Rule(checked(function), signature=inspect.signature(function), **traits)
        for each in functions:
            spelled = with_in_place(each) if isinstance(each, str) else [each]
            RULES.update(dict.fromkeys(spelled, rule))
        return function

    return decorate


# For rules that hold for complex numbers as they are written.
holomorphic = functools.partial(computes, takes_complex=True)
elementwise = functools.partial(holomorphic, reach=same_place)


def computes_ours(*declarations: Any, reach: Reach | None = None) -> Callable[[R], R]:
    """The rule gets the call as an instance of the declaration, and then the call's results."""

    def decorate(function: R) -> R:
        def run(make: Any, call: Call, args: Sequence[Any], _: Any) -> Any:
            return function(make(*args), call.results)

        for declared in declarations:
            rule = functools.partial(run, declared.schema.make)
            overload = getattr(torch.ops.torchnnx, declared.name).default
            RULES[overload] = Rule(rule, declared.follows_autocast, declared=declared, reach=reach)
        return function

    return decorate
