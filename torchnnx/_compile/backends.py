"""From a captured graph to a program that replays it."""

import functools
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from torchnnx._base import internals
from torchnnx._compile.graph import Graph
from torchnnx._compile.inductor import by_inductor
from torchnnx._compile.lowering import lower
from torchnnx._compile.passes.anchors import drop_anchors
from torchnnx._compile.passes.constants import fold_constants
from torchnnx._compile.passes.dead import drop_dead
from torchnnx._compile.passes.formats import choose_formats
from torchnnx._compile.passes.fusion import fuse
from torchnnx._compile.passes.order import order
from torchnnx._compile.passes.overwriting import overwrite
from torchnnx._compile.passes.packing import pack_weights
from torchnnx._compile.passes.pieces import split_into_pieces
from torchnnx._compile.passes.recomputing import recompute
from torchnnx._compile.passes.repeated import merge_repeated
from torchnnx._compile.passes.sums import accumulate_products
from torchnnx._compile.passes.tiles import tile
from torchnnx._compile.passes.zeros import fold_zeros
from torchnnx._compile.plan.program import Arena, Planned
from torchnnx._compile.reading import read
from torchnnx._compile.source import calling_torch

# A part's name, its seconds, and whether it ran on our kernels.
Cost = tuple[str, float, bool]

SIMPLIFYING = (drop_dead, fold_constants, fold_zeros, merge_repeated, drop_dead)
LOWERING = (
    choose_formats,
    drop_anchors,
    lower,
    merge_repeated,
    split_into_pieces,
    merge_repeated,
    drop_dead,
    accumulate_products,
    pack_weights,
    recompute,
    drop_dead,
    fuse,
    tile,
    order,
    overwrite,
)
MOST_IDLE_ARENAS = 4


def _alone(function: Callable[..., Any], *args: Any) -> Any:
    """The graph is below autograd, autocast and torch function modes, which have had their say."""
    with internals.without_function_modes(), internals.without_autocast(), torch.no_grad():
        return function(*args)


class Program:
    """Calls torch for every node. Threads may call a program together."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._function = self._write()

    def _write(self) -> Callable[..., list[Any]]:
        return calling_torch(self.graph)

    def __call__(self, inputs: list[Any]) -> list[Any]:
        """The results are fresh, unless the graph returns an input or a view of one."""
        return _alone(self._function, inputs)

    def costs(self, inputs: list[Any]) -> list[Cost]:
        """Runs the program, and times each part."""
        costs: list[Cost] = []
        _alone(calling_torch(self.graph, True), inputs, costs)
        return costs

    def __str__(self) -> str:
        return str(self.graph)


class _ByInductor(Program):
    def _write(self) -> Callable[..., list[Any]]:
        return by_inductor(self.graph)

    def costs(self, inputs: list[Any]) -> list[Cost]:
        start = time.perf_counter()
        self(inputs)
        return [("inductor", time.perf_counter() - start, False)]


class _Native(Program):
    def __init__(self, graph: Graph, arenas: list[Arena]) -> None:
        super().__init__(graph)
        self._arenas = arenas

    def _write(self) -> Callable[..., list[Any]]:
        for change in LOWERING:
            change(self.graph)
        self._planned = Planned(self.graph)
        function = self._planned.function()
        return functools.partial(_alone, function) if self._planned.calls_torch else function

    def __call__(self, inputs: list[Any]) -> list[Any]:
        with internals.without_function_modes():
            try:
                arena = self._arenas.pop()
            except IndexError:
                arena = Arena()
            try:
                return self._function(inputs, arena)
            finally:
                if len(self._arenas) < MOST_IDLE_ARENAS:
                    self._arenas.append(arena)

    def costs(self, inputs: list[Any]) -> list[Cost]:
        function, arena = self._planned.function(True), Arena()
        for _ in range(2):  # the first run faults the arena in
            costs: list[Cost] = []
            _alone(function, inputs, arena, costs)
        return costs


def _is_on_cpu(graph: Graph) -> bool:
    values = [*graph.inputs, *[value for node in graph.nodes for value in node.results]]
    return all(value.layout.device.type == "cpu" for value in values if value.layout)


def simplified(source: fx.Graph) -> Graph:
    """What every backend starts from."""
    graph = read(source)
    for change in SIMPLIFYING:
        change(graph)
    return graph


def _build(source: fx.Graph, backend: str, arenas: list[Arena]) -> Program:
    graph = simplified(source)
    if backend == "inductor":
        return _ByInductor(graph)
    return _Native(graph, arenas) if _is_on_cpu(graph) else Program(graph)


def build(graph: fx.Graph, backend: str, arenas: list[Arena] | None = None) -> Program:
    """The graph is functional, and each node's `meta["val"]` has its true sizes and strides.

    A size that may vary is symbolic there. `backend` is "native" or "inductor". `arenas` are the
    idle ones, which programs may share.
    """
    return _alone(_build, graph, backend, [] if arenas is None else arenas)
