"""Giving the modules of a model our classes, and undoing that."""

import torch
from torch.nn.utils import parametrize

from torchnnx import nn
from torchnnx._base.checks import choice
from torchnnx._ops.convolution.public import ALGORITHMS
from torchnnx._routing.acceleration import Model, modules_of
from torchnnx._routing.modules import set_mark
from torchnnx.nn._drop_in import Convolution

_OURS = {
    getattr(torch.nn, name): getattr(nn, name) for name in nn.__all__ if hasattr(torch.nn, name)
}
_STOCK = {ours: stock for stock, ours in _OURS.items()}


def _change_class(module: torch.nn.Module, replacements: dict[type, type]) -> bool:
    """The module stays the same object, so everything that refers to it goes on working."""
    current = type(module)
    generated = parametrize.is_parametrized(module)
    replacement = replacements.get(current.__bases__[0] if generated else current)
    if replacement is None:
        return False
    if generated:  # deep copies share the generated class, so it is rebuilt and not edited
        replacement = type(current.__name__, (replacement,), dict(vars(current)))
    module.__class__ = replacement
    return True


def convert(model: Model, *, algorithm: str = "auto") -> Model:
    """Makes each module of `model` that has a namesake in `torchnnx.nn` that one, in place.

    Returns `model`. Modules and parameters keep their identity, and so their hooks, optimizer
    state and `state_dict`. Subclasses of stock modules, and `F.*` calls, are left alone.
    `algorithm` is set on every convolution of ours, converted now or earlier.
    """
    algorithm = choice("convert", "algorithm", algorithm, ALGORITHMS)
    for module in modules_of("convert", model):
        _change_class(module, _OURS)
        if isinstance(module, Convolution):
            module.algorithm = algorithm
    return model


def revert(model: Model) -> Model:
    """Undoes `accelerate`, and makes each module of ours its `torch.nn` namesake.

    It works in place, and returns `model`.
    """
    for module in modules_of("revert", model):
        set_mark(module, None)
        was_convolution = isinstance(module, Convolution)
        if _change_class(module, _STOCK) and was_convolution:
            vars(module).pop("algorithm", None)
    return model
