"""Smooth elementwise functions, each from the list of its derivatives."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchnnx._base.activation_table import Formula
from torchnnx._ops.jet.elementwise import NO_FORMULA, activated, jet_function, without_value
from torchnnx.diff import series
from torchnnx.diff.jet import (
    Jet,
    Operand,
    channels_of,
    fixed,
    is_complex,
    leader,
    rank_of,
    require,
    value_of,
    with_rank,
)
from torchnnx.diff.rules.arithmetic import add, either, multiply, scaled, square, subtract, where
from torchnnx.diff.rules.leibniz import elementwise_product
from torchnnx.diff.rules.piecewise import piecewise
from torchnnx.diff.rules.table import computes, elementwise, same_place


def chained(jet: Jet, derivatives: Sequence[Tensor], channels: Tensor | None = None) -> Jet:
    """The jet of a function with these derivatives at the jet's value."""
    stacked = torch.stack(tuple(derivatives))
    channels = with_rank(jet.channels if channels is None else channels, stacked.ndim - 1)
    channels = channels.expand(-1, *stacked.shape[1:])
    if not stacked.is_complex():
        return jet.holding(jet_function(channels, stacked, NO_FORMULA, 0, jet.plan.text))
    change, total = without_value(channels), channels_of(stacked[-1], jet)
    for r in range(len(stacked) - 1, 0, -1):  # Taylor's series, by Horner's rule
        total = torch.cat(
            [stacked[r - 1 : r], elementwise_product(change, total, jet.plan)[1:] / r]
        )
    return jet.holding(total)


def _in_range(jet: Jet, derivatives: Callable[[int, Tensor, Tensor], Sequence[Tensor]]) -> Jet:
    """For a function with a pole or a branch point, such as log in log(exp(-400)).

    There, its derivatives overflow and the powers of the jet underflow, or the reverse. So both are
    scaled, by the number nearest to 1 between the sizes of the value and of the other channels.
    """
    sizes = jet.channels.detach().abs()
    size, others = sizes[0], sizes[1:].amax(0) if len(sizes) > 1 else sizes[0]
    s = torch.minimum(torch.maximum(size, others), torch.minimum(size, others).clamp(min=1))
    s = s.masked_fill(s == 0, 1).nan_to_num(1, 1)
    return chained(jet, derivatives(jet.plan.order, value_of(jet), s), jet.channels / s)


def _function(names: str, derivatives: Callable[[int, Tensor], Sequence[Tensor]]) -> Any:
    def rule(input: Jet) -> Jet:
        return chained(input, derivatives(input.plan.order, value_of(input)))

    return elementwise(names)(rule)


def _singular(names: str, derivatives: Callable[[int, Tensor, Tensor], Sequence[Tensor]]) -> Any:
    def rule(input: Jet) -> Jet:
        return _in_range(input, derivatives)

    return elementwise(names)(rule)


def _inverse(names: str, function: Any, constant: int, sign: int, run: Any = None) -> Any:
    """The slope is 1 / (constant + sign x²), or a root of that: 1 / run(function(x))."""

    def derivatives(n: int, x: Tensor, s: Tensor) -> Sequence[Tensor]:
        value, *rest = series.inverse(n, function(x), x, s, constant, sign, -0.5 if run else -1)
        if run and rest and x.is_complex():  # the principal root may be the other one
            is_other = (rest[0] * run(value)).real < 0
            rest = [torch.where(is_other, -each, each) for each in rest]
        return [value, *rest]

    return _singular(names, derivatives)


_ERF, _NORMAL = 2 / math.pi**0.5, (2 * math.pi) ** -0.5

exp = _function("exp", lambda n, x: [x.exp()] * (n + 1))
_function("expm1", lambda n, x: [x.expm1(), *[x.exp()] * n])
_function("exp2", lambda n, x: series.exponential(n, x, 2.0))
_function("sinh", lambda n, x: ([x.sinh(), x.cosh()] * (n + 1))[: n + 1])
_function("cosh", lambda n, x: ([x.cosh(), x.sinh()] * (n + 1))[: n + 1])
_function("tan", lambda n, x: series.riccati(n, x.tan(), 1, 0, 1))
_function("sinc", series.sinc)
_function("erf", lambda n, x: series.error_function(n, x.erf(), x, 2, _ERF))
_function("erfc", lambda n, x: series.error_function(n, x.erfc(), x, 2, -_ERF))
_function("ndtr", lambda n, x: series.error_function(n, torch.special.ndtr(x), x, 1, _NORMAL))
log = _singular("log", lambda n, x, s: series.logarithm(n, x.log(), x, s))
_singular("log2", lambda n, x, s: series.logarithm(n, x.log2(), x, s, 1 / math.log(2)))
_singular("log10", lambda n, x, s: series.logarithm(n, x.log10(), x, s, 1 / math.log(10)))
_log1p = _singular("log1p", lambda n, x, s: series.logarithm(n, x.log1p(), 1 + x, s))
sqrt = _singular("sqrt", functools.partial(series.power, p=0.5))
rsqrt = _singular("rsqrt", functools.partial(series.power, p=-0.5))
reciprocal = _singular("reciprocal", functools.partial(series.power, p=-1))
_atan = _inverse("atan arctan", torch.atan, 1, 1)
_inverse("atanh arctanh", torch.atanh, 1, -1)
_asin = _inverse("asin arcsin", torch.asin, 1, -1, torch.cos)
_inverse("asinh arcsinh", torch.asinh, 1, 1, torch.cosh)
_inverse("acosh arccosh", torch.acosh, -1, 1, torch.sinh)


