"""Which rule belongs to which torch function.

A rule takes the function's own arguments, with a `Jet` for each tensor that depends on the input,
and returns the result's `Jet`. If it raises, the op runs as one without a rule.
"""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

Rule = Callable[..., Any]
R = TypeVar("R", bound=Rule)

# These replace the op. Those in `IN_PLACE` give the new contents of the first argument.
COMPUTED: dict[Any, Rule] = {}
IN_PLACE: dict[Any, Rule] = {}
# These follow the op, whose result may be a view, and get it and that result as first arguments.
FOLLOWING: dict[Any, Rule] = {}

_NAMESPACES = (torch, Tensor, torch.nn.functional, torch.special)


def spellings(name: str) -> Iterator[Any]:
    """Each function, method and property getter of that name."""
    for namespace in _NAMESPACES:
        found: Any = getattr(namespace, name, None)
        if callable(found):
            yield found
        elif hasattr(found, "__get__"):
            yield found.__get__


def register(function: Any, rule: Rule) -> None:
    """`function` is a callable, or a name whose in-place spellings get the rule too."""
    if callable(function):
        COMPUTED[function] = rule
        return
    COMPUTED.update(dict.fromkeys(spellings(function), rule))
    IN_PLACE.update(dict.fromkeys(spellings(function + "_"), rule))


def computes(*functions: Any) -> Callable[[R], R]:
    def decorate(rule: R) -> R:
        for function in functions:
            register(function, rule)
        return rule

    return decorate


def computes_ours(declared: Any) -> Callable[[R], R]:
    """For an op of ours. The rule gets the call as an instance of the declaration."""

    def decorate(rule: R) -> R:
        overload, schema = getattr(torch.ops.torchnnx, declared.name).default, declared.schema
        register(overload, lambda *flat: rule(schema.make(*schema.parse(flat))))
        return rule

    return decorate


def follows(*names: str) -> Callable[[R], R]:
    def decorate(rule: R) -> R:
        FOLLOWING.update({function: rule for name in names for function in spellings(name)})
        return rule

    return decorate
