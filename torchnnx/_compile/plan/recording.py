"""Binds any op of ours to its kernels, with no second copy of its logic.

The op's `compute` runs once on blank tensors, while the binary keeps its kernel calls in place of
running them. Elementwise ops of torch's in between, such as a `contiguous`, are kept too. An op
that does anything else runs through Python in every call.
"""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchnnx._base import internals
from torchnnx._compile.extents import extent
from torchnnx._compile.graph import Graph, Layout, Node, Value, View, map_views
from torchnnx._compile.lowering import pointwise
from torchnnx._compile.lowering.builder import DTYPES, Builder, Unsupported, is_native, require
from torchnnx._compile.modes import DispatchMode
from torchnnx._compile.passes.fusion import fuse
from torchnnx._compile.plan.calls import Call, calls_of, copying, runner
from torchnnx._compile.plan.planner import Section, numbered
from torchnnx._compile.schemas import (
    ALLOCATIONS,
    all_arguments,
    declaration_of,
    declared_call,
    name_of,
    signature_of,
)
from torchnnx._kernels.backend import by_device, cpu


def _layout(tensor: Tensor) -> Layout:
    return Layout(tensor.dtype, tensor.device, tuple(tensor.shape), tensor.stride())


@functools.lru_cache(maxsize=256)
def _bytes(layout: Layout) -> int:
    return extent(layout.sizes, layout.strides) * layout.dtype.itemsize


def _blank(layout: Layout) -> Tensor:
    return torch.empty_strided(layout.sizes, layout.strides, dtype=layout.dtype, device="cpu")


def _with_tensors(arg: Any, tensor_for: Callable[[Layout], Any]) -> Any:
    if type(arg) is tuple:
        return [_with_tensors(each, tensor_for) for each in arg]
    return tensor_for(arg) if type(arg) is Layout else arg


def _results(op: Any, args: Sequence[Any]) -> Sequence[Tensor]:
    results = declared_call(op, args).compute()
    return [results] if isinstance(results, Tensor) else results


class _Recorder(DispatchMode):
    """Each storage that the op is given or makes is a value. Any other is a constant."""

    def __init__(self, take: Callable[[], list[Any]]) -> None:
        super().__init__()
        self.take = take
        self.calls: list[Call] = []
        self.values: dict[int, Value] = {}  # by address
        self.constants: dict[Value, Tensor] = {}
        self.alive: list[Tensor] = []  # so that no address is used twice

    def track(self, tensor: Tensor) -> Tensor:
        require(tensor.is_cpu and tensor.dtype in DTYPES)
        self.alive.append(tensor)
        self.values[tensor.untyped_storage().data_ptr()] = self.storage(tensor)
        return tensor

    def storage(self, tensor: Tensor) -> Value:
        elements = tensor.untyped_storage().nbytes() // tensor.itemsize
        return Value(Layout(tensor.dtype, tensor.device, (elements,), (1,)))

    def view(self, tensor: Tensor) -> View:
        value = self.values.get(tensor.untyped_storage().data_ptr())
        if value is None or tensor.numel() == 0:
            require(tensor.is_cpu and tensor.dtype in DTYPES)
            self.constants[value := self.storage(tensor)] = tensor
            return View(value, tuple(tensor.shape), tensor.stride(), 0)
        require(value.whole().dtype is tensor.dtype)
        return View(value, tuple(tensor.shape), tensor.stride(), tensor.storage_offset())

    def keep_kernel_calls(self) -> None:
        for kernel, addresses, tensors in self.take():
            by_address: dict[int, View] = {}
            for tensor in sorted(tensors, key=lambda each: _bytes(_layout(each))):
                by_address[tensor.data_ptr()] = self.view(tensor)
            # A tensor that no address leads to would be read where the blank one was.
            require(by_address.keys() - {0} == set(addresses))
            views = [by_address[address] for address in addresses]
            self.calls.append(Call(kernel.reaching, ([_bytes(x.layout) for x in views],), views))

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.keep_kernel_calls()
        name, kwargs = name_of(op), kwargs or {}
        if name in ALLOCATIONS:
            return self.track(op(*args, **kwargs))
        if signature_of(op).is_view or name == "resize_":
            before = args[0].untyped_storage().data_ptr()
            result = op(*args, **kwargs)
            require(args[0].untyped_storage().data_ptr() == before)
            return result
        rule = pointwise.RULES.get(name.removesuffix("_"))
        require(rule)
        assert rule is not None
        given = all_arguments(op, args, kwargs)[: -1 if "out" in kwargs else None]
        operands = [self.view(arg) if isinstance(arg, Tensor) else arg for arg in given]
        result = op(*args, **kwargs)
        target = self.view(result if name.endswith("_") or "out" in kwargs else self.track(result))
        require(target.base not in self.constants or result.numel() == 0)
        builder = Builder({})
        source = rule(builder, target.layout, *operands)
        if target.dtype is torch.bool or type(source) is not View:
            source = builder.copy(source, target.layout)
        fuse(graph := Graph([], [], builder.nodes, (source,)))
        self.calls += [call for node in graph.nodes for call in calls_of(node)]
        self.calls.append(copying(source, target))
        return result

    def result_value(self, tensor: Tensor, layout: Layout, taken: list[Value]) -> Value:
        view = self.view(tensor)
        is_own = view.base not in taken and view.base not in self.constants
        if is_own and view.matches(layout) and _bytes(view.base.whole().layout) == _bytes(layout):
            return view.base
        require(view.sizes == layout.sizes and view.dtype is layout.dtype)
        self.calls.append(copying(view, (value := Value(layout)).whole()))
        return value


