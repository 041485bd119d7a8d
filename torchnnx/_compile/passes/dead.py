"""Drops the nodes that nothing needs."""

import torch

from torchnnx._compile.graph import Graph, Node, values_in
from torchnnx._compile.schemas import is_op

_INDEX_TYPES = (torch.int64, torch.int32)


def _may_raise(node: Node) -> bool:
    """As for an index out of range, or a division of integers by zero."""
    if node.op in ("gather", "scatter"):
        return True
    if not is_op(node.op) or node.op.namespace == "torchnnx":
        return False
    return any(value.layout and value.layout.dtype in _INDEX_TYPES for value in node.reads())


def drop_dead(graph: Graph) -> None:
    needed, kept = set(values_in(graph.outputs)), []
    for node in reversed(graph.nodes):
        if node.has_effect or not needed.isdisjoint(node.results) or _may_raise(node):
            kept.append(node)
            needed.update(node.reads())
    graph.nodes = kept[::-1]
