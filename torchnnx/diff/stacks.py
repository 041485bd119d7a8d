"""A short way through an `nn.Sequential` of linear layers and activations.

No code of the user's runs in one, so nobody can look at the tensors between its layers, and the
jet alone goes through.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchnnx._base.internals import MODULE_CALL, autocast_enabled, has_hooks
from torchnnx._core.redirection import has_other_modes
from torchnnx._ops.activation.public import bias_act
from torchnnx._ops.activation.spec import FUSIBLE_MODULES, fusible_spec
from torchnnx._ops.convolution.dense import dense
from torchnnx._routing.modules import unwrapped
from torchnnx.diff.jet import Jet, Rows, is_ordinary
from torchnnx.diff.rules.activations import activate
from torchnnx.diff.rules.products import linear
from torchnnx.nn import Dense, Linear

_LINEAR = (nn.Linear, Linear, Dense)
_MANY_INPUTS = 128  # with fewer, the first layer is too cheap to take out of the fused chain


def _callees(kind: Any) -> list[Any]:
    """What a call of such a layer looks up, and a user may have patched."""
    name = FUSIBLE_MODULES.get(kind, "linear").replace("relu6", "hardtanh")
    found = [vars(space).get(name + end) for space in (torch, nn.functional) for end in ("", "_")]
    return [
        *[unwrapped(getattr(kind, each)) for each in ("forward", "__call__", MODULE_CALL)],
        *filter(None, found),
    ]


def _is_original(function: Any) -> bool:
    """A patch may be older than this module, and may have copied the name of what it wraps."""
    home = getattr(function, "__globals__", {}).get("__name__") or function.__module__
    return str(home).partition(".")[0] in ("torch", "torchnnx")


_ORIGINALS = {
    kind: [*filter(_is_original, _callees(kind))]
    for kind in (nn.Sequential, *_LINEAR, *FUSIBLE_MODULES)
}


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


class Stack(NamedTuple):
    outputs: int  # of a row
    sizes: list[int]  # the elements of its input and of each layer's result


def as_stack(f: Any, x: Tensor) -> Stack | None:
    """None unless `f` is such a stack and takes `x` as it is."""
    if not isinstance(f, nn.Module) or x.ndim < 2 or autocast_enabled() or has_other_modes():
        return None
    width, layers = x.shape[-1], [*_layers(f)]
    kinds = dict.fromkeys([nn.Sequential, *map(type, layers)])
    if any(_callees(kind) != _ORIGINALS[kind] for kind in kinds if kind in _ORIGINALS):
        return None
    for layer in layers:
        if type(layer) in _LINEAR and not has_hooks(layer):
            weight, bias = layer.weight, layer.bias
            if weight.shape[1:] != (width,) or not _fits(weight, x):
                return None
            width = len(weight)
            if bias is not None and (bias.shape != (width,) or not _fits(bias, x)):
                return None
        elif not _is_plain_activation(layer, x):
            return None
    widths = [layer.weight.shape[0] for layer in layers if type(layer) in _LINEAR]
    points = math.prod(x.shape[:-1])
    return Stack(x.shape[1:-1].numel() * width, [points * each for each in (x.shape[-1], *widths)])


def _bias_of(layer: Any) -> Tensor | None:
    """A copy: our backward pass reads it, and autograd leaves it free to be changed before that."""
    return None if layer.bias is None else layer.bias.clone()


def on_our_kernels(f: Any, x: Tensor) -> Tensor:
    """The stack's value, for reverse passes. Each activation joins the layer before it."""
    layers = [*_layers(f)]
    while layers:
        layer = layers.pop(0)
        if type(layer) in _LINEAR:
            activation = layers.pop(0) if layers and type(layers[0]) not in _LINEAR else None
            x = dense(x, layer.weight, _bias_of(layer), activation)
        else:
            x = bias_act(x, None, layer)
    return x


def through_stack(f: Any, x: Tensor, start: Callable[[Tensor], Jet], are_rows_alike: bool) -> Jet:
    """`start` gives the jet of some rows of `x`. The rows are alike if only their values differ."""
    layers = [*_layers(f)]
    is_wide = x.ndim == 2 and x.shape[1] > _MANY_INPUTS and layers and type(layers[0]) in _LINEAR
    if is_wide and are_rows_alike:  # then the first layer's derivatives are those of one row
        first, one = layers.pop(0), start(x[:1])
        slopes = dense(one.channels[1:], first.weight).expand(-1, x.shape[0], -1)
        value = dense(x.clone(), first.weight, first.bias)
        jet = Jet(torch.cat([value[None], slopes]), one.plan, Rows(x.shape[0], -2))
    else:
        jet = start(x)
    for layer in layers:
        if type(layer) in _LINEAR:
            jet = linear(jet, layer.weight, _bias_of(layer))
        elif spec := fusible_spec("activation", layer, jet.before, 1):
            jet = activate(jet, spec)
    return jet
