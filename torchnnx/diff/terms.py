"""From the ways that a user names derivatives to operators."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from torchnnx._base.checks import describe, integer, is_integer
from torchnnx._ops.jet.plan import MOST_CHANNELS, MOST_PRODUCTS, Operator, Partial, Plan, plan_for

HIGHEST_ORDER = 64

Term: TypeAlias = str | Sequence[int] | Mapping[Any, float | Tensor]


class Sum(NamedTuple):
    operator: Operator  # of the terms whose coefficients are numbers
    scaled: list[tuple[Partial, Tensor]]  # the others


def too_large(function: str) -> ValueError:
    return ValueError(
        f"{function}: these derivatives need more than {MOST_CHANNELS} channels, or more than "
        f"{MOST_PRODUCTS} products for each element of an activation, the limits; ask for fewer "
        "in one call, or use nested autograd"
    )


def limited_plan(function: str, operators: Sequence[Operator]) -> Plan:
    plan = plan_for(tuple(operators))
    if plan is None:
        raise too_large(function)
    return plan


def coordinates(function: str, dims: Any, count: int) -> list[int]:
    """In the order given."""
    if dims is None:
        return list(range(count))
    if is_integer(dims):
        dims = [dims]
    if not (isinstance(dims, (tuple, list, range)) or getattr(dims, "ndim", 0) == 1):
        raise TypeError(
            f"{function}: dims must be an int or a sequence of ints, got {describe(dims)}"
        )
    given = [integer(function, "each of dims", dim) for dim in dims]
    chosen = [dim % count for dim in given if -count <= dim < count]
    if not given or len(set(chosen)) != len(given):
        raise ValueError(
            f"{function}: dims is {given}; expected one or more different coordinates of a row of "
            f"x, from 0 to {count - 1}"
        )
    return chosen


def check_names(names: Any, count: int) -> None:
    is_letters = isinstance(names, (str, tuple, list)) and all(
        isinstance(name, str) and len(name) == 1 for name in names
    )
    if not is_letters:
        raise TypeError(f'partials: names must be letters, such as "txy", got {describe(names)}')
    if len(names) != count or len(set(names)) != count:
        raise ValueError(
            f"partials: names is {names!r}; expected {count} different letters, one for each "
            "coordinate of a row of x"
        )


def _partial(term: Any, names: Any, count: int) -> Partial:
    if isinstance(term, str):
        if term and names is None:
            raise ValueError(f'partials: the term {term!r} needs names, such as names="txy"')
        if unknown := [letter for letter in term if letter not in names]:
            raise ValueError(f"partials: the term {term!r} has {unknown[0]!r}; names is {names!r}")
        given = [names.index(letter) for letter in term]
    elif isinstance(term, (tuple, list)):
        given = [integer("partials", "each coordinate of a term", each) for each in term]
        if not all(-count <= each < count for each in given):
            raise ValueError(
                f"partials: the term {term!r} is out of range; a row of x has the coordinates 0 "
                f"to {count - 1}"
            )
    else:
        raise TypeError(
            "partials: a term must be a tuple of coordinates, such as (0,), a string of names, or "
            f"a dict from these to coefficients, got {describe(term)}"
        )
    if len(given) > HIGHEST_ORDER:
        raise ValueError(f"partials: a term has order {len(given)}; the limit is {HIGHEST_ORDER}")
    return tuple(sorted([each % count for each in given]))


def _check_coefficient(term: Any, coefficient: Any, x: Tensor) -> None:
    subject = f"partials: the coefficient of {term!r}"
    if isinstance(coefficient, Tensor):
        if coefficient.is_complex():
            raise TypeError(f"{subject} is {coefficient.dtype}; expected real numbers")
        if coefficient.ndim > 0 and coefficient.shape != x.shape[:1]:
            shape = tuple(coefficient.shape)
            raise ValueError(f"{subject} has shape {shape}; expected ({len(x)},), one for each row")
        if coefficient.ndim > 0 and coefficient.device != x.device:
            raise ValueError(f"{subject} is on {coefficient.device}, but x is on {x.device}")
    elif not isinstance(coefficient, numbers.Real) or isinstance(coefficient, bool):
        raise TypeError(f"{subject} must be a number or a tensor, got {describe(coefficient)}")
    elif not math.isfinite(coefficient):
        raise ValueError(f"{subject} is {coefficient}; expected a finite number")


def parsed(term: Any, names: Any, x: Tensor) -> Sum:
    weights: dict[Partial, float] = {}
    count, scaled = math.prod(x.shape[1:]), []
    if isinstance(term, Mapping) and not term:
        raise ValueError("partials: a dict of terms is empty")
    for each, coefficient in term.items() if isinstance(term, Mapping) else [(term, 1)]:
        partial = _partial(each, names, count)
        _check_coefficient(each, coefficient, x)
        if isinstance(coefficient, Tensor):
            scaled.append((partial, coefficient))
        else:
            weights[partial] = weights.get(partial, 0) + float(coefficient)
    return Sum(tuple([(partial, weight) for partial, weight in weights.items() if weight]), scaled)
