"""What a function's bytecode can read."""

import dis
import weakref
from types import CodeType
from typing import NamedTuple

_GLOBAL_OPS = {"LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME"}
_ATTRIBUTE_OPS = {
    "LOAD_ATTR",
    "LOAD_METHOD",
    "LOAD_SUPER_ATTR",
    "STORE_ATTR",
    "DELETE_ATTR",
    "IMPORT_FROM",
}
# With one of these, code can reach attributes that it does not name.
_OPENERS = {
    "vars",
    "dir",
    "attrgetter",
    "methodcaller",
    "__dict__",
    "__getattribute__",
    "__setattr__",
    "__reduce_ex__",
    "__getstate__",
}


class Names(NamedTuple):
    globals: tuple[str, ...]
    attributes: tuple[str, ...]
    imports: tuple[str, ...]
    reaches_unnamed: bool


_known: "weakref.WeakKeyDictionary[CodeType, Names]" = weakref.WeakKeyDictionary()


def names_in(code: CodeType) -> Names:
    if (names := _known.get(code)) is None:
        steps = [(each.opname, each.argval) for each in dis.get_instructions(code)]

        def named_by(ops: set[str]) -> tuple[str, ...]:
            return tuple(dict.fromkeys(name for op, name in steps if op in ops))

        matches = any(op == "MATCH_CLASS" for op, _ in steps)
        reaches_unnamed = matches or not _OPENERS.isdisjoint(code.co_names)
        # As in `self.__dict__["_parameters"]`.
        texts = [each for each in code.co_consts if type(each) is str and each.isidentifier()]
        attributes = (*named_by(_ATTRIBUTE_OPS), *(texts if reaches_unnamed else ()))
        names = Names(named_by(_GLOBAL_OPS), attributes, named_by({"IMPORT_NAME"}), reaches_unnamed)
        _known[code] = names
    return names


def nested_in(code: CodeType) -> list[CodeType]:
    return [each for each in code.co_consts if isinstance(each, CodeType)]