@elementwise("acos arccos")
def _acos(input: Jet) -> Jet:
    return input.holding(torch.cat([value_of(input).acos()[None], -_asin(input).channels[1:]]))


def _activation(names: str, formula: str, order: int, derivatives: Any) -> None:
    """The activations' kernel is real, and `derivatives` stand in for complex numbers."""

    @elementwise(names)
    def rule(input: Jet) -> Jet:
        if is_complex(input):
            return chained(input, derivatives(input.plan.order + order, value_of(input))[order:])
        return input.holding(activated(input.channels, Formula(formula), input.plan.text, order))


_activation("sin", "sin", 0, series.sine)
_activation("cos", "sin", 1, series.sine)
_activation("tanh", "tanh", 0, lambda n, x: series.riccati(n, x.tanh(), 1, 0, -1))
_activation("sigmoid", "sigmoid", 0, lambda n, x: series.riccati(n, x.sigmoid(), 0, 1, -1))


@elementwise("logit")
def _logit(input: Jet, eps: float | None = None) -> Jet:
    require(eps is None or eps <= 0.5, "its bounds cross")
    input = input if eps is None else piecewise(torch.clamp, input, eps, 1 - eps)
    return subtract(log(input), _log1p(scaled(input, -1)))


@elementwise("pow __pow__", Tensor.__ipow__)
def power(input: Operand, exponent: Operand) -> Jet:
    if not isinstance(input, Jet):
        jet = leader([exponent])
        return chained(jet, series.exponential(jet.plan.order, value_of(jet), input))
    if isinstance(exponent, Jet):
        # A base without a logarithm: zero, or a negative one under an exponent that does not move.
        base, is_still = fixed(input), (exponent.channels[1:] == 0).all(0)
        is_plain = (base == 0) | ((base.real < 0) & is_still)
        plain = power(where(is_plain, input, 1), fixed(exponent))
        return where(is_plain, plain, exp(multiply(exponent, log(where(is_plain, 1, input)))))
    if rank_of(exponent) == 0 and not isinstance(exponent, Tensor) and exponent in (1, 2, 3):
        return functools.reduce(multiply, [input] * int(exponent.real))
    p = exponent.to(input.before.dtype) if isinstance(exponent, Tensor) else exponent
    return _in_range(input, functools.partial(series.power, p=p))


@elementwise("__rpow__")
def _power_of(input: Operand, base: Operand) -> Jet:
    return power(base, input)


@elementwise("div divide true_divide", widens=True)
def divide(input: Operand, other: Operand, *, rounding_mode: str | None = None) -> Jet:
    require(rounding_mode is None, "it rounds")
    if isinstance(other, Jet):
        return multiply(input, reciprocal(other))
    jet = leader([input])
    if jet.open_layer() is not None:
        return scaled(jet, 1 / series.beside(jet.before, other))
    return jet.holding(with_rank(jet.channels, max(jet.ndim, rank_of(other))) / other)


@elementwise("__rtruediv__", widens=True)
def _divide_into(input: Operand, other: Operand) -> Jet:
    return divide(other, input)


@elementwise("addcdiv", widens=True)
def _addcdiv(input: Operand, tensor1: Operand, tensor2: Operand, *, value: float = 1) -> Jet:
    return add(input, either(divide, torch.div, tensor1, tensor2), alpha=value)


@elementwise("hypot")
def hypot(input: Operand, other: Operand) -> Jet:
    size = torch.maximum(fixed(input).abs(), fixed(other).abs()).detach()
    size = size.masked_fill(size == 0, 1)
    sides = [either(divide, torch.div, side, size) for side in (input, other)]
    return scaled(sqrt(add(*[either(square, torch.square, side) for side in sides])), size)


@elementwise("atan2 arctan2")
def atan2(input: Operand, other: Operand) -> Jet:
    """The point is turned onto the positive axis, where the angle is an arctangent."""
    y, x = fixed(input).detach(), fixed(other).detach()
    angle = torch.atan2(y, x)
    # The origin has no angle, but a point that rests there is as good as any other.
    sides = [side.channels[1:] for side in (input, other) if isinstance(side, Jet)]
    rests = functools.reduce(
        torch.logical_and, [(c == 0).all(0) for c in sides], (x == 0) & (y == 0)
    )
    other, x = either(where, torch.where, rests, 1, other), torch.where(rests, 1, x)
    radius = torch.hypot(y, x)

    def turned(cosine: Tensor, sine: Tensor) -> Jet:
        sides = [(other, cosine / radius), (input, sine / radius)]
        return divide(add(*[either(multiply, torch.mul, *side) for side in sides]), radius)

    return add(_atan(divide(turned(-y, x), turned(x, y))), angle)


@computes("logaddexp", reach=same_place)
def _logaddexp(input: Operand, other: Operand) -> Jet:
    is_larger = fixed(input) >= fixed(other)
    larger = where(is_larger, input, other)
    gap = subtract(where(is_larger, other, input), larger)
    softplus = activated(gap.channels, Formula("softplus", 1.0, math.inf), gap.plan.text)
    return add(larger, gap.holding(softplus))
