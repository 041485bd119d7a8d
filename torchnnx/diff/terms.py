"""From the ways that a user names derivatives to operators."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from torchnnx._base.checks import check_companion, describe, integer, is_integer
from torchnnx._ops.jet.plan import (
    MOST_CHANNELS,
    MOST_PRODUCTS,
    Operator,
    Partial,
    Plan,
    plan_for,
    single,
)
from torchnnx.diff.environment import undressed

HIGHEST_ORDER = 64

Term: TypeAlias = str | Sequence[int] | Mapping[Any, complex | Tensor]


class Sum(NamedTuple):
    operator: Operator  # with the real parts of the coefficients that are numbers
    scaled: list["Scaled"]  # the rest


class Scaled(NamedTuple):
    operator: Operator
    factor: complex | Tensor
    term: Any = None  # as it was written

    def times(self, derivative: Tensor) -> Tensor:
        """A factor with one element for each row goes by the rows, and any other broadcasts."""
        factor, shape = self.factor, derivative.shape
        if not isinstance(factor, Tensor):
            return _complex(derivative) * factor
        if factor.ndim > 0 and factor.shape[0] == factor.numel() == shape[0]:
            factor = factor.reshape(shape[0], *[1] * (len(shape) - 1))
        sizes = zip(reversed(factor.shape), reversed(shape), strict=False)
        if factor.ndim > len(shape) or any(own != 1 and own != size for own, size in sizes):
            raise ValueError(
                f"partials: the coefficient of {self.term!r} has shape {tuple(factor.shape)}; "
                f"expected ({shape[0]},), one for each row, or one that broadcasts to "
                f"{tuple(shape)}, the shape of f(x)"
            )
        derivative = _complex(derivative) if factor.is_complex() else derivative
        return factor.to(derivative) * derivative


def _complex(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.complex64))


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
    """Those that `dims` names, of `count`, in the order given."""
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
        if coefficient.ndim > 0 and coefficient.device != x.device:
            raise ValueError(f"{subject} is on {coefficient.device}, but x is on {x.device}")
    elif not isinstance(coefficient, numbers.Complex) or isinstance(coefficient, bool):
        raise TypeError(f"{subject} must be a number or a tensor, got {describe(coefficient)}")
    elif not all(math.isfinite(part) for part in _parts(coefficient)):
        raise ValueError(f"{subject} is {coefficient}; expected a finite number")


def _parts(number: Any) -> list[float]:
    parts = [number] if isinstance(number, numbers.Real) else [number.real, number.imag]
    return [float(each) for each in parts]


def parsed(term: Any, names: Any, x: Tensor) -> Sum:
    weights: list[dict[Partial, float]] = [{}, {}]  # the real parts, and the imaginary ones
    count, scaled = math.prod(x.shape[1:]), []
    if isinstance(term, Mapping) and not term:
        raise ValueError("partials: a dict of terms is empty")
    for each, coefficient in term.items() if isinstance(term, Mapping) else [(term, 1)]:
        partial = _partial(each, names, count)
        _check_coefficient(each, coefficient, x)
        if isinstance(coefficient, Tensor):
            scaled.append(Scaled(single(partial), coefficient, each))
        else:
            for sums, part in zip(weights, _parts(coefficient), strict=False):
                sums[partial] = sums.get(partial, 0) + part
    real, imaginary = [tuple([item for item in sums.items() if item[1]]) for sums in weights]
    return Sum(real, scaled + [Scaled(imaginary, 1j)] * bool(weights[1]))


def checked_directions(directions: Any, dims: Any, x: Tensor) -> Tensor:
    """As (k, B, *in), or (k, 1, *in) where all rows share them."""
    if dims is not None:
        raise ValueError("laplacian: got both dims and directions; expected one of them at most")
    check_companion("laplacian", "directions", directions, "x", x, autocast=True)
    directions = undressed(directions)
    given = directions[None] if directions.ndim == x.ndim else directions
    fits = given.ndim == x.ndim + 1 and given.shape[2:] == x.shape[1:] and given.shape[1] > 0
    if not (fits and given.shape[0] in (1, x.shape[0])):
        row = "".join(f", {size}" for size in x.shape[1:])
        raise ValueError(
            f"laplacian: directions has shape {tuple(directions.shape)}; expected (k{row}) or "
            f"({x.shape[0]}, k{row}), with k at least 1"
        )
    return given.transpose(0, 1).clone()  # `f` may yet change them
