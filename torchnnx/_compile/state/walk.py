"""Walks the Python state that a function can reach, just before its code runs, and guards it.

Containers are walked whole. Of other objects, only the attributes are walked that some code names
which has run, so a counter that the function never reads may change freely.
"""

import collections
import enum
import functools
import io
import operator
import threading
import types
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchnnx._compile.authors import STANDARD, TORCH, USER, author_of, home_of, module_of
from torchnnx._compile.errors import Refusal
from torchnnx._compile.state import changes, guards
from torchnnx._compile.state.changes import Items, Keys, Slot, Whole
from torchnnx._compile.state.guards import ATTRIBUTE, CONSTANT, IS, ITEM, Access, Row
from torchnnx._compile.state.objects import dict_of, is_pythons, viewed, visit_object

_OUR_TOOLS = "torchnnx._"  # the modules whose classes nobody patches
_MOST_VALUES = 200_000
_VALUES: Any = (*changes.ATOMS, torch.device, torch.Size, slice, np.number, np.bool_, np.dtype)
_ONLY_ITSELF = (io.IOBase, types.CodeType, torch.dtype)


class Opaque:
    """A base for objects of ours that the walk leaves alone."""


class Namespace(NamedTuple):
    """The attributes of an instance, a class or a module."""

    place: int  # of `attributes`
    attributes: dict[str, Any]
    path: str
    walked: set[str]
    owner: tuple[int, type] | None = None  # a class, which must be told of a change
    is_shallow: bool = False  # a library's tables are not the function's state


