"""Formulas for the ops whose higher derivatives stock lacks or gets wrong."""

from torchnnx._ops.restated import linalg, losses, norms, recurrent, reductions, sampling

__all__ = ["linalg", "losses", "norms", "recurrent", "reductions", "sampling"]
