"""Runs each op of a trial on real tensors, below autograd, and records it."""

import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torchnnx._base import internals
from torchnnx._compile.errors import Refusal
from torchnnx._compile.modes import DispatchMode
from torchnnx._compile.record.blanks import Blanks
from torchnnx._compile.record.draws import Draws
from torchnnx._compile.record.memory import (
    SYMBOLIC,
    Layout,
    Memory,
    Value,
    View,
    leaves,
    mapped,
    new_value,
)
from torchnnx._compile.record.special import handler_of
from torchnnx._compile.record.tensors import Table, carried, is_ordinary, is_stand_in, storage_of
from torchnnx._compile.record.writer import Writer

if TYPE_CHECKING:
    from torchnnx._compile.record.sizes import Sizes

aten = torch.ops.aten
_FEW_ELEMENTS = 8


class Recorder(DispatchMode):
    records_for_replay = True  # for `internals.is_captured`

    adopt: Callable[[Tensor], None]  # is given each tensor that comes from nowhere
    constant: Callable[[Tensor], str]  # names a tensor that every replay takes
    inherit: Callable[[Tensor], Tensor] | None = None  # swaps a template's tensor for the replay's

    def __init__(self, draws: Draws, may_vary: bool, earlier: "Sizes | None") -> None:
        super().__init__()
        self.writer, self.table, self.draws = Writer(), Table(), draws
        self.may_vary, self._earlier = may_vary, earlier
        self.sizes: Sizes | None = None
        self.blanks = Blanks()
        self.originals: dict[Memory, Tensor] = {}  # the real tensor of each input
        self.written: dict[Memory, tuple[Tensor, Tensor]] = {}  # inputs, and their old values
        self.borrowed: dict[Memory, tuple[Tensor, Tensor]] = {}  # NumPy's, and its first values
        self.at_origin: set[Memory] = set()  # inputs whose storage offset must be 0
        self.replaced: dict[int, str] = {}  # the paths of tensors that have a stand-in, by id
        self.refusal: Refusal | None = None  # the first, which the function may have caught
        self.raised: Refusal | None = None  # for an error that an op has raised on its values
        self.corrections: dict[int, Any] = {}  # what Python is to see instead, by the read's number
        self.is_for_one_call = False  # so its reads need no checks
        self.only_runs = False  # a backward pass whose real gradients are all that is wanted
        self._reads = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        profiler = sys.getprofile()
        sys.setprofile(None)
        try:
            with internals.without_function_modes():
                if self.inherit is not None:
                    args, kwargs = mapped(self.own, (args, kwargs))
                if self.only_runs:
                    return self._run_only(op, args, kwargs or {})
                return handler_of(op)(self, op, args, kwargs or {})
        except Refusal as refusal:
            self.refusal = self.refusal or refusal
            raise
        except Exception:
            if not op.is_view:
                self.raised = Refusal(f"it catches an error that {op} raises")
            raise
        finally:
            sys.setprofile(profiler)

    def _run_only(self, op: Any, args: Any, kwargs: Any) -> Any:
        result = op(*mapped(self.real, args), **mapped(self.real, kwargs))
        return args[0] if args and result is self.real(args[0]) else result

    def call(self, op: Any, /, *args: Any, **kwargs: Any) -> Any:
        return handler_of(op)(self, op, args, kwargs)

    def need_sizes(self) -> "Sizes":
        if self.sizes is None:
            from torchnnx._compile.record.sizes import Sizes

            self.sizes = Sizes(self.writer, self._earlier)
        return self.sizes

    def add_input(self, tensor: Tensor, source: str, layout: Layout | None = None) -> Value:
        origin = int(tensor.storage_offset()) * tensor.itemsize
        value = new_value(layout or Layout.of(tensor), None, source, origin)
        self.originals[value.memory] = tensor
        return value

    def tensor_for(self, value: Value, real: Tensor) -> Tensor:
        """What the function gets for a new value."""
        is_symbolic = self.sizes is not None and value.layout.is_symbolic()
        self.table.add(value, real, is_symbolic)
        return self.stand_in(value, real) if is_symbolic else real

    def stand_in(self, value: Value, real: Tensor) -> Tensor:
        empty = torch.empty(0, dtype=real.dtype, device=real.device)
        return self.need_sizes().stand_in(empty, value, real)

    def become(self, tensor: Tensor, like: Tensor) -> Tensor:
        """Gives a tensor the memory and the shape of another."""
        if is_stand_in(like):
            return self.need_sizes().stand_in(tensor, self.value_of(like), self.real(like))
        tensor.data = like
        return tensor

    def value_of(self, tensor: Tensor) -> Value:
        if not is_ordinary(tensor):
            kind = type(tensor).__name__ if tensor.layout is torch.strided else tensor.layout
            is_batched = not internals.has_storage(tensor) and tensor.layout is torch.strided
            raise Refusal(f"it uses a tensor that is not plain ({kind})", is_silent=is_batched)
        if path := self.replaced.get(id(tensor)):
            raise Refusal(f"it reaches {path}, which has a history, through a C object")
        if (value := self.table.find(tensor)) is not None:
            return value
        if storage_of(tensor) not in self.table.storages:
            self.adopt(tensor)
        return self.known_value(tensor)

    def known_value(self, tensor: Tensor) -> Value:
        if (value := self.table.find(tensor)) is None:
            raise Refusal("it has a tensor that no op has made, and that it was not given")
        return value

    def real(self, argument: Any) -> Any:
        if isinstance(argument, Tensor):
            return carried(argument)["real"] if is_stand_in(argument) else argument
        return self.need_sizes().number(argument) if isinstance(argument, SYMBOLIC) else argument

    def own(self, argument: Any) -> Any:
        if self.inherit is None or not isinstance(argument, Tensor):
            return argument
        return self.inherit(argument)

    def _operand(self, argument: Any) -> Any:
        return (
            self.settled(self.value_of(argument), argument)
            if isinstance(argument, Tensor)
            else argument
        )

    def settled(self, value: Value, tensor: Tensor) -> Value:
        """The value of a tensor that is about to be read, and that may have been filled unseen."""
        memory = value.memory
        if memory in self.blanks.memories and self.blanks.was_filled(memory, self.real(tensor)):
            layout = memory.base.layout
            if not self.blanks.memories[memory] or layout.is_symbolic():
                raise Refusal("it uses a tensor that was filled through its address")
            numbers = tensor.detach().as_strided(layout.shape, layout.strides, 0).clone()
            node = self.writer.placeholder(self.constant(numbers), layout)
            memory.base.node = self.writer.emit(aten.clone.default, (node,), {}, layout)
            memory.writes += 1
        return value

    def run(self, op: Any, args: Any, kwargs: Any, reads_values: bool = False) -> Any:
        """An op that changes nothing. Its results' sizes depend on values if it `reads_values`."""
        operands, options = mapped(self._operand, (args, kwargs))
        is_sized = self.sizes is not None and any(map(_is_symbolic, leaves((operands, options))))
        if is_sized:
            args, kwargs = mapped(self.real, (args, kwargs))
        results = op(*args, **kwargs)
        flat = [each for each in leaves(results) if each is not None]
        if not all(isinstance(each, Tensor) and is_ordinary(each) for each in flat):
            raise Refusal(f"the result of {op} is no plain tensor")
        is_view = bool(flat and args) and isinstance(args[0], Tensor)
        is_view = is_view and storage_of(flat[0]) == storage_of(args[0])
        if is_sized and not reads_values:
            layouts = self.need_sizes().infer(op, (operands, options), results, is_view)
            reads_values = layouts is None and bool(flat)
        if reads_values:
            layouts = mapped(functools.partial(self.need_sizes().unknown, op), results)
        elif not is_sized:
            origin = operands[0].memory.origin if is_view else None
            layouts = mapped(lambda x: None if x is None else Layout.of(x, origin), results)
        if not is_view:
            node = self.writer.emit(op, operands, options, layouts)
            return self._made(node, results, reads_values)
        parent, view = operands[0], functools.partial(View, operands[0], op, operands[1:], options)
        if isinstance(results, Tensor):
            return self.tensor_for(Value(parent.memory, layouts, view(layouts, None)), results)
        values = [Value(parent.memory, each, view(layouts, i)) for i, each in enumerate(layouts)]
        return type(results)(map(self.tensor_for, values, results))

    def _made(self, node: torch.fx.Node, real: Any, reads_values: bool) -> Any:
        if real is None:
            return None
        if not isinstance(real, Tensor):
            parts = [
                None if each is None else self._made(self.writer.part(node, i), each, reads_values)
                for i, each in enumerate(real)
            ]
            return parts if isinstance(real, list) else tuple(parts)
        if storage_of(real) in self.table.storages:  # against the op's schema
            raise Refusal(f"a result of {node.target} shares memory with an argument")
        value = new_value(node.meta["val"], node)
        if reads_values:
            self.need_sizes().bind_results(node)
            if real.stride() != (strides := mapped(self.real, value.layout.strides)):
                real = real.new_empty_strided(real.shape, strides).copy_(real)
            value = value if self.may_vary else self._fixed(value, real)
        value.memory.origin = real.storage_offset() * real.itemsize
        return self.tensor_for(value, real)

    def _fixed(self, value: Value, real: Tensor) -> Value:
        layout = Layout.of(real)
        for size in value.layout.shape:
            int(size)  # which leaves a check
        where = value, layout.shape, layout.strides
        return new_value(layout, self.writer.emit(aten.as_strided.default, where, {}, layout))

    def read(self, tensor: Tensor) -> Tensor:
        """The real tensor, whose values Python is about to see."""
        tensor = self.own(tensor)
        real = self.real(tensor).detach()
        if self.is_for_one_call:
            return real
        for size in tensor.shape:
            int(size)
        if real.numel() == 1 and not real.is_complex():
            read, self._reads = self._reads, self._reads + 1
            if read in self.corrections:
                real = torch.full_like(real, self.corrections[read])
            self.writer.expect(self._operand(tensor), real.item(), read)
        elif real.is_floating_point() and 0 < real.numel() <= _FEW_ELEMENTS:
            real = torch.stack([self.read(row) for row in self.call(aten.unbind.int, tensor)])
        elif real.numel():
            known = self.call(aten.lift_fresh.default, real.clone())
            equal = self.call(aten.all.default, self.call(aten.eq.Tensor, tensor, known))
            self.writer.expect(self.value_of(equal), True, -1)
        return real

    def prepare_write(self, tensor: Tensor, arguments: list[Any]) -> Value:
        value = self._operand(tensor)
        if (original := self.originals.get(value.memory)) is None:
            return value
        # Only a tensor that is no view can be taken out of the graph again.
        is_given_view = id(tensor) in self.table.by_id and internals.is_view(tensor)
        joins = any(isinstance(each, Tensor) and each.requires_grad for each in arguments)
        if is_given_view and joins and torch.is_grad_enabled():
            raise Refusal("it adds a view that it did not make to autograd's graph")
        if value.memory not in self.written:
            axes = zip(original.shape, original.stride(), strict=True)
            if any(stride == 0 and size > 1 for size, stride in axes):
                raise Refusal("it writes to an expanded tensor")
            self.written[value.memory] = original.data, original.detach().clone()
        return value

    def undo(self) -> None:
        for tensor, old in reversed(self.written.values()):
            with torch.inference_mode(tensor.is_inference()):
                tensor.copy_(old)


def _is_symbolic(operand: Any) -> bool:
    return operand.layout.is_symbolic() if type(operand) is Value else isinstance(operand, SYMBOLIC)
