"""Nested derivatives in one call: pullbacks, Jacobians, Hessians, penalties and PDEs' terms."""

from torchnnx.diff.batched import batched_hessian, batched_jacobian
from torchnnx.diff.forward_laplacian import Laplacian, LaplacianFallbackWarning, laplacian
from torchnnx.diff.helpers import gradient_penalty, value_and_jvp, value_and_vjp
from torchnnx.diff.operators import bilaplacian, divergence, partials, taylor

__all__ = [
    "Laplacian",
    "LaplacianFallbackWarning",
    "batched_hessian",
    "batched_jacobian",
    "bilaplacian",
    "divergence",
    "gradient_penalty",
    "laplacian",
    "partials",
    "taylor",
    "value_and_jvp",
    "value_and_vjp",
]
