"""The Laplacian of a function of a batch, in one forward pass."""

import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchnnx._checks import describe, integer, is_integer
from torchnnx.diff.checks import check_call, checked_output
from torchnnx.diff.environment import called, remember_random_state
from torchnnx.diff.jet import Jet, input_jet, is_ordinary
from torchnnx.diff.propagation import NeedsRestart, Propagation
from torchnnx.diff.stacks import is_stack, through_stack
from torchnnx.diff.variable import Function, Variable, as_matrix, differentiating


class Laplacian(NamedTuple):
    """What `laplacian` returns: shapes `(B, *out)`, `(B, *out, *in)` and `(B, *out)`."""

    value: Tensor
    gradient: Tensor
    laplacian: Tensor


class LaplacianFallbackWarning(UserWarning):
    """`laplacian` met ops without a forward rule, named in `ops`, and used nested autograd."""

    ops: Sequence[str] = ()


def laplacian(f: Function, x: Tensor, *, dims: int | Sequence[int] | None = None) -> Laplacian:
    """`f(x)` with each row's gradient and Laplacian, for an `f` that treats rows independently.

    `x` is `(B, *in)`. `dims` names the coordinates of a flattened row that the Laplacian sums
    over, all by default; the gradient always has every coordinate. The results are differentiable
    with respect to `x` and whatever `f` uses.

    All three are carried through `f` together. From an op without a rule for that, nested autograd
    takes over, with the same results and a `LaplacianFallbackWarning` that names the op.
    """
    check_call("laplacian", "f", f, x, batched=True)
    coordinates = _coordinates(dims, math.prod(x.shape[1:]))
    if torch.compiler.is_compiling() or x.numel() == 0:
        return Laplacian(*differentiating(x, lambda variable: _nested(f, variable, coordinates)))

    order = None
    if coordinates[-1] >= len(coordinates):
        order = coordinates + sorted(set(range(x[0].numel())) - set(coordinates))
    start = input_jet(x, order, len(coordinates))
    if is_ordinary(x) and is_stack(f) and (jet := through_stack(f, start)) is not None:
        return Laplacian(*_results(jet, x, order))

    without_rule: list[str] = []
    results = differentiating(
        x, lambda variable: _propagated(f, variable, start, order, coordinates, without_rule)
    )
    if without_rule:
        warning = LaplacianFallbackWarning(
            f"laplacian: no forward rule for {', '.join(without_rule)} as f uses it; "
            "the result comes from nested autograd, which is slower"
        )
        warning.ops = tuple(without_rule)
        warnings.warn(warning, stacklevel=2)
    return Laplacian(*results)


def _coordinates(dims: Any, count: int) -> list[int]:
    if dims is None:
        return list(range(count))
    if is_integer(dims):
        dims = [dims]
    if not (isinstance(dims, (tuple, list, range)) or getattr(dims, "ndim", 0) == 1):
        raise TypeError(
            f"laplacian: dims must be an int or a sequence of ints, got {describe(dims)}"
        )
    given = [integer("laplacian", "each of dims", dim) for dim in dims]
    coordinates = sorted({dim % count for dim in given if -count <= dim < count})
    if not given or len(coordinates) != len(given):
        raise ValueError(
            f"laplacian: dims is {given}; expected one or more different coordinates of a row of "
            f"x, from 0 to {count - 1}"
        )
    return coordinates


def _checked(y: Any, x: Tensor) -> Tensor:
    return checked_output("laplacian", "f", y, x.shape[0])


def _nested(f: Function, variable: Variable, coordinates: list[int]) -> tuple[Tensor, ...]:
    return _by_autograd(_checked(called(f, variable.point()), variable.x), variable, coordinates)


def _by_autograd(y: Tensor, variable: Variable, coordinates: list[int]) -> tuple[Tensor, ...]:
    gradient = variable.jacobian(y, again=True)
    outputs = math.prod(y.shape[1:])
    slopes = gradient.reshape(y.shape[0], outputs, math.prod(variable.x.shape[1:]))
    traces = []
    for output in range(outputs):
        trace = y.new_zeros(y.shape[0])
        for i in coordinates:
            trace = trace + as_matrix(variable.pull(slopes[:, output, i]))[:, i]
        traces.append(trace)
    total = torch.stack(traces, 1).reshape(y.shape) if traces else torch.zeros_like(y)
    return y, gradient.to(y.dtype), total.to(y.dtype)


def _propagated(
    f: Function,
    variable: Variable,
    start: Jet,
    order: list[int] | None,
    coordinates: list[int],
    without_rule: list[str],
) -> tuple[Tensor, ...]:
    x = variable.x
    propagation, rewind = Propagation(variable, start, order), remember_random_state(x.device)
    try:
        y, jet = propagation.run(f)
    except NeedsRestart as interruption:
        if interruption.propagation is not propagation:
            raise
        without_rule.append(interruption.op)
        rewind()
        return _nested(f, variable, coordinates)
    if jet is not None:
        return _results(jet, x, order)
    if propagation.depends_on_input(_checked(y, x)):
        without_rule.extend(propagation.ops_without_rule(y))
    return _by_autograd(y, variable, coordinates)


def _results(jet: Jet, x: Tensor, order: list[int] | None) -> tuple[Tensor, ...]:
    channels = jet.channels
    value = _checked(channels[0], x)
    if jet.axis != -jet.ndim and jet.rows > 1:
        raise ValueError(
            f"laplacian: f returned shape {tuple(jet.shape)} with the batch on axis "
            f"{jet.ndim + jet.axis}; expected the batch axis first"
        )
    rows = slice(1, -1) if order is None else [1 + order.index(i) for i in range(len(order))]
    gradient = channels[rows].movedim(0, -1).reshape(*jet.shape, *x.shape[1:])
    results = (value, gradient, channels[-1])  # copied, so that each may be changed in place
    return tuple(part.clone(memory_format=torch.contiguous_format) for part in results)
