"""Notes the ops of one call of a function, which itself runs as it always does.

A tensor is known by its edge in autograd's graph. So whatever passes unseen, such as an
autograd.Function, TorchScript or a write through an alias, shows as an edge that has no record.
"""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode, resolve_name

import torchnnx
from torchnnx._base.activation_table import PUBLIC_ROWS
from torchnnx._base.internals import hooks_saved_tensors, transform_level, write_count
from torchnnx._core.pruning import Edge
from torchnnx._core.redirection import OBSERVING, Declined, Redirection, Table
from torchnnx._routing.table import ACCELERATED, CORRECTED
from torchnnx.diff import graph
from torchnnx.diff.jet import is_ordinary
from torchnnx.diff.rules import IN_PLACE, RULES
from torchnnx.diff.variable import Function

# After these, a value or a gradient may change without a trace.
_UNTRACEABLE = {Tensor.data.__get__, Tensor.data.__set__, Tensor.register_hook}  # type: ignore[attr-defined]
_DROPOUTS = (functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d)
_ALIAS_NODES = ("AsStridedBackward0", "torch::autograd::CopySlices")
_LAYERS = {
    function: route
    for function, route in ACCELERATED["auto"].routes.items()
    if function is functional.linear or function.__name__ in PUBLIC_ROWS
}
ALIASED = "an in-place change to shared memory"


@dataclasses.dataclass(slots=True, eq=False)
class Record:
    """One call, with a `Value` for each argument that depends on the input."""

    function: Any = None
    called: Any = None  # the function of stock's or the public name that the call stands for
    args: Sequence[Any] = ()
    kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)
    results: Sequence[Tensor] = ()
    as_made: Sequence[Tensor] = ()  # aliases of them, which `unsqueeze_` or `t_` cannot reshape
    inputs: list["Value"] = dataclasses.field(default_factory=list)
    constants: list[tuple[Tensor, int]] = dataclasses.field(default_factory=list)  # and the writes
    obstacle: str | None = None  # why no rule can take it

    def name(self) -> str:
        function = self.called or self.function
        if isinstance(function, str):
            return function
        name = resolve_name(function) or f"{function.__module__}.{function.__name__}"
        return name.removesuffix(".__get__").removesuffix(".default")

    def is_ours(self) -> bool:
        return getattr(self.function, "namespace", None) == "torchnnx"


@dataclasses.dataclass(slots=True, eq=False)
class Value:
    """A tensor that depends on the input, and its count of writes when it was made."""

    record: Record
    index: int  # among the record's results
    edge: Edge
    writes: int


def tensors_in(values: Any) -> Iterator[Tensor]:
    if isinstance(values, Tensor):
        yield values
    elif isinstance(values, (tuple, list)):
        for value in values:
            yield from tensors_in(value)


