"""A short way through an `nn.Sequential` of linear layers and activations.

No code of the user's runs in one, so nobody can look at the tensors between its layers, and the
jet alone goes through.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from torchnnx._base.internals import autocast_enabled, has_hooks
from torchnnx._core.redirection import has_other_modes
from torchnnx._ops.activation.spec import FUSIBLE_MODULES, fusible_spec
from torchnnx._routing.modules import unwrapped
from torchnnx.diff.jet import Jet, is_ordinary
from torchnnx.diff.rules.activations import activate
from torchnnx.diff.rules.products import linear
from torchnnx.nn import Dense, Linear

_LINEAR = (nn.Linear, Linear, Dense)
# Where the calls in a stack look up what they run.
_NAMES = {"linear", *[row + end for row in FUSIBLE_MODULES.values() for end in ("", "_")]}
_PLACES = [
    *itertools.product((nn.Sequential, *_LINEAR, *FUSIBLE_MODULES), ("forward", "__call__")),
    *[(space, name) for space in (torch, nn.functional) for name in _NAMES if hasattr(space, name)],
]


def _callees() -> tuple[Any, ...]:
    return tuple(itertools.starmap(getattr, _PLACES))


def _is_original(function: Any) -> bool:
    """A patch may be older than this module, and may have copied the name of what it wraps."""
    home = getattr(function, "__globals__", {}).get("__name__") or function.__module__
    return str(home).partition(".")[0] in ("torch", "torchnnx")


_ORIGINALS = [each if _is_original(each) else None for each in _callees()]


@functools.lru_cache(1)
def _are_unpatched(callees: tuple[Any, ...]) -> bool:
    return [*map(unwrapped, callees)] == _ORIGINALS


def _layers(f: Any) -> Iterator[Any]:
    if type(f) is nn.Sequential and not has_hooks(f):
        for each in f:
            yield from _layers(each)
    else:
        yield f
        if type(f) is Dense and f.activation is not None:
            yield f.activation


def _fits(parameter: Tensor, x: Tensor) -> bool:
    return is_ordinary(parameter) and (parameter.dtype, parameter.device) == (x.dtype, x.device)


def _is_plain_activation(layer: Any, x: Tensor) -> bool:
    if type(layer) is not str and (type(layer) not in FUSIBLE_MODULES or [*layer.parameters()]):
        return False
    spec = fusible_spec("activation", layer, x, 1)
    return spec is not None and spec.parameter is None


def stack_outputs(f: Any, x: Tensor) -> int | None:
    """The count of a row's outputs, if `f` is such a stack and takes `x` as it is."""
    if not isinstance(f, nn.Module) or x.ndim < 2 or autocast_enabled():
        return None
    if has_other_modes() or not _are_unpatched(_callees()):
        return None
    width = x.shape[-1]
    for layer in _layers(f):
        if type(layer) in _LINEAR and not has_hooks(layer):
            weight, bias = layer.weight, layer.bias
            if weight.shape[1:] != (width,) or not _fits(weight, x):
                return None
            width = len(weight)
            if bias is not None and (bias.shape != (width,) or not _fits(bias, x)):
                return None
        elif not _is_plain_activation(layer, x):
            return None
    return x.shape[1:-1].numel() * width


def through_stack(f: Any, jet: Jet) -> Jet:
    for layer in _layers(f):
        if type(layer) in _LINEAR:
            # Copies, as on the tape: the backward pass reads them, and they may change before it.
            jet = linear(
                jet, layer.weight.clone(), None if layer.bias is None else layer.bias.clone()
            )
        elif spec := fusible_spec("activation", layer, jet.before, 1):
            jet = activate(jet, spec)
    return jet
