"""Runs an accelerated `nn.Sequential` with each layer and its activation as one op.

That happens only where nothing could tell: the bits are the same, and no hook misses a call.
"""

from typing import Any

import torch
from torch import Tensor, nn

from torchnnx._activation_spec import FUSIBLE_MODULES, fusible_spec
from torchnnx._core.gate import DISPATCH, way
from torchnnx._core.internals import (
    MODULE_CALL,
    autocast_enabled,
    has_hooks,
    hooks_saved_tensors,
    is_compiled,
)
from torchnnx._core.redirection import Declined, Ready, is_in_force, without_redirection
from torchnnx._spellings import ACCELERATED
from torchnnx.convolution import checked_conv, conv
from torchnnx.functional._stand_in import route_through
from torchnnx.linear import check_dense, dense

_LAYERS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear)
# These neither change their input nor return it.
_READERS = {
    *_LAYERS,
    *(
        getattr(nn, f"{name}{rank}d")
        for name in ("ConvTranspose", "MaxPool", "AvgPool", "AdaptiveAvgPool", "BatchNorm")
        for rank in (1, 2, 3)
    ),
}
# A PReLU's slopes lie along axis 1, which is not a dense layer's.
_ACTIVATIONS = {each for each in FUSIBLE_MODULES if not issubclass(each, nn.PReLU)}
_IN_SEQUENCE, _CALL = nn.Sequential.forward, getattr(nn.Module, MODULE_CALL)


def _methods(kind: type) -> list[Any]:
    return [getattr(kind, name, None) for name in ("__call__", MODULE_CALL, *_FORWARDS)]


_FORWARDS = ("forward", "_conv_forward")
_STOCK_METHODS = {kind: _methods(kind) for kind in (*_READERS, *_ACTIVATIONS)}


def _is_plain(module: Any) -> bool:
    """Whether calling it runs the code that its class came with, and nothing else."""
    own = vars(module)
    return (
        _STOCK_METHODS.get(type(module)) == _methods(type(module))
        and own.keys().isdisjoint(_FORWARDS)
        and (MODULE_CALL not in own or hasattr(own[MODULE_CALL], "algorithm"))  # `accelerate`'s
        and not (has_hooks(module) or is_compiled(module))
    )


def _checked(
    x: Tensor, weight: Tensor, bias: Tensor | None, modules: list[Any], algorithm: str
) -> Ready[Tensor] | Declined:
    layer, activation, following = modules
    spec = fusible_spec("fusion", activation, x, weight.shape[0])
    if spec is None or way((x, weight, bias)) is DISPATCH or not x.is_cpu:
        return Declined("no kernel fuses this")
    if spec.output_suffices():  # and so is saved, which a later change in place would spoil
        was_saved = spec.formula.name == "relu" or getattr(activation, "inplace", False)
        stays = type(following) in _READERS and _is_plain(following)
        if x.ndim != weight.ndim or not (was_saved or stays):
            return Declined("the result may be changed")
    if type(layer) is nn.Linear:
        check_dense(x, weight, bias)
        return lambda: dense(x, weight, bias, activation)
    if layer.padding_mode != "zeros" or weight.ndim != len(layer.kernel_size) + 2:
        return Declined("the layer is more than a convolution")
    arguments = x, weight, bias, layer.stride, layer.padding, layer.dilation, layer.groups
    checked_conv(*arguments, algorithm)
    return lambda: conv(*arguments, activation=activation, algorithm=algorithm)


# A fused half type would round once less.
_route = route_through(_checked, (torch.float32, torch.float64))


def _fused(x: Any, modules: list[Any], algorithm: str) -> Tensor | None:
    """The result of the first two modules, if one op can stand for them."""
    layer, activation, _ = modules
    # A checkpoint must save the same tensors when it recomputes, perhaps under a transform.
    if not isinstance(x, Tensor) or autocast_enabled() or hooks_saved_tensors():
        return None
    if not (_is_plain(layer) and _is_plain(activation)):
        return None
    algorithm = getattr(vars(layer).get(MODULE_CALL), "algorithm", algorithm)
    ready = _route((x, layer.weight, layer.bias, modules, algorithm), {})
    return None if isinstance(ready, Declined) else ready()


def can_fuse(model: nn.Module, algorithm: str) -> bool:
    """Whether a call of `model` only passes its argument from module to module."""
    return (
        type(model).forward is _IN_SEQUENCE
        and getattr(type(model), MODULE_CALL) is _CALL
        and not has_hooks(model)
        and way(()) is not DISPATCH
        and is_in_force(ACCELERATED[algorithm])  # `coverage` and `partials` watch every call
    )


def run_fusing(model: Any, x: Any, algorithm: str) -> Any:
    modules: list[Any] = [*model, None]
    done = 0
    while done + 1 < len(modules):
        layer, y = modules[done], None
        if type(layer) in _LAYERS and type(modules[done + 1]) in _ACTIVATIONS:
            y = without_redirection(_fused, x, modules[done : done + 3], algorithm)
        x, done = (layer(x), done + 1) if y is None else (y, done + 2)
    return x
