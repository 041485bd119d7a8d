"""One row per elementwise activation. Its function, module and drop-in names all derive from it."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from torchnnx._series import Series, where


class Row(NamedTuple):
    name: str  # also the kName of its definition in csrc/core/activation/definitions.h
    doc: str
    # For devices without kernels: f(x, first, second), where x and `first` are Taylor series.
    formula: Callable[[Series, Series, float], Series]
    module: str | None = None  # its namesake in torch.nn; the one in torch.nn.functional is `name`
    defaults: tuple[tuple[str, Any], ...] = ()  # its parameters, at most two
    stock_only: tuple[str, ...] = ()  # further parameters, which only the drop-in layer offers
    aliases: tuple[str, ...] = ()
    learns: bool = False  # the first parameter may be a tensor
    integers: tuple[int, int | None] | None = None  # the bounds that it clamps integers to
    degree: float = math.inf  # derivatives beyond this order are zero
    # For which parameters the derivatives at the output equal those at the input.
    output_suffices: Callable[[float, float], bool] = lambda first, second: False
    requires: tuple[str, Callable[[float, float], bool]] | None = None
    variants: tuple[tuple[str, str], ...] = ()  # the row that each value of a string picks


def _always(first: float, second: float) -> bool:
    return True


def _exact_in_every_dtype(first: float, second: float) -> bool:
    return first % 1 == 0 and second % 1 == 0 and first >= -256 and second <= 256


def _gated(x: Series, gate: Callable[[Series], Series]) -> Series:
    """x gate(x), for a gate that is exactly 0 or 1 far out, where x alone could overflow it."""
    near = x.clamp(-1e3, 1e3)
    return where(x.value >= 1e3, x, near * gate(near))


def _exponential_unit(x: Series, alpha: Any, scale: Any = 1.0) -> Series:
    left = (where(x.value > 0, 0.0, x) / scale).expm1() * alpha
    return where(x.value > 0, x, where(x.value == 0, left.without_curvature(), left))


def _softsign(x: Series) -> Series:
    sign = x.value.sign()
    denominator = x * sign + 1
    return where(x.value.abs() < 1, x / denominator, (x.constant(1.0) / denominator - 1) * -sign)


_ROWS = (
    Row(
        "relu",
        "max(x, 0). Also takes integers.",
        lambda x, *_: x.clamp(0, math.inf),
        "ReLU",
        integers=(0, None),
        degree=1,
        output_suffices=_always,
    ),
    Row(
        "leaky_relu",
        "x where x > 0, else negative_slope * x.",
        lambda x, slope, _: where(x.value > 0, x, x * slope),
        "LeakyReLU",
        (("negative_slope", 0.01),),
        aliases=("leakyrelu",),
        learns=True,
        degree=1,
        output_suffices=lambda slope, _: slope >= 0,
    ),
    Row(
        "relu6",
        "x clamped to [0, 6]. Also takes integers.",
        lambda x, *_: x.clamp(0, 6),
        "ReLU6",
        integers=(0, 6),
        degree=1,
        output_suffices=_always,
    ),
    Row(
        "hardtanh",
        "x clamped to [min_val, max_val].",
        lambda x, low, high: x.clamp(low.value, high),
        "Hardtanh",
        (("min_val", -1.0), ("max_val", 1.0)),
        degree=1,
        output_suffices=_exact_in_every_dtype,
        requires=("min_val <= max_val", lambda low, high: low <= high),
    ),
    Row(
        "softshrink",
        "x moved toward 0 by lambd, and 0 within lambd of it.",
        lambda x, lambd, _: where(x.value.abs() <= lambd.value, 0.0, x - lambd * x.value.sign()),
        "Softshrink",
        (("lambd", 0.5),),
        degree=1,
        requires=("lambd >= 0", lambda lambd, _: lambd >= 0),
    ),
    Row(
        "trelu",
        "x where x > theta, else 0.",
        lambda x, theta, _: where(x.value <= theta.value, 0.0, x),
        defaults=(("theta", 1.0),),
        degree=1,
    ),
    Row(
        "hardsigmoid",
        "relu6(x + 3) / 6.",
        lambda x, *_: (x.clamp(-3, 3) + 3) / 6,
        "Hardsigmoid",
        degree=1,
    ),
    Row(
        "hardswish",
        "x * hardsigmoid(x).",
        lambda x, *_: where(x.value >= 3, x, where(x.value <= -3, 0.0, x * (x + 3) / 6)),
        "Hardswish",
        degree=2,
    ),
    Row(
        "elu",
        "x where x > 0, else alpha * (exp(x) - 1).",
        lambda x, alpha, _: _exponential_unit(x, alpha),
        "ELU",
        (("alpha", 1.0),),
        learns=True,
    ),
    Row(
        "celu",
        "x where x > 0, else alpha * (exp(x / alpha) - 1).",
        lambda x, alpha, _: _exponential_unit(x, alpha, alpha),
        "CELU",
        (("alpha", 1.0),),
        learns=True,
        requires=("alpha != 0", lambda alpha, _: alpha != 0),
    ),
    Row(
        "selu",
        "1.0507... * elu(x, 1.6732...), which keeps a unit variance.",
        lambda x, *_: _exponential_unit(x, 1.6732632423543772) * 1.0507009873554805,
        "SELU",
    ),
    Row("sigmoid", "1 / (1 + exp(-x)).", lambda x, *_: x.sigmoid(), "Sigmoid"),
    Row("logsigmoid", "log(sigmoid(x)).", lambda x, *_: -(-x).softplus(), "LogSigmoid"),
    Row(
        "softplus",
        "log(1 + exp(beta * x)) / beta, with no threshold.",
        lambda x, beta, limit: where((x * beta).value > limit, x, (x * beta).softplus() / beta),
        "Softplus",
        (("beta", 1.0),),
        stock_only=("threshold",),
        requires=("beta != 0", lambda beta, _: beta != 0),
    ),
    Row("tanh", "The hyperbolic tangent.", lambda x, *_: x.tanh(), "Tanh"),
    Row("tanhshrink", "x - tanh(x).", lambda x, *_: x - x.tanh(), "Tanhshrink"),
    Row("lisht", "x * tanh(x).", lambda x, *_: x * x.tanh()),
    Row(
        "logcosh",
        "log(cosh(x)).",
        lambda x, *_: x.abs() + ((x.abs() * -2).expm1() / 2).log1p(),
    ),
    Row(
        "silu",
        "x * sigmoid(x).",
        lambda x, *_: _gated(x, Series.sigmoid),
        "SiLU",
        aliases=("swish",),
    ),
    Row(
        "mish",
        "x * tanh(softplus(x)).",
        lambda x, *_: _gated(x, lambda x: x.softplus().tanh()),
        "Mish",
    ),
    Row(
        "gelu",
        'x times the normal distribution function of x, or with "tanh" its approximation.',
        lambda x, *_: _gated(x, lambda x: (x * -(0.5**0.5)).erfc() / 2),
        "GELU",
        (("approximate", "none"),),
        variants=(("none", "gelu"), ("tanh", "gelu_tanh")),
    ),
    Row(
        "gelu_tanh",
        "x * sigmoid(sqrt(8 / pi) * (x + 0.044715 * x^3)).",
        lambda x, *_: _gated(
            x, lambda x: ((x + x * x * x * 0.044715) * (8 / math.pi) ** 0.5).sigmoid()
        ),
    ),
    Row("softsign", "x / (1 + |x|).", lambda x, *_: _softsign(x), "Softsign"),
    Row("sin", "The sine.", lambda x, *_: x.sin()),
)

ROWS = {row.name: row for row in _ROWS}
_ONLY_VARIANTS = {name for row in _ROWS for _, name in row.variants if name != row.name}
# By the names of the public functions, aliases included.
PUBLIC_ROWS = {
    name: row
    for row in _ROWS
    if row.name not in _ONLY_VARIANTS
    for name in (row.name, *row.aliases)
}


class Formula(NamedTuple):
    """A row of the table, with its two numbers."""

    name: str
    first: float = 0.0
    second: float = 0.0


class Spec(NamedTuple):
    formula: Formula
    parameter: Tensor | None = None  # a vector, in place of the first number

    def output_suffices(self) -> bool:
        """Whether the derivatives at the output equal those at the input."""
        name, first, second = self.formula
        return self.parameter is None and ROWS[name].output_suffices(first, second)
