"""Notes the ops of one call of a function, after they are routed to ours.

A tensor is known by its edge in autograd's graph. So whatever passes unseen, such as an
autograd.Function, TorchScript or a write through an alias, shows as an edge that has no record.
"""

import copy
import dataclasses
import functools
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode, resolve_name

from torchnnx._base import internals
from torchnnx._base.internals import transform_level, write_count
from torchnnx._core.redirection import OBSERVING, Declined, Redirection, Table
from torchnnx._kernels.backend import lacks_kernels
from torchnnx._routing.table import ON_STOCK_KERNELS, ROUTES
from torchnnx.diff import cusps, graph
from torchnnx.diff.environment import LEAF_ROUTES, tensors_in
from torchnnx.diff.jet import is_ordinary
from torchnnx.diff.rules import RULES
from torchnnx.diff.rules.table import spellings
from torchnnx.diff.variable import Function, Variable

# These need no record, and the argument checks of every op call them.
_QUERIES = {*spellings("shape ndim dtype device layout is_nested is_cpu requires_grad stride")}
# Writes through what these hand out are not counted.
_EXPOSING = {*spellings("data numpy __array__ __dlpack__ untyped_storage data_ptr")}
_EXPOSING.add(Tensor.data.__set__)  # type: ignore[attr-defined]
_SHOWING_NODES = {*spellings("grad_fn")}
# These may write to their first argument, or return a view of it.
_KEEPS_FIRST = re.compile("(_|_as|^to|^broadcast_tensors)$")
_ALIAS_NODES = ("AsStridedBackward0", "torch::autograd::CopySlices")
_ALIASED = "an in-place change to shared memory"
UNRECORDED = "autograd did not record it"


@dataclasses.dataclass(slots=True, eq=False)
class Record:
    """One call, with a `Value` for each argument that depends on the input, and else a copy."""

    function: Any = None
    args: Sequence[Any] = ()
    kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)
    results: Sequence[Tensor] = ()
    as_made: Sequence[Tensor] = ()  # their shapes, and any indices, whatever `f` does to them
    inputs: list["Value"] = dataclasses.field(default_factory=list)
    obstacle: str | None = None  # why no rule can take it


@dataclasses.dataclass(slots=True, eq=False)
class Value:
    """A tensor that depends on the input, and its count of writes when it was made."""

    record: Record
    index: int  # among the record's results
    edge: tuple[Any, int]
    writes: int
    shape: torch.Size
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor, record: Record, index: int = 0) -> "Value":
        edge = (tensor.grad_fn, tensor.output_nr)
        return cls(record, index, edge, write_count(tensor), tensor.shape, tensor.dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)


@functools.lru_cache(1024)
def _name_of(function: Any) -> str:
    name = resolve_name(function) or f"{function.__module__}.{function.__name__}"
    return name.removesuffix(".__get__").removesuffix(".default")


def _dropout(function: Any, args: Sequence[Any], kwargs: Any, *_: Any) -> Any:
    """As a product with its mask, which is then on the tape."""
    if not (len(args) == 1 and kwargs.get("training") and kwargs.get("p")):
        return Declined("it draws no mask")
    (x,), multiply = args, Tensor.mul_ if kwargs.get("inplace") else Tensor.mul
    return lambda: multiply(x, function(torch.ones_like(x), **kwargs))


_DROPOUTS = (functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d)
_TABLE = Table(
    {**ROUTES, **LEAF_ROUTES, **{each: functools.partial(_dropout, each) for each in _DROPOUTS}},
    OBSERVING,
)


def _is_noted_whole(function: Any, args: Sequence[Any]) -> bool:
    """A restated op may have a rule, and a linear layer's route would add two reshapes to note."""
    if function is functional.linear:
        return bool(args) and getattr(args[0], "ndim", 0) > 2
    return function in ON_STOCK_KERNELS


