"""Questions about the graph that autograd has recorded."""

import collections
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction


def nodes(roots: Iterable[Any]) -> Iterator[Any]:
    """Each node that `roots` lead to, once."""
    seen, pending = set(), list(roots)
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            pending.extend(edge[0] for edge in node.next_functions)


def nodes_between(root: Any, leaf: Tensor) -> set[Any]:
    """The nodes that a backward pass from `root` to `leaf` runs."""
    senders, pending = collections.defaultdict(list), []
    for node in nodes([root]):
        for receiver, _ in node.next_functions:
            senders[receiver].append(node)
        if getattr(node, "variable", None) is leaf:
            pending.append(node)
    found = set(pending)
    while pending:
        new = set(senders[pending.pop()]) - found
        found |= new
        pending += new
    return found


def is_foreign_function(node: Any) -> bool:
    """Whether an autograd.Function made this node, and not one of our ops."""
    return isinstance(node, BackwardCFunction) and not type(node).__name__.startswith("torchnnx::")


def has_trainable_leaf(tensors: Iterable[Tensor]) -> bool:
    """Whether a backward pass from `tensors` would reach anything that still wants a gradient."""
    roots = [tensor.grad_fn for tensor in tensors]
    return any(hasattr(node, "variable") and node.variable.requires_grad for node in nodes(roots))


def is_once_differentiable(gradient: Tensor) -> bool:
    """Whether a `once_differentiable` backward made `gradient`, whose own would then miss terms."""
    return any(node.name() == "torch::autograd::Error" for node in nodes([gradient.grad_fn]))
