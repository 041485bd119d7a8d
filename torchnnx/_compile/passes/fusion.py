"""Joins elementwise nodes into kernels that keep what lies between them in the cache.

A group grows until something outside it reads one of its values. Until then nothing depends on it,
so two groups can join, and each can run where its last node stood.
"""

import dataclasses
from typing import Any

from torchnnx._compile.graph import Graph, Node, Value, View, values_in

# A node has up to three operands, and the kernel has a row for each that it holds.
MOST_NODES = 40


@dataclasses.dataclass(eq=False)
class _Group:
    nodes: list[Node]
    is_open: bool = True


def _fused(nodes: list[Node], wanted: set[Value]) -> Node:
    """Its arguments are its instructions, which name their sources by position."""
    instructions: list[tuple[Any, ...]] = []
    places: dict[Any, int] = {}
    own = {node.results[0] for node in nodes}

    def place(key: Any, *instruction: Any) -> int:
        if key not in places:
            places[key] = len(instructions)
            instructions.append(instruction)
        return places[key]

    def source(operand: Any, dtype: Any) -> int:
        if type(operand) is not View:
            return place((repr(operand), dtype), "number", dtype, (), operand)
        if operand.base in own:
            return places[operand.base]
        return place(operand, "load", operand.dtype, (), operand)

    results = []
    for node in nodes:
        (opcode, dtype, operands, *detail), (value,) = node.args, node.results
        sources = tuple([source(operand, dtype) for operand in operands])
        place(value, opcode, dtype, sources, *detail)
        if value in wanted:
            results.append(value)
            place(len(results), "store", value.whole().dtype, (places[value],))
    return Node("elementwise", tuple(instructions), tuple(results))


def fuse(graph: Graph) -> None:
    group_of: dict[Value, _Group] = {}
    for node in graph.nodes:
        is_map = node.op == "map"
        operands = [each for each in node.args[2] if type(each) is View] if is_map else []
        for value in (
            [each.base for each in operands if not each.is_whole()] if is_map else node.reads()
        ):
            if value in group_of:
                group_of[value].is_open = False
        if not is_map:
            continue
        group = _Group([])
        for other in [group_of[each.base] for each in operands if each.base in group_of]:
            if other.is_open and len(group.nodes) + len(other.nodes) < MOST_NODES:
                group.nodes += other.nodes
            other.is_open = False
        group.nodes.append(node)
        group_of.update({member.results[0]: group for member in group.nodes})

    wanted = set(values_in(graph.outputs))
    for node in graph.nodes:
        own = group_of[node.results[0]] if node.op == "map" else None
        wanted.update([value for value in node.reads() if group_of.get(value) is not own])
    kept = []
    for node in graph.nodes:
        if node.op != "map":
            kept.append(node)
        elif node is (nodes := group_of[node.results[0]].nodes)[-1]:
            kept.append(_fused(nodes, wanted))
    graph.nodes = kept
