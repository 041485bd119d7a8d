"""Partial derivatives of any order, and the operators of physics that are sums of them.

Each calls `f` once, and its results are differentiable with respect to `x` and whatever `f` uses.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchnnx._base.checks import integer
from torchnnx._core.kinds import total
from torchnnx._ops.jet.plan import (
    MOST_CHANNELS,
    VALUE,
    Operator,
    Plan,
    laplacian_plan,
    order_of,
    single,
)
from torchnnx.diff import nested, terms
from torchnnx.diff.checks import (
    Points,
    check_call,
    check_direction,
    checked_output,
    joined,
    split_like,
)
from torchnnx.diff.engine import Request, derivatives
from torchnnx.diff.environment import dressed_like, undressed
from torchnnx.diff.jet import picked
from torchnnx.diff.terms import Term, limited_plan
from torchnnx.diff.variable import Variable


def _request(name: str, operators: Sequence[Operator]) -> Request:
    """For a tensor from each operator."""

    def from_jet(channels: Tensor, value: Callable[[], Tensor], plan: Plan) -> tuple[Tensor, ...]:
        each = channels.unbind()
        sums = [[each[k] * w for k, w in plan.weights(operator)] for operator in operators]
        return tuple(
            value() if operator == VALUE else total(parts) if parts else torch.zeros_like(each[0])
            for operator, parts in zip(operators, sums, strict=True)
        )

    def by_autograd(y: Tensor, variable: Variable) -> tuple[Tensor, ...]:
        return tuple(nested.applied(y, variable, operators)[1])

    return Request(
        name, order_of(operators), lambda: limited_plan(name, operators), from_jet, by_autograd
    )


def partials(
    f: Callable[..., Tensor], x: Points, *wanted: Term, names: str | Sequence[str] | None = None
) -> tuple[Tensor, ...]:
    """A `(B, *out)` tensor for each term, of an `f` that treats the rows of `x` independently.

    A term lists a coordinate of a flattened row for each differentiation: `()` is the value and
    `(1, 1, 2)` a third derivative. With `names="txy"`, it may be a string: `"xxy"`. A dict from
    terms to coefficients, which are numbers or `(B,)` tensors, is their weighted sum.

    `x` is `(B, *in)`, or a tuple of such tensors, which is passed as `f(*x)`.
    """
    f, x = joined("partials", f, x)
    if not wanted:
        raise TypeError("partials: expected one or more terms after x, such as (0,) or (0, 0)")
    if names is not None:
        terms.check_names(names, math.prod(x.shape[1:]))
    sums = [terms.parsed(term, names, x) for term in wanted]
    scaled = [single(partial) for each in sums for partial, _ in each.scaled]
    found = derivatives(_request("partials", [each.operator for each in sums] + scaled), f, x)
    results, rest = [], list(found[len(sums) :])
    for result, each in zip(found, sums):  # noqa: B905
        for _, coefficient in each.scaled:
            factor = coefficient.reshape(-1, *[1] * (result.ndim - 1))
            result = result + factor.to(result) * rest.pop(0)
        results.append(result)
    return tuple(results)


class Laplacian(NamedTuple):
    """What `laplacian` returns: shapes `(B, *out)`, `(B, *out, *in)` and `(B, *out)`."""

    value: Tensor
    gradient: Tensor
    laplacian: Tensor


def laplacian(
    f: Callable[..., Tensor], x: Points, *, dims: int | Sequence[int] | None = None
) -> Laplacian:
    """`f(x)` with each row's gradient and Laplacian, for an `f` that treats rows independently.

    `x` is `(B, *in)`, or a tuple of such tensors, which is passed as `f(*x)`. `dims` names the
    coordinates of a flattened row that the Laplacian sums over, all by default; the gradient always
    has every coordinate. The results are differentiable with respect to `x` and whatever `f` uses.

    All three are carried through `f` together. Autograd stands in for an op without a rule for
    that, with the same results and a `LaplacianFallbackWarning` that names the op.
    """
    f, x = joined("laplacian", f, x)
    row = x.shape[1:]
    summed = tuple(sorted(terms.coordinates("laplacian", dims, math.prod(row))))

    def from_jet(channels: Tensor, value: Callable[[], Tensor], _: Plan) -> tuple[Tensor, ...]:
        gradient = channels[1:-1].movedim(0, -1).reshape(*channels.shape[1:], *row)
        parts = (gradient, channels[-1])  # copied, so that each may be changed in place
        return value(), *[part.clone(memory_format=torch.contiguous_format) for part in parts]

    def by_autograd(y: Tensor, variable: Variable) -> tuple[Tensor, ...]:
        gradient, (trace,) = nested.applied(y, variable, [tuple([((i, i), 1.0) for i in summed])])
        return y, gradient.reshape(*y.shape, *row), trace

    def plan() -> Plan:
        return laplacian_plan(math.prod(row), summed)

    return Laplacian(*derivatives(Request("laplacian", 2, plan, from_jet, by_autograd), f, x))


def bilaplacian(
    f: Callable[..., Tensor], x: Points, *, dims: int | Sequence[int] | None = None
) -> Tensor:
    """The Laplacian of the Laplacian, `(B, *out)`. The arguments are those of `laplacian`."""
    f, x = joined("bilaplacian", f, x)
    dims = sorted(terms.coordinates("bilaplacian", dims, math.prod(x.shape[1:])))
    if len(dims) ** 2 > 2 * MOST_CHANNELS:  # each second derivative is one
        raise terms.too_large("bilaplacian")
    squared = [((i, i, j, j), 2.0 - (i == j)) for i in dims for j in dims if i <= j]
    return derivatives(_request("bilaplacian", [tuple(squared)]), f, x)[0]


def divergence(
    f: Callable[..., Tensor], x: Points, *, dims: int | Sequence[int] | None = None
) -> tuple[Tensor, Tensor]:
    """`f(x)`, and each row's divergence over the coordinates in `dims`, which are all by default.

    A row of `f(x)` has an element for each of `dims`, in their order, or for every coordinate.
    """
    f, x = joined("divergence", f, x)
    count = math.prod(x.shape[1:])
    chosen = terms.coordinates("divergence", dims, count)

    def only_chosen(slopes: Tensor, axis: int) -> Tensor:
        each = slopes.movedim(axis, 0)
        return (picked(each, chosen) if chosen else each[:0]).movedim(0, axis)

    def trace(slopes: Tensor) -> Tensor:
        """Of (B, outputs, len(chosen))."""
        if slopes.shape[1] not in (len(chosen), count):
            raise ValueError(
                f"divergence: a row of f(x) has {slopes.shape[1]} elements; expected "
                f"{len(chosen)}, one for each coordinate in dims, or of a row of x"
            )
        square = slopes if slopes.shape[1] == len(chosen) else only_chosen(slopes, 1)
        return square.diagonal(0, 1, 2).sum(1)

    def from_jet(channels: Tensor, value: Callable[[], Tensor], plan: Plan) -> tuple[Tensor, ...]:
        slopes = channels[1:].reshape(len(chosen), len(x), channels.shape[2:].numel())
        if chosen != sorted(chosen):
            slopes = picked(slopes, [plan.channel_of((i,)) - 1 for i in chosen])
        return value(), trace(slopes.permute(1, 2, 0))

    def by_autograd(y: Tensor, variable: Variable) -> tuple[Tensor, ...]:
        return y, trace(only_chosen(nested.applied(y, variable, [])[0], 2))

    def plan() -> Plan:
        return limited_plan("divergence", [single((i,)) for i in chosen])

    value, result = derivatives(Request("divergence", 1, plan, from_jet, by_autograd), f, x)
    return value, result


def taylor(f: Callable[..., Tensor], x: Points, v: Points, order: int) -> tuple[Tensor, ...]:
    """`f(x + t v)` and its first `order` derivatives by `t`, at 0. `v` is shaped like `x`.

    `f` may mix the rows of `x`, and need not have a batch axis.
    """
    order = integer("taylor", "order", order)
    if not 0 <= order <= terms.HIGHEST_ORDER:
        raise ValueError(f"taylor: order is {order}; expected 0 to {terms.HIGHEST_ORDER}")
    pairs: list[tuple[Any, Any]] = split_like("taylor", x, v)
    for point, direction in pairs:
        check_call("taylor", "f", f, point, batched=False)
        check_direction("taylor", direction, "x", point)

    def on_line(t: Tensor) -> Tensor:
        """As a function of a batch of one row, with one coordinate."""
        # Autograd saves the direction, so it gets a copy: v may be an inference tensor.
        steps = [(p, t[0].to(p.dtype) * undressed(v).to(p.dtype, copy=True)) for p, v in pairs]
        moved = [dressed_like(p, undressed(p) + step) for p, step in steps]
        return checked_output("taylor", "f", f(*moved))[None]

    request = _request("taylor", [single((0,) * n) for n in range(order + 1)])._replace(
        by_autograd=lambda y, variable: nested.along_line(y, variable, order)
    )
    like = pairs[0][0]
    zero = torch.zeros(1, dtype=like.dtype, device=like.device)
    return tuple([each.squeeze(0) for each in derivatives(request, on_line, zero)])
