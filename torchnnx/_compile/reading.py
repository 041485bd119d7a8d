"""From torch's graph of a step to ours: views become strides, and sizes become expressions."""

import operator
from typing import Any

import torch
from torch import fx

from torchnnx._compile.checks import check, expect
from torchnnx._compile.extents import Size, is_symbolic, overlaps, size_of
from torchnnx._compile.graph import Binding, Graph, Layout, Node, Value, View, ViewStep, values_in
from torchnnx._compile.schemas import all_arguments, is_op, name_of, signature_of

_NUMBERS = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_NUMBERS |= {kind: kind for kind in (int, float, bool)}
_ABOUT_SHAPES = {f"sym_{name}": name for name in ("size", "stride", "numel")}
_EXACT = (operator.add, operator.sub, operator.mul, operator.neg)  # on expressions too


def _frozen(arg: Any) -> Any:
    return tuple(map(_frozen, arg)) if isinstance(arg, list | tuple) else arg


def _is_strided(example: Any) -> bool:
    if not hasattr(example, "dtype") or getattr(example, "layout", torch.strided) != torch.strided:
        return False
    return not (example.is_conj() or example.is_neg() or example.device.type == "meta")


def _sample(arg: Any) -> Any:
    """A number of the argument's type."""
    if type(arg) is Value and arg.number:
        return arg.number(3)
    return 3 if is_symbolic(arg) else arg


