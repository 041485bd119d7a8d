"""Lets a node that changes part of a tensor do so in place, where nothing needs the old one.

A loop that fills a tensor row by row would otherwise copy all of it for each row. Afterwards a
value may be written more than once, so this pass comes last.
"""

from typing import Any

from torchnnx._compile.graph import Graph, Node, Replacements, View


def _start(node: Node) -> View | None:
    """What the result is at first a copy of."""
    if node.op == "scatter":
        start = node.args[1]
    elif node.op == "assemble" and node.args:
        start, *place = node.args[0]
        result = node.results[0].whole()
        start = start if place == [result.sizes, result.strides, 0] else None
    else:
        return None
    is_alike = type(start) is View and start.base.layout == node.results[0].layout
    return start if is_alike and start.is_whole() else None


def overwrite(graph: Graph) -> None:
    last_reader: dict[Any, Node] = {value: node for node in graph.nodes for value in node.reads()}
    own: set[Any] = set()  # what the runner's kernels make, and neither torch nor the caller sees
    replacements = Replacements()
    for node in graph.nodes:
        start = _start(node)
        old: Any = start.base if start else None
        is_free = old in own and last_reader[old] is node and [*node.reads()].count(old) == 1
        if type(node.op) is not str:
            own.difference_update(node.reads())
        elif node.op not in ("constant", "full", "zero"):
            own.update([value for value in node.results if not value.is_returned])
        node.args = replacements.apply(node.args)
        if is_free and (start := _start(node)):
            replacements[node.results[0]] = start
            node.results = (start.base,)
    graph.outputs = replacements.apply(graph.outputs)
