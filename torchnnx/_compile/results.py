"""Writes the script that gives a replay the results, and the effects, that its trial had."""

import collections
import dataclasses
import enum
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchnnx._base import internals, internals_capture
from torchnnx._compile.errors import Refusal
from torchnnx._compile.inputs import Input
from torchnnx._compile.record.memory import SYMBOLIC, Memory, Value, View
from torchnnx._compile.record.recorder import Recorder
from torchnnx._compile.record.tensors import is_ordinary
from torchnnx._compile.script import DATA, FLAGS, HISTORY, OBJECTS, WRITES, Script, as_tuple
from torchnnx._compile.state import changes
from torchnnx._compile.state.guards import MISSING
from torchnnx._compile.state.objects import is_pythons
from torchnnx._compile.state.walk import State

_CONSTANTS: Any = (
    *(*changes.ATOMS, enum.Enum, type, np.generic, np.dtype, type(...), frozenset),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, types.ModuleType),
)
_CONTAINERS = (collections.OrderedDict, dict, list, types.SimpleNamespace, object)


@dataclasses.dataclass(eq=False)
class Made:
    """A tensor that the function made, and that outlives the call."""

    name: str
    tensor: Tensor
    value: Value


def _instance(kind: Any, base: Any, items: Any, attributes: dict[str, Any]) -> Any:
    made = base.__new__(kind)
    if base is list:
        list.extend(made, items)
    for key, value in items if issubclass(base, dict) else ():
        base.__setitem__(made, key, value)
    for name, value in attributes.items():
        if type(getattr(kind, name, None)) is types.MemberDescriptorType:
            object.__setattr__(made, name, value)
        else:
            vars(made)[name] = value
    return made


def _attributes(value: Any) -> Iterator[tuple[str, Any]]:
    yield from getattr(value, "__dict__", {}).items()
    for base in filter(is_pythons, type(value).__mro__):
        for name, member in vars(base).items():
            if type(member) is types.MemberDescriptorType and hasattr(value, name):
                yield name, getattr(value, name)