class _Reader:
    def __init__(self) -> None:
        self.graph = Graph([], [], [], ())
        self.found: dict[fx.Node, Any] = {}
        self.symbols: set[Any] = set()  # that have a value by now
        self.checks = 0

    def is_known(self, *sizes: Size) -> bool:
        return all(each.free_symbols <= self.symbols for each in sizes if is_symbolic(each))

    def layout(self, example: Any) -> Layout | None:
        if not _is_strided(example):
            return None
        sizes = tuple(map(size_of, example.shape))
        strides = tuple([size_of(stride, True) for stride in example.stride()])
        is_known = self.is_known(*sizes, *strides)
        return Layout(example.dtype, example.device, sizes, strides) if is_known else None

    def bind(self, value: Value, example: Any) -> list[Binding]:
        """The symbols that stand alone in an example for the first time."""
        places: list[Any] = [(example, "", 0)] if isinstance(example, torch.SymInt) else []
        if _is_strided(example):
            places += [(size, "size", axis) for axis, size in enumerate(example.shape)]
            places += [(stride, "stride", axis) for axis, stride in enumerate(example.stride())]
        bindings = []
        for number, method, axis in places:
            symbol = size_of(number)
            if is_symbolic(symbol) and symbol.is_Symbol and symbol not in self.symbols:
                self.symbols.add(symbol)
                bindings.append(Binding(symbol, value, method, axis))
        return bindings

    def describe(self, value: Value, example: Any, is_result: bool) -> Any:
        """Gives the value its type, and returns the argument that stands for it."""
        if type(example) in _NUMBERS:
            value.number = _NUMBERS[type(example)]
            is_size = isinstance(example, torch.SymInt) and self.is_known(size_of(example))
            return size_of(example) if is_size else value
        layout = self.layout(example)
        if layout is None or (is_result and overlaps(layout.sizes, layout.strides)):
            return value
        value.layout = layout
        return value.whole()

    def read_inputs(self, placeholders: list[fx.Node]) -> None:
        self.graph.inputs = [Value() for _ in placeholders]
        for value, node in zip(self.graph.inputs, placeholders, strict=True):
            self.graph.bindings += self.bind(value, node.meta.get("val"))
        for value, node in zip(self.graph.inputs, placeholders, strict=True):
            self.found[node] = self.describe(value, node.meta.get("val"), False)

    def as_views(self, node: fx.Node, args: tuple[Any, ...]) -> Any:
        """The results of a view op, or None if strides cannot state them."""
        source = args[0]
        example: Any = node.meta.get("val")
        if type(source) is not View or any(values_in(args[1:])):
            return None
        start = node.all_input_nodes[0].meta["val"].storage_offset()
        is_list, views = isinstance(example, list | tuple), []
        for index, each in enumerate(example if is_list else [example]):
            layout = self.layout(each)
            if layout is None or layout.dtype != source.dtype:
                return None
            offset = size_of(source.offset + size_of(each.storage_offset()) - size_of(start), True)
            if not self.is_known(offset):
                return None
            step = ViewStep(node.target, args[1:], index if is_list else None)
            path = (*source.path, step)
            views.append(View(source.base, layout.sizes, layout.strides, offset, path))
        return tuple(views) if is_list else views[0]

    def read_call(self, node: fx.Node) -> Any:
        op: Any = node.target
        example = node.meta.get("val")
        args: Any
        kwargs: Any
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self.found.__getitem__)
        args = _frozen(all_arguments(op, args, kwargs) if is_op(op) else args)
        if op is operator.getitem and type(args[0]) is tuple:
            return args[0][args[1]]
        if op is expect:
            self.graph.nodes.append(Node(check, (self.checks, *args), (), has_effect=True))
            self.checks += 1
            return None
        if name_of(op) in _ABOUT_SHAPES:
            return self.read_shape(op, args, node.all_input_nodes[0].op == "placeholder")
        if not is_op(op) and op is not operator.getitem:
            return self.read_arithmetic(op, args)
        if is_op(op) and signature_of(op).is_view and (views := self.as_views(node, args)):
            return views
        return self.add_node(op, args, example)

    def read_shape(self, op: Any, args: tuple[Any, ...], is_input: bool) -> Any:
        """An input is asked itself, since the checks that confirm its layout come from here."""
        x, method = args[0], _ABOUT_SHAPES[name_of(op)]
        if type(x) is View and len(args) == 2 and not is_input:
            return (x.sizes if method == "size" else x.strides)[args[1]]
        for binding in self.graph.bindings:
            if type(x) is View and binding[1:] == (x.base, method, *args[1:]):
                return binding.symbol
        return self.add_number(getattr(torch.Tensor, method), args, int)

    def read_arithmetic(self, op: Any, args: tuple[Any, ...]) -> Any:
        if not any(values_in(args)):
            is_exact = op in _EXACT and not any(type(arg) is float for arg in args)
            if is_exact or not any(map(is_symbolic, args)):
                return size_of(op(*args))
        is_typed = all(value.number for value in values_in(args))
        return self.add_number(op, args, type(op(*map(_sample, args))) if is_typed else None)

    def add_number(self, op: Any, args: tuple[Any, ...], kind: type | None) -> Any:
        """An integer becomes a symbol, so that it can be an offset or part of a window."""
        value = Value(number=kind)
        self.graph.nodes.append(node := Node(op, args, (value,)))
        if kind is not int or not self.symbols:
            return value
        symbol = type(next(iter(self.symbols)))(f"number{len(self.symbols)}", integer=True)
        self.symbols.add(symbol)
        node.bindings, node.has_effect = (Binding(symbol, value),), True
        return symbol

    def add_node(self, op: Any, args: tuple[Any, ...], example: Any) -> Any:
        is_list = isinstance(example, list | tuple)
        has_results = not is_op(op) or signature_of(op).has_results
        examples = example if is_list else [example] if has_results else []
        results = {Value(): each for each in examples}
        bindings = tuple([b for value, each in results.items() for b in self.bind(value, each)])
        found = tuple([self.describe(value, each, True) for value, each in results.items()])
        has_effect = bool(bindings) or (is_op(op) and signature_of(op).has_effect)
        self.graph.nodes.append(Node(op, args, tuple(results), is_list, has_effect, bindings))
        return found if is_list else found[0] if found else None

    def mark_returned(self) -> None:
        for value in values_in(self.graph.outputs):
            value.is_returned = True
        for node in reversed(self.graph.nodes):
            is_view = is_op(node.op) and signature_of(node.op).is_view
            if is_view and any(value.is_returned for value in node.results):
                for value in values_in(node.args[:1]):
                    value.is_returned = True


def read(source: fx.Graph) -> Graph:
    reader = _Reader()
    reader.read_inputs([node for node in source.nodes if node.op == "placeholder"])
    for node in source.nodes:
        if node.op == "call_function":
            reader.found[node] = reader.read_call(node)
        elif node.op == "output":
            reader.graph.outputs = _frozen(fx.node.map_arg(node.args[0], reader.found.__getitem__))
    reader.mark_returned()
    return reader.graph
