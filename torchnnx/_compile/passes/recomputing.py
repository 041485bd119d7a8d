"""Computes the cheap values on a graph's edges again, in place of keeping them.

Each round of message passing ends in a scatter, and with it a loop over tiles. What a later round
reads of an earlier one would go out to memory and come back, which takes longer than a gather from
the nodes' small table and some arithmetic.
"""

import dataclasses
from collections.abc import Sequence

from torchnnx._compile.extents import Size, product, quotient
from torchnnx._compile.graph import Graph, Node, Replacements, Value, View

LEAST_WIDTH = 64  # of a value that is worth it, in elements for each edge
LEAST_BYTES = 1 << 19
MOST_NODES = 24  # that are run again for one value
MOST_DEPTH = 32  # of a product that counts as cheap


def _edge_count(node: Node) -> Size | None:
    """How many indices a gather or a scatter has, if each stands for many elements."""
    if node.op not in ("gather", "scatter"):
        return None
    index = node.args[-1][0][0]
    count = product(
        [size for size, step in zip(index.sizes, index.steps, strict=True) if step != 0]
    )
    return count if (quotient(product(index.sizes), count) or 0) >= LEAST_WIDTH else None


def _rounds(nodes: Sequence[Node]) -> tuple[dict[Value, int], set[Size]]:
    """How many scatters each value follows; and the edge counts of gathers that follow one."""
    levels: dict[Value, int] = {}
    scattered, edges = set(), set()
    for node in nodes:
        level, count = max([levels.get(x, 0) for x in node.reads()], default=0), _edge_count(node)
        if node.op == "scatter":
            scattered.add(count)
            level += 1
        elif count and count in scattered and level:
            edges.add(count)
        levels.update(dict.fromkeys(node.results, level))
    return levels, edges


def _is_cheap(node: Node) -> bool:
    if node.op == "product":
        return type(depth := node.args[0].sizes[2]) is int and depth <= MOST_DEPTH
    return node.op in ("map", "assemble", "gather", "reduce")


class _Recomputing:
    def __init__(self, edges: set[Size]) -> None:
        self.edges = edges
        self.nodes: list[Node] = []
        self.large: set[Value] = set()
        # For a value that is computed again: its node, all that then run, and what they must read.
        self.recipes: dict[Value, tuple[Node, set[Node], set[Value]]] = {}
        self.at_hand: dict[Value, Value] = {}  # in this round

    def is_large(self, value: Value) -> bool:
        if value.typical_bytes() < LEAST_BYTES:
            return False
        elements = product(value.whole().sizes)
        return any((quotient(elements, count) or 0) >= LEAST_WIDTH for count in self.edges)

    def note(self, node: Node) -> None:
        value, nodes, kept = node.results[0], {node}, set[Value]()
        for each in self.large.intersection(node.reads()):
            _, more, theirs = self.recipes.get(each, (None, set(), {each}))
            nodes, kept = nodes | more, kept | theirs
        if (
            len(nodes) <= MOST_NODES
            and sum(x.typical_bytes() for x in kept) <= value.typical_bytes()
        ):
            self.recipes[value] = dataclasses.replace(node), nodes, kept

    def fetch(self, value: Value) -> View:
        if value not in self.at_hand:
            self.at_hand[value] = Value(value.layout)
            self.add(dataclasses.replace(self.recipes[value][0], results=(self.at_hand[value],)))
        return self.at_hand[value].whole()

    def add(self, node: Node) -> None:
        found = Replacements({x: self.fetch(x) for x in node.reads() if x in self.recipes})
        node.args = found.apply(node.args)
        self.nodes.append(node)


def recompute(graph: Graph) -> None:
    levels, edges = _rounds(graph.nodes)
    if not edges:
        return
    state, current = _Recomputing(edges), 0
    for node in graph.nodes:
        large = [value for value in node.results if state.is_large(value)]
        if large and levels[large[0]] > current:
            state.at_hand, current = {}, levels[large[0]]
        if large and _is_cheap(node) and not large[0].is_returned:
            state.note(node)
        state.large.update(large)
        state.at_hand.update(zip(large, large, strict=True))
        if type(node.op) is str:
            state.add(node)
        else:
            state.nodes.append(node)
    graph.nodes = state.nodes
