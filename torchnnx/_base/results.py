"""Handing a result to the caller so that autograd treats it as it treats stock's."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.func import debug_unwrap

from torchnnx._base.internals import dispatch_mode_count, transforms_active, unsafe_view


def reshaped(result: Tensor, shape: Sequence[int]) -> Tensor:
    """A fresh result in another shape, and not a view: one that is changed in place loses hooks.

    The op must not have saved `result`, since a change to it now goes unnoticed.
    """
    if len(shape) == 1 and result.ndim == 2 and len(result) == 1:
        return result.squeeze(0).clone()  # which takes a sparse cotangent, as stock's product does
    # A TorchScript trace would take the sizes for constants.
    return result.view(shape) if torch.jit.is_tracing() else unsafe_view(result, shape)


def _is_too_small(x: Tensor, result: Tensor) -> bool:
    """Whether x is expanded, or lacks an axis that `vmap` maps in the result."""
    if 0 in x.stride():
        return True
    return not is_dynamo_compiling() and debug_unwrap(x).ndim < debug_unwrap(result).ndim


def written_to(x: Tensor, result: Tensor) -> Tensor:
    """`x.copy_(result)`, but for the derivative that a functionalized copy lacks."""
    is_traced = torch.compiler.is_compiling() or transforms_active() or dispatch_mode_count()
    if not is_traced or _is_too_small(x, result):  # `fill_` would change x before `add_` refuses
        return x.copy_(result)
    return x.fill_(-0.0).add_(result)  # only -0 + y is y for every y
