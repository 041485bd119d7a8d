"""Writes the graph. A change in place gives its memory a new node, and views are made again."""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from torchnnx._compile.errors import Refusal, user_line
from torchnnx._compile.graph import expect

aten = torch.ops.aten
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_CONTAINERS = (list, tuple, dict)
_SCATTERS = {
    aten.slice.Tensor: aten.slice_scatter.default,
    aten.select.int: aten.select_scatter.default,
}


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """An op's arguments or results, with `function` of each that is no container."""
    if not isinstance(value, _CONTAINERS):
        return function(value)
    if isinstance(value, dict):
        return {key: mapped(function, each) for key, each in value.items()}
    items = [mapped(function, x) if isinstance(x, _CONTAINERS) else function(x) for x in value]
    return items if isinstance(value, list) else tuple(items)


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, value)
    return found


def expression_of(number: Any) -> Any:
    """By which sizes are compared without a check being recorded."""
    return number.node.expr if isinstance(number, SYMBOLIC) else number


def dense_strides(shape: Sequence[Any], order: Sequence[int] | None = None) -> tuple[Any, ...]:
    """`order` has the innermost axis first."""
    strides, step = [1] * len(shape), 1
    for axis in reversed(range(len(shape))) if order is None else order:
        strides[axis] = step
        step = step * (
            torch.sym_max(shape[axis], 1) if isinstance(shape[axis], int) else shape[axis]
        )
    return tuple(strides)


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The count of elements from a tensor's first to its last."""
    steps = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return 0 if 0 in shape else 1 + sum(steps)


def order_of(tensor: Tensor) -> list[int]:
    return sorted(range(tensor.ndim), key=lambda axis: (tensor.stride(axis), -axis))


@dataclasses.dataclass(eq=False, slots=True)
class Layout:
    """What a node's `meta["val"]` tells of a tensor. The offset is from the start of its memory."""

    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    offset: Any
    dtype: torch.dtype
    device: torch.device
    bits: tuple[bool, bool] = (False, False)

    @classmethod
    def of(cls, tensor: Tensor, origin: int | None = None) -> "Layout":
        """A view is given its memory's `origin`."""
        offset = 0 if origin is None else tensor.storage_offset() - origin // tensor.itemsize
        bits = tensor.is_conj(), tensor.is_neg()
        return cls(tuple(tensor.shape), tensor.stride(), offset, tensor.dtype, tensor.device, bits)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def stride(self) -> tuple[Any, ...]:
        return self.strides

    def storage_offset(self) -> Any:
        return self.offset

    def is_conj(self) -> bool:
        return self.bits[0]

    def is_neg(self) -> bool:
        return self.bits[1]

    def is_symbolic(self) -> bool:
        numbers = (*self.shape, *self.strides, self.offset)
        return any(isinstance(each, SYMBOLIC) for each in numbers)

    def key(self) -> tuple[Any, ...]:
        """Equal for layouts that are alike for certain."""
        pairs = zip(map(expression_of, self.shape), map(expression_of, self.strides), strict=True)
        axes = [(size, 0 if size == 1 else stride) for size, stride in pairs]
        return axes, expression_of(self.offset), self.dtype, self.device, self.bits

    def contiguous(self) -> "Layout":
        return Layout(self.shape, dense_strides(self.shape), 0, self.dtype, self.device)

    def is_contiguous(self) -> bool:
        return self.key() == self.contiguous().key()


@dataclasses.dataclass(eq=False, slots=True)
class Memory:
    """A storage. That of an input has a `source`, from which each call takes it."""

    source: Any = None
    origin: int = 0  # the base's offset in its storage, in bytes
    storage: Any = None  # a weak reference
    writes: int = 0
    base: "Value" = dataclasses.field(init=False)


@dataclasses.dataclass(eq=False, slots=True)
class View:
    """`op(parent, *args, **kwargs)`, or its result at `index` if it has several."""

    parent: "Value"
    op: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    layouts: Any
    index: int | None


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    """A tensor. Its node is out of date once its memory has more writes."""

    memory: Memory
    layout: Layout
    view: View | None = None
    node: fx.Node | None = None
    writes: int = 0
    fake: Tensor | None = None

    def views(self) -> list[View]:
        """Those that lead here from the base."""
        return [] if self.view is None else [*self.view.parent.views(), self.view]


def new_value(layout: Layout, node: fx.Node | None, source: Any = None, origin: int = 0) -> Value:
    memory = Memory(source, origin)
    memory.base = Value(memory, layout, None, node)
    return memory.base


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
