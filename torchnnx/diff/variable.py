"""A point to differentiate at, the same in eager mode, under `torch.func` and in compiled code."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchnnx._base import internals
from torchnnx._base.eager import eager_on_this_thread
from torchnnx._core.redirection import (
    CORRECTING,
    Redirection,
    Table,
    beneath_other_modes,
    redirected,
)
from torchnnx._routing.table import CORRECTED
from torchnnx.diff import graph
from torchnnx.diff.environment import LEAF_ROUTES, AfterInference, dressed_like, undressed

Function = Callable[[Tensor], Tensor]
Body = Callable[["Variable"], tuple[Tensor, ...]]

# The most elements in a cotangent of a batched pass. Beyond this, batching saves no time.
_CHUNK_ELEMENTS = 1 << 20
_CORRECTIONS = Table({**CORRECTED.routes, **LEAF_ROUTES}, CORRECTING)
_ONCE_DIFFERENTIABLE = (
    "f uses an autograd.Function marked @once_differentiable, "
    "but its backward has to be differentiated"
)


class _Final(torch.autograd.Function):
    """A gradient of `y` that has no derivatives. Stock's mark lets `grad` take them for zero."""

    generate_vmap_rule = True

    @staticmethod
    def forward(gradient: Tensor, y: Tensor) -> Tensor:
        return gradient.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise RuntimeError(_ONCE_DIFFERENTIABLE)


