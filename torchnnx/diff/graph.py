"""Questions about the graph that autograd has recorded."""

import inspect
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction, once_differentiable

from torchnnx._base.internals import function_of_node

_ONCE_DIFFERENTIABLE = once_differentiable(print).__code__


def nodes(roots: Iterable[Any], passes: Callable[[Any], bool] = bool) -> Iterator[Any]:
    """Each node that `roots` lead to, once, by way of those that `passes` accepts."""
    seen, pending = set(), list(roots)
    while pending:
        if (node := pending.pop()) not in seen and passes(node):
            seen.add(node)
            yield node
            pending.extend(edge[0] for edge in node.next_functions)


def is_foreign_function(node: Any) -> bool:
    """Whether an autograd.Function made this node, and not one of our ops."""
    return isinstance(node, BackwardCFunction) and not type(node).__name__.startswith("torchnnx::")


def _is_once_differentiable(node: Any) -> bool:
    def is_marked(function: Any) -> bool:
        return getattr(function, "__code__", None) is _ONCE_DIFFERENTIABLE

    return is_marked(inspect.unwrap(function_of_node(node).backward, stop=is_marked))


def has_hooks(node: Any) -> bool:
    """A node's hooks of one kind share a dict, and only the handle of one more shows it."""
    with node.register_hook(print) as after, node.register_prehook(print) as before:
        return len(after.hooks_dict_ref()) + len(before.hooks_dict_ref()) > 2


def has_trainable_leaf(tensors: Iterable[Tensor]) -> bool:
    """Whether a backward pass from `tensors` would reach anything that still wants a gradient."""
    roots = [tensor.grad_fn for tensor in tensors]
    return any(hasattr(node, "variable") and node.variable.requires_grad for node in nodes(roots))


class Dependents:
    """The nodes that lead to one node. However many questions come, each is visited once."""

    def __init__(self, origin: Any) -> None:
        self.names: dict[Any, str | None] = {origin: None}  # of the calls that made them, if known
        self.most_nodes = math.inf
        self._others: set[Any] = {None}
        self._first_order_only: set[Any] = set()

    def include(self, root: Any, name: str | None = None) -> bool:
        """Whether `root` is one. Those that are new on the way get the `name`."""
        names, others = self.names, self._others
        pending = [] if root in names or root in others else [root]
        while pending:
            if (node := pending[-1]) not in names and node not in others:
                upstream = [each for each, _ in node.next_functions if each not in others]
                if new := [each for each in upstream if each not in names]:
                    pending += new
                    continue
                if not upstream:
                    others.add(node)
                else:
                    self._add(node, upstream, name)
            pending.pop()
        return root in names

    def _add(self, node: Any, upstream: list[Any], name: str | None) -> None:
        self.names[node] = name
        is_marked = is_foreign_function(node) and _is_once_differentiable(node)
        if is_marked or not self._first_order_only.isdisjoint(upstream):
            self._first_order_only.add(node)
        if len(self.names) > self.most_nodes:
            raise ValueError(
                "an op of f has no forward rule, and at this order autograd's graph outgrows "
                f"{self.most_nodes} nodes, the limit; ask for a lower order"
            )

    def upstream_of(self, tensor: Tensor) -> list[Any]:
        """The nodes that a backward pass from `tensor` to the origin runs."""
        return [*nodes([tensor.grad_fn], self.include)]

    def allow_one_order_only(self, tensor: Tensor) -> bool:
        """Whether a `once_differentiable` Function lies between the origin and `tensor`."""
        return self.include(tensor.grad_fn) and tensor.grad_fn in self._first_order_only

    def name_of(self, node: Any) -> str:
        own = node.name().rpartition("Backward")[0] or node.name()
        return self.names.get(node) or (own if is_foreign_function(node) else own.lower())
