"""Writes a graph's nodes as the lines of a Python function that calls torch."""

import collections
import functools
import itertools
import math
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from torchnnx._base import internals_capture
from torchnnx._compile.extents import is_symbolic
from torchnnx._compile.graph import Binding, Graph, Layout, Node, Value, View, values_in
from torchnnx._compile.schemas import declaration_of, is_op, signature_of

_functions = itertools.count()
_printed = functools.lru_cache(maxsize=4096)(internals_capture.size_as_text)


def _detached(output: Any) -> Any:
    return output.detach() if isinstance(output, torch.Tensor) else output


def label_of(node: Node) -> str:
    if node.op == "elementwise":
        opcodes = [each[3] if each[0].startswith("activate") else each[0] for each in node.args]
        names = [each for each in opcodes if each not in ("load", "store", "number")]
        return f"elementwise({', '.join(dict.fromkeys(names))})"
    if node.op == "tiles":
        counts = collections.Counter(each.op for each in node.args[0].whole.nodes)
        return f"tiles({', '.join(f'{count} {name}' for name, count in counts.items())})"
    return str(node.op) if is_op(node.op) else getattr(node.op, "__name__", node.op)


class Source:
    """The text of expressions, and the objects that it names."""

    def __init__(self) -> None:
        self.namespace: dict[str, Any] = {"__name__": __name__, "math": math, "torch": torch}
        self.symbols: set[Any] = set()  # that the text has used
        self._names: dict[int, str] = {}

    def name(self, thing: Any) -> str:
        if id(thing) not in self._names:
            self._names[id(thing)] = f"v{len(self._names)}"
            self.namespace[f"_{self._names[id(thing)]}"] = thing  # which also keeps its id
        return "_" * (type(thing) is not Value) + self._names[id(thing)]

    def text(self, arg: Any) -> str:
        kind = type(arg)
        if kind in (int, bool, str) or arg is None or (kind is float and math.isfinite(arg)):
            return repr(arg)
        if kind is tuple:
            return f"({''.join([f'{self.text(each)}, ' for each in arg])})"
        if kind is Layout:
            return self.name(Layout) + self.text(tuple(arg))
        if kind is View:
            return self.view(arg)
        if is_symbolic(arg):
            self.symbols |= arg.free_symbols
            return f"({_printed(arg)})"
        return self.name(arg)

    def view(self, view: View) -> str:
        text = self.name(view.base)
        for op, args, index in view.path:
            text = self.call(op, [text, *map(self.text, args)]) + f"[{index}]" * (index is not None)
        return text

    def call(self, op: Any, texts: Sequence[str]) -> str:
        if is_op(op):
            names, _, count, *_ = signature_of(op)
            named = zip(names[count:], texts[count:], strict=True)
            texts = [*texts[:count], *[f"{name}={text}" for name, text in named]]
        return f"{self.name(op)}({', '.join(texts)})"

    def allocation(self, layout: Layout) -> str:
        dtype, device, sizes, strides = map(self.text, layout)
        return (
            f"{self.name(torch.empty_strided)}({sizes}, {strides}, dtype={dtype}, device={device})"
        )

    def evaluate(self, text: str) -> Any:
        return eval(text, self.namespace)


class Function(Source):
    """A function of a graph's inputs, and of these further parameters."""

    def __init__(self, graph: Graph, is_timed: bool, *parameters: str) -> None:
        super().__init__()
        self.graph, self.is_timed = graph, is_timed
        self.header = f"def step({', '.join(('inputs', *parameters, *['costs'] * is_timed))}):"
        self.lines = [f"{self.text(tuple(graph.inputs))} = inputs"]
        self.bind(graph.bindings)

    def bind(self, bindings: Iterable[Binding]) -> None:
        for symbol, value, method, axis in bindings:
            self.lines.append(
                f"{symbol} = {self.name(value)}" + f".{method}({axis})" * bool(method)
            )

    def add_call(self, node: Node) -> None:
        if node.op == "constant":
            call = self.name(node.args[0])
        elif node.op in ("full", "zero"):
            call = f"{self.allocation(node.results[0].whole().layout)}.fill_{self.text(node.args)}"
        else:
            call = self.call(node.op, [self.text(arg) for arg in node.args])
        results = self.text(node.results if node.returns_list else (*node.results, Value())[0])
        if self.is_timed:
            clock, is_ours = self.name(time.perf_counter), bool(declaration_of(node.op))
            cost = f"costs.append(({label_of(node)!r}, {clock}() - start, {is_ours}))"
            self.lines += [f"start = {clock}()", f"{results} = {call}", cost]
        else:
            self.lines.append(f"{results} = {call}")
        self.bind(node.bindings)

    def detached(self, output: Any) -> str:
        """A view of an input would otherwise require a gradient if that does."""
        if type(output) is View:
            return f"{self.text(output)}.detach()"
        return f"{self.name(_detached)}({self.text(output)})"

    def release(self, values: Sequence[Value]) -> None:
        if values:
            self.lines.append(f"del {', '.join(map(self.name, values))}")

    def finish(self, outputs: Sequence[str]) -> Callable[..., list[Any]]:
        lines = [self.header, *self.lines, f"return [{', '.join(outputs)}]"]
        scope: dict[str, Any] = {}  # apart from the namespace, with which it would form a cycle
        # Dynamo would take the sizes of two functions at one place for sizes that vary.
        place = f"{__file__}, function {next(_functions)}"
        exec(compile("\n    ".join(lines), place, "exec"), self.namespace, scope)
        return scope["step"]


def last_uses(uses: Sequence[Iterable[Value]], outputs: tuple[Any, ...]) -> list[list[Value]]:
    """For each of the steps that use these values, those that no later one does."""
    seen = set(values_in(outputs))
    found: list[list[Value]] = []
    for values in reversed(uses):
        found.append([value for value in dict.fromkeys(values) if value not in seen])
        seen.update(found[-1])
    return found[::-1]


def calling_torch(graph: Graph, is_timed: bool = False) -> Callable[..., list[Any]]:
    """The whole graph as calls of torch's ops. If timed, it also takes a list for the costs."""
    function = Function(graph, is_timed)
    uses = [[*node.reads(), *node.results] for node in graph.nodes]
    for node, finished in zip(graph.nodes, last_uses(uses, graph.outputs), strict=True):
        function.add_call(node)
        function.release(finished)
    return function.finish([function.detached(output) for output in graph.outputs])
