"""Which activation an op applies."""

from typing import NamedTuple

from torch import Tensor

from torchnnx._activation_table import ROWS


class Formula(NamedTuple):
    """A row of the activation table, with its two numbers."""

    name: str
    first: float = 0.0
    second: float = 0.0


class Spec(NamedTuple):
    formula: Formula
    parameter: Tensor | None = None  # a vector, in place of the first number

    def output_suffices(self) -> bool:
        """Whether the derivatives at the output equal those at the input."""
        name, first, second = self.formula
        return self.parameter is None and ROWS[name].output_suffices(first, second)
