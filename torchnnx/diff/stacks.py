"""A short way through an `nn.Sequential` of linear layers and activations.

No code of the user's runs in one, so nobody can look at the tensors between its layers, and the
jet alone goes through.
"""

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from torch import Tensor, nn

from torchnnx._activation_spec import FUSIBLE_MODULES, fusible_spec
from torchnnx._autograd.activation import Spec
from torchnnx._autograd.internals import has_hooks
from torchnnx._autograd.jet_stack import jet_stack
from torchnnx.diff.jet import DECLINED, Jet, NoRule, is_ordinary, require
from torchnnx.diff.rules.activations import activate
from torchnnx.diff.rules.products import linear
from torchnnx.nn import Dense, Linear

_LINEAR = (nn.Linear, Linear, Dense)

Step: TypeAlias = Spec | tuple[Tensor, Tensor | None]  # an activation, or a weight and a bias


def is_stack(f: Any) -> bool:
    if type(f) is nn.Sequential:
        return not has_hooks(f) and all(map(is_stack, f))
    return (type(f) in _LINEAR or type(f) in FUSIBLE_MODULES) and not has_hooks(f)


def through_stack(f: Any, jet: Jet) -> Jet | None:
    """The jet of the stack's output, or None if its weights or options need the general way."""
    try:
        steps = list(_steps(f, jet.channels))
        return _at_once(steps, jet) or _one_by_one(steps, jet)
    except DECLINED:
        return None


def _steps(layer: Any, like: Tensor) -> Iterator[Step]:
    if type(layer) is nn.Sequential:
        for each in layer:
            yield from _steps(each, like)
        return
    activation = layer
    if type(layer) in _LINEAR:
        weight, bias = layer.weight, layer.bias
        require(is_ordinary(weight) and (bias is None or is_ordinary(bias)))
        yield weight, bias
        if type(layer) is not Dense or layer.activation is None:
            return
        activation = layer.activation
    spec = fusible_spec("laplacian", activation, like, 1)
    if spec is None or spec.parameter is not None:
        raise NoRule
    yield spec


def _at_once(steps: Sequence[Step], jet: Jet) -> Jet | None:
    """For linear layers with at most one activation after each."""
    parameters: list[Tensor | None] = []
    activations: list[tuple[str, float, float]] = []
    for step in steps:
        if not isinstance(step, Spec):
            parameters += step
            activations.append(("", 0.0, 0.0))
        elif activations and not activations[-1][0]:
            activations[-1] = step[1:]
        else:
            return None
    if not parameters or jet.ndim < 2:
        return None
    channels = jet_stack(jet.channels, parameters, activations, jet.summed)
    return None if channels is None else jet.holding(channels)


def _one_by_one(steps: Sequence[Step], jet: Jet) -> Jet:
    for step in steps:
        jet = activate(jet, step) if isinstance(step, Spec) else linear(jet, *step)
    return jet
