"""From a captured graph to a program that replays it."""

import time
from typing import Any

import torch
from torch import fx

from torchnnx._compile.graph import check, expect


class Program:
    def __init__(self, graph: fx.Graph) -> None:
        self._nodes = list(graph.nodes)

    def __call__(self, inputs: list[Any], costs: Any = None) -> list[Any]:
        values: dict[fx.Node, Any] = {}
        given, ordinal = iter(inputs), 0
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for node in self._nodes:
                args: Any
                kwargs: Any
                args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
                start = time.perf_counter()
                if node.op == "placeholder":
                    values[node] = next(given)
                elif node.target is expect:
                    check(ordinal, *args)
                    ordinal += 1
                elif callable(node.target):
                    values[node] = node.target(*args, **kwargs)
                    if costs is not None:
                        costs.append((str(node.target), time.perf_counter() - start, False))
        return [x.detach() if isinstance(x, torch.Tensor) else x for x in args[0]]

    def costs(self, inputs: list[Any]) -> list[tuple[str, float, bool]]:
        """Each part's name, its seconds, and whether it ran on our kernels."""
        costs: list[tuple[str, float, bool]] = []
        self(inputs, costs)
        return costs


def build(graph: fx.Graph, backend: str) -> Program:
    return Program(graph)