class Results:
    def __init__(self, script: Script, state: State, recorder: Recorder) -> None:
        self.script, self._state, self._recorder = script, state, recorder
        self.made: list[Made] = []
        self.copies: list[tuple[Input, Made]] = []  # inputs that are written with a history
        self.tensor_count = 0  # so far, inputs too
        self._names: dict[int, str | None] = {}  # by id, and None while it is being written
        self._alive: list[Any] = []

    def of(self, value: Any) -> str:
        """An expression for the like of `value` in a replay."""
        script = self.script
        self.tensor_count += isinstance(value, Tensor)
        if isinstance(value, SYMBOLIC):
            node = self._recorder.need_sizes().node_of(value)
            return script.output(node) if isinstance(node, torch.fx.Node) else script.constant(node)
        if value is MISSING or isinstance(value, _CONSTANTS):
            return script.constant(value)
        if id(value) in self._state.places:
            return script.held(self._state.places[id(value)])
        if id(value) not in self._names:
            self._names[id(value)] = None
            self._alive.append(value)
            is_tensor = isinstance(value, Tensor)
            name = self._tensor(value) if is_tensor else script.name(OBJECTS, self._object(value))
            self._names[id(value)] = name
        if (known := self._names[id(value)]) is None:
            raise Refusal(f"it makes a {type(value).__name__} that contains itself")
        return known

    def has_made(self, value: Any) -> bool:
        return id(value) in self._names

    def _object(self, value: Any) -> str:
        script, kind = self.script, type(value)
        if isinstance(value, tuple):
            items = as_tuple(map(self.of, changes.items_of(value)))
            if is_pythons(kind):
                return script.call(tuple.__new__, script.constant(kind), items)
            return items if kind is tuple else script.call(kind, items)
        if kind is list:
            return f"[{', '.join(map(self.of, value))}]"
        if kind is dict:
            return f"{{{', '.join(f'{self.of(k)}: {self.of(v)}' for k, v in value.items())}}}"
        if kind is np.ndarray and not (
            value.dtype.hasobject or id(value.base) in self._state.places
        ):
            return f"{script.constant(value.copy())}.copy()"
        if kind is set:
            return script.call(set, as_tuple(map(self.of, value)))
        if kind is slice:
            return script.call(slice, *map(self.of, (value.start, value.stop, value.step)))
        if kind is types.FunctionType:
            held = value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)
            if not any(held):
                return script.constant(value)
        base: Any = next(each for each in kind.__mro__ if not is_pythons(each))
        if kind is collections.defaultdict:
            return script.call(kind, self.of(value.default_factory), self._object(dict(value)))
        if base not in _CONTAINERS:
            raise Refusal(f"it returns or stores a new {kind.__name__}, which a replay cannot make")
        contents = base.items(value) if issubclass(base, dict) else value if base is list else ()
        parts = as_tuple(map(self.of, contents)), self._object(dict(_attributes(value)))
        return script.call(_instance, script.constant(kind), script.constant(base), *parts)

    def _tensor(self, tensor: Tensor) -> str:
        if type(tensor) is not Tensor or not is_ordinary(tensor):
            cause = f"it makes a {type(tensor).__name__} that is not a plain tensor"
            raise Refusal(cause, may_pass=True, is_silent=internals.is_older_batched(tensor))
        name = self._names[id(tensor)] = f"tensor_{len(self.made)}"
        recorder, own = self._recorder, self._recorder.own(tensor)
        self.made.append(Made(name, tensor, recorder.settled(recorder.known_value(own), own)))
        if (tensor.is_leaf or tensor.retains_grad) and tensor.grad is not None:
            self.script.add(OBJECTS, f"{name}.grad = {self.of(tensor.grad)}")
        if attributes := {k: v for k, v in vars(tensor).items() if not changes.is_torchs_note(k)}:
            self.script.add(OBJECTS, f"vars({name}).update({self._object(attributes)})")
        return name

    def change(self, change: changes.Change) -> None:
        script = self.script
        parts = script.held(change.place), self.of(change.key), self.of(change.value)
        is_flag = change.path.endswith(".requires_grad") and type(change.value) is bool
        script.add(FLAGS if is_flag else OBJECTS, script.call(change.write, *parts))

    def write_back(self, inputs: list[Input]) -> None:
        script, by_memory = self.script, {each.value.memory: each for each in inputs}
        counted, uncounted = [], []
        for each in inputs:
            if each.given.grad_fn is not each.node:
                is_written = each.value.memory in self._recorder.written
                if each.given.grad_fn is None or each.given is each.found or not is_written:
                    raise Refusal("it changes the history of a tensor that it did not make")
                self.made.append(Made(f"tensor_{len(self.made)}", each.given, each.value))
                self.copies.append((each, self.made[-1]))
        for memory in self._recorder.written:
            owner = by_memory.get(memory)
            if owner is None or owner.given.grad_fn is owner.node:
                pair = memory.source, script.output(self._recorder.writer.node_of(memory.base))
                if owner is None or internals.write_count(owner.given) != owner.writes:
                    counted.append(pair)
                else:  # as through `.data`
                    uncounted.append((f"{pair[0]}.data", pair[1]))
        if pairs := counted + uncounted:
            script.add(WRITES, script.call(_copy_all, *map(as_tuple, zip(*pairs, strict=True))))

    def write_data(self, saved: set[Memory]) -> None:
        """Names each tensor, as yet without a history. A view shares its base's count of writes."""
        script, writer, taken = self.script, self._recorder.writer, set()
        copied = {made for _, made in self.copies}
        uses = collections.Counter(made.value.memory for made in self.made)
        for made in self.made:
            value, memory = made.value, made.value.memory
            if made in copied or (
                memory.source is None and memory not in saved and uses[memory] == 1
            ):
                data = script.output(writer.node_of(value))
                data += ".detach()" * (data in taken or memory in saved)
                taken.add(data)
            else:
                base = memory.source or script.output(writer.node_of(memory.base))
                data = self.viewed(f"{base}.detach()", value.views())
                data += ".detach()" * (value.view is not None and made.tensor.requires_grad)
            if made.tensor.requires_grad and made.tensor.is_leaf:
                data += ".requires_grad_()"
            script.add(DATA, f"{made.name} = {data}")

    def viewed(self, expression: str, views: list[View]) -> str:
        for view in views:
            options = [f"{key}={self._inline(each)}" for key, each in view.kwargs.items()]
            expression = self.script.call(
                view.op, expression, *map(self._inline, view.args), *options
            )
            expression += "" if view.index is None else f"[{view.index}]"
        return expression

    def write_histories(self) -> None:
        for each, made in self.copies:
            self.script.add(HISTORY, f"{self.script.held(each.place)}.copy_({made.name})")

    def _inline(self, value: Any) -> str:
        return (
            as_tuple(map(self._inline, value))
            if isinstance(value, list | tuple)
            else self.of(value)
        )


def _copy_all(targets: tuple[Tensor, ...], sources: tuple[Tensor, ...]) -> None:
    with torch.no_grad():
        internals_capture.copy_each(targets, sources)
