"""Why a function cannot be replayed."""

import traceback

from torchnnx._compile.authors import USER, author_of_frame, user_line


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
