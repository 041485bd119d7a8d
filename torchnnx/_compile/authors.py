"""Whose code a module or a frame is, and which of the user's lines is running."""

import functools
import os
import sys
import sysconfig
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import torch

USER, TORCH, STANDARD = "user", "torch", "standard"

_TORCH = frozenset(("torch", "torchnnx", "functorch", "sympy", "mpmath"))
_STANDARD = sys.stdlib_module_names | {"numpy", "typing_extensions"}
_INSTALLED = (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))
_OURS, _TORCHS = (
    f"{each}{os.sep}" for each in (Path(__file__).parents[1], Path(torch.__file__).parent)
)
_STANDARD_FILES = (sysconfig.get_path("stdlib"), "<frozen", *_INSTALLED)


@functools.cache
def author_of(module: str | None) -> str:
    """Whose code a module is. That of any library but these few counts as the user's."""
    package = (module or "").partition(".")[0]
    if package in _TORCH:
        return TORCH
    # A user's own module may be named like a standard one.
    file = getattr(sys.modules.get(package), "__file__", None) or _STANDARD_FILES[0]
    return STANDARD if package in _STANDARD and file.startswith(_STANDARD_FILES) else USER


def home_of(kind: type) -> str:
    """A class's module. Some keep their instances' `__module__` there, as Cython's functions do."""
    return kind.__module__ if type(kind.__module__) is str else ""


def module_of(code: CodeType, scope: dict[str, Any]) -> str:
    """Our wrappers of methods have the method's globals, and our copies of torch's have no name."""
    name = scope.get("__name__") or ""
    if code.co_filename.startswith(_OURS):
        return name if name.startswith("torchnnx") else "torchnnx"
    return name or ("torch.nn.modules.copy" if code.co_filename.startswith(_TORCHS) else "")


def author_of_frame(frame: FrameType) -> str:
    return author_of(module_of(frame.f_code, frame.f_globals))


def _line_of(frame: FrameType) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def user_line(frame: FrameType | None = None) -> str:
    """The innermost line that is the user's, and the line of a library that it has led to."""
    frame, in_library = frame or sys._getframe(1), ""
    while frame is not None:
        if author_of_frame(frame) is USER:
            if not frame.f_code.co_filename.startswith(_INSTALLED):
                return _line_of(frame) + (f" (in {in_library})" if in_library else "")
            in_library = in_library or _line_of(frame)
        frame = frame.f_back
    return in_library or "an unknown line"
