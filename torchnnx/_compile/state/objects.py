"""The walk through objects that are no containers, many of which keep their state in C."""

import array
import contextvars
import functools
import gc
import inspect
import logging
import operator
import types
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from torchnnx._base import internals_capture
from torchnnx._base.internals_capture import address_of
from torchnnx._compile.authors import STANDARD, USER, author_of, home_of
from torchnnx._compile.errors import Refusal
from torchnnx._compile.state import changes, generators
from torchnnx._compile.state.guards import (
    ANY,
    ATTRIBUTE,
    CALL,
    EQUALS,
    IS,
    KEYS,
    ROOTS,
    TYPE,
    Access,
)

if TYPE_CHECKING:
    from torchnnx._compile.state.walk import State

_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_FIELDS = (types.GetSetDescriptorType, types.MemberDescriptorType)
_LEAST_ADDRESS = 1 << 20
_CACHE = type(functools.cache(abs))


def is_pythons(kind: type) -> bool:
    """Whether a `class` statement made it."""
    is_heap_type = kind.__flags__ & _HEAP_TYPE and not kind.__flags__ & _IMMUTABLE_TYPE
    return bool(is_heap_type) and type(kind).__name__ != "pybind11_type"


def dict_of(value: Any) -> dict[str, Any] | None:
    try:
        found = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return None
    return found if type(found) is dict else None


def viewed(view: Any) -> Any:
    """The dict behind a view of it."""
    return gc.get_referents(view)[0]


def entries_of(cache: Any) -> list[Any]:
    """The results of an `lru_cache`, and perhaps its keys. Only the collector can look inside."""
    held = [each for each in gc.get_referents(cache) if each is not vars(cache)]
    if cache.cache_info().maxsize is None:
        held = [value for each in held if type(each) is dict for value in each.values()]
    else:  # its entries are listed one by one, beside its own dict of them
        held = [each for each in held if not (type(each) is dict and _has_entries(each))]
    return [part for each in held for part in (each if type(each) is tuple else (each,))]


def still_holds(cache: Any, entries: list[Any]) -> bool:
    return set(map(id, entries_of(cache))).issuperset(map(id, entries))


def cached_objects(cache: Any) -> list[Any]:
    """Those that can change."""
    held = entries_of(cache)
    fixed: Any = (
        *changes.ATOMS,
        type,
        types.FunctionType,
        types.BuiltinFunctionType,
        logging.Logger,
    )
    return [each for each in held if type(each) is not object and not isinstance(each, fixed)]


def _has_entries(table: dict[Any, Any]) -> bool:
    return all(type(each).__name__ == "_lru_list_elem" for each in table.values())


def _cell(state: "State", value: Any, access: Access) -> None:
    state.attribute(state.note(value, access, TYPE, type(value)), "cell_contents")


def _torch_generator(state: "State", value: Any, access: Access) -> None:
    state.meet_generator(value)
    place = state.note(value, access, TYPE, type(value))
    state.row(Access(CALL, place, address_of, access.path), EQUALS, address_of(value))


def _seed_sequence(state: "State", value: Any, access: Access) -> None:
    _instance(state, value, access)
    state.when_named("spawn", generators.refuse_spawning)


def _buffer(state: "State", value: Any, access: Access) -> None:
    place = state.note(value, access, TYPE, type(value))
    state.wholes.append(whole := changes.whole_of(value, access.path))
    state.row(Access(CALL, place, changes.contents_of, access.path), EQUALS, whole.before)
    for member in value if isinstance(value, set | frozenset) else ():
        if type(member) not in changes.ATOMS:
            state.root(member, f"a member of {access.path}")
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        state.derive(value, np.ndarray.tolist, access.path)


def _check_script(function: Any, path: str) -> None:
    if function.inlined_graph.findNode("prim::tolist") is not None:  # which is no op
        raise Refusal(f"{path} calls tolist() in TorchScript")


def _script_function(state: "State", value: Any, access: Access) -> None:
    _check_script(value, access.path)
    state.note(value, access, IS, value)


def _script(state: "State", value: Any, access: Access) -> None:
    for method in internals_capture.script_methods(value):
        _check_script(method, access.path)
    state.note(value, access, TYPE, type(value))
    state.derive(value, changes.script_attributes, access.path)
    state.wholes.append(changes.whole_of_script(value, access.path))


def _builtin(state: "State", value: Any, access: Access) -> None:
    if value.__self__ is None or isinstance(value.__self__, types.ModuleType | type):
        state.row(access, EQUALS, value)
    else:
        _with_parts("__name__", "__self__")(state, value, access)


def _with_parts(*names: str) -> Any:
    """A look-up makes such an object afresh, so two places need not hold the same one."""

    def visit(state: "State", value: Any, access: Access) -> None:
        place = state.row(access, ANY, None)
        state.row(Access(CALL, place, type, access.path), IS, type(value))
        for name in names:
            path = "self" if name == "__self__" and access.source == ROOTS else access.path
            state.visit(getattr(value, name), Access(ATTRIBUTE, place, name, path))

    return visit


def _holding(get: Any) -> Any:
    def visit(state: "State", value: Any, access: Access) -> None:
        state.note(value, access, TYPE, type(value))
        state.derive(value, get, access.path)

    return visit


def _getter(state: "State", value: Any, access: Access) -> None:
    state.note(value, access, IS, value)
    names = [each for each in value.__reduce__()[1] if isinstance(each, str)]
    state.name_freely(".".join(names).split("."))


