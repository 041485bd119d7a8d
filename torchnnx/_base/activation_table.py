"""One row per elementwise activation. Its function, module and drop-in names all derive from it."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor


class Formula(NamedTuple):
    """A definition in csrc/core/activation/definitions.h, with its two numbers."""

    name: str
    first: float = 0.0
    second: float = 0.0  # for a row with a `bend`, whether the call was in place


class Row(NamedTuple):
    name: str  # also the kName of its definition in csrc/core/activation/definitions.h
    doc: str
    module: str | None = None  # its namesake in torch.nn; the one in torch.nn.functional is `name`
    defaults: tuple[tuple[str, Any], ...] = ()  # its parameters, at most two
    stock_only: tuple[str, ...] = ()  # further parameters, which only the drop-in layer offers
    aliases: tuple[str, ...] = ()
    learns: bool = False  # the first parameter may be a tensor
    integers: tuple[int, int | None] | None = None  # the bounds that it clamps integers to
    degree: float = math.inf  # derivatives beyond this order are zero
    # For which parameters the derivatives at the output equal those at the input.
    output_suffices: Callable[[float, float], bool] = lambda first, second: False
    # If stock's slope is a function of the result: the derivative of that function.
    bend: Callable[[float, float], Formula | None] | None = None
    # Whether stock's derivatives read other tensors than its input, which is then free to change.
    spares_input: bool = False
    requires: tuple[str, Callable[[float, float], bool]] | None = None
    variants: tuple[tuple[str, str], ...] = ()  # the row that each value of a string picks


def _always(first: float, second: float) -> bool:
    return True


def _linear_bend(slope: float, in_place: float) -> Formula | None:
    return Formula("linear_bend", slope) if in_place else None


def _exact_in_every_dtype(first: float, second: float) -> bool:
    return first % 1 == 0 and second % 1 == 0 and first >= -256 and second <= 256


_ROWS = (
    Row(
        "relu",
        "max(x, 0). Also takes integers.",
        "ReLU",
        integers=(0, None),
        degree=1,
        output_suffices=_always,
    ),
    Row(
        "leaky_relu",
        "x where x > 0, else negative_slope * x.",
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
        "ReLU6",
        integers=(0, 6),
        degree=1,
        output_suffices=_always,
    ),
    Row(
        "hardtanh",
        "x clamped to [min_val, max_val].",
        "Hardtanh",
        (("min_val", -1.0), ("max_val", 1.0)),
        degree=1,
        output_suffices=_exact_in_every_dtype,
        requires=("min_val <= max_val", lambda low, high: low <= high),
    ),
    Row(
        "softshrink",
        "x moved toward 0 by lambd, and 0 within lambd of it.",
        "Softshrink",
        (("lambd", 0.5),),
        degree=1,
        requires=("lambd >= 0", lambda lambd, _: lambd >= 0),
    ),
    Row("trelu", "x where x > theta, else 0.", defaults=(("theta", 1.0),), degree=1),
    Row("hardsigmoid", "relu6(x + 3) / 6.", "Hardsigmoid", degree=1),
    Row("hardswish", "x * hardsigmoid(x).", "Hardswish", degree=2),
    Row(
        "elu",
        "x where x > 0, else alpha * (exp(x) - 1).",
        "ELU",
        (("alpha", 1.0),),
        learns=True,
        bend=lambda alpha, in_place: _linear_bend(float(alpha != 0), in_place),
    ),
    Row(
        "celu",
        "x where x > 0, else alpha * (exp(x / alpha) - 1).",
        "CELU",
        (("alpha", 1.0),),
        learns=True,
        bend=lambda alpha, in_place: _linear_bend(1 / alpha, in_place) if alpha else None,
        requires=("alpha != 0", lambda alpha, _: alpha != 0),
    ),
    Row(
        "selu",
        "1.0507... * elu(x, 1.6732...), which keeps a unit variance.",
        "SELU",
        bend=lambda _, in_place: _linear_bend(1.0, in_place),
    ),
    Row(
        "sigmoid",
        "1 / (1 + exp(-x)).",
        "Sigmoid",
        bend=lambda *_: Formula("quadratic_bend", -1.0, 0.5),
        spares_input=True,
    ),
    Row("logsigmoid", "log(sigmoid(x)).", "LogSigmoid"),
    Row(
        "softplus",
        "log(1 + exp(beta * x)) / beta, with no threshold.",
        "Softplus",
        (("beta", 1.0),),
        stock_only=("threshold",),
        requires=("beta != 0", lambda beta, _: beta != 0),
    ),
    Row(
        "tanh",
        "The hyperbolic tangent.",
        "Tanh",
        bend=lambda *_: Formula("quadratic_bend", -2.0, 1.0),
        spares_input=True,
    ),
    Row("tanhshrink", "x - tanh(x).", "Tanhshrink", spares_input=True),
    Row("lisht", "x * tanh(x)."),
    Row("logcosh", "log(cosh(x))."),
    Row("silu", "x * sigmoid(x).", "SiLU", aliases=("swish",)),
    Row("mish", "x * tanh(softplus(x)).", "Mish"),
    Row(
        "gelu",
        'x times the normal distribution function of x, or with "tanh" its approximation.',
        "GELU",
        (("approximate", "none"),),
        variants=(("none", "gelu"), ("tanh", "gelu_tanh")),
    ),
    Row("gelu_tanh", "x * sigmoid(sqrt(8 / pi) * (x + 0.044715 * x^3))."),
    Row("softsign", "x / (1 + |x|).", "Softsign"),
    Row("sin", "The sine."),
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


def bend_of(formula: Formula) -> Formula | None:
    name, first, second = formula
    bend = ROWS[name].bend if name in ROWS else None
    return None if bend is None else bend(first, second)


class Spec(NamedTuple):
    formula: Formula
    parameter: Tensor | None = None  # a vector, in place of the first number

    def output_suffices(self) -> bool:
        """Whether the derivatives at the output equal those at the input."""
        name, first, second = self.formula
        return self.parameter is None and ROWS[name].output_suffices(first, second)

    def in_place(self) -> "Spec":
        if self.parameter is not None or ROWS[self.formula.name].bend is None:
            return self
        return Spec(self.formula._replace(second=1.0))