def _called(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Routes, beneath the tape, the calls that it notes as torch's functions."""
    if _is_noted_whole(function, args) and not isinstance(
        ready := ROUTES[function](args, kwargs), Declined
    ):
        return ready()
    return function(*args, **kwargs)


def _spared(argument: Any, noted: Any) -> Any:
    """With the record's copy in place of each constant, if that has the same layout."""
    if type(argument) in (tuple, list):
        return type(argument)(map(_spared, argument, noted))
    return noted if isinstance(noted, Tensor) and noted.stride() == argument.stride() else argument


class _Router(Redirection):
    """While a call runs on our ops, `called` is the function that the user wrote."""

    called = None

    def plan(self, function: Any, args: Sequence[Any], kwargs: Any) -> Any:
        if _is_noted_whole(function, args):
            return Declined("the tape runs it")
        tape = internals.pop_function_mode()  # a route only looks, and the tape would slow that
        try:
            is_bare = lacks_kernels(tape.variable.point)  # there, a route has to see the tape
            ready = None if is_bare else super().plan(function, args, kwargs)
        finally:
            internals.push_function_mode(tape)
        ready = ready or super().plan(function, args, kwargs)

        def run() -> Any:
            self.called = function
            try:
                return ready()  # type: ignore[operator]
            finally:
                self.called = None

        return ready if isinstance(ready, Declined) else run


class Tape(TorchFunctionMode):
    ops = RULES

    def __init__(self, variable: Variable, order: int, spares: bool) -> None:
        """If it `spares` the constants, autograd saves copies, so they stay free to be changed."""
        super().__init__()
        self._spares = spares
        self._marks_cusps = order > 1
        self.variable, self._level, self._router = variable, transform_level(), _Router(_TABLE)
        self.input = Value.of(variable.point, Record())
        self._graph: graph.Dependents = variable.graph
        self._values = {self.input.edge: self.input}
        self._exposed: list[tuple[Tensor, Tensor]] = []  # each with a copy of what it held then
        self._hooks_tensors = self._shows_nodes = False

    def run(self, f: Function) -> Any:
        return self.variable.call(f, self, self._router)

    def hooks(self) -> dict[str, str]:
        """The hooks on the graph so far, as causes of a warning. Only autograd heeds them."""
        nodes = filter(graph.has_hooks, self._graph.names if self._shows_nodes else ())
        names = [f"a hook on {self._graph.name_of(node)}" for node in nodes]
        names += [_name_of(Tensor.register_hook)] * self._hooks_tensors
        return dict.fromkeys(names, "it may change a gradient")

    def values(self) -> list[Value]:
        return [*dict.fromkeys(self._values.values())]

    def has_exposed_memory(self) -> bool:
        return bool(self._exposed)

    def value_of(self, tensor: Tensor) -> Value | None:
        """None for a constant, and for a tensor that no jet can stand for."""
        edge = (tensor.grad_fn, tensor.output_nr)
        if edge in self._values or not (self._graph.include(edge[0]) and is_ordinary(tensor)):
            return self._values.get(edge)
        return self._without_rule(Record(obstacle="no rule sees it"), tensor)

    def frontier(self, value: Value) -> tuple[list[Value], list[str]]:
        """The nearest values that this one was made from, and the names of the ops in between."""
        found, names, pending, seen = dict[Value, None](), set(), [value.edge[0]], set()
        while pending:
            node = pending.pop()
            if node.name() in _ALIAS_NODES and value.record.function is None:
                names.add(_ALIASED)
            elif self._graph.names[node] or graph.is_foreign_function(node):
                names.add(self._graph.name_of(node))
            for edge in node.next_functions:
                if edge in self._values:
                    found[self._values[edge]] = None
                elif edge[0] not in seen and self._graph.include(edge[0]):
                    seen.add(edge[0])
                    pending.append(edge[0])
        return [*found], sorted(names) or ["an op in TorchScript or in a torch.func transform"]

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in _QUERIES:
            return function(*args, **kwargs)
        if function in _EXPOSING:
            self._exposed.append((args[0], args[0].detach().clone()))
        elif function in _SHOWING_NODES:
            self._shows_nodes = True
        elif function is Tensor.register_hook and self._graph.include(args[0].grad_fn):
            # FlopCounterMode's hooks cannot change a gradient.
            maker = getattr(args[-1], "__qualname__", "")
            self._hooks_tensors |= not maker.startswith("register_multi_grad_hook.")
        elif self._sees([args, *kwargs.values()]):
            if (rule := RULES.get(function)) and rule.declared and not kwargs:
                return self._op(function, rule.declared.schema.parse(args))
            record = Record(function, obstacle=None if rule else "it has none")
            record.args = self._operand(args, record)
            record.kwargs = {key: self._operand(value, record) for key, value in kwargs.items()}
            if self._spares and record.obstacle is None:
                kept = _KEEPS_FIRST.search(function.__name__) is not None
                args = [*args[:kept], *_spared(args[kept:], record.args[kept:])]
            result = _called(function, args, kwargs)
            if self._marks_cusps and function in cusps.LENGTHS:
                reads_numbers = self.variable.can_read_numbers()
                result = cusps.marked(cusps.LENGTHS[function], args, kwargs, result, reads_numbers)
            self._note(record, args[0] if function is Tensor.__setitem__ else result)
            return result
        return _called(function, args, kwargs)

    def run_op(self, overload: Any, args: Sequence[Any]) -> Any:
        internals.pop_function_mode()
        try:
            return self._op(overload, args)
        finally:
            internals.push_function_mode(self)

    def _op(self, overload: Any, args: Sequence[Any]) -> Any:
        """One of ours, with the arguments of its declaration."""
        declared, record = RULES[overload].declared, Record(overload)
        tensors, options = args[declared.schema.tensors], args[declared.schema.options]
        if not self._sees(tensors):
            return declared.call(*args)
        record.args = [*self._operand(tensors, record), *options]
        args = _spared(args, record.args) if self._spares and record.obstacle is None else args
        self._note(record, result := declared.call(*args))
        return result

    def _sees(self, arguments: Sequence[Any]) -> bool:
        if torch.is_grad_enabled() and transform_level() == self._level:
            for tensor in tensors_in(arguments):
                if self._graph.include(tensor.grad_fn):
                    return True
        return False

    def _note(self, record: Record, result: Any) -> None:
        function, record.results = record.function, [*tensors_in(result)]
        name = _name_of(self._router.called or function)
        name = _ALIASED if record.obstacle is UNRECORDED else name
        for index, tensor in enumerate(record.results):
            edge = (tensor.grad_fn, tensor.output_nr)
            if edge in self._values or not self._graph.include(edge[0], name):
                continue
            if function is Tensor.clone and record.obstacle is None and not record.inputs[0].writes:
                self._values[edge] = record.inputs[0]  # many routes copy their input
            elif is_ordinary(tensor) and record.obstacle is None:
                self._values[edge] = Value.of(tensor, record, index)
            elif is_ordinary(tensor):
                self._without_rule(Record(function, obstacle=record.obstacle), tensor)
        if record.obstacle is None:
            record.as_made = [t.detach() if t.requires_grad else t.clone() for t in record.results]

    def _operand(self, argument: Any, record: Record) -> Any:
        """As it is now: the function may yet change its numbers, or whether it is trained."""
        if isinstance(argument, (tuple, list)):
            items = [each if each is None else self._operand(each, record) for each in argument]
            return items if isinstance(argument, list) else tuple(items)
        if isinstance(argument, slice):
            return slice(*self._operand((argument.start, argument.stop, argument.step), record))
        if not isinstance(argument, Tensor):
            return copy.copy(argument) if hasattr(argument, "__array__") else argument
        if (value := self.value_of(argument)) is not None:
            if value.writes != write_count(argument) or self._was_overwritten(argument):
                record.obstacle = UNRECORDED
            record.inputs.append(value)
            return value
        if not is_ordinary(argument):
            record.obstacle = "a tensor is sparse or of a subclass"
        return argument.clone() if record.obstacle is None else None

    def _was_overwritten(self, tensor: Tensor) -> bool:
        return any(
            not (self.variable.can_read_numbers() and torch.equal(exposed, held))
            for exposed, held in self._exposed
            if internals.share_memory(exposed, tensor)
        )

    def _without_rule(self, record: Record, tensor: Tensor) -> Value:
        record.results = [tensor.clone()]  # the function may yet overwrite it
        value = Value.of(tensor, record)
        self._values[value.edge] = value
        return value
