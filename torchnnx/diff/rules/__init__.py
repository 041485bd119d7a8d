"""How each op carries a jet forward. Importing the modules fills the table."""

from torchnnx.diff.rules import (  # noqa: F401
    activations,
    arithmetic,
    complex_parts,
    compound,
    factorizations,
    fourier,
    functions,
    kinds,
    matrices,
    normalization,
    piecewise,
    products,
    reductions,
    sampling,
    structure,
)
from torchnnx.diff.rules.table import RULES, Call

__all__ = ["RULES", "Call"]
