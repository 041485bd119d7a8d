"""A subclass of each stock module that we have the ops for.

It runs stock's own methods, with `torchnnx.functional` as their `F`.
"""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.fx import Proxy

from torchnnx import functional
from torchnnx._base.borrowing import borrowed, in_place_of
from torchnnx._base.checks import choice
from torchnnx._base.internals import MODULE_CALL, function_mode_count, start_no_graph_at
from torchnnx._core.redirection import has_other_modes, redirected
from torchnnx._ops.convolution.public import ALGORITHMS
from torchnnx._routing.nested_tensors import keep_nested_paths
from torchnnx._routing.table import ACCELERATED, CORRECTED

_RANKED = """
    Conv ConvTranspose BatchNorm InstanceNorm MaxPool AvgPool AdaptiveAvgPool
    ConstantPad ZeroPad ReflectionPad ReplicationPad CircularPad
"""
_OTHERS = """
    Linear Unfold Fold GroupNorm LayerNorm RMSNorm Softmax Softmax2d LogSoftmax MultiheadAttention
    CrossEntropyLoss Upsample UpsamplingNearest2d UpsamplingBilinear2d
    ReLU ReLU6 LeakyReLU PReLU RReLU ELU CELU SELU GELU SiLU Mish GLU Sigmoid LogSigmoid
    Hardsigmoid Hardswish Hardtanh Tanh Tanhshrink Softplus Softshrink Softsign
"""
_NAMES = [*[f"{name}{rank}d" for name in _RANKED.split() for rank in (1, 2, 3)], *_OTHERS.split()]


class DropIn(nn.Module):
    """The first base of each. Like a stock module, it is one node of a graph of `torch.fx`."""


def _call_or_record(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    proxies = [each for each in (*args, *kwargs.values()) if isinstance(each, Proxy)]
    # A user's subclass is traced through, as it would be with a stock base.
    if proxies and type(module).__module__ == __package__:
        tracer: Any = proxies[0].tracer
        return tracer.create_proxy("call_module", tracer.path_of_module(module), args, kwargs)
    return getattr(super(DropIn, module), MODULE_CALL)(*args, **kwargs)


setattr(DropIn, MODULE_CALL, _call_or_record)


class Convolution(DropIn):
    """Its `algorithm` attribute is passed to `torchnnx.conv` or `conv_transpose`."""

    algorithm = "auto"


@functools.cache
def _functions(algorithm: str) -> Any:
    names = {name: getattr(functional, name) for name in functional.__all__}
    convolutions = {
        name: f.using(algorithm) for name, f in names.items() if name.startswith("conv")
    }
    return functional if algorithm == "auto" else types.SimpleNamespace(**names | convolutions)


def _on_our_ops(method: Any, has_algorithm: bool) -> Callable[..., Any]:
    space = "F" if "F" in method.__code__.co_names else "torch"  # as in `Tanh` and `Sigmoid`
    algorithms = ALGORITHMS if has_algorithm else ["auto"]
    forms = {each: borrowed(method, **{space: _functions(each)}) for each in algorithms}

    def run(args: Any, kwargs: Any) -> Any:
        module, algorithm = args[0], "auto"
        if has_algorithm:
            algorithm = choice(type(module).__name__, "algorithm", module.algorithm, forms)
        if function_mode_count() and has_other_modes():  # which must see torch's own functions
            with redirected(ACCELERATED[algorithm]):
                return method(*args, **kwargs)
        return forms[algorithm](*args, **kwargs)

    return start_no_graph_at(run)


def _attention(args: Any, kwargs: Any) -> Any:
    """Only under a mode does stock's method leave out its fused kernel for inference."""
    keep_nested_paths()
    with redirected(CORRECTED):
        return nn.MultiheadAttention.forward(*args, **kwargs)


def _methods(stock: Any, has_algorithm: bool) -> dict[str, Any]:
    """Ours for each method that calls the module's op. Subclasses call these too."""
    found = dict(inspect.getmembers(stock, inspect.isfunction))
    names = [name for name, method in found.items() if "F" in method.__code__.co_names]
    chosen = {name: found[name] for name in names or ["forward"]}
    return {name: in_place_of(f, _on_our_ops(f, has_algorithm)) for name, f in chosen.items()}


def _drop_in(name: str) -> type[nn.Module]:
    stock = getattr(nn, name)
    base = Convolution if name.startswith("Conv") else DropIn
    if stock is nn.MultiheadAttention:
        methods = {"forward": in_place_of(stock.forward, _attention)}
    else:
        methods = _methods(stock, base is Convolution)
    return type(name, (base, stock), {"__doc__": f"`torch.nn.{name}`, on our ops.", **methods})


def _lazy(ours: type[nn.Module], stock: Any) -> type[nn.Module]:
    """Stock's lazy norms do not derive from the class that they become."""
    own = {name: value for name, value in vars(ours).items() if inspect.isfunction(value)}
    bases = (ours if issubclass(stock, stock.cls_to_become) else DropIn, stock)
    doc = f"Becomes a `{ours.__name__}` when it first runs."
    return type(stock.__name__, bases, {**own, "__doc__": doc, "cls_to_become": ours})


MODULES = {name: _drop_in(name) for name in _NAMES}
for _name in _NAMES:
    if _stock := getattr(torch.nn, f"Lazy{_name}", None):
        MODULES[_stock.__name__] = _lazy(MODULES[_name], _stock)
