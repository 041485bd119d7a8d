"""Why a function cannot be replayed, and where in the user's code."""

import functools
import os
import sys
import sysconfig
import traceback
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


class CompileWarning(UserWarning):
    """A compiled function runs as under `accelerated()`, since it cannot be replayed."""


class CompileError(RuntimeError):
    """What `compile(f, strict=True)` raises in place of a `CompileWarning`."""


class Refusal(BaseException):
    """Ends a trial. It is no `Exception`, so that the function's own handlers let it pass.

    `may_pass` is for what a function may do in its first call alone, such as logging.
    `is_silent` is for a call that just runs. What `is_fatal` ends even a lenient trial.
    """

    had_variables = False  # whether the trial had sizes that vary

    def __init__(
        self,
        cause: str,
        *,
        line: str = "",
        may_pass: bool = False,
        is_silent: bool = False,
        is_fatal: bool = False,
    ) -> None:
        super().__init__(cause)
        self.cause, self.line = cause, line or user_line()
        self.may_pass, self.is_silent, self.is_fatal = may_pass, is_silent, is_fatal

    def detached(self) -> "Refusal":
        """Without the trial's frames, and the tensors in them."""
        self.__cause__ = self.__context__ = None
        return self.with_traceback(None)


class Changed(Refusal):
    """A change to Python state that no replay makes."""

    def __init__(self, path: str, *, is_random: bool = False, may_pass: bool = True) -> None:
        cause = f"it draws {path}" if is_random else f"it changes {path} in each call"
        super().__init__(cause, may_pass=may_pass and not is_random)
        self.path = path


class Failed(Exception):
    """A trial or a program raised an error. Running the function shows if it is the function's."""

    line, had_variables = "", False

    @classmethod
    def of(cls, error: BaseException) -> "Failed":
        headline = str(error).strip().partition("\n")[0]
        failed = cls(f"{type(error).__name__}: {headline}")
        for frame, number in traceback.walk_tb(error.__traceback__):
            if author_of_frame(frame) is USER:
                failed.line = f"{frame.f_code.co_filename}:{number}"
        return failed


@functools.cache
def author_of(module: str | None) -> str:
    """Whose code a module is. That of any library but these few counts as the user's."""
    package = (module or "").partition(".")[0]
    if package in _TORCH:
        return TORCH
    # A user's own module may be named like a standard one.
    file = getattr(sys.modules.get(package), "__file__", None) or _STANDARD_FILES[0]
    return STANDARD if package in _STANDARD and file.startswith(_STANDARD_FILES) else USER


def module_of(code: CodeType, scope: dict[str, Any]) -> str:
    """Our wrappers of methods have the method's globals, and our copies of torch's have no name."""
    name = scope.get("__name__") or ""
    if code.co_filename.startswith(_OURS):
        return name if name.startswith("torchnnx") else "torchnnx"
    return name or ("torch.nn.modules.copy" if code.co_filename.startswith(_TORCHS) else "")


def author_of_frame(frame: FrameType) -> str:
    return author_of(module_of(frame.f_code, frame.f_globals))


def line_of(frame: FrameType) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def user_line(frame: FrameType | None = None) -> str:
    """The innermost line that is the user's, and the line of a library that it has led to."""
    frame, in_library = frame or sys._getframe(1), ""
    while frame is not None:
        if author_of_frame(frame) is USER:
            if not frame.f_code.co_filename.startswith(_INSTALLED):
                return line_of(frame) + (f" (in {in_library})" if in_library else "")
            in_library = in_library or line_of(frame)
        frame = frame.f_back
    return in_library or "an unknown line"