class State:
    """`meet_tensor(tensor, place, path)` gives a row's check and what the function gets instead."""

    def __init__(
        self,
        meet_tensor: Callable[[Tensor, int, str], tuple[int, Any, Tensor]],
        meet_generator: Callable[[torch.Generator], None],
    ) -> None:
        self.guards, self._meet_tensor = guards.Guards(), meet_tensor
        self.meet_generator = meet_generator
        self.keeps_draws = False  # whether what the trial draws in Python or NumPy is to stand
        self.places: dict[int, int] = {}  # by the id of an object, or of its stand-in
        self.found: dict[int, Any] = {}  # by place
        self.given: dict[int, Any] = {}
        self.parts: list[Slot | Keys | Items] = []
        self.wholes: list[Whole] = []
        self.caches: list[tuple[Any, int, str]] = []  # with their counts of mutable results
        self.functions: dict[types.CodeType, list[types.FunctionType]] = {}
        self._entered: set[types.CodeType] = set()
        self._namespaces: dict[int, Namespace] = {}  # by the id of the owner or of the globals
        self._attributes: set[tuple[int, str]] = set()
        # torch's own code reads only the attributes of objects whose classes it knows.
        self._names: dict[str, set[str]] = {USER: set(), TORCH: set()}
        self._waiting: dict[str, dict[str, list[Namespace]]] = {USER: {}, TORCH: {}}
        self._exposed: set[str] = set()
        self._later: dict[str, list[Callable[[], None]]] = {}  # for when the user's code names it
        self.modules: list[types.ModuleType] = []  # the user's
        self._unexposed: dict[str, list[Any]] = {}  # the SimpleNamespaces that have each name

    def root(self, value: Any, path: str) -> None:
        """Walks an object that the guards hold on to."""
        if id(value) not in self.places:
            self.visit(value, Access(CONSTANT, guards.ROOTS, value, path))

    def pin(self, value: Any) -> None:
        """Its place must hold this very object, and not one like it."""
        path = self.guards.paths[self.places[id(value)]]
        self.visit(value, Access(CONSTANT, guards.ROOTS, value, path))

    def ask(self, question: Callable[[], Any], path: str) -> None:
        self.visit(question(), Access(guards.ASK, guards.ROOTS, question, path))

    def derive(self, owner: Any, function: Callable[[Any], Any], path: str) -> None:
        place = self.places[id(owner)]
        self.visit(function(self.found[place]), Access(guards.CALL, place, function, path))

    def name(self, names: Iterable[str], author: str) -> None:
        """Code that names these attributes is about to run."""
        for readers in (USER, TORCH) if author is USER else (TORCH,):
            new = [name for name in names if name not in self._names[readers]]
            self._names[readers].update(new)
            for name in new:
                for namespace in self._waiting[readers].pop(name, ()):
                    self._read(namespace, name)
                for action in self._later.pop(name, ()) if readers is USER else ():
                    action()

    def when_named(self, name: str, action: Callable[[], None]) -> None:
        """Acts once the user's code names this attribute, which it may have done already."""
        action() if name in self._names[USER] else self._later.setdefault(name, []).append(action)

    def derive_if_named(self, owner: Any, name: str, function: Callable[[Any], Any]) -> None:
        path = f"{self.guards.paths[self.places[id(owner)]]}.{name}"
        self.when_named(name, functools.partial(self.derive, owner, function, path))

    def expose(self, names: Iterable[str]) -> None:
        """What has one of these names may reach C code, which reads all of a `SimpleNamespace`."""
        for name in names:
            self._exposed.add(name)
            for each in self._unexposed.pop(name, ()):
                self.open(each)

    def name_freely(self, names: list[str]) -> None:
        """C code is about to read these attributes, and may do anything with their values."""
        self.expose(names)
        self.name(names, USER)

    def enter(self, code: types.CodeType) -> None:
        """The closures and defaults of this code are about to be read."""
        self._entered.add(code)
        for function in self.functions.get(code, ()):
            self._open_function(function)

    def read_globals(self, names: Iterable[str], scope: dict[str, Any]) -> None:
        namespace = self._module_namespace(scope)
        for name in names:
            self._read(namespace._replace(is_shallow=False, path=""), name)

    def read_attribute(self, owner: Any, name: str) -> None:
        """One whose name the code has computed, or all of them."""
        if name == "__dict__":
            self.open(owner)
        elif id(owner) in self.places:
            self.expose([name])
            bases = owner.__mro__ if isinstance(owner, type) else ()
            scope = vars(owner) if isinstance(owner, types.ModuleType) else owner
            for each in (scope, *bases, *type(owner).__mro__):
                if (namespace := self._namespaces.get(id(each))) is not None:
                    self._read(namespace, name)

    def open(self, owner: Any, through: Iterable[str] = (), depth: int = 2) -> None:
        """Walks all attributes of an object, and of those that it has under the given names."""
        scope = vars(owner) if isinstance(owner, types.ModuleType) else owner
        namespace = self._namespaces.get(id(scope))
        if namespace is not None and not namespace.is_shallow:
            self.expose(list(namespace.attributes))
            for name in list(namespace.attributes):
                self._read(namespace, name)
            for name in through if depth else ():
                self.open(namespace.attributes.get(name), through, depth - 1)

    def attribute(self, place: int, name: str) -> None:
        """One that is not kept in a dict, such as a tensor's `grad`."""
        if (place, name) in self._attributes:
            return
        self._attributes.add((place, name))
        holder, path = self.given[place], self.guards.paths[place]
        path = path if isinstance(holder, types.CellType) else f"{path}.{name}"
        before = changes.get_attribute(self.found[place], name)
        given = self.visit(before, Access(ATTRIBUTE, place, name, path))
        if not changes.is_same(changes.get_attribute(holder, name), given):
            setattr(holder, name, given)
        before = before if holder is self.found[place] else given
        access = changes.get_attribute, changes.set_attribute
        self.parts.append(Slot(place, holder, name, *access, before, given, path))

    def visit(self, value: Any, access: Access) -> Any:
        """Guards a value, and returns what the function is to get in its place."""
        kind = type(value)
        if kind in changes.ATOMS:
            self.row(access, guards.EQUALS, value)
        elif (place := self.places.get(id(value))) is not None:
            self.row(access, guards.SAME, place)
            value = self.given[place]
        elif issubclass(kind, Tensor):
            return self._visit_tensor(value, access)
        elif value is guards.MISSING or issubclass(kind, (Opaque, *_ONLY_ITSELF)):
            self.row(access, IS, value)
        elif issubclass(kind, enum.Enum):
            self.visit_attributes(value, self.note(value, access, IS, value))
        elif issubclass(kind, _VALUES):
            place = self.row(access, guards.EQUALS, value)
            if is_pythons(kind):
                self.found[place] = self.given[place] = value
                self.visit_attributes(value, place)
        elif issubclass(kind, tuple):
            return self._visit_tuple(value, access)
        elif issubclass(kind, dict):
            self._visit_dict(value, access)
        elif issubclass(kind, changes.SEQUENCES):
            self._visit_sequence(value, access)
        elif issubclass(kind, type):
            self._visit_class(value, access)
        elif issubclass(kind, types.ModuleType):
            self.note(value, access, IS, value)
            self.modules += [value] * (not self._module_namespace(vars(value)).is_shallow)
        elif kind is types.FunctionType:
            self._visit_function(value, access)
        else:
            visit_object(self, value, access)
        if issubclass(kind, types.SimpleNamespace):
            name = access.path.rpartition(".")[2]
            self._unexposed.setdefault(name, []).append(value)
            self.expose([name] if name in self._exposed or not name.isidentifier() else ())
        return value

    def row(self, access: Access, check: int, expected: Any) -> int:
        if len(self.guards.rows) > _MOST_VALUES:
            raise Refusal(f"it can reach over {_MOST_VALUES:,} Python values, as in {access.path}")
        return self.guards.add(Row(*access[:3], check, expected), access.path)

    def note(self, value: Any, access: Access, check: int, expected: Any) -> int:
        place = self.places[id(value)] = self.row(access, check, expected)
        self.found[place] = self.given[place] = value
        return place

    def _visit_tensor(self, tensor: Tensor, access: Access) -> Tensor:
        check, expected, given = self._meet_tensor(tensor, len(self.guards.rows), access.path)
        place = self.places[id(given)] = self.note(tensor, access, check, expected)
        self.given[place] = given
        vars(given).update(vars(tensor))
        self.visit_attributes(given, place)
        return given

    def _visit_tuple(self, value: tuple[Any, ...], access: Access) -> tuple[Any, ...]:
        if type(value) is tuple and changes.ATOMS.issuperset(map(type, value)):
            self.row(access, guards.EQUALS, value)
            return value
        items = changes.items_of(value)
        place = self.row(access, guards.LENGTH, (type(value), len(items)))
        if type(value) is not tuple:
            self.root(type(value), type(value).__name__)
        given = self._visit_items(items, place, access.path)
        if all(map(operator.is_, items, given)):
            return value
        return tuple.__new__(type(value), given) if is_pythons(type(value)) else type(value)(given)

    def _visit_items(self, items: Iterable[Any], place: int, path: str) -> list[Any]:
        accesses = ((each, (place, i, f"{path}[{i}]")) for i, each in enumerate(items))
        return [self.visit(each, Access(guards.INDEX, *rest)) for each, rest in accesses]

    def _visit_sequence(self, value: Any, access: Access) -> None:
        before = changes.items_of(value)
        place = source = self.note(value, access, guards.LENGTH, (type(value), len(before)))
        if isinstance(value, collections.deque):
            source = self.row(
                Access(guards.CALL, place, changes.items_of, access.path), guards.ANY, None
            )
        given = self._visit_items(before, source, access.path)
        if not all(map(operator.is_, before, given)):
            changes.set_contents(value, None, given)
        self.parts.append(Items(place, value, before, given, access.path))
        self.visit_attributes(value, place)

    def _visit_dict(self, value: dict[Any, Any], access: Access) -> None:
        base = collections.OrderedDict if isinstance(value, collections.OrderedDict) else dict
        before = dict(base.items(value))
        place = self.note(value, access, guards.KEYS, (type(value), tuple(before)))
        self.parts.append(Keys(place, value, before, access.path, False))
        is_modules = access.path.endswith(("._modules", "._parameters", "._buffers"))
        for key in before:
            is_plain = type(key) in changes.ATOMS
            as_key = Access(CONSTANT, guards.ROOTS, key, f"a key of {access.path}")
            if not is_plain and self.visit(key, as_key) is not key:
                raise Refusal(f"{as_key.path} is a tensor that differs between calls")
            path = f"{access.path}[{key!r}]" if is_plain else f"{access.path}[...]"
            path = f"{access.path.rpartition('.')[0]}.{key}" if is_modules else path
            self._item(value, place, key, path)
        if isinstance(value, collections.defaultdict):
            self.attribute(place, "default_factory")
        if type(value) is not base:
            self.visit_attributes(value, place)

    def _item(self, holder: dict[Any, Any], place: int, key: Any, path: str) -> None:
        before = changes.get_item(holder, key)
        given = self.visit(before, Access(ITEM, place, key, path))
        if given is not before:
            dict.__setitem__(holder, key, given)
        access = changes.get_item, changes.set_item
        self.parts.append(Slot(place, holder, key, *access, before, given, path))

    def _visit_function(self, function: types.FunctionType, access: Access) -> None:
        author = author_of(module_of(function.__code__, function.__globals__))
        if author is not USER and function.__code__.co_freevars in ((), ("__class__",)):
            self.note(function, access, IS, function)
            return
        place, code = (
            self.note(function, access, guards.TYPE, types.FunctionType),
            function.__code__,
        )
        self.row(Access(ATTRIBUTE, place, "__code__", access.path), IS, code)
        self.functions.setdefault(code, []).append(function)
        self.visit_attributes(function, place)
        for name in ("__name__", "__qualname__"):
            self.derive_if_named(function, name, operator.attrgetter(name))
        if code in self._entered:
            self._open_function(function)

    def _open_function(self, function: types.FunctionType) -> None:
        place, name = self.places[id(function)], function.__name__
        if (place, "__globals__") in self._attributes:
            return
        self._attributes.add((place, "__globals__"))
        self.row(Access(ATTRIBUTE, place, "__globals__", name), IS, function.__globals__)
        self.attribute(place, "__defaults__")
        self.attribute(place, "__kwdefaults__")
        if cells := function.__closure__:
            place = self.row(Access(ATTRIBUTE, place, "__closure__", name), guards.ANY, None)
            for i, variable in enumerate(function.__code__.co_freevars):
                self.visit(cells[i], Access(guards.INDEX, place, i, variable))

    def _visit_class(self, kind: type, access: Access) -> None:
        place = self.note(kind, access, IS, kind)
        is_fixed = author_of(home_of(kind)) is STANDARD or home_of(kind).startswith(_OUR_TOOLS)
        if is_fixed or not (is_pythons(kind) or author_of(home_of(kind)) is USER):
            return
        attributes, path = viewed(vars(kind)), kind.__name__
        constant = Access(CONSTANT, guards.ROOTS, attributes, path)
        namespace = Namespace(
            self.row(constant, guards.LENGTH, (dict, len(attributes))),
            attributes,
            path,
            {"__dict__", "__doc__", "__weakref__", "__annotations__", "__dataclass_fields__"},
            (place, kind),
        )
        self._add_namespace(kind, namespace, self._readers_of(kind))
        is_users = author_of(home_of(kind)) is USER
        for name, value in list(attributes.items()):  # Python calls these without naming them
            is_special = name.startswith("__") and type(value) is types.FunctionType
            if is_special and (is_users or name == "__call__"):
                self._read(namespace, name)
        for base in kind.__bases__:
            self.root(base, base.__name__)

    def visit_attributes(self, value: Any, place: int) -> None:
        kind, path = type(value), self.guards.paths[place]
        if is_pythons(kind):
            self.root(kind, kind.__name__)
            for base in kind.__mro__:
                for name, member in vars(base).items() if "__slots__" in vars(base) else ():
                    if type(member) is types.MemberDescriptorType:
                        self.attribute(place, name)
        is_local = isinstance(value, threading.local)
        attributes = value.__dict__ if is_local else dict_of(value)
        if attributes is not None:
            access = Access(ATTRIBUTE if is_local else guards.NAMESPACE, place, "__dict__", path)
            place = self.note(attributes, access, guards.KEYS, (dict, tuple(attributes)))
            self.parts.append(Keys(place, attributes, dict(attributes), path, True))
            namespace = Namespace(place, attributes, path, set())
            self._add_namespace(value, namespace, self._readers_of(kind))

    def _readers_of(self, kind: type) -> str:
        bases = [each for each in kind.__mro__[:-1] if home_of(each) not in ("abc", "typing")]
        return USER if all(author_of(home_of(each)) is USER for each in bases) else TORCH

    def _module_namespace(self, scope: dict[str, Any]) -> Namespace:
        if id(scope) not in self._namespaces:
            name = scope.get("__name__", "")
            place = self.row(Access(CONSTANT, guards.ROOTS, scope, name), guards.ANY, None)
            self.found[place] = self.given[place] = scope
            is_shallow = author_of(name) is not USER
            namespace = Namespace(place, scope, name, {"__builtins__"}, None, is_shallow)
            self._add_namespace(scope, namespace, TORCH if name == "torch.nn.functional" else USER)
        return self._namespaces[id(scope)]

    def _add_namespace(self, owner: Any, namespace: Namespace, readers: str) -> None:
        self._namespaces[id(owner)] = namespace
        names, waiting = self._names[readers], self._waiting[readers]
        for name in list(namespace.attributes):
            if name in names:
                self._read(namespace, name)
            else:
                waiting.setdefault(name, []).append(namespace)

    def _read(self, namespace: Namespace, name: str) -> None:
        if name in namespace.walked:
            return
        namespace.walked.add(name)
        value = namespace.attributes.get(name, guards.MISSING)
        path = f"{namespace.path}.{name}" if namespace.path else name
        if namespace.is_shallow and isinstance(value, dict | list | set) and name != "argv":
            self.row(Access(ITEM, namespace.place, name, path), IS, value)
        elif namespace.owner is None:
            self._item(namespace.attributes, namespace.place, name, path)
        else:
            given = self.visit(value, Access(ITEM, namespace.place, name, path))
            if given is not value:
                setattr(namespace.owner[1], name, given)
            access = changes.get_class_attribute, changes.set_attribute
            self.parts.append(Slot(*namespace.owner, name, *access, value, given, path))
