"""Writes the graph. A change in place gives its memory a new node, and views are made again."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from torchnnx._compile.authors import user_line
from torchnnx._compile.checks import expect
from torchnnx._compile.errors import Refusal
from torchnnx._compile.record.memory import SYMBOLIC, Layout, Memory, Value, expression_of, mapped

aten = torch.ops.aten
_SCATTERS = {
    aten.slice.Tensor: aten.slice_scatter.default,
    aten.select.int: aten.select_scatter.default,
}


class Writer:
    def __init__(self) -> None:
        self.graph = fx.Graph()
        self.inputs: list[Any] = []  # each placeholder's source
        self.used: list[Memory] = []  # of the inputs
        self.number_node: Callable[[Any], Any] = operator.pos  # for a symbolic number
        # Placeholders come first, and then what depends on the inputs' sizes alone.
        self._after_inputs = self.graph.call_function(operator.pos)
        self.after_sizes = self.graph.call_function(operator.pos)
        self._views: dict[tuple[int, int], fx.Node] = {}

    def placeholder(self, source: Any, described: Any) -> fx.Node:
        with self.graph.inserting_before(self._after_inputs):
            node = self.graph.placeholder(f"input_{len(self.inputs)}")
        node.meta["val"] = described
        self.inputs.append(source)
        return node

    def emit(self, op: Any, args: Any, kwargs: dict[str, Any], layouts: Any) -> fx.Node:
        args, kwargs = mapped(self._argument, (tuple(args), kwargs))
        # Given its arguments, `create_node` would take as long as all the rest of recording an op.
        node = self.graph.create_node("call_function", op, name=f"n{len(self.graph.nodes)}")
        node.args = args
        if kwargs:
            node.kwargs = kwargs
        node.meta["val"] = layouts
        return node

    def part(self, node: fx.Node, *indices: int) -> fx.Node:
        for index in indices:
            node = self.emit(operator.getitem, (node, index), {}, node.meta["val"][index])
        return node

    def expect(self, value: Any, expected: Any, read: int | None = None) -> None:
        """A check of a tensor has the number of its `read`, or -1 if it stands for many numbers."""
        self.emit(expect, (value, expected), {}, None).meta.update(line=user_line(), read=read)

    def _argument(self, argument: Any) -> Any:
        if type(argument) is Value:
            return self.node_of(argument)
        return self.number_node(argument) if isinstance(argument, SYMBOLIC) else argument

    def node_of(self, value: Value) -> fx.Node:
        memory, view = value.memory, value.view
        if view is None and value.node is None:
            value.node = self.placeholder(memory.source, value.layout)
            self.used.append(memory)
        elif view is not None and (value.node is None or value.writes != memory.writes):
            key = id(view.layouts), memory.writes
            if key not in self._views:
                self._views[key] = self.emit(
                    view.op, (view.parent, *view.args), view.kwargs, view.layouts
                )
            indices = () if view.index is None else (view.index,)
            value.node, value.writes = self.part(self._views[key], *indices), memory.writes
        assert value.node is not None
        return value.node

    def copy(self, source: Any, layout: Layout) -> fx.Node:
        options = {"dtype": layout.dtype, "device": layout.device}
        empty = self.emit(
            aten.empty_strided.default, (layout.shape, layout.strides), options, layout
        )
        return self.emit(aten.copy.default, (empty, source), {}, layout)

    def write(self, target: Value, new: Value) -> None:
        """`new` is broadcast and cast. Nothing else may refer to it."""
        memory, layout, view = target.memory, target.layout, target.view
        base = memory.base

        def as_(wanted: Layout) -> fx.Node:
            return self.node_of(new) if new.layout.key() == wanted.key() else self.copy(new, wanted)

        if view is None:
            node = as_(layout)
        elif layout.dtype != base.layout.dtype or layout.bits != base.layout.bits:
            raise Refusal("it writes through a view of another dtype, or a conjugate one")
        elif (
            layout.is_contiguous()
            and base.layout.is_contiguous()
            and _count(layout) == _count(base.layout)
        ):
            node = self.emit(aten.view.default, (as_(layout), base.layout.shape), {}, base.layout)
        else:
            is_as_given = memory.source is not None and memory.writes == 0
            old = self.copy(base, base.layout) if is_as_given else self.node_of(base)
            fits = new.layout.key()[2:] == layout.key()[2:] and _sizes(new.layout) == _sizes(layout)
            part = self.node_of(new) if fits else self.copy(new, layout.contiguous())
            if view.parent is base and view.op in _SCATTERS:
                node = self.emit(
                    _SCATTERS[view.op], (old, part, *view.args), view.kwargs, base.layout
                )
            else:
                where = layout.shape, layout.strides, layout.offset
                node = self.emit(
                    aten.as_strided_scatter.default, (old, part, *where), {}, base.layout
                )
        base.node = node
        memory.writes += 1

    def finish(self, outputs: list[Any]) -> fx.Graph:
        self.graph.erase_node(self._after_inputs)
        self.graph.erase_node(self.after_sizes)
        self.graph.output(outputs)
        return self.graph


def _sizes(layout: Layout) -> list[Any]:
    return [*map(expression_of, layout.shape)]


def _count(layout: Layout) -> Any:
    count = 1
    for size in _sizes(layout):
        count *= size
    return count
