"""A short way through an `nn.Sequential` of linear layers and activations.

No code of the user's runs in one, so nobody can look at the tensors between its layers, and the
jet alone goes through.
"""

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from torch import Tensor, nn

from torchnnx._activation_spec import FUSIBLE_MODULES, fusible_spec
from torchnnx._activation_table import Formula, Spec
from torchnnx._core.internals import has_hooks
from torchnnx._ops.laplacian.stack import Formulas, jet_stack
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
    formulas: list[Formula] = []
    for step in steps:
        if not isinstance(step, Spec):
            parameters += step
            formulas.append(Formula(""))
        elif formulas and not formulas[-1].name:
            formulas[-1] = step.formula
        else:
            return None
    if not parameters or jet.ndim < 2:
        return None
    points = jet.channels.flatten(1, -2)
    result = jet_stack(points, parameters, Formulas(*zip(*formulas, strict=True)), jet.summed)
    return jet.holding(result if jet.ndim == 2 else result.unflatten(1, jet.shape[:-1]))


def _one_by_one(steps: Sequence[Step], jet: Jet) -> Jet:
    for step in steps:
        jet = activate(jet, step) if isinstance(step, Spec) else linear(jet, *step)
    return jet
