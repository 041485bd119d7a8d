"""Finds the line that changes a piece of Python state, by looking after each line of a trial."""

import contextlib
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from torchnnx._compile.authors import USER, author_of_frame, user_line
from torchnnx._compile.errors import Changed, Refusal
from torchnnx._compile.trial import Trial


@contextlib.contextmanager
def blaming(trial: Trial, change: Changed) -> Iterator[None]:
    """Ends the trial with a `Refusal` that has the line."""
    lines: dict[FrameType, str] = {}  # the one that is running in each frame
    suspects: list[Any] = []
    path, seen = change.path, 0

    def has_changed() -> bool:
        nonlocal seen
        parts, seen = trial.state.parts[seen:], len(trial.state.parts)
        suspects.extend(part for part in parts if path.startswith(part.path))
        if any(whole.path == path and whole.has_changed() for whole in trial.state.wholes):
            return True
        return any(each.path == path for part in suspects for each in part.changes())

    def trace(frame: FrameType, event: str, _: Any) -> Any:
        if author_of_frame(frame) is not USER:
            return None
        with trial.unobserved():
            if has_changed():
                raise Refusal(change.cause, line=lines.get(frame) or user_line(frame.f_back))
        lines[frame] = user_line(frame)
        return trace

    tracer = sys.gettrace()
    try:
        sys.settrace(trace)
        yield
    finally:
        sys.settrace(tracer)
