"""Formulas for the ops whose higher derivatives stock lacks or gets wrong."""

from torchnnx._ops.restated import (  # noqa: F401  (each adds its formulas to RESTATED)
    activations,
    lengths,
    linalg,
    losses,
    norms,
    pointwise,
    recurrent,
    reductions,
    sampling,
)
