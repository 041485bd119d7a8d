"""The kernels that take a jet through several dense layers at once.

`parameters` holds each layer's weight and bias in turn, and `activations` its name, first and
second, where the name is empty for none.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from torchnnx._kernels.backend import backend_for

Activations: TypeAlias = Sequence[tuple[str, float, float]]

_SAVED_MULTIPLE = 16  # as in csrc/core/laplacian.h
_WIDEST = 256  # beyond this, the weights would not stay in cache beside the points


def fits(jet: Tensor, parameters: Sequence[Any]) -> bool:
    if jet.dtype not in (torch.float32, torch.float64) or not hasattr(
        backend_for(jet), "jet_stack"
    ):
        return False
    width = jet.shape[-1]
    for weight, bias in zip(parameters[::2], parameters[1::2], strict=True):
        shape = weight.shape
        if len(shape) != 2 or shape[1] != width or not 0 < shape[0] <= _WIDEST:
            return False
        if bias is not None and bias.shape != shape[:1]:
            return False
        width = shape[0]
    return jet.shape[-1] <= _WIDEST and all(
        each is None or (each.dtype is jet.dtype and each.is_cpu) for each in parameters
    )


def _layers(parameters: Sequence[Any], activations: Activations) -> list[tuple[Any, ...]]:
    dense = [None if each is None else each.contiguous() for each in parameters]
    return [(dense[2 * i], dense[2 * i + 1], *named) for i, named in enumerate(activations)]


def jet_stack(
    jet: Tensor, parameters: Sequence[Any], activations: Activations, summed: int, saves: bool
) -> tuple[Tensor, Tensor | None]:
    """The jet is (channels, points, width). Returns the last one, and what the gradient needs."""
    channels, points, _ = jet.shape
    widths = [weight.shape[0] for weight in parameters[::2]]
    result, saved = jet.new_empty(channels, points, widths[-1]), None
    if saves:
        kept = widths if activations[-1][0] else widths[:-1]
        saved = jet.new_empty(channels, points, sum(w + -w % _SAVED_MULTIPLE for w in kept))
    backend_for(jet).jet_stack(
        result, saved, jet.contiguous(), _layers(parameters, activations), summed
    )
    return result, saved


def jet_stack_grads(
    cotangent: Tensor,
    saved: Tensor,
    tensors: Sequence[Any],
    activations: Activations,
    summed: int,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """The `wanted` gradients of `tensors`, which are the jet and then the parameters."""
    jet, *parameters = tensors
    results = [
        torch.empty_like(tensor, memory_format=torch.contiguous_format) if is_wanted else None
        for tensor, is_wanted in zip(tensors, wanted, strict=False)
    ]
    backend_for(jet).jet_stack_grad(
        results[0],
        list(zip(results[1::2], results[2::2], strict=True)),
        cotangent.contiguous(),
        saved.contiguous(),
        jet.contiguous(),
        _layers(parameters, activations),
        summed,
    )
    return results
