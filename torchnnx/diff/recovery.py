"""The jet of an op without a rule, from the part of autograd's graph that the op made.

With c a cotangent, the gradient of <c, op(u)> is pulled back along each direction but the last of
a term of Faà di Bruno's formula. The terms are linear in c, so a pass to c gives a whole channel.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from torchnnx._core.smooth import Row
from torchnnx.diff import graph
from torchnnx.diff.jet import MIXES_ROWS, Jet, NoRule, Rows, require

_FIRST_ORDER_ONLY = "its backward pass cannot be differentiated"
_ROW_FACTORS = (1.0, -2.0, 4.0, -1.0, 2.0, -4.0, 0.5, -0.5)  # which scale without rounding


def _pulled(outputs: Row, cotangents: Row, inputs: Any, create_graph: bool = True) -> Row:
    pairs = zip(outputs, cotangents, strict=True)
    live: Any = [(y, c) for y, c in pairs if y is not None and y.requires_grad]
    if not live:
        return [None] * len(inputs)
    ys, cs = zip(*live, strict=True)
    return torch.autograd.grad(ys, inputs, cs, True, create_graph, allow_unused=True)


@contextlib.contextmanager
def _blocked(edges: Sequence[tuple[Any, int]]) -> Iterator[None]:
    """Gradients reach these edges, but go no further: one input may be made from another."""

    def hook(slot: int) -> Any:
        return lambda gradients: (*gradients[:slot], None, *gradients[slot + 1 :])

    with contextlib.ExitStack() as handles:
        for node, slot in edges:
            if node is not None:
                handles.enter_context(node.register_prehook(hook(slot)))
        yield


class _Region:
    def __init__(self, y: Tensor, edges: Sequence[tuple[Any, int]]) -> None:
        self.y, self.edges = y, [GradientEdge(*edge) for edge in edges]
        self.cotangent = torch.ones_like(y, requires_grad=True)
        self.gradient = _pulled([y], [self.cotangent], self.edges)

    def pushed(self, gradients: Row, directions: Row, create_graph: bool = False) -> Tensor:
        (found,) = _pulled(gradients, directions, [self.cotangent], create_graph)
        return torch.zeros_like(self.y) if found is None else found

    def channels(
        self, jets: Sequence[Jet], along: Sequence[Row], keeps_graph: bool
    ) -> list[Tensor]:
        pulled: dict[tuple[int, ...], Row] = {(): self.gradient}

        def gradient(path: tuple[int, ...]) -> Row:
            for n in range(1, len(path) + 1):
                if path[:n] not in pulled:
                    pulled[path[:n]] = _pulled(
                        pulled[path[: n - 1]], along[path[n - 1]], self.edges
                    )
            return pulled[path]

        channels = []
        for terms in jets[0].plan.faa_di_bruno[1:]:
            gradients = [each for path in terms for each in gradient(path[:-1])]
            directions: Any = [(d, w) for path, w in terms.items() for d in along[path[-1]]]
            directions = [d if w == 1 else d * w for d, w in directions]
            channels.append(self.pushed(gradients, directions, keeps_graph))
        return channels

    def rows(self, jets: Sequence[Jet]) -> Rows:
        """Rows are apart if scaling each one's direction scales that row of the result alone."""
        generator, y, size = torch.Generator().manual_seed(0), self.y, jets[0].rows.size
        directions = [
            (torch.rand(jet.shape, generator=generator, device="cpu") + 0.5).to(jet.before)
            for jet in jets
        ]
        moved = self.pushed(self.gradient, directions)
        self._require_transposes(directions, moved)
        if size == 1 or y.numel() == 0:
            return jets[0].rows
        choices = torch.randint(len(_ROW_FACTORS), (size,), generator=generator, device="cpu")
        first = min(size, len(_ROW_FACTORS))
        choices[:first] = torch.arange(first, device="cpu")
        factors = torch.tensor(_ROW_FACTORS, device="cpu")[choices]

        def scaled(tensor: Tensor, rows: Rows) -> Tensor:
            if tensor.numel() == 0:
                return tensor
            each = factors.repeat_interleave(rows.run).repeat(
                tensor.shape[rows.axis] // rows.run // size
            )
            return tensor * each.to(tensor).view(-1, *[1] * (-1 - rows.axis))

        probe = self.pushed(self.gradient, [*map(scaled, directions, [jet.rows for jet in jets])])
        underflow = 8 * torch.finfo(y.dtype).tiny
        for axis in range(-y.ndim, 0):
            runs = [1, y.shape[axis] // size, *[jet.rows.run for jet in jets]]
            for run in dict.fromkeys(runs):
                rows = Rows(size, axis, run)
                fits = run > 0 and y.shape[axis] % (run * size) == 0
                if fits and torch.allclose(probe, scaled(moved, rows), 0, underflow):
                    return rows
        raise NoRule(MIXES_ROWS)

    def _require_transposes(self, directions: Sequence[Tensor], moved: Tensor) -> None:
        """A backward pass that leaves autograd, or that is not linear, would lose terms."""
        pairs = [(g, d) for g, d in zip(self.gradient, directions, strict=True) if g is not None]
        require(not any(graph.is_once_differentiable(g) for g, _ in pairs), _FIRST_ORDER_ONLY)
        terms = [-moved.flatten(), *[(g.detach() * d).flatten() for g, d in pairs]]
        joined, eps = torch.cat(terms).double(), max(torch.finfo(t.dtype).eps for t in terms)
        _require_finite(joined)
        require(bool(joined.sum().abs() <= eps**0.5 * joined.abs().sum()), _FIRST_ORDER_ONLY)


def _require_finite(tensor: Tensor) -> None:
    """Nested autograd may know that an infinite slope meets a zero."""
    require(bool(tensor.isfinite().all()), "a derivative of it is not finite")


def recovered(y: Tensor, inputs: Mapping[tuple[Any, int], Jet]) -> Jet:
    """`y` is the op's own result, and `inputs` has the jet at each edge that it was made from."""
    jets, keeps_graph = [*inputs.values()], torch.is_grad_enabled()
    gates = [jet.channels.view_as(jet.channels) for jet in jets]
    gates = gates if keeps_graph else [gate.detach() for gate in gates]
    with torch.enable_grad(), _blocked([*inputs, *[(gate.grad_fn, 0) for gate in gates]]):
        try:
            region = _Region(y, [*inputs])
            rows = region.rows(jets)
            along = [*zip(*[gate.unbind() for gate in gates], strict=True)]
            channels = region.channels(jets, along, keeps_graph)
        except RuntimeError as error:  # nested autograd raises it again, if it needs that pass too
            raise NoRule(str(error).partition("\n")[0]) from None
    region.cotangent.requires_grad_(False)
    result = torch.stack([y, *channels])
    _require_finite(result.detach()[1:])
    return Jet(result, jets[0].plan, rows)