def _record(op: Any, args: Sequence[Any], layouts: Sequence[Layout], take: Any) -> Any:
    recorder, given = _Recorder(take), []

    def operand(layout: Layout) -> Tensor:
        given.append(recorder.view(tensor := recorder.track(_blank(layout))).base)
        return tensor

    args = _with_tensors(args, operand)
    with recorder:
        results = _results(op, args)
    recorder.keep_kernel_calls()
    for tensor, layout in zip(results, layouts, strict=True):
        given.append(recorder.result_value(tensor, layout, given))
    kernels: list[Any] = []

    def kernel_of(call: Call) -> int:
        kernels.append(call.bind(*call.options))
        return len(kernels) - 1

    numbers = numbered([Section(given, recorder.calls)], kernel_of, recorder.constants)
    return runner.make_plan(kernels, *numbers).as_kernel(list(recorder.constants.values()))


def _through_python(op: Any, args: Any, layouts: Sequence[Layout], addresses: list[int]) -> None:
    def tensor_at(layout: Layout) -> Tensor:
        address = addresses.pop(0)
        if not _bytes(layout):
            return _blank(layout)
        memory = (ctypes.c_char * _bytes(layout)).from_address(address)
        return torch.frombuffer(memory, dtype=layout.dtype).as_strided(layout.sizes, layout.strides)

    with torch.no_grad(), internals.without_autocast():
        for result, layout in zip(
            _results(op, _with_tensors(args, tensor_at)), layouts, strict=True
        ):
            tensor_at(layout).copy_(result)


def bind(op: Any, args: tuple[Any, ...], layouts: tuple[Layout, ...]) -> Any:
    """The kernel of one of our ops. In `args`, layouts stand for the tensors."""
    try:
        with torch.no_grad(), internals.without_autocast():
            return runner.record_calls(functools.partial(_record, op, args, layouts))
    except Unsupported:
        operands: list[Any] = []
        _with_tensors(args, operands.append)
        function = functools.partial(_through_python, op, args, layouts)
        return runner.python_kernel(function, [_bytes(each) for each in (*operands, *layouts)])


def is_recorded(node: Node) -> bool:
    if not (declaration_of(node.op) and node.results and by_device["cpu"] is cpu):
        return False
    return is_native(node) and not any(value.number for value in node.reads())


def call_of(node: Node, bind: Callable[..., Any]) -> Call:
    views: list[View] = []

    def layout_of(view: View) -> Layout:
        views.append(view)
        return view.layout

    args, results = map_views(node.args, layout_of), [value.whole() for value in node.results]
    return Call(bind, (node.op, args, tuple([x.layout for x in results])), views + results)
