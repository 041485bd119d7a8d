"""How each op carries a jet forward. Importing the modules fills the table."""

from torchnnx.diff.rules import (  # noqa: F401
    activations,
    arithmetic,
    functions,
    kinds,
    matrices,
    normalization,
    piecewise,
    products,
    reductions,
    stock_layers,
    structure,
)
from torchnnx.diff.rules.table import IN_PLACE, RULES, Call

__all__ = ["IN_PLACE", "RULES", "Call"]
