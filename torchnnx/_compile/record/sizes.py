"""Sizes that vary between calls. Importing this takes a second, so only such captures do.

A tensor with such a size is replaced by a stand-in: a plain tensor with symbolic sizes and no
memory, whose storage carries the real tensor. Any question about a size is answered for this call,
and leaves a check in the graph.
"""

import contextlib
import copy
import logging
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from torchnnx._base import internals_capture
from torchnnx._compile.errors import Refusal
from torchnnx._compile.record.arithmetic import worked_out
from torchnnx._compile.record.memory import (
    SYMBOLIC,
    Layout,
    Value,
    dense_strides,
    expression_of,
    leaves,
    mapped,
    order_of,
)
from torchnnx._compile.record.writer import Writer

aten = torch.ops.aten
_FAKE_LOG = logging.getLogger(internals_capture.FakeTensorMode.__module__)  # it logs each failure


class _Environment(ShapeEnv):
    """torch's would reason about each question, and could not answer those on value-made sizes."""

    decide: Callable[[Any], Any] | None = None

    def evaluate_expr(self, orig_expr: Any, *args: Any, **kwargs: Any) -> Any:
        if self.decide is None:
            return super().evaluate_expr(orig_expr, *args, **kwargs)
        return self.decide(orig_expr)

    def guard_or_defer_runtime_assert(self, expression: Any, *_: Any, **__: Any) -> bool:  # type: ignore[override]
        return bool(self.evaluate_expr(expression))


class _FakeMode(internals_capture.FakeTensorMode):
    # Our devices all exist. torch 2.11's stand-in for an absent GPU dangles once its thread ends.
    avoid_device_init = False


class _Shaped(Tensor):
    """Only a subclass can be made with symbolic sizes. A plain tensor then takes them over."""

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> bool:
        return True  # to the one question that taking them over asks


def _applied(function: Any, *args: Any) -> Any:
    return function(*args)


def _plain(number: Any) -> Any:
    is_fixed = isinstance(number, torch.SymInt) and number.node.expr.is_number
    return int(number.node.expr) if is_fixed else number


def _key_of(operand: Any) -> Any:
    if type(operand) is not Value:
        return type(operand), expression_of(operand)
    layout = operand.layout
    numbers = map(expression_of, (*layout.shape, *layout.strides, layout.offset))
    return *numbers, layout.dtype, layout.device, layout.bits


