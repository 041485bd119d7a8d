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
from torchnnx.diff.arguments import (
    Points,
    Tensors,
    called,
    checked_direction,
    checked_output,
    joined,
    moving_parts,
)
from torchnnx.diff.engine import Request, derivatives, in_reverse
from torchnnx.diff.environment import dressed_like, undressed
from torchnnx.diff.jet import picked
from torchnnx.diff.packing import each_leaf, leaves, rebuilt
from torchnnx.diff.terms import Term, limited_plan
from torchnnx.diff.variable import Variable


def _request(name: str, operators: Sequence[Operator], lighten: Any = None) -> Request:
    """A request with one result for each operator."""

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
        name,
        order_of(operators),
        lambda: limited_plan(name, operators),
        from_jet,
        by_autograd,
        lighten=lighten,
    )


def partials(
    f: Callable[..., Any], x: Points, *wanted: Term, names: str | Sequence[str] | None = None
) -> tuple[Tensors, ...]:
    """A `(B, *out)` tensor for each term, of an `f` that treats the rows of `x` independently.

    A term lists a coordinate of a flattened row for each differentiation: `()` is the value and
    `(1, 1, 2)` a third derivative. With `names="txy"`, it may be a string: `"xxy"`. A dict from
    terms to coefficients is their weighted sum. A coefficient is a real or complex number, a `(B,)`
    tensor, or a tensor that broadcasts to `(B, *out)`.

    `x` is `(B, *in)`, or a tuple of such tensors, which is passed as `f(*x)`. If `f` returns a
    tuple, list or dict of tensors, each result has that structure.
    """
    f, x = joined("partials", f, x)
    if not wanted:
        raise TypeError("partials: expected one or more terms after x, such as (0,) or (0, 0)")
    if names is not None:
        terms.check_names(names, math.prod(x.shape[1:]))
    sums = [terms.parsed(term, names, x) for term in wanted]
    operators = [each.operator for each in sums]
    operators += [part.operator for each in sums for part in each.scaled]
    slopes = min(len({*operators} - {VALUE}), math.prod(x.shape[1:]))
    lighten = in_reverse(1 + slopes) if order_of(operators) == 1 else None
    found = derivatives(_request("partials", operators, lighten), f, x)
    results, rest = [], list(found[len(sums) :])
    for result, each in zip(found, sums):  # noqa: B905
        for part in each.scaled:
            result = each_leaf(torch.add, result, each_leaf(part.times, rest.pop(0)))
        results.append(result)
    return tuple(results)


class Laplacian(NamedTuple):
    """What `laplacian` returns: shapes `(B, *out)`, `(B, *out, *in)` and `(B, *out)`."""

    value: Tensors
    gradient: Tensors
    laplacian: Tensors


def laplacian(
    f: Callable[..., Any],
    x: Points,
    *,
    dims: int | Sequence[int] | None = None,
    directions: Tensor | None = None,
) -> Laplacian:
    """`f(x)` with each row's gradient and Laplacian, for an `f` that treats rows independently.

    `x` is `(B, *in)`, or a tuple of such tensors, which is passed as `f(*x)`. `dims` names the
    coordinates of a flattened row that the Laplacian sums over, all by default. With `directions`,
    of shape `(k, *in)` or `(B, k, *in)`, it is the sum of `vᵀHv` over these instead. The gradient
    always has every coordinate. The results are differentiable with respect to `x`, `directions`
    and whatever `f` uses.

    Autograd stands in for an op without a forward rule, with the same results and a
    `LaplacianFallbackWarning` that names the op.
    """
    f, x = joined("laplacian", f, x)
    row, count = x.shape[1:], math.prod(x.shape[1:])
    if directions is None:
        along, summed = None, tuple(sorted(terms.coordinates("laplacian", dims, count)))
    else:  # each direction is one more coordinate
        along = terms.checked_directions(directions, dims, x)
        summed = tuple(range(count, count + along.shape[0]))
    coordinates = count if along is None else count + along.shape[0]

    def own(part: Tensor) -> Tensor:
        """A copy, so that the result may be changed in place."""
        return part.clone(memory_format=torch.contiguous_format)

    def from_jet(channels: Tensor, value: Callable[[], Tensor], _: Plan) -> tuple[Tensor, ...]:
        gradient = channels[1 : 1 + count].movedim(0, -1).reshape(*channels.shape[1:], *row)
        return value(), own(channels[-1]), own(gradient)

    def by_autograd(y: Tensor, variable: Variable) -> tuple[Tensor, ...]:
        if along is not None:
            gradient, trace = nested.along_directions(y, variable, along)
            return y, trace, gradient
        gradient, (trace,) = nested.applied(y, variable, [tuple([((i, i), 1.0) for i in summed])])
        return y, trace, gradient.reshape(*y.shape, *row)

    def summed_alone(whole: Request, cost: float) -> Request | None:
        if coordinates - len(summed) <= 2 * cost:  # a few more channels cost less than two modes
            return None
        return whole._replace(
            plan=lambda: laplacian_plan(count, summed, alone=True),
            from_jet=lambda channels, value, _: (value(), own(channels[-1])),
            adds_jacobian=True,
        )

    def plan() -> Plan:
        return laplacian_plan(coordinates, summed)

    request = Request("laplacian", 2, plan, from_jet, by_autograd, along, lighten=summed_alone)
    value, trace, gradient = derivatives(request, f, x)
    return Laplacian(value, gradient, trace)


