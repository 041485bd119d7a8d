"""Computes once what several nodes compute alike."""

from typing import Any

from torch import Tensor

from torchnnx._compile.graph import Graph, Node, Replacements


def _key(arg: Any) -> Any:
    """Tells 1 from 1.0 and True, and 0.0 from -0.0."""
    if type(arg) is tuple:
        return tuple(map(_key, arg))
    if isinstance(arg, float | bool | complex | slice):
        return repr(arg)
    return id(arg) if isinstance(arg, Tensor) else arg


def merge_repeated(graph: Graph) -> None:
    first: dict[Any, Node] = {}
    replacements, kept = Replacements(), []
    for node in graph.nodes:
        node.args = replacements.apply(node.args)
        layouts = tuple([value.layout for value in node.results])
        if not node.has_effect and None not in layouts:
            earlier = first.setdefault((node.op, _key(node.args), layouts), node)
            if earlier is not node and not any(value.is_returned for value in node.results):
                for value, same in zip(node.results, earlier.results, strict=True):
                    replacements[value] = same.whole()
                continue
        kept.append(node)
    graph.nodes, graph.outputs = kept, replacements.apply(graph.outputs)
