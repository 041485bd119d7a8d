"""The Laplacian of a function of a batch, in one forward pass."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchnnx._ops.jet.plan import Plan, laplacian_plan
from torchnnx.diff import nested, terms
from torchnnx.diff.checks import Points, joined
from torchnnx.diff.engine import LaplacianFallbackWarning, Request, derivatives
from torchnnx.diff.variable import Variable

__all__ = ["Laplacian", "LaplacianFallbackWarning", "laplacian"]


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

    return Laplacian(*derivatives(Request("laplacian", plan, from_jet, by_autograd), f, x))
