"""Finds what a trial did to the Python state that it reached, and takes it back."""

import collections
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from torchnnx._base import internals_capture
from torchnnx._compile.state.guards import MISSING

ATOMS = frozenset((int, float, complex, str, bytes, bool, type(None), range))
SEQUENCES = (list, collections.deque)


def items_of(sequence: Any) -> list[Any]:
    """A subclass may redefine its length and its iteration."""
    base: Any = next(each for each in (tuple, *SEQUENCES) if isinstance(sequence, each))
    return [*base.__iter__(sequence)]


def set_item(holder: Any, key: Any, value: Any) -> None:
    if value is MISSING:
        holder.pop(key, None)
    else:
        holder[key] = value


def set_attribute(holder: Any, name: str, value: Any) -> None:
    if value is MISSING:
        delattr(holder, name)
    else:
        setattr(holder, name, value)


def set_contents(holder: Any, _: None, items: Any) -> None:
    """Of a list or a deque, or of a dict from its pairs."""
    holder.clear()
    if isinstance(holder, dict):
        holder.update(dict(items))
    else:
        holder.extend(items)


def get_item(holder: Any, key: Any) -> Any:
    return dict.get(holder, key, MISSING)


def get_attribute(holder: Any, name: str) -> Any:
    try:
        return getattr(holder, name, MISSING)
    except ValueError:  # an empty cell
        return MISSING


def get_class_attribute(holder: type, name: str) -> Any:
    return vars(holder).get(name, MISSING)


def is_same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and type(a) in ATOMS and repr(a) == repr(b))


def is_torchs_note(name: str) -> bool:
    """An attribute in which torch keeps the sizes that it has asked a stand-in for."""
    return name.endswith(("_capsule", "_capsule_len"))


class Change(NamedTuple):
    """`write(holder, key, value)` makes it, where the holder is the value at `place`."""

    place: int
    write: Callable[[Any, Any, Any], None]
    key: Any
    value: Any
    path: str


class Slot(NamedTuple):
    """One attribute or item. The function is `given` a stand-in for some values."""

    place: int
    holder: Any
    key: Any
    read: Callable[[Any, Any], Any]
    write: Callable[[Any, Any, Any], None]
    before: Any
    given: Any
    path: str

    def changes(self) -> Iterator[Change]:
        if not is_same(now := self.read(self.holder, self.key), self.given):
            yield Change(self.place, self.write, self.key, now, self.path)

    def undo(self) -> None:
        if not is_same(self.read(self.holder, self.key), self.before):
            self.write(self.holder, self.key, self.before)


class Keys(NamedTuple):
    """Those of a dict, whose values have slots of their own."""

    place: int
    holder: dict[Any, Any]
    before: dict[Any, Any]
    path: str
    is_namespace: bool

    def _added(self) -> list[Any]:
        added = [key for key in dict.keys(self.holder) if key not in self.before]
        return [key for key in added if not (self.is_namespace and is_torchs_note(key))]

    def _is_reordered(self) -> bool:
        if self.is_namespace:
            return False
        kept = [key for key in self.before if key in self.holder]
        return not all(map(is_same, self.holder, kept))

    def changes(self) -> Iterator[Change]:
        if self._is_reordered():
            yield Change(self.place, set_contents, None, list(self.holder.items()), self.path)
        for key in self._added():
            path = f"{self.path}.{key}" if self.is_namespace else f"{self.path}[{key!r}]"
            yield Change(self.place, set_item, key, self.holder[key], path)

    def undo(self) -> None:
        for key in self._added():
            del self.holder[key]
        if self._is_reordered():
            set_contents(self.holder, None, self.before.items())


class Items(NamedTuple):
    """Those of a list or a deque."""

    place: int
    holder: Any
    before: list[Any]
    given: list[Any]
    path: str

    def changes(self) -> Iterator[Change]:
        if len(items := items_of(self.holder)) != len(self.given):
            yield Change(self.place, set_contents, None, items, self.path)
            return
        for i, (now, given) in enumerate(zip(items, self.given, strict=True)):
            if not is_same(now, given):
                yield Change(self.place, set_item, i, now, f"{self.path}[{i}]")

    def undo(self) -> None:
        now = items_of(self.holder)
        if len(now) != len(self.before) or not all(map(is_same, now, self.before)):
            set_contents(self.holder, None, self.before)


class Whole(NamedTuple):
    """State that is read and restored in one piece. No replay can change it."""

    get: Callable[[], Any]
    set: Callable[[Any], Any]
    before: Any
    path: str
    is_random: bool = False

    def has_changed(self) -> bool:
        return self.get() != self.before

    def undo(self) -> None:
        if self.has_changed():
            self.set(self.before)


def contents_of(value: Any) -> Any:
    """Of a set or a buffer, as a value that can be compared."""
    if isinstance(value, set | frozenset):
        return frozenset(value)
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.strides, value.tobytes()
    return bytes(value)


def whole_of(value: Any, path: str) -> Whole:
    def restore(before: Any) -> None:
        if isinstance(value, np.ndarray):
            value[...] = kept
        elif isinstance(value, set):
            value.clear()
            value.update(before)
        else:
            value[:] = kept

    kept = value.copy() if isinstance(value, np.ndarray | set | frozenset) else value[:]
    return Whole(lambda: contents_of(value), restore, contents_of(value), path)


def script_attributes(module: Any) -> tuple[Any, ...]:
    """The values of a TorchScript module and of its submodules, which Python cannot see."""
    return tuple(value for _, value in _script_pairs(module))


def _script_pairs(module: Any) -> list[tuple[str, Any]]:
    pairs = internals_capture.script_parts(module)["named_attributes_r"]
    return [(name, value) for name, value in pairs if not isinstance(value, torch.ScriptModule)]


def whole_of_script(module: Any, path: str) -> Whole:
    def flat(value: Any) -> Any:
        if isinstance(value, list | tuple | dict):
            return [*map(flat, value.items() if isinstance(value, dict) else value)]
        return id(value) if isinstance(value, torch.Tensor) else repr(value)

    def restore(_: Any) -> None:
        for name, value in pairs:
            *parents, last = name.split(".")
            owner = module
            for parent in parents:
                owner = owner.getattr(parent)
            owner.setattr(last, value)

    pairs = _script_pairs(module)
    return Whole(lambda: flat(_script_pairs(module)), restore, flat(pairs), path)