def bilaplacian(
    f: Callable[..., Any], x: Points, *, dims: int | Sequence[int] | None = None
) -> Tensors:
    """The Laplacian of the Laplacian, `(B, *out)`. The arguments are those of `laplacian`."""
    f, x = joined("bilaplacian", f, x)
    dims = sorted(terms.coordinates("bilaplacian", dims, math.prod(x.shape[1:])))
    if len(dims) ** 2 > 2 * MOST_CHANNELS:  # each second derivative is one
        raise terms.too_large("bilaplacian")
    squared = [((i, i, j, j), 2.0 - (i == j)) for i in dims for j in dims if i <= j]
    return derivatives(_request("bilaplacian", [tuple(squared)]), f, x)[0]


def divergence(
    f: Callable[..., Any], x: Points, *, dims: int | Sequence[int] | None = None
) -> tuple[Tensors, Tensors]:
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
        """`slopes` is (B, *out, len(chosen))."""
        slopes = slopes.reshape(x.shape[0], math.prod(slopes.shape[1:-1]), len(chosen))
        if slopes.shape[1] not in (len(chosen), count):
            raise ValueError(
                f"divergence: a row of f(x) has {slopes.shape[1]} elements; expected "
                f"{len(chosen)}, one for each coordinate in dims, or of a row of x"
            )
        square = slopes if slopes.shape[1] == len(chosen) else only_chosen(slopes, 1)
        return square.diagonal(0, 1, 2).sum(1)

    def from_jet(channels: Tensor, value: Callable[[], Tensor], plan: Plan) -> tuple[Tensor, ...]:
        slopes = channels[1:]
        if chosen != sorted(chosen):
            slopes = picked(slopes, [plan.channel_of((i,)) - 1 for i in chosen])
        return value(), slopes.movedim(0, -1)

    def by_autograd(y: Tensor, variable: Variable) -> tuple[Tensor, ...]:
        slopes = only_chosen(nested.applied(y, variable, [])[0], 2)
        return y, slopes.reshape(*y.shape, len(chosen))

    def plan() -> Plan:
        return limited_plan("divergence", [single((i,)) for i in chosen])

    value, slopes = derivatives(Request("divergence", 1, plan, from_jet, by_autograd), f, x)
    return value, each_leaf(trace, slopes)


def taylor(f: Callable[..., Any], x: Tensors, v: Tensors, order: int) -> tuple[Tensors, ...]:
    """`f(x + t v)` and its first `order` derivatives by `t`, at 0. `v` is shaped like `x`.

    `f` may mix the rows of `x`, and need not have a batch axis.
    """
    order = integer("taylor", "order", order)
    if not 0 <= order <= terms.HIGHEST_ORDER:
        raise ValueError(f"taylor: order is {order}; expected 0 to {terms.HIGHEST_ORDER}")
    like = next(iter(moving_parts("taylor", "f", f, x).values()))
    directions = checked_direction("taylor", v, "x", x)

    def moved(path: str, point: Tensor, t: Tensor) -> Tensor:
        if path not in directions:
            return dressed_like(point, undressed(point).clone())
        # Autograd saves the direction, so it gets a copy: v may be an inference tensor.
        step = t[0].to(point.dtype) * undressed(directions[path]).to(point.dtype, copy=True)
        return dressed_like(point, undressed(point) + step)

    def on_line(t: Tensor) -> Tensors:
        """As a function of a batch of one row, with one coordinate."""
        points = rebuilt(x, iter([moved(path, point, t) for path, point in leaves(x).items()]))
        y = checked_output("taylor", "f", called(f, points))
        return each_leaf(lambda each: undressed(each)[None], y)

    request = _request("taylor", [single((0,) * n) for n in range(order + 1)])._replace(
        by_autograd=lambda y, variable: nested.along_line(y, variable, order)
    )
    zero = torch.zeros(1, dtype=like.dtype, device=like.device)
    found = derivatives(request, on_line, zero)
    return tuple([each_leaf(lambda part: part.squeeze(0), each) for each in found])
