"""Finds the derivatives that vanish, and all that is linear in them."""

from typing import Any

from torchnnx._base.activation_table import ROWS
from torchnnx._compile.checks import check
from torchnnx._compile.graph import Graph, Node, Value, View
from torchnnx._compile.schemas import declaration_of, declared_call, name_of
from torchnnx._core.kinds import Bilinear
from torchnnx._ops.activation.pointwise import Activation, SlopeOfResult

# How many of an op's first arguments each make its result zero.
_FACTORS = {
    **dict.fromkeys(("mul", "mm", "bmm", "mv", "dot"), 2),
    **dict.fromkeys(("div", "neg", "clone", "_to_copy", "sum", "mean"), 1),
    **dict.fromkeys(("slice_backward", "select_backward", "diagonal_backward"), 1),
    **{f"{name}_backward": 1 for name in ("tanh", "sigmoid", "threshold", "silu", "gelu")},
}


def _ours_vanishes(node: Node, is_zero: Any) -> bool:
    kind = declaration_of(node.op)
    if issubclass(kind, Bilinear):
        first, second, *bias = node.args[: len(kind.schema.tensor_names)]
        has_bias = any(each is not None and not is_zero(each) for each in bias)
        return not has_bias and (is_zero(first) or is_zero(second))
    if kind in (Activation, SlopeOfResult):
        op = declared_call(node.op, node.args)
        op = op if kind is Activation else op.as_activation()
        row = ROWS.get(op.formula.name)
        return (row is not None and op.order > row.degree) or any(map(is_zero, op.directions()))
    is_affine = kind.name == "resample"  # where it pads with a number
    return kind.is_linear and not is_affine and is_zero(node.args[0])


def _behind_numbers(graph: Graph) -> set[Value]:
    """What a loss may be made of: the sources of each result without axes, and of each check."""
    found = {x.base for x in graph.outputs if type(x) is View and not x.sizes}
    for node in reversed(graph.nodes):
        if node.op is check or not found.isdisjoint(node.results):
            found.update(node.reads())
    return found


def fold_zeros(graph: Graph) -> None:
    watched = _behind_numbers(graph)  # where zero times a NaN must stay a NaN
    zeros: set[Value] = set()

    def is_zero(arg: Any) -> bool:
        return type(arg) is View and arg.base in zeros

    for node in graph.nodes:
        if node.returns_list or node.has_effect or node.results[0].layout is None:
            continue
        name = name_of(node.op)
        if name in ("_efficientzerotensor", "torchnnx::zero"):
            vanishes = True
        elif node.results[0] in watched:
            vanishes = False
        elif name in ("cat", "stack"):
            vanishes = all(map(is_zero, node.args[0]))
        elif name in ("add", "sub"):
            vanishes = is_zero(node.args[0]) and is_zero(node.args[1])
        elif declaration_of(node.op):
            vanishes = _ours_vanishes(node, is_zero)
        else:
            vanishes = any(map(is_zero, node.args[: _FACTORS.get(name, 0)]))
        if vanishes:
            node.op, node.args = "zero", (0,)
            zeros.add(node.results[0])