def _public_caller() -> str | None:
    """The function of ours through which the user's code reached an op."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        module, name = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        # The search ends at `Tape.run`, or at the user's code.
        if name == "run" or module.partition(".")[0] not in ("torch", "torchnnx"):
            break
        if module.startswith("torchnnx") and name in torchnnx.__all__:
            return f"torchnnx.{name}"
    return None


def _dropout(function: Any, args: Sequence[Any], kwargs: Any, _: str = "auto") -> Any:
    """As a product with its mask, which is then on the tape."""
    if not (len(args) == 1 and kwargs.get("training") and kwargs.get("p")):
        return Declined("it draws no mask")
    (x,), multiply = args, Tensor.mul_ if kwargs.get("inplace") else Tensor.mul
    return lambda: multiply(x, function(torch.ones_like(x), **kwargs))


class Tape(TorchFunctionMode):
    def __init__(self, point: Tensor) -> None:
        super().__init__()
        self._point, self._level, self._called = point, transform_level(), None
        self._has_layers = False
        self.input = Value(Record(), 0, (point.grad_fn, 0), write_count(point))
        self.untraceable: str | None = None  # the first such op, after which only autograd is right
        self._values = {self.input.edge: self.input}
        self._is_dependent: dict[Any, bool] = {point.grad_fn: True, None: False}  # by node
        self._unusual: dict[Any, str] = {}  # the ops whose results no jet can stand for, by node

    def run(self, f: Function) -> Any:
        # The rules know stock's spellings and run our kernels, so `accelerate` has nothing to add.
        routes = {stock: functools.partial(self._route, stock) for stock in CORRECTED.routes}
        routes |= {stock: functools.partial(_dropout, stock) for stock in _DROPOUTS}
        with self, Redirection(Table(routes, OBSERVING)):
            return f(self._point)

    def _route(self, function: Any, args: Sequence[Any], kwargs: Any, _: str = "auto") -> Any:
        ready = CORRECTED.routes[function](args, kwargs)
        return ready if isinstance(ready, Declined) else lambda: self._in_name_of(function, ready)

    def _in_name_of(self, function: Any, ready: Any) -> Any:
        self._called = function
        try:
            return ready()
        finally:
            self._called = None

    def value_of(self, tensor: Tensor) -> Value | None:
        """None for a constant, and for a tensor that no jet can stand for."""
        edge = (tensor.grad_fn, tensor.output_nr)
        if edge[0] is None or edge in self._values:
            return self._values.get(edge)
        if not is_ordinary(tensor) or not self._leads_to_input(edge[0]):
            return None
        return self._without_rule(Record(obstacle="no rule sees it"), tensor)

    def frontier(self, value: Value) -> tuple[list[Value], list[str]]:
        """The nearest values that this one was made from, and the names of the ops in between."""
        found, names, pending, seen = dict[Value, None](), set(), [value.edge[0]], set()
        while pending:
            node = pending.pop()
            if node in self._unusual:
                names.add(self._unusual[node])
            elif value.record.function is None and graph.is_foreign_function(node):
                names.add(node.name().removesuffix("Backward"))
            elif value.record.function is None and node.name() in _ALIAS_NODES:
                names.add(ALIASED)
            for edge in node.next_functions:
                if edge in self._values:
                    found[self._values[edge]] = None
                elif edge[0] not in seen and self._leads_to_input(edge[0]):
                    seen.add(edge[0])
                    pending.append(edge[0])
        if value.record.function is not None:
            names.add(value.record.name())
        return [*found], sorted(names) or ["an op in TorchScript or in a torch.func transform"]

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in _UNTRACEABLE:
            self._lose_track(function, args)
        if not torch.is_grad_enabled() or transform_level() != self._level:
            return function(*args, **kwargs)
        record = Record(function, self._called)
        operands = [self._operand(arg, record) for arg in args]
        options = {name: self._operand(value, record) for name, value in kwargs.items()}
        if not record.inputs and record.obstacle is None:
            return function(*args, **kwargs)
        if function in IN_PLACE and operands and isinstance(operands[0], Tensor):
            operands[0] = record.constants.pop(0)[0].clone()
        result = self._result(function, args, kwargs)
        record.args, record.kwargs = operands, options
        record.results = [*tensors_in(args[0] if function is Tensor.__setitem__ else result)]
        record.as_made = [each.detach() for each in record.results if record.function in RULES]
        self._note(record)
        return result

    def _result(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Dense layers take our kernels, or else the value alone would cost a third of a step."""
        self._has_layers |= function is functional.linear
        # A checkpoint recomputes outside this mode, and must save the same tensors then.
        if self._has_layers and function in _LAYERS and not hooks_saved_tensors():
            ready = _LAYERS[function](args, kwargs)
            if not isinstance(ready, Declined):
                return ready()
        return function(*args, **kwargs)

    def _operand(self, argument: Any, record: Record) -> Any:
        """Lists and NumPy's arrays are copied, since the function may yet change them."""
        if isinstance(argument, (tuple, list)):
            items = [self._operand(each, record) for each in argument]
            return items if isinstance(argument, list) else tuple(items)
        if isinstance(argument, slice):
            return slice(*self._operand((argument.start, argument.stop, argument.step), record))
        if not isinstance(argument, Tensor):
            return copy.copy(argument) if hasattr(argument, "__array__") else argument
        if (value := self.value_of(argument)) is not None:
            if value.writes != write_count(argument):
                record.called, record.obstacle = ALIASED, "autograd did not record it"
            record.inputs.append(value)
            return value
        if not is_ordinary(argument):
            record.obstacle = "a tensor is complex, sparse or of a subclass"
        record.constants.append((argument, write_count(argument)))
        return argument

    def _note(self, record: Record) -> None:
        if record.function not in RULES:
            record.obstacle = "it has none"
        if record.called is None and record.is_ours():
            record.called = _public_caller()
        for index, tensor in enumerate(record.results):
            edge = (tensor.grad_fn, tensor.output_nr)
            if edge in self._values or not self._leads_to_input(edge[0]):
                continue
            if not is_ordinary(tensor):
                self._unusual[edge[0]] = record.name()
            elif record.obstacle is None:
                self._values[edge] = Value(record, index, edge, write_count(tensor))
            else:
                alone = Record(record.function, record.called, obstacle=record.obstacle)
                self._without_rule(alone, tensor)

    def _without_rule(self, record: Record, tensor: Tensor) -> Value:
        record.results = [tensor.clone()]  # the function may yet overwrite it
        value = Value(record, 0, (tensor.grad_fn, tensor.output_nr), write_count(tensor))
        self._values[value.edge] = value
        return value

    def _leads_to_input(self, root: Any) -> bool:
        known, pending = self._is_dependent, [root]
        while pending:
            if (node := pending[-1]) not in known:
                upstream = [each for each, _ in node.next_functions]
                is_dependent = any(map(known.get, upstream))
                if not is_dependent and (new := [each for each in upstream if each not in known]):
                    pending += new
                    continue
                known[node] = is_dependent
            pending.pop()
        return known[root]

    def _lose_track(self, function: Any, args: Sequence[Any]) -> None:
        # FlopCounterMode's hooks cannot change a gradient.
        if getattr(args[-1], "__qualname__", "").startswith("register_multi_grad_hook."):
            return
        if self.untraceable is None and self._leads_to_input(args[0].grad_fn):
            self.untraceable = Record(function).name()
        elif function is not Tensor.register_hook:
            # A write to a constant's `.data` is not counted, so its earlier uses assume one.
            for record in {value.record for value in self._values.values()}:
                record.constants = [(t, -1 if t is args[0] else n) for t, n in record.constants]
