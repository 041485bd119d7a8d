"""Hands a simplified graph to `torch.compile`, so that one compilation serves every size."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchnnx._base import internals_capture
from torchnnx._compile.checks import check
from torchnnx._compile.extents import is_symbolic
from torchnnx._compile.graph import Graph, Node, Value, View
from torchnnx._compile.schemas import is_op
from torchnnx._compile.source import calling_torch


@functools.cache
def start_dynamo() -> None:
    """Its first call changes `nn.Module`, which would outdate a capture that was made before."""
    torch.compile(lambda: None, backend="eager")()


def _about_sizes(graph: Graph) -> list[Node]:
    """The arithmetic and the checks that need only the inputs' sizes and the numbers among them."""
    known = {*graph.inputs, *[binding.symbol for binding in graph.bindings]}

    def is_known(arg: Any, op: Any) -> bool:
        if type(arg) is tuple:
            return all(is_known(each, op) for each in arg)
        if type(arg) is View:  # a check reads a tensor's value, and the others its shape
            return op is not check and arg.base in known
        if type(arg) is Value:
            return arg.number is not None and arg in known
        return not is_symbolic(arg) or arg.free_symbols <= known

    found = []
    for node in graph.nodes:
        if callable(node.op) and not is_op(node.op) and is_known(node.args, node.op):
            found.append(node)
            known.update(node.results, [binding.symbol for binding in node.bindings])
    return found


def _mark(graph: Graph, inputs: list[Any]) -> None:
    for value, tensor in zip(graph.inputs, inputs, strict=True):
        for axis, size in enumerate(value.layout.sizes if value.layout else ()):
            internals_capture.mark_for_dynamo(tensor, axis, varies=is_symbolic(size))


def _unshared(graph: Graph, inputs: list[Any], results: list[Any]) -> list[Any]:
    """Inductor may return x itself for x + 0, and the caller is free to change a result."""

    def address(tensor: Any) -> int:
        is_dense = isinstance(tensor, Tensor) and tensor.layout is torch.strided
        return tensor.untyped_storage().data_ptr() if is_dense else 0

    given = set(graph.inputs)
    owners: dict[int, Value | None] = dict.fromkeys(map(address, inputs))
    copies = {}
    for i, (output, result) in enumerate(zip(graph.outputs, results, strict=True)):
        if type(output) is not View or output.base in given or not (at := address(result)):
            continue
        if owners.setdefault(at, output.base) is not output.base:
            if output.base not in copies:
                copies[output.base] = result.untyped_storage().clone()
            place = result.storage_offset(), result.shape, result.stride()
            results[i] = result.new_empty(0).set_(copies[output.base], *place)
    return results


def by_inductor(graph: Graph) -> Callable[[list[Any]], list[Any]]:
    """Dynamo ends its graph at a check, so those on sizes come first, in plain Python."""
    first, untraced = _about_sizes(graph), torch.compiler.disable(check)
    check_sizes = calling_torch(dataclasses.replace(graph, nodes=first, outputs=()))
    made_first = {node for node in first if node.op is check}
    rest = [
        dataclasses.replace(node, op=untraced) if node.op is check else node
        for node in graph.nodes
        if node not in made_first
    ]
    compiled = torch.compile(
        calling_torch(dataclasses.replace(graph, nodes=rest)),
        dynamic=bool(graph.bindings) or any(node.bindings for node in rest) or None,
        options={"fallback_random": True},  # its own numbers are not those of torch's generators
    )
    is_compiled = False

    def run(inputs: list[Any]) -> list[Any]:
        nonlocal is_compiled
        check_sizes(inputs)
        inputs = [each.detach() if isinstance(each, Tensor) else each for each in inputs]
        if not is_compiled:
            _mark(graph, inputs)
        results, is_compiled = compiled(inputs), True
        return _unshared(graph, inputs, results)

    return run
