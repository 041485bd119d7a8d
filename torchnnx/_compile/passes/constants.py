"""Works out what does not depend on the inputs' values."""

import math
from typing import Any

import torch
from torch import Tensor

from torchnnx._compile.extents import extent, is_symbolic
from torchnnx._compile.graph import Graph, Layout, Node, Value, View, map_views
from torchnnx._compile.schemas import ALLOCATIONS, call, is_op, name_of, signature_of

MOST_ELEMENTS = 1 << 15  # of a tensor that is kept. Torch's ops take no second thread up to here.

# What an op fills its result with: a number, or the name of the argument that holds it.
_FILLS: dict[str, Any] = {
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros", "zero"), 0),
    **dict.fromkeys(ALLOCATIONS, 0),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), 1),
    **dict.fromkeys(("full", "full_like", "new_full"), "fill_value"),
    "fill": "value",
    "scalar_tensor": "s",
}


def _is_small(layout: Layout | None) -> bool:
    if layout is None or layout.device.type != "cpu":
        return False
    is_static = not any(map(is_symbolic, (*layout.sizes, *layout.strides)))
    return is_static and 0 < math.prod(layout.sizes) <= MOST_ELEMENTS


def _is_known(arg: Any, known: dict[Value, Node]) -> bool:
    if type(arg) is tuple:
        return all(_is_known(each, known) for each in arg)
    if type(arg) is View:
        return arg.base in known and _is_small(arg.layout) and not is_symbolic(arg.offset)
    return type(arg) is not Value and not is_symbolic(arg)


def _tensor(view: View, node: Node) -> Tensor:
    if node.op == "constant":
        return node.args[0].as_strided(view.sizes, view.strides, view.offset)
    elements = extent(view.sizes, view.strides)
    filled = torch.full((elements,), node.args[0], dtype=view.dtype, device="cpu")
    return filled.as_strided(view.sizes, view.strides)


def _fill(node: Node) -> Any:
    """The number that the node's result is full of, or None."""
    fill: Any = _FILLS.get(name_of(node.op))
    if type(fill) is str:
        fill = node.args[signature_of(node.op).names.index(fill)]
    if type(fill) not in (bool, int, float):
        return None
    dtype = node.results[0].whole().dtype
    return fill if fill in (0, 1) else torch.full((), fill, dtype=dtype, device="cpu").item()


def _folded(node: Node, known: dict[Value, Node]) -> tuple[str, Any] | None:
    layout = node.results[0].whole().layout
    if (fill := _fill(node)) is not None:
        return "full", fill
    if node.op.namespace != "aten" or not (_is_small(layout) and _is_known(node.args, known)):
        return None
    result = call(node.op, map_views(node.args, lambda view: _tensor(view, known[view.base])))
    tensor = torch.empty_strided(layout.sizes, layout.strides, dtype=layout.dtype, device="cpu")
    words = tensor.copy_(result).reshape(-1, 1).clone().flatten().view(torch.uint8)
    if (words.view(-1, tensor.itemsize) == words[: tensor.itemsize]).all():
        return "full", tensor[(0,) * tensor.ndim].item()
    return None if node.results[0].is_returned else ("constant", tensor)


def fold_constants(graph: Graph) -> None:
    known: dict[Value, Node] = {}
    for node in graph.nodes:
        is_plain = is_op(node.op) and not (node.has_effect or node.returns_list)
        if is_plain and node.results[0].layout and (folded := _folded(node, known)):
            node.op, node.args = folded[0], folded[1:]
            known[node.results[0]] = node
