"""Each row's Jacobian and Hessian, by jets or by reverse passes, whichever is cheaper."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchnnx._ops.jet.plan import Plan, single
from torchnnx.diff.arguments import Points, Tensors, joined
from torchnnx.diff.engine import Request, derivatives, in_reverse
from torchnnx.diff.jet import picked
from torchnnx.diff.terms import limited_plan
from torchnnx.diff.variable import Variable

_FEW_CHANNELS = 256  # beyond this, a jet outgrows the caches, while reverse passes go in chunks
_CHANNELS_PER_PASS = 2  # that cost as much as one reverse pass


def _all_partials(name: str, order: int, f: Callable[..., Any], x: Points) -> Tensors:
    f, x = joined(name, f, x)
    row = x.shape[1:]
    count = math.prod(row)
    channels = count + 1 if order == 1 else (count + 1) * (count + 2) // 2
    passes = 1 if order == 1 else 1 + 2 * count  # for each output

    def partials() -> list[tuple[int, ...]]:
        return [tuple(sorted(each)) for each in itertools.product(range(count), repeat=order)]

    def from_jet(jet: Tensor, _: Callable[[], Tensor], plan: Plan) -> tuple[Tensor, ...]:
        result = picked(jet, [*map(plan.channel_of, partials())]).movedim(0, -1)
        result = result.reshape(*jet.shape[1:], *row * order)
        return (result.clone(memory_format=torch.contiguous_format),)

    def reverse(y: Tensor, variable: Variable) -> tuple[Tensor, ...]:
        return (variable.jacobian(y if order == 1 else variable.jacobian(y, again=True)),)

    request = Request(
        name,
        order,
        lambda: limited_plan(name, [*map(single, partials())]),
        from_jet,
        reverse,
        is_cheaper=lambda outputs: (
            channels <= min(_FEW_CHANNELS, _CHANNELS_PER_PASS * (1 + passes * outputs))
        ),
        stands_in_quietly=True,
        lighten=in_reverse(channels) if order == 1 else None,
    )
    return derivatives(request, f, x)[0]


def batched_jacobian(f: Callable[..., Any], x: Points) -> Tensors:
    """Each row's Jacobian, `(B, *out, *in)`, of an `f` that treats the rows of `x` independently.

    A tuple `x` is passed as `f(*x)`, and `*in` is then the count of a row's coordinates.
    """
    return _all_partials("batched_jacobian", 1, f, x)


def batched_hessian(f: Callable[..., Any], x: Points) -> Tensors:
    """Each row's Hessian, `(B, *out, *in, *in)`, with the arguments of `batched_jacobian`.

    `laplacian` gets the trace for less, and `partials` any other part.
    """
    return _all_partials("batched_hessian", 2, f, x)
