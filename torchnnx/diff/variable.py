"""A point to differentiate at, the same in eager mode, under `torch.func` and in compiled code."""

import contextlib
import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchnnx._core.internals import hidden_from_dynamo, traceable_grad, transforms_active
from torchnnx.diff import graph
from torchnnx.diff.environment import uncompiled

Function = Callable[[Tensor], Tensor]
Body = Callable[["Variable"], tuple[Tensor, ...]]


class Variable:
    """Derivatives at `x` are taken with respect to `offset`, a tensor of zeros that is added to it.

    So `x` need not require a gradient, a function may overwrite its input, and a closure's own
    uses of `x` count as constants.
    """

    def __init__(self, x: Tensor, offset: Tensor, *, eager: bool, keeps_graph: bool) -> None:
        self.x, self.offset, self.eager, self.keeps_graph = x, offset, eager, keeps_graph

    def point(self) -> Tensor:
        return self.x + self.offset

    def pull(self, y: Tensor, cotangent: Tensor | None = None, *, again: bool = False) -> Tensor:
        """`cotangent @ dy/dx`, of ones by default. `again` says that it will be pulled in turn."""
        if cotangent is None:
            cotangent = torch.ones_like(y)
        if not self.eager:
            return traceable_grad((y,), (self.offset,), (cotangent,), True, True)[0]
        gradient = None
        if y.requires_grad:
            (gradient,) = torch.autograd.grad(
                y,
                self.offset,
                cotangent,
                retain_graph=True,
                create_graph=again or self.keeps_graph,
                allow_unused=True,
            )
        return torch.zeros_like(self.offset) if gradient is None else gradient

    def pull_for_second_order(self, y: Tensor, cotangent: Tensor | None = None) -> Tensor:
        """`pull(..., again=True)` for a user's graph, which may not have a second derivative."""
        if not self.eager:
            return self.pull(y, cotangent)
        # `once_differentiable` leaves its mark only if the cotangent requires a gradient.
        ones = torch.ones_like(y, requires_grad=True) if cotangent is None else None
        gradient = self.pull(y, ones if cotangent is None else cotangent, again=True)
        if ones is not None:
            ones.requires_grad_(False)
        if graph.is_once_differentiable(gradient):
            raise RuntimeError(
                "f uses an autograd.Function marked @once_differentiable, "
                "but its backward has to be differentiated"
            )
        return gradient

    def jacobian(self, y: Tensor, *, again: bool = False) -> Tensor:
        """(B, *out, *in), for a `y` of shape (B, *out) whose rows depend on their own row of x."""
        pull = self.pull_for_second_order if again else self.pull
        shape = (*y.shape, *self.x.shape[1:])
        columns = as_matrix(y)
        rows = [pull(columns[:, i]) for i in range(columns.shape[1])]
        return torch.stack(rows, 1).reshape(shape) if rows else self.x.new_zeros(shape)


def as_matrix(tensor: Tensor) -> Tensor:
    return tensor.reshape(tensor.shape[0], math.prod(tensor.shape[1:]))


def _zeros_like(x: Tensor) -> Tensor:
    """Negative zeros, since only x + -0 is x for every x."""
    return torch.full((), -0.0, dtype=x.dtype, device=x.device).expand(x.shape)


def _in_a_transform(x: Tensor, body: Body) -> tuple[Tensor, ...]:
    """Only a transform may open a level of autograd here. Its own pullback goes unused."""

    def run(offset: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        return offset, body(Variable(x, offset, eager=False, keeps_graph=True))

    return torch.func.vjp(run, _zeros_like(x), has_aux=True)[-1]  # type: ignore[return-value]


@hidden_from_dynamo
def _uncompiled(x: Tensor, body: Body) -> tuple[Tensor, ...]:
    with uncompiled:
        if transforms_active():
            return _in_a_transform(x, body)
        keeps_graph, inferring = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        with torch.inference_mode(False) if inferring else contextlib.nullcontext():
            with torch.enable_grad():
                offset = _zeros_like(x).requires_grad_()
                results = body(Variable(x, offset, eager=True, keeps_graph=keeps_graph))
            offset.requires_grad_(False)
    if keeps_graph and graph.has_trainable_leaf(results):
        return results
    with torch.no_grad():  # `detach` would drop a forward-mode tangent too
        return tuple(part.clone() if part.requires_grad else part for part in results)


def differentiating(x: Tensor, body: Body) -> tuple[Tensor, ...]:
    """Runs `body` with autograd on. Its results keep a graph only where the caller's would."""
    # Dynamo cannot resume inside a transform. A graph break within a `try` makes it give up this
    # whole frame instead, which then runs again and takes the other branch.
    try:
        return (_in_a_transform if torch.compiler.is_compiling() else _uncompiled)(x, body)
    finally:
        pass
