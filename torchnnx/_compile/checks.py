"""The nodes by which a program confirms a value or a size that the trial has read."""

from typing import Any

from torch import Tensor


class Diverged(Exception):
    """A replay met another value than the capture did. `ordinal` counts the graph's checks."""

    def __init__(self, ordinal: int, found: Any) -> None:
        super().__init__(ordinal, found)
        self.ordinal, self.found = ordinal, found


def expect(value: Any, expected: bool | int | float) -> None:
    """The target of a node that checks a one-element tensor or a number. It is never called."""
    raise NotImplementedError("only a program runs a check")


def check(ordinal: int, value: Any, expected: bool | int | float) -> None:
    """A truth is compared with the value's truth. A NaN equals a NaN, and -0.0 is not 0.0."""
    found = value.item() if isinstance(value, Tensor) else value
    found = bool(found) if isinstance(expected, bool) else found
    if found is not expected and repr(found) != repr(expected):
        raise Diverged(ordinal, found)