def _cache(state: "State", value: Any, access: Access) -> None:
    state.note(value, access, IS, value)
    state.root(value.__wrapped__, access.path)
    held = cached_objects(value)
    state.caches.append((value, len(held), f"the cache of {access.path}"))
    for each in held:
        is_tensor = isinstance(each, torch.Tensor)  # which the capture should not outlive
        state.root(weakref.ref(each) if is_tensor else each, f"what {access.path} has cached")


def _logger(state: "State", value: Any, access: Access) -> None:
    state.note(value, access, IS, value)
    state.derive_if_named(value, "level", operator.attrgetter("level"))
    state.derive_if_named(value, "getEffectiveLevel", logging.Logger.getEffectiveLevel)


def _traced(state: "State", value: Any, access: Access) -> None:
    raise Refusal("torch.fx traces it", is_silent=True)


def _bytes_of(value: Any) -> bytes | None:
    try:
        return memoryview(value).tobytes()
    except TypeError:
        return None


def _is_foreign_code(value: Any, native: type) -> bool:
    """Whether it is compiled code whose calls Python does not report, as that of Cython is."""
    if native is object or not callable(value):
        return False
    if native.__module__ == "_ctypes":
        return True
    modules = [getattr(each, "__module__", None) for each in (value, native)]
    author = author_of(next((each for each in modules if type(each) is str), "builtins"))
    return author is USER and type(getattr(value, "__wrapped__", None)) is not types.FunctionType


def _instance(state: "State", value: Any, access: Access) -> None:
    kind = type(value)
    native = next(each for each in kind.__mro__ if not is_pythons(each))
    if hasattr(native, "__next__") and not access.path.endswith(".gen"):  # a context manager's
        raise Refusal(f"it can advance {access.path}, an iterator")
    if _is_foreign_code(value, native):
        raise Refusal(f"it can call {access.path}, whose work cannot be seen")
    if native is not object and not callable(value) and author_of(home_of(native)) is USER:
        raise Refusal(f"it reads {access.path}, a {kind.__name__} whose state is hidden")
    if kind is not object and native in (object, types.SimpleNamespace):
        place = state.note(value, access, TYPE, kind)
    else:
        by_value = dict_of(value) is None and kind.__hash__ not in (None, object.__hash__)
        place = state.note(value, access, EQUALS if by_value else IS, value)
    if native is not object and (contents := _bytes_of(value)) is not None:  # as of `ctypes`
        state.row(Access(CALL, place, _bytes_of, access.path), EQUALS, contents)
    state.visit_attributes(value, place)
    for base in native.__mro__ if author_of(home_of(native)) is STANDARD else ():
        for name, member in vars(base).items():
            if isinstance(member, _FIELDS) and not name.startswith("_"):
                state.derive_if_named(value, name, functools.partial(_field, name))


def _field(name: str, owner: Any) -> Any:
    """One that C keeps. Only a plain value is sure to be the same when it is read again."""
    found = changes.get_attribute(owner, name)
    return found if type(found) in (*changes.ATOMS, tuple) else None


def _integers(value: Any) -> Iterator[int]:
    if type(value) in (tuple, frozenset):
        for each in value:
            yield from _integers(each)
    elif type(value) is int:
        yield value


def guard_addresses(state: "State", places: set[int]) -> None:
    """The `id` of an object matters where the state holds it, or that of another."""
    rows = [row for row in state.guards.rows if row.check in (EQUALS, KEYS)] if places else []
    known = {n for row in rows for n in _integers(row.expected) if n > _LEAST_ADDRESS}
    for place in sorted(places) if known else ():
        path = f"the id of {state.guards.paths[place]}"
        state.derive(state.found[place], lambda x: id(x) if id(x) in known else None, path)


_VIEWS: list[type] = [types.MappingProxyType, *map(type, ({}.keys(), {}.values(), {}.items()))]
_BY_KIND: dict[type, Any] = {
    types.CellType: _cell,
    torch.Generator: _torch_generator,
    torch.ScriptModule: _script,
    torch.jit.ScriptFunction: _script_function,
    torch.fx.Proxy: _traced,
    logging.Logger: _logger,
    _CACHE: _cache,
    types.MethodType: _with_parts("__func__", "__self__"),
    functools.partial: _with_parts("func", "args", "keywords"),
    property: _with_parts("fget", "fset"),
    torch.ScriptMethod: _with_parts("name", "owner"),
    weakref.ref: _holding(weakref.ref.__call__),
    contextvars.ContextVar: _holding(operator.methodcaller("get", None)),
    **dict.fromkeys(_VIEWS, _holding(viewed)),
    **dict.fromkeys((staticmethod, classmethod), _with_parts("__func__")),
    **dict.fromkeys(generators.KINDS, generators.visit),
    np.random.SeedSequence: _seed_sequence,
    **dict.fromkeys((np.ndarray, set, frozenset, bytearray, array.array), _buffer),
    **dict.fromkeys((types.BuiltinFunctionType, types.MethodWrapperType), _builtin),
    **dict.fromkeys((operator.attrgetter, operator.methodcaller), _getter),
    object: _instance,
}


def visit_object(state: "State", value: Any, access: Access) -> None:
    next(_BY_KIND[each] for each in type(value).__mro__ if each in _BY_KIND)(state, value, access)
    if inspect.isroutine(value):
        generators.note_routine(state, value)
