"""The graph of a captured step. Every pass maps it to itself.

A node computes values from the ones before it. Views are not nodes: an argument says how it looks
at its value's memory. A node's op is one of torch's, a Python function, or one of these names:

    constant  a tensor that is known when the graph is made
    full      one number everywhere
    zero      a derivative that vanishes. Unlike `full`, it outweighs an infinity or a NaN.

and, once the graph is lowered to the runner's kernels, one of those in `lowering/builder.py`.
"""

import collections
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchnnx._compile.extents import (
    Size,
    Sizes,
    dense_strides,
    memory_order,
    product,
    steps,
    typical,
)


class Layout(NamedTuple):
    dtype: torch.dtype
    device: torch.device
    sizes: Sizes
    strides: Sizes

    def dense(self, order: Sequence[int] | None = None) -> "Layout":
        """With its axes in memory in this order; by default, in their own."""
        return self._replace(strides=dense_strides(self.sizes, order))


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    """An input, or a node's result.

    It has no layout if it is a number, or a tensor that only torch can read, such as a sparse one.
    """

    layout: Layout | None = None
    number: type | None = None
    is_returned: bool = False  # the caller gets its memory, which it must then share with no other

    def whole(self) -> "View":
        assert self.layout is not None
        return View(self, self.layout.sizes, self.layout.strides, 0)

    def typical_bytes(self) -> int:
        if self.layout is None:
            return 0
        return math.prod(map(typical, self.layout.sizes)) * self.layout.dtype.itemsize


class ViewStep(NamedTuple):
    """A view op, its other arguments, and which of its results is meant if it has several."""

    op: Any
    args: tuple[Any, ...]
    part: int | None = None


@dataclasses.dataclass(unsafe_hash=True, slots=True)
class View:
    base: Value
    sizes: Sizes
    strides: Sizes
    offset: Size
    # How torch made it. A compiler that chooses its own layouts needs that in place of strides.
    path: tuple[ViewStep, ...] = dataclasses.field(default=(), compare=False)

    @property
    def dtype(self) -> torch.dtype:
        assert self.base.layout is not None
        return self.base.layout.dtype

    @property
    def layout(self) -> Layout:
        own = self.base.layout
        assert own is not None
        return Layout(own.dtype, own.device, self.sizes, self.strides)

    @property
    def steps(self) -> Sizes:
        return steps(self.sizes, self.strides)

    def matches(self, layout: Layout) -> bool:
        is_alike = self.dtype == layout.dtype and self.sizes == layout.sizes
        return is_alike and self.steps == steps(layout.sizes, layout.strides)

    def is_whole(self) -> bool:
        return self.offset == 0 and self.matches(self.base.whole().layout)

    def covers_base(self) -> bool:
        """Whether it has each of its value's elements once, in any shape."""
        whole = self.base.whole()
        are_dense = None not in [memory_order(x.sizes, x.strides) for x in (self, whole)]
        return are_dense and self.offset == 0 and product(self.sizes) == product(whole.sizes)

    def strided(self, sizes: Sizes, strides: Sizes) -> "View":
        return View(self.base, sizes, strides, self.offset)


class Binding(NamedTuple):
    """Where a symbol gets its value: from a number, or from a tensor's `size` or `stride`."""

    symbol: Any
    value: Value
    method: str = ""
    axis: int = 0


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    op: Any
    args: tuple[Any, ...]  # for one of torch's ops, all that its schema lists, in that order
    results: tuple[Value, ...]
    returns_list: bool = False
    has_effect: bool = False  # it draws random numbers or checks something, so it stays in place
    bindings: tuple[Binding, ...] = ()  # of sizes that depend on values

    def reads(self) -> Iterator[Value]:
        return values_in(self.args)


@dataclasses.dataclass(eq=False)
class Graph:
    inputs: list[Value]
    bindings: list[Binding]
    nodes: list[Node]
    outputs: tuple[Any, ...]

    def readers(self) -> collections.Counter[Value]:
        """How often each value is read or returned."""
        read = [value for node in self.nodes for value in node.reads()]
        return collections.Counter([*read, *values_in(self.outputs)])

    def __str__(self) -> str:
        return _Printer(self).text


def values_in(args: tuple[Any, ...]) -> Iterator[Value]:
    for each in args:
        kind = type(each)
        if kind is View:
            yield each.base
        elif kind is Value:
            yield each
        elif kind is tuple:
            yield from values_in(each)


def map_views(args: tuple[Any, ...], change: Callable[[View], Any]) -> tuple[Any, ...]:
    return tuple(
        [
            change(x) if type(x) is View else map_views(x, change) if type(x) is tuple else x
            for x in args
        ]
    )


class Replacements(dict[Value, View]):
    """Values that a pass has found elsewhere, each in a view that matches its layout."""

    def _replace(self, view: View) -> View:
        new = self.get(view.base)
        if new is None:
            return view
        offset = new.offset + view.offset
        return View(new.base, view.sizes, view.strides, offset, new.path + view.path)

    def apply(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return map_views(args, self._replace) if self else args


class _Printer:
    def __init__(self, graph: Graph) -> None:
        self.names: dict[Value, str] = {}
        lines = [f"{self.define(value)} = input" for value in graph.inputs]
        for node in graph.nodes:
            name = getattr(node.op, "__name__", node.op)
            if name == "tiles":
                call = f"tiles{self.show(node.args[1:])} of {node.args[0]}"
            elif name == "elementwise":
                call = self.formulas(node.args)
            else:
                call = name + self.show(node.args)
            results = ", ".join(map(self.define, node.results))
            lines.append(f"{results} = {call}" if results else call)
        self.text = "\n".join([*lines, f"return {self.show(graph.outputs)}"])

    def define(self, value: Value) -> str:
        name = self.names.setdefault(value, f"%{len(self.names)}")
        if value.layout is None:
            return f"{name}: {value.number.__name__ if value.number else 'any'}"
        return f"{name}: {self.show(value.layout.dtype)}{list(value.layout.sizes)}"

    def formulas(self, instructions: tuple[Any, ...]) -> str:
        """One for each result. What is computed once and used twice gets a name."""
        uses = collections.Counter(each for _, _, sources, *_ in instructions for each in sources)
        texts, shared, results = [""] * len(instructions), [], []
        for place, (opcode, dtype, sources, *detail) in enumerate(instructions):
            name = self.show(dtype) if opcode == "copy" else opcode
            name = detail[0] + "'" * detail[-1] if opcode.startswith("activate") else name
            text = f"{name}({', '.join([texts[each] for each in sources])})"
            if opcode == "store":
                results.append(texts[sources[0]])
            elif sources and uses[place] > 1:
                shared.append(f"t{place} = {text}")
                texts[place] = f"t{place}"
            else:
                texts[place] = text if sources else self.show(detail[0])
        return " where ".join([", ".join(results), *[", ".join(shared)] * bool(shared)])

    def show(self, arg: Any) -> str:
        if type(arg) is View and not arg.is_whole():
            pairs = zip(arg.sizes, arg.strides, strict=True)
            axes = ["1" if size == 1 else f"{size} by {stride}" for size, stride in pairs]
            start = "" if arg.offset == 0 else f" from {arg.offset}"
            return f"{self.names[arg.base]}[{', '.join(axes)}{start}]"
        if type(arg) in (View, Value):
            return self.names[getattr(arg, "base", arg)]
        if isinstance(arg, tuple):
            return f"({', '.join(map(self.show, arg))})"
        return "..." if isinstance(arg, Tensor) else str(arg).removeprefix("torch.")
