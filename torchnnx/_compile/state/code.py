"""What a function's bytecode can read."""

import dis
import itertools
import weakref
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

_GLOBAL_OPS = {"LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME"}
_ATTRIBUTE_OPS = {
    "LOAD_ATTR",
    "LOAD_METHOD",
    "LOAD_SUPER_ATTR",
    "STORE_ATTR",
    "DELETE_ATTR",
    "IMPORT_FROM",
}
_LOADS: tuple[str, ...]
_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_FAST", "LOAD_ATTR", "LOAD_METHOD")
_LOADS += ("LOAD_SUPER_ATTR", "LOAD_CLASSDEREF", "IMPORT_FROM")
_TESTS = ("POP_JUMP", "UNARY_NOT", "TO_BOOL")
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
    bare: tuple[str, ...]  # whose values it uses otherwise than before a dot
    imports: tuple[str, ...]  # a relative one begins with dots
    reaches_unnamed: bool
    tests_for_int: bool  # by `type`, which a size that varies would fail


_known: "weakref.WeakKeyDictionary[CodeType, Names]" = weakref.WeakKeyDictionary()


def _steps(code: CodeType, after: int = -1) -> list[tuple[str, Any]]:
    found = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    return [(each.opname, each.argval) for each in found if each.offset > after]


def _imports(steps: list[tuple[str, Any]]) -> Iterator[str]:
    for i, (op, name) in enumerate(steps):
        if op == "IMPORT_NAME":
            module = "." * steps[i - 2][1] + name
            yield module
            yield from (module + "." * bool(name) + each for each in steps[i - 1][1] or ())


def only_tests_result(frame: FrameType) -> bool:
    """Whether it asks no more of the value that it is loading than if that is None."""
    first, second = [*_steps(frame.f_code, frame.f_lasti), ("", None)][:2]
    return first[0].startswith(_TESTS) or (first == ("LOAD_CONST", None) and second[0] == "IS_OP")


def names_in(code: CodeType) -> Names:
    if (names := _known.get(code)) is None:
        steps = _steps(code)

        def named_by(ops: set[str]) -> tuple[str, ...]:
            return tuple(dict.fromkeys(name for op, name in steps if op in ops))

        matches = any(op == "MATCH_CLASS" for op, _ in steps)
        reaches_unnamed = matches or not _OPENERS.isdisjoint(code.co_names)
        # As in `self.__dict__["_parameters"]`.
        texts = [each for each in code.co_consts if type(each) is str and each.isidentifier()]
        attributes = (*named_by(_ATTRIBUTE_OPS), *(texts if reaches_unnamed else ()))
        strings = [each for each in code.co_consts if type(each) is str]
        imports = tuple(_imports(steps))
        if not {"import_module", "modules", "__import__"}.isdisjoint(code.co_names):
            imports += tuple(strings)
        pairs = list(itertools.pairwise(steps))
        loads = [(name, after) for (op, name), after in pairs if op.startswith(_LOADS)]
        bare = [name for name, (op, dot) in loads if op not in _ATTRIBUTE_OPS or "__" in dot]
        compares = any(a == ("LOAD_GLOBAL", "int") and b[0] in _COMPARING for a, b in pairs)
        tests_for_int = "type" in named_by(_GLOBAL_OPS) and compares
        names = Names(
            named_by(_GLOBAL_OPS), attributes, tuple(bare), imports, reaches_unnamed, tests_for_int
        )
        _known[code] = names
    return names


def nested_in(code: CodeType) -> list[CodeType]:
    return [each for each in code.co_consts if isinstance(each, CodeType)]
