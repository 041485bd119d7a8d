"""What a function's bytecode can read."""

import dis
import itertools
import re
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
_COMPARING = {"IS_OP", "COMPARE_OP", "BUILD_TUPLE", "BUILD_LIST"}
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
    tests_for_int: bool  # by `type`, which a size that varies would fail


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
        strings = [each for each in code.co_consts if type(each) is str]
        if "format" in attributes:  # as in "{0.scale}"
            attributes += tuple(re.findall(r"\.(\w+)(?=[^{}]*})", " ".join(strings)))
        imports = named_by({"IMPORT_NAME"})
        if not {"import_module", "modules", "__import__"}.isdisjoint(code.co_names):
            imports += tuple(strings)
        pairs = itertools.pairwise(steps)
        compares = any(a == ("LOAD_GLOBAL", "int") and b[0] in _COMPARING for a, b in pairs)
        tests_for_int = "type" in named_by(_GLOBAL_OPS) and compares
        names = Names(named_by(_GLOBAL_OPS), attributes, imports, reaches_unnamed, tests_for_int)
        _known[code] = names
    return names


def nested_in(code: CodeType) -> list[CodeType]:
    return [each for each in code.co_consts if isinstance(each, CodeType)]
