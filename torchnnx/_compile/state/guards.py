"""The flat list of what must be unchanged for a replay. csrc/bindings/guards.h compares it.

Each row loads a value from that of an earlier row, and checks it. A row's number is the value's
place. Objects are checked by their type and contents, and by which places hold the same one. So a
new batch, closure or parameter that is like the old one passes, and is the one that is used.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from torchnnx._kernels.backend import cpu

CONSTANT, ITEM, INDEX, ATTRIBUTE, NAMESPACE, CALL, ASK = range(7)
ANY, IS, EQUALS, SAME, TYPE, LENGTH, KEYS, TENSOR = range(8)
ROOTS = -1  # the place of the tuple that the guards are called with
ANY_NUMBER = -1  # for a size or a stride
MISSING = type("Missing", (), {"__repr__": lambda _: "nothing"})()

_SHARED = {
    -1: "two objects that were distinct are one",
    -2: "a tensor that it changes overlaps another",
}


class Access(NamedTuple):
    """How a row loads a value."""

    load: int
    source: int
    key: Any
    path: str


class Row(NamedTuple):
    load: int
    source: int
    key: Any
    check: int
    expected: Any


def tensor_check(tensor: Tensor, numbers: Sequence[int]) -> tuple[Any, ...]:
    """What a `TENSOR` row expects. `numbers` are the sizes and then the strides."""
    questions: list[Any] = ["dtype", "requires_grad", Tensor.is_neg]
    questions += ["is_leaf"] * tensor.requires_grad + [Tensor.is_conj] * tensor.is_complex()
    answers = [getattr(tensor, q) if isinstance(q, str) else q(tensor) for q in questions]
    pairs = [each for pair in zip(questions, answers, strict=True) for each in pair]
    return type(tensor), (*map(int, tensor.__dlpack_device__()), *numbers), *pairs


class Guards:
    def __init__(self) -> None:
        self.rows: list[Row] = []
        self.paths: list[str] = []  # how the user would spell each value

    def add(self, row: Row, path: str) -> int:
        self.rows.append(row)
        self.paths.append(path)
        return len(self.rows) - 1

    def compiled(
        self, kept: Sequence[int], written: Sequence[int], read: Sequence[int]
    ) -> Callable[[tuple[Any, ...]], Any]:
        """A function of the roots. It gives the `kept` values as a list, or a failure's number.

        A `written` tensor must not overlap another, nor one that is `read`.
        """
        read = read if written else ()
        return cpu.make_guards(tuple(self.rows), tuple(kept), tuple(written), tuple(read), MISSING)

    def explain(self, failure: int) -> str:
        if failure < 0:
            return _SHARED[failure]
        path, check = self.paths[failure], self.rows[failure].check
        if check == TENSOR:
            return f"the size, layout, dtype or flags of {path} changed"
        return f"{path} changed"