class Sizes:
    def __init__(self, writer: Writer, earlier: "Sizes | None") -> None:
        """A backward pass shares the `earlier` capture's symbols, and is given their values."""
        self._writer = writer
        self.environment: _Environment = earlier.environment if earlier else _Environment()
        self._mode: Any = earlier._mode if earlier else _FakeMode(shape_env=self.environment)
        self.symbols: dict[Any, Any] = {}  # each as a SymInt
        self._numbers: dict[Any, Any] = {}  # by expression, for this call
        self._nodes: dict[Any, Any] = {}
        self._late: set[Any] = set()  # the symbols that depend on values
        self._checked: set[Any] = set()
        self._may_fix = True  # whether a question may ask for a size's number
        self._by_number: dict[int, torch.SymInt] = {}
        self._outer = self.environment.decide
        self.environment.decide, writer.number_node = self._decide, self.node_of
        self._inferred: dict[Any, Any] = {}  # for one trial, since a hit leaves out the checks
        self._mode.cache_enabled = False  # torch's takes longer than what it spares

    def close(self) -> None:
        self.environment.decide = self._outer
        del self._writer, self._nodes

    def stand_in(self, tensor: Tensor, value: Value, real: Tensor) -> Tensor:
        """Makes `tensor` one."""
        layout = value.layout
        if any(layout.bits):
            raise Refusal("a conjugate view has a size that varies")
        where, options = (layout.shape, layout.strides, layout.offset), {"dtype": layout.dtype}
        tensor.data = internals_capture.wrapper_subclass(
            _Shaped, *where, **options, device=layout.device
        )
        vars(tensor.untyped_storage()).update(value=value, real=real)
        return tensor

    def number(self, size: Any) -> Any:
        expression = expression_of(size)
        if expression not in self._numbers:
            found = worked_out(expression, self._numbers.__getitem__, _applied)
            self._numbers[expression] = found
        return self._numbers[expression]

    def node_of(self, size: Any) -> Any:
        expression = expression_of(size)
        if expression not in self._nodes:
            with self._where(expression):
                self._nodes[expression] = worked_out(
                    expression, self._nodes.__getitem__, self._emit
                )
        return self._nodes[expression]

    def _emit(self, function: Any, *args: Any) -> Any:
        is_known = not any(isinstance(each, fx.Node) for each in args)
        return function(*args) if is_known else self._writer.emit(function, args, {}, None)

    def _where(self, expression: Any) -> contextlib.AbstractContextManager[Any]:
        if self._late.isdisjoint(expression.free_symbols):
            return self._writer.graph.inserting_before(self._writer.after_sizes)
        return contextlib.nullcontext()

    def _decide(self, expression: Any) -> Any:
        if isinstance(expression, int | float):
            return expression
        found = self.number(expression)
        if expression not in self._checked and expression.free_symbols:
            if not (self._may_fix or isinstance(found, bool)):
                raise ValueError("a size would be fixed")
            self._checked.add(expression)
            node = self.node_of(expression)
            with self._where(expression):
                self._writer.expect(node, found)
        return found

    def bind(self, size: torch.SymInt, number: int, node: fx.Node) -> None:
        symbol = size.node.expr
        self.symbols[symbol], self._numbers[symbol], self._nodes[symbol] = size, number, node

    def vary(self, value: Value, real: Tensor, varying: Sequence[bool]) -> None:
        """Makes an input's `varying` sizes symbols, and its strides follow them."""
        writer, layout, asked = self._writer, value.layout, []
        shape, strides = list(layout.shape), list(layout.strides)
        placeholder = writer.node_of(value)

        def symbol(op: Any, axis: int, number: int, known: Any) -> Any:
            with writer.graph.inserting_before(writer.after_sizes):
                node = writer.emit(op, (placeholder, axis), {}, None)
            size = known
            if known is None:
                size = internals_capture.new_size(
                    self.environment, f"size{len(self.symbols)}", number
                )
                self.bind(size, number, node)
            asked.append((node, operator.ge, 2) if known is None else (node, operator.eq, known))
            return size

        for axis, number in enumerate(real.shape):
            if varying[axis]:  # sizes that are equal now are taken to stay so
                shape[axis] = symbol(aten.sym_size.int, axis, number, self._by_number.get(number))
                self._by_number[number] = shape[axis]
        order = order_of(real)
        for i, axis in enumerate(order):
            inner = [j for j in order[:i] if real.stride(j) * real.shape[j] == strides[axis]]
            known = strides[inner[-1]] * shape[inner[-1]] if inner else None
            if not inner and (not varying[real.ndim + axis] or strides[axis] < 2):
                known = strides[axis]
            if real.shape[axis] == 1:  # no element depends on it
                strides[axis] = strides[axis] if known is None else known
            else:
                strides[axis] = symbol(aten.sym_stride.int, axis, real.stride(axis), known)
        layout.shape, layout.strides = tuple(shape), tuple(strides)
        for node, relation, other in asked:
            other = self.node_of(other) if isinstance(other, SYMBOLIC) else other
            with writer.graph.inserting_before(writer.after_sizes):
                writer.expect(self._emit(relation, node, other), True)

    def _fake(self, value: Any) -> Any:
        if type(value) is not Value:
            return value
        if value.fake is None:
            shape, strides, offset = value.layout.shape, value.layout.strides, value.layout.offset
            fake = torch.empty_strided(
                shape, strides, dtype=value.layout.dtype, device=value.layout.device
            )
            is_offset = expression_of(offset) != 0
            value.fake = (
                aten.as_strided.default(fake, shape, strides, offset) if is_offset else fake
            )
        return value.fake

    def infer(self, op: Any, operands: Any, results: Any, is_view: bool) -> Any:
        """The layouts of an op's results, or None if torch can tell them only for fixed sizes."""
        if not is_view and isinstance(results, Tensor) and results.ndim == 0:
            return Layout.of(results)
        key = op, *map(_key_of, leaves(operands)), repr(mapped(lambda _: 0, operands))
        if key not in self._inferred:
            self._inferred[key] = self._by_fakes(op, operands, results, is_view)
        return mapped(copy.copy, self._inferred[key])

    def _by_fakes(self, op: Any, operands: Any, results: Any, is_view: bool) -> Any:
        self._may_fix, _FAKE_LOG.disabled = is_view, True
        try:
            with self._mode, internals_capture.python_kernels():
                args, kwargs = mapped(self._fake, operands)
                fakes = op(*args, **kwargs)
            pairs = iter(zip(leaves(fakes), leaves(results), strict=True))
            return mapped(lambda _: self._layout(*next(pairs), is_view), results)
        except Exception:
            if is_view:
                raise
            return None
        finally:
            self._may_fix, _FAKE_LOG.disabled = True, False

    def _layout(self, fake: Any, real: Any, is_view: bool) -> Layout | None:
        if not isinstance(real, Tensor):
            return None
        shape, strides = tuple(map(_plain, fake.shape)), tuple(map(_plain, fake.stride()))
        if mapped(self._concrete, shape) != real.shape:
            raise ValueError("torch's rule for the sizes of an op's result is wrong")
        axes = zip(mapped(self._concrete, strides), real.stride(), real.shape, strict=True)
        if real.numel() and any(ours != true and size > 1 for ours, true, size in axes):
            if is_view:
                raise Refusal("torch cannot work out the strides of a view")
            strides = dense_strides(shape, order_of(real))
        offset = _plain(fake.storage_offset()) if is_view else 0
        bits = real.is_conj(), real.is_neg()
        return Layout(shape, strides, offset, real.dtype, real.device, bits)

    def _concrete(self, size: Any) -> Any:
        return self.number(size) if isinstance(size, SYMBOLIC) else size

    def unknown(self, op: Any, real: Any) -> Layout | None:
        """For a result whose sizes only running the op tells. `bind_results` must follow."""
        if not isinstance(real, Tensor):
            return None
        shape: list[Any] = list(real.shape)
        order = [0, 1] if op is aten.nonzero.default else order_of(real)
        for axis in range(1 if op is aten.nonzero.default else real.ndim):
            shape[axis] = self.environment.create_unbacked_symint()
            symbol = expression_of(shape[axis])
            self.environment.constrain_symbol_range(symbol, 0, 2**62)
            self._late.add(symbol)
            self._numbers[symbol] = real.shape[axis]
        self.environment.pending_fresh_unbacked_symbols.clear()
        return Layout(tuple(shape), dense_strides(shape, order), 0, real.dtype, real.device)

    def bind_results(self, node: fx.Node) -> None:
        for axis, size in enumerate(node.meta["val"].shape):
            symbol = expression_of(size)
            if symbol in self._late and symbol not in self.symbols:
                read = self._writer.emit(aten.sym_size.int, (node, axis), {}, None)
                self.bind(size, self._numbers[symbol], read)
