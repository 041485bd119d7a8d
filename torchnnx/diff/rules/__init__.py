"""How each op carries a jet forward. Importing the modules fills the tables."""

from torchnnx.diff.rules import (
    activations,
    arithmetic,
    normalization,
    products,
    reductions,
    structure,
)
from torchnnx.diff.rules.table import COMPUTED, FOLLOWING, IN_PLACE

__all__ = [
    "COMPUTED",
    "FOLLOWING",
    "IN_PLACE",
    "activations",
    "arithmetic",
    "normalization",
    "products",
    "reductions",
    "structure",
]