class Variable:
    """Derivatives at `x` are taken with respect to `offset`, a tensor of zeros that is added to it.

    So `x` need not require a gradient, a function may overwrite its input, and a closure's own
    uses of `x` count as constants.
    """

    def __init__(
        self, x: Tensor, offset: Tensor, *, eager: bool, keeps_graph: bool, inferring: bool = False
    ) -> None:
        self.offset, self.eager, self.keeps_graph = offset, eager, keeps_graph
        self.point, self._x, self._inferring = undressed(x) + offset, x, inferring
        self.is_traced = torch.compiler.is_compiling()  # and so the graph cannot be read
        self.graph: Any = None if self.is_traced else graph.Dependents(self.point.grad_fn)

    def call(self, f: Function, *modes: TorchFunctionMode) -> Any:
        """`f` at the point, with ours for the ops whose higher derivatives stock gets wrong."""
        if self.is_traced:
            scope = redirected(CORRECTED)
        else:
            outer = [AfterInference()] * self._inferring
            scope = beneath_other_modes(*outer, *modes or [Redirection(_CORRECTIONS)])
        with scope:
            return f(dressed_like(self._x, self.point))

    def can_read_numbers(self) -> bool:
        """Whether Python may branch on numbers, which no tracer or transform could follow."""
        x = self.offset
        if not self.eager or x.is_meta or internals.in_cuda_graph(x):
            return False
        return not internals.in_dual_level() and not internals.dispatch_mode_count()

    def pull(self, y: Tensor, cotangent: Tensor | None = None, *, again: bool = False) -> Tensor:
        """`cotangent @ dy/dx`, of ones by default. `again` says that it will be pulled in turn."""
        cotangent = torch.ones_like(y) if cotangent is None else cotangent
        if self.is_traced:
            from torchnnx.diff.traced import leave_functions_to_eager_mode

            if again or self.keeps_graph:
                leave_functions_to_eager_mode(y)
            return internals.traceable_grad((y,), (self.offset,), (cotangent,), True, True)[0]
        if not self.graph.include(y.grad_fn):
            return torch.zeros_like(self.offset)
        if (is_final := self.graph.allow_one_order_only(y)) and again:
            raise RuntimeError(_ONCE_DIFFERENTIABLE)
        records = again or self.keeps_graph
        found = torch.autograd.grad(y, self.offset, cotangent, True, records, allow_unused=True)
        gradient = torch.zeros_like(self.offset) if found[0] is None else found[0]
        return _Final.apply(gradient, y) if is_final else gradient

    def push(self, y: Tensor, tangent: Tensor, *, again: bool = False) -> Tensor:
        """`dy/dx @ tangent`, as the transpose of the pullback.

        Unlike forward mode, that nests in anything, and needs no `jvp` of an autograd.Function.
        """

        def transpose(cotangent: Variable) -> tuple[Tensor, ...]:
            return (cotangent.pull(self.pull(y, cotangent.point, again=True), tangent),)

        with torch.set_grad_enabled(again or self.keeps_graph):
            return differentiating(torch.zeros_like(y), transpose)[0]

    def jacobian(self, y: Tensor, *, again: bool = False) -> Tensor:
        """(B, *out, *in), for a `y` of shape (B, *out) whose rows depend on their own row of x."""
        shape, columns = (*y.shape, *self.offset.shape[1:]), as_matrix(y)
        chunks = self._pulled_in_chunks(columns, again)
        if chunks is not None:
            return torch.cat(chunks, 1).reshape(shape)
        rows = [self.pull(columns[:, i], again=again) for i in range(columns.shape[1])]
        return torch.stack(rows, 1).reshape(shape) if rows else self.offset.new_zeros(shape)

    def _pulled_in_chunks(self, columns: Tensor, again: bool) -> list[Tensor] | None:
        """Several columns to a pass, or None where each needs a pass of its own."""
        count = columns.shape[1]
        if not self.eager or count < 2 or columns.numel() == 0 or internals.in_dual_level():
            return None
        nodes = self.graph.upstream_of(columns)
        # Under the older vmap, autograd does not record what a Function's backward applies.
        if not nodes or any(map(graph.is_foreign_function, nodes)):
            return None
        size = _CHUNK_ELEMENTS // max(map(internals.cotangent_elements, nodes))
        if size < 2:
            return None
        positions, chunks = torch.arange(count, device=columns.device), []
        for chunk in positions.split(size):
            units = (chunk[:, None, None] == positions).to(columns.dtype).expand(-1, *columns.shape)
            try:
                (rows,) = torch.autograd.grad(
                    columns,
                    self.offset,
                    units,
                    retain_graph=True,
                    create_graph=again or self.keeps_graph,
                    is_grads_batched=True,
                )
            except RuntimeError:
                # No check can see a hook that reads numbers, or a backward without a batching
                # rule. Any other error is raised again by the first pass of the loop.
                return None
            chunks.append(rows.transpose(0, 1))
        return chunks


def as_matrix(tensor: Tensor) -> Tensor:
    return tensor.reshape(tensor.shape[0], math.prod(tensor.shape[1:]))


def _negative_zeros(x: Tensor) -> Tensor:
    """Negative zeros, since only x + -0 is x for every x."""
    return torch.full((), -0.0, dtype=x.dtype, device=x.device).expand(x.shape)


def _in_a_transform(x: Tensor, body: Body) -> tuple[Tensor, ...]:
    """Only a transform may open a level of autograd here. Its own pullback goes unused."""
    keeps_graph = torch.is_grad_enabled() or internals.transforms_active()

    def run(offset: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        return offset, body(Variable(x, offset, eager=False, keeps_graph=keeps_graph))

    return torch.func.vjp(run, _negative_zeros(x), has_aux=True)[-1]  # type: ignore[return-value]


@internals.hidden_from_dynamo
def _uncompiled(x: Tensor, body: Body) -> tuple[Tensor, ...]:
    with eager_on_this_thread():
        if internals.transforms_active():
            return _in_a_transform(x, body)
        keeps_graph, inferring = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        with torch.inference_mode(False) if inferring else contextlib.nullcontext():
            with torch.enable_grad():
                offset = _negative_zeros(x).requires_grad_()
                results = body(
                    Variable(x, offset, eager=True, keeps_graph=keeps_graph, inferring=inferring)
                )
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
