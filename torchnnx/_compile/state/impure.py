"""The calls of C functions that a replay could not make again."""

import functools
import types
from typing import Any

from torchnnx._compile.authors import TORCH, USER, author_of, home_of
from torchnnx._compile.state.objects import is_pythons

_BY_MODULE = {
    **dict.fromkeys(("io", "_io"), "it reads or writes a file or a stream"),
    **dict.fromkeys(
        ("posix", "nt", "_socket", "select", "_posixsubprocess"), "it calls the system"
    ),
    **dict.fromkeys(("_queue", "_multiprocessing"), "it uses a queue"),
    **dict.fromkeys(("_pickle", "marshal"), "it pickles or unpickles"),
    "_ctypes": "it uses ctypes, whose work cannot be seen",
    "time": "it reads the clock",
}
_BY_NAME = {
    **dict.fromkeys(("print", "input", "breakpoint"), "it writes output"),
    **dict.fromkeys(("now", "utcnow", "today"), "it reads the clock"),
    **dict.fromkeys(("urandom", "getrandom"), "it draws the system's random numbers"),
    **dict.fromkeys(("start_new_thread", "start_joinable_thread"), "it starts a thread"),
    "locked": "it asks about a lock",
    "globals": "it uses globals()",
}
_HARMLESS = {"fspath", "getpid", "getcwd"}


def cause_against(function: Any) -> str | None:
    name, owner, module = function.__name__, function.__self__, function.__module__
    if module is None:  # a method
        kind = owner if isinstance(owner, type) else type(owner)
        if kind.__module__ == "builtins" and kind is not types.ModuleType:
            return None
        native = [each for each in kind.__mro__ if not is_pythons(each)]
        module = home_of(next((each for each in native if name in vars(each)), native[0]))
    return _cause_against(module, name)


@functools.cache
def _cause_against(module: str, name: str) -> str | None:
    if author_of(module) is USER:
        return f"it calls {module}.{name}, whose work cannot be seen"
    if author_of(module) is TORCH or name in _HARMLESS:
        return None
    return _BY_NAME.get(name) or _BY_MODULE.get(module)
