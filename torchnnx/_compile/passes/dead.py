"""Drops the nodes that nothing needs, and such results of the ops that can leave some out."""

from typing import Any

import torch

from torchnnx._compile.extents import is_symbolic
from torchnnx._compile.graph import Graph, Node, Value, View, values_in
from torchnnx._compile.schemas import declaration_of, is_op, signature_of

_INDEX_TYPES = (torch.int64, torch.int32)


def _may_raise(node: Node) -> bool:
    """As for an index out of range, or a division of integers by zero."""
    if not is_op(node.op) or node.op.namespace == "torchnnx":
        return False
    return any(value.layout and value.layout.dtype in _INDEX_TYPES for value in node.reads())


def _index_checks(node: Node) -> list[tuple[View, Any, bool]]:
    """Each index of a gather or a scatter, without its repeats; its limit; and whether it wraps."""
    checks = []
    for index, limit, _ in node.args[-1] if node.op in ("gather", "scatter") else ():
        pairs = zip(index.sizes, index.steps, strict=True)
        axes = [(size, step) for size, step in pairs if step != 0 or size == 0 or is_symbolic(size)]
        sizes, steps = zip(*axes, strict=True) if axes else ((), ())
        checks.append((index.strided(sizes, steps), limit, node.args[-2]))
    return checks


def _checking(index: View, limit: Any, wraps: bool) -> Node:
    """A gather that reads one element, whatever the index."""
    table = index.strided(index.sizes, (0,) * len(index.sizes))
    result = Value(index.layout.dense())
    return Node("gather", (table, wraps, ((index, limit, 0),)), (result,))


def _ask_for_less(node: Node, needed: set[Value]) -> None:
    """Such an op's last argument has a flag for each result that it could give."""
    names, args = signature_of(node.op).names, list(node.args)
    if names[-1] == "output_mask" and len(args[-1]) == len(node.results):
        # It gives None for the others.
        args[-1] = tuple([f and x in needed for f, x in zip(args[-1], node.results, strict=True)])
    elif names[-1] in ("parts", "wanted") and declaration_of(node.op):
        results = iter(node.results)
        args[-1] = tuple([flag and next(results) in needed for flag in args[-1]])
        node.results = tuple([value for value in node.results if value in needed])
        if names[-1] == "parts" and not any(args[-1][1:]):
            args[names.index("cotangent")] = None
    node.args = tuple(args)


def drop_dead(graph: Graph) -> None:
    needed, kept = set(values_in(graph.outputs)), []
    checked: set[Any] = set()
    stand_ins: dict[Node, Any] = {}
    for node in reversed(graph.nodes):
        is_read = not needed.isdisjoint(node.results)
        if is_read and is_op(node.op) and node.args and not needed.issuperset(node.results):
            _ask_for_less(node, needed)
        if node.has_effect or is_read or _may_raise(node):
            kept.append(node)
            checked.update(_index_checks(node))
            needed.update(node.reads())
            continue
        for check in _index_checks(node):
            kept.append(_checking(*check))
            stand_ins[kept[-1]] = check
            needed.add(check[0].base)
    graph.nodes = [node for node in reversed(kept) if stand_ins.get(node) not in checked]
