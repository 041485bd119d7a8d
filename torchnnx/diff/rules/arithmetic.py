"""Elementwise arithmetic and functions."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchnnx._ops.laplacian.composed import parts, summed_product
from torchnnx.diff.jet import (
    Jet,
    channels_of,
    leader,
    product_rule,
    rank_of,
    require,
    with_rank,
)
from torchnnx.diff.rules.table import COMPUTED, IN_PLACE, computes, register, spellings
from torchnnx.diff.variable import Variable, differentiating

POINTWISE = """
    abs acos acosh addcdiv addcmul arccos arcsin arctan arctan2 asin asinh atan atan2 atanh clamp
    clamp_max clamp_min clip cos cosh erf erfc exp exp2 expm1 fmod hardshrink hypot lerp log log10
    log1p log2 logaddexp logit maximum minimum pow reciprocal remainder rsqrt sinc sinh sqrt tan
    threshold __mod__ __pow__ __rpow__
""".split()  # noqa: SIM905


def pointwise(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Jet:
    """The chain rule for any elementwise function, whose own derivatives come from autograd."""
    require("out" not in kwargs)
    jets = [arg for arg in args if isinstance(arg, Jet)]
    first = leader(jets)
    shape = torch.broadcast_shapes(
        *(arg.shape for arg in (*args, *kwargs.values()) if isinstance(arg, (Jet, Tensor)))
    )
    inputs = [parts(with_rank(jet.channels, len(shape))) for jet in jets]

    def derivatives(variable: Variable) -> tuple[Tensor, ...]:
        values = iter(variable.point().unbind())
        y = function(*[next(values) if isinstance(arg, Jet) else arg for arg in args], **kwargs)
        slopes = variable.pull(y, again=True)
        return y, slopes, *map(variable.pull, slopes.unbind())

    values = torch.cat([value.expand(1, *shape) for value, _, _ in inputs])
    y, slopes, *curvatures = differentiating(values, derivatives)
    jacobians, laplacians = [], []
    for slope, row, (_, jacobian, laplacian) in zip(slopes, curvatures, inputs, strict=True):
        jacobians.append(slope * jacobian)
        laplacians.append(slope * laplacian)
        for curvature, (_, other, _) in zip(row, inputs, strict=True):
            laplacians.append(curvature * summed_product(jacobian, other, first.summed))
    totals = [functools.reduce(torch.add, terms) for terms in (jacobians, laplacians)]
    return first.holding(torch.cat([y[None], *totals]))


for _name in POINTWISE:
    for _function in spellings(_name):
        COMPUTED[_function] = functools.partial(pointwise, _function)
    for _function in spellings(_name + "_"):
        IN_PLACE[_function] = COMPUTED[next(spellings(_name))]
IN_PLACE[Tensor.__ipow__] = COMPUTED[torch.pow]


def _extreme(function: Callable[..., Tensor], input: Any, other: Any) -> Jet:
    require(isinstance(other, (Jet, Tensor)))  # and not an axis to reduce
    return pointwise(function, input, other)


register("max", functools.partial(_extreme, torch.maximum))
register("min", functools.partial(_extreme, torch.minimum))


@computes("mul", "multiply", "__rmul__")
def multiply(input: Any, other: Any) -> Jet:
    jet, rank = leader((input, other)), max(rank_of(input), rank_of(other))
    a, b = (with_rank(x.channels, rank) if isinstance(x, Jet) else x for x in (input, other))
    if isinstance(input, Jet) and isinstance(other, Jet):
        return jet.holding(product_rule(torch.mul, a, b, jet.summed))
    return jet.holding(a * b)


@computes("square")
def square(input: Jet) -> Jet:
    return multiply(input, input)


@computes("neg", "negative")
def negate(input: Jet) -> Jet:
    return input.holding(-input.channels)


def _scaled(operand: Any, factor: float) -> Any:
    if factor == 1:
        return operand
    return multiply(operand, factor) if isinstance(operand, Jet) else operand * factor


@computes("add", "__radd__")
def add(input: Any, other: Any, *, alpha: float = 1) -> Jet:
    other = _scaled(other, alpha)
    jet, rank = leader((input, other)), max(rank_of(input), rank_of(other))
    if isinstance(input, Jet) and isinstance(other, Jet):
        return jet.holding(with_rank(input.channels, rank) + with_rank(other.channels, rank))
    value, rest = with_rank(jet.channels, rank).split_with_sizes([1, len(jet.channels) - 1])
    value = value + (other if jet is input else input)
    return jet.holding(torch.cat([value, rest.expand(-1, *value.shape[1:])]))


@computes("sub", "subtract")
def subtract(input: Any, other: Any, *, alpha: float = 1) -> Jet:
    return add(input, other, alpha=-alpha)


@computes("rsub", "__rsub__")
def _subtract_from(input: Any, other: Any) -> Jet:
    return subtract(other, input)


@computes("div", "divide", "true_divide")
def divide(input: Any, other: Any, *, rounding_mode: str | None = None) -> Jet:
    require(rounding_mode is None)
    if isinstance(other, Jet):
        return pointwise(torch.div, input, other)
    return input.holding(with_rank(input.channels, max(input.ndim, rank_of(other))) / other)


@computes("__rtruediv__")
def _divide_into(input: Any, other: Any) -> Jet:
    return divide(other, input)


@computes(torch.where)
def where(condition: Tensor, input: Any, other: Any) -> Jet:
    jet, rank = leader((input, other)), max(map(rank_of, (condition, input, other)))
    chosen, otherwise = (channels_of(branch, jet, rank) for branch in (input, other))
    return jet.holding(torch.where(condition, chosen, otherwise))


@computes(Tensor.where)
def _where_method(input: Any, condition: Tensor, other: Any) -> Jet:
    return where(condition, input, other)


@computes("masked_fill")
def _masked_fill(input: Any, mask: Tensor, value: Any) -> Jet:
    return where(mask, value, input)


@computes(torch.nn.functional.dropout)
def _dropout(input: Jet, p: float = 0.5, training: bool = True) -> Jet:
    require(training and p > 0)  # or else the op returns its input, jet and all
    return multiply(input, torch.nn.functional.dropout(torch.ones_like(input.channels[0]), p))
