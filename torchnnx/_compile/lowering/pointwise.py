"""The rules of elementwise ops."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from torchnnx._base.dtypes import HALVES
from torchnnx._compile.graph import Layout, Value, View
from torchnnx._compile.lowering.builder import Builder, Operand, Rule, require
from torchnnx._compile.lowering.terms import Scope, Term, formula

_MOST_FACTORS = 8  # of a whole power, each of which adds a rounding


def _power(x: Term, exponent: Any) -> Any:
    require(type(exponent) in (int, float))
    # Stock rounds some of these twice, and a norm's gradient would magnify the difference.
    require(exponent != -0.5 or x.scope.layout.dtype not in HALVES)
    if abs(exponent) == 0.5:
        return x("sqrt") if exponent > 0 else 1 / x("sqrt")
    require(-3 < exponent <= _MOST_FACTORS and exponent == int(exponent))
    product = functools.reduce(operator.mul, [x] * int(abs(exponent)), x.scope.term(1))
    return product if exponent >= 0 else 1 / product


def _divide(a: Term, b: Any, rounding: str | None = None) -> Term:
    require(rounding != "trunc")
    return _floor_divide(a, b) if rounding else a / b


def _floor(x: Term) -> Term:
    return x("round") - (x("round") > x)


def _ceil(x: Term) -> Term:
    return -_floor(-x)


def _round(x: Term, *decimals: int) -> Term:
    require(not decimals)
    return x("round")


def _clamp(x: Term, low: Any, high: Any) -> Term:
    x = x if low is None else x("maximum", low)
    return x if high is None else x("minimum", high)


def _lerp(a: Term, b: Term, weight: Any) -> Term:
    weight = a.scope.term(weight)
    return (weight("abs") < 0.5).choose(a + weight * (b - a), b - (b - a) * (1 - weight))


def _nan_to_num(builder: Builder, layout: Layout, given: View, *numbers: Any) -> Operand:
    require(layout.dtype.is_floating_point)
    x, most = Scope(builder, layout).term(given), torch.finfo(layout.dtype).max
    for_nan, for_above, for_below = [
        default if number is None else number
        for number, default in zip(numbers, (0, most, -most), strict=True)
    ]
    y = x.equals(math.inf).choose(for_above, x.equals(-math.inf).choose(for_below, x))
    return x.differs(x).choose(for_nan, y).operand


def _floor_divide(a: Term, b: Any) -> Term:
    """Of integers, by a number that is known to be positive."""
    dtype = a.scope.layout.dtype
    require(not dtype.is_floating_point and type(b) is int and 0 < b <= torch.iinfo(dtype).max)
    return a("floor_divide", b)


def _remainder(a: Term, b: Any) -> Term:
    whole = _floor_divide(a, b)
    return a("bit_and", b - 1) if b.bit_count() == 1 else a - whole * b


def _gelu(approximate: str) -> str:
    return "gelu" if approximate == "none" else "gelu_tanh"


_FORMULAS: dict[str, Callable[..., Any]] = {
    "add": lambda a, b, alpha: a + a.scope.term(b) * alpha,
    "sub": lambda a, b, alpha: a - a.scope.term(b) * alpha,
    "rsub": lambda a, b, alpha: b - a * alpha,
    "div": _divide,
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "neg": operator.neg,
    "pow": _power,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / x("sqrt"),
    "log2": lambda x: x("log") / math.log(2),
    "log10": lambda x: x("log") / math.log(10),
    **{
        name: lambda x, name=name: x(name)
        for name in ("abs", "sqrt", "exp", "expm1", "log", "log1p", "erf")
    },
    **{
        name: lambda x, name=name: x.activation(name) for name in ("sin", "tanh", "sigmoid", "silu")
    },
    "cos": lambda x: x.activation("sin", 1),
    "gelu": lambda x, approximate: x.activation(_gelu(approximate)),
    "relu": lambda x: x("maximum", 0),
    **dict.fromkeys(("sign", "sgn"), lambda x: (x > 0) - (x < 0)),
    "round": _round,
    "floor": _floor,
    "ceil": _ceil,
    "trunc": lambda x: (x < 0).choose(_ceil(x), _floor(x)),
    "maximum": lambda a, b: a("maximum", b),
    "minimum": lambda a, b: a("minimum", b),
    "clamp": _clamp,
    "clamp_min": lambda x, low: _clamp(x, low, None),
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "lerp": _lerp,
    "addcmul": lambda x, a, b, value: x + value * a * b,
    "addcdiv": lambda x, a, b, value: x + value * a / b,
    "where": lambda condition, a, b: condition.choose(a, b),
    "masked_fill": lambda x, mask, value: mask.choose(value, x),
    "tanh_backward": lambda g, y: g * (1 - y * y),
    "sigmoid_backward": lambda g, y: g * (1 - y) * y,
    "threshold_backward": lambda g, x, threshold: (x <= threshold).choose(0, g),
    "silu_backward": lambda g, x: g * x.activation("silu", 1),
    "gelu_backward": lambda g, x, approximate: g * x.activation(_gelu(approximate), 1),
}
# These two only choose between their operands, so they also serve bools.
_CHOICES = ("where", "masked_fill")

_COPIES = ("clone", "_to_copy", "lift_fresh_copy", "alias_copy", "expand_copy")
_LOGIC: dict[str, Callable[..., Term]] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": Term.differs,
    "not": operator.invert,
}
_COMPARISONS: dict[str, Callable[..., Term]] = {
    "eq": Term.equals,
    "ne": Term.differs,
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
}


def _on_numbers(rule: Rule, on_truths: Rule | None = None) -> Rule:
    def checked(builder: Builder, layout: Layout, *args: Any) -> Operand:
        if layout.dtype is not torch.bool:
            return rule(builder, layout, *args)
        require(on_truths)
        assert on_truths is not None
        return on_truths(builder, layout, *args)

    return checked


def _logical(function: Callable[..., Term]) -> Rule:
    return formula(lambda x, *rest: function(*[x.scope.term(each).truth() for each in (x, *rest)]))


def _bitwise(name: str) -> Rule:
    on_bits = formula(lambda a, b=-1: a("bit_xor" if name == "not" else f"bit_{name}", b))
    return _on_numbers(on_bits, _logical(_LOGIC[name]))


@functools.cache
def _common_type(*kinds: tuple[Any, ...]) -> torch.dtype:
    """Each kind is a dtype and a number of axes, or the type of a number."""
    a, b = [
        torch.empty([1] * kind[1], dtype=kind[0], device="cpu") if kind[1:] else kind[0](1)
        for kind in kinds
    ]
    return torch.result_type(a, b)


def _kind(arg: Any) -> tuple[Any, ...]:
    if type(arg) is View:
        return arg.dtype, min(len(arg.sizes), 1)
    if type(arg) is Value:
        return (arg.number,)
    return (type(arg) if isinstance(arg, int | float | complex) else int,)


def _comparing(function: Callable[..., Term]) -> Rule:
    """Both sides are first rounded to their common type, as in torch."""

    def rule(builder: Builder, layout: Layout, *sides: Any) -> Operand:
        dtype = _common_type(*map(_kind, sides))
        require(not dtype.is_complex)
        scope, common = Scope(builder, layout, dtype), layout._replace(dtype=dtype)
        if dtype is not scope.dtype:
            sides = tuple([x if _kind(x)[0] is dtype else builder.copy(x, common) for x in sides])
        return function(*map(scope.term, sides)).operand

    return rule


def _copy(builder: Builder, layout: Layout, source: Any, *_: Any) -> Operand:
    return builder.operand(source, layout.sizes)


def _isinf(builder: Builder, layout: Layout, x: View) -> Operand:
    require(x.dtype.is_floating_point)
    return Scope(builder, layout, x.dtype).term(x)("abs").equals(math.inf).operand


RULES: dict[str, Rule] = {
    **{name: _on_numbers(formula(function)) for name, function in _FORMULAS.items()},
    **{name: formula(_FORMULAS[name]) for name in _CHOICES},
    "mul": _on_numbers(formula(operator.mul), _logical(operator.and_)),
    **{f"logical_{name}": _logical(function) for name, function in _LOGIC.items()},
    **{f"bitwise_{name}": _bitwise(name) for name in _LOGIC},
    **{name: _comparing(function) for name, function in _COMPARISONS.items()},
    "isnan": lambda builder, layout, x: _comparing(Term.differs)(builder, layout, x, x),
    **dict.fromkeys(
        ("copy", "fill"), lambda builder, layout, _, *rest: _copy(builder, layout, *rest)
    ),
    **dict.fromkeys(("full", "full_like"), lambda b, layout, _, *rest: _copy(b, layout, *rest)),
    **dict.fromkeys(("zero", "zeros", "zeros_like", "new_zeros"), lambda *_: 0),
}
RULES.update(dict.fromkeys(_COPIES, _copy), isinf=_isinf, nan_to_num=_nan_to_num)
