"""Each activation's derivative of any order, in torch's ops.

`n` counts derivatives by x. The smooth ones are computed left of zero, where nothing overflows, and
then reflected.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, where

_FAR = 1e3  # beyond this, every exponential here is zero


def _identity(n: int, x: Tensor) -> Tensor:
    return x if n == 0 else torch.full_like(x, n == 1)


def _left_of_zero(x: Tensor) -> Tensor:
    return (-x.abs()).clamp(min=-_FAR)


def _reflected(n: int, x: Tensor, left: Tensor) -> Tensor:
    """For f(x) = x + g(-x) right of zero and g(x) left of it, from g's derivative at -|x|."""
    return where(x >= 0 if n == 0 else x > 0, _identity(n, x) + (-1) ** n * left, left)


def _gated(n: int, x: Tensor, gate: Callable[[int, Tensor], Sequence[Tensor]]) -> Tensor:
    """x gate(x), for a gate with gate(x) + gate(-x) = 1. It gives all its derivatives to n."""
    a = _left_of_zero(x)
    g = gate(n, a)
    return _reflected(n, x, a * g[n] + n * g[n - 1])


def _logistic(n: int, a: Tensor) -> list[Tensor]:
    """For a <= 0, by Leibniz's rule on s'' = s' (1 - 2 s)."""
    t = a.exp()
    s, difference = [t / (1 + t), t / (1 + t) ** 2], -a.expm1() / (1 + t)
    for m in range(n - 1):
        rest = sum(math.comb(m, j) * s[j + 1] * s[m - j] for j in range(m))
        s.append(s[m + 1] * difference - 2 * rest)
    return s


def gaussian(n: int, x: Tensor, rate: float) -> list[Tensor]:
    """exp(-rate x² / 2) and its derivatives to n."""
    g = [(x * x * (-rate / 2)).exp()]
    for m in range(n):
        g.append(-rate * (x * g[m] + m * g[m - 1]))
    return g


def _normal(n: int, a: Tensor) -> list[Tensor]:
    densities = [each / (2 * math.pi) ** 0.5 for each in gaussian(n - 1, a, 1)]
    return [(a * -(0.5**0.5)).erfc() / 2, *densities]


def _logistic_of_cubic(n: int, a: Tensor) -> list[Tensor]:
    linear, cubic = (8 / math.pi) ** 0.5, 0.044715 * (8 / math.pi) ** 0.5
    outer = _logistic(n, a * (linear + cubic * a * a))
    slope: list[Any] = [linear + 3 * cubic * a * a, 6 * cubic * a, 6 * cubic]
    gate: list[Any] = []  # the derivatives of outer's k-th, from those of its (k + 1)-th
    for k in range(n, -1, -1):
        gate = [outer[k]] + [
            sum(math.comb(m, j) * slope[j] * gate[m - j] for j in range(min(m + 1, 3)))
            for m in range(len(gate))
        ]
    return gate


def sigmoid(n: int, x: Tensor, *_: Any) -> Tensor:
    left = _logistic(n, -x.abs())[n]
    return where(x > 0, int(n == 0) - (-1) ** n * left, left)


def tanh(n: int, x: Tensor, *_: Any) -> Tensor:
    return x.tanh() if n == 0 else 2.0 ** (n + 1) * sigmoid(n, 2 * x)


def _softplus(n: int, x: Tensor) -> Tensor:
    return sigmoid(n - 1, x) if n > 0 else x.clamp(min=0) + (-x.abs()).exp().log1p()


def _clamp(n: int, x: Tensor, low: Any, high: Any) -> Tensor:
    if n == 0:
        return where(x <= low, low, where(x >= high, high, x))
    return where((x <= low) | (x >= high), 0, _identity(n, x))


def _joined(n: int, x: Tensor, left: Tensor, right: Any) -> Tensor:
    """At zero itself, stock has the slope of the left piece and the curvature of the right one."""
    return where(x > 0 if n == 1 else x >= 0, right, left)


def _exponential(n: int, x: Tensor) -> Tensor:
    return x.clamp(max=0).expm1() if n == 0 else x.clamp(max=0).exp()


def elu(n: int, x: Tensor, alpha: Any, *_: Any) -> Tensor:
    return _joined(n, x, alpha * _exponential(n, x), _identity(n, x))


def _celu_left(k: int, n: int, x: Tensor, alpha: Tensor) -> Tensor:
    """Of alpha (exp(x / alpha) - 1), also k times by alpha."""
    y = (x / alpha).clamp(-_FAR, _FAR)
    if n == 0 and k < 2:
        return (
            alpha * y.expm1()
            if k == 0
            else where(y > 64, y.exp() * (1 - y), y.expm1() - y.exp() * y)
        )
    previous: Any = 0
    laguerre: Any = 1
    for j in range(k):
        previous, laguerre = laguerre, -(y + 2 * j + n - 1) * laguerre - j * (j + n - 2) * previous
    return y.exp() * laguerre / alpha ** (n + k - 1)


def hardswish(n: int, x: Tensor, *_: Any) -> Tensor:
    inner = x * (x + 3) / 6 if n == 0 else _identity(n - 1, x + 1.5) / 3
    return where((x <= -3) | (x.isnan() & (n > 1)), 0, where(x >= 3, _identity(n, x), inner))


def softplus(n: int, x: Tensor, beta: Tensor, threshold: float) -> Tensor:
    return where(x * beta > threshold, _identity(n, x), _softplus(n, x * beta) * beta ** (n - 1))


def lisht(n: int, x: Tensor, *_: Any) -> Tensor:
    near = x.clamp(-_FAR, _FAR)
    return x * x.tanh() if n == 0 else near * tanh(n, near) + n * tanh(n - 1, near)


def logcosh(n: int, x: Tensor, *_: Any) -> Tensor:
    return tanh(n - 1, x) if n > 0 else x.abs() + ((x.abs() * -2).expm1() / 2).log1p()


def mish(n: int, x: Tensor, *_: Any) -> Tensor:
    """With t = exp(-|x|), the gate, or right of zero what it lacks of 1, is a rational function."""
    a, right = _left_of_zero(x), (x >= 0 if n == 0 else x > 0).to(x.dtype)
    t = a.exp()
    squares, gate = (1 + right) * t * t, list[Tensor]()
    for m in range(n + 1):
        known = sum(
            math.comb(m, j) * (2.0**j * squares + 2 * t) * gate[m - j] for j in range(1, m + 1)
        )
        numerator = 2.0**m * squares + 2 * t * (1 - right)
        gate.append((numerator - known) / (squares + 2 * t + 2 - right))
    return _reflected(n, x, a * gate[n] + n * gate[n - 1])


def softsign(n: int, x: Tensor, *_: Any) -> Tensor:
    if n == 0:
        return where(x.isinf(), x.sign(), x / (1 + x.abs()))
    return (-x.sign()) ** (n - 1) * math.gamma(n + 1) * (1 + x.abs()) ** (-n - 1)


# f(n, x, first, second), with a tensor for the first number.
FORMULAS: dict[str, Callable[..., Tensor]] = {
    **{
        f.__name__: f
        for f in (elu, hardswish, lisht, logcosh, mish, sigmoid, softplus, softsign, tanh)
    },
    "relu": lambda n, x, *_: where(x <= 0, 0, _identity(n, x)),
    "leaky_relu": lambda n, x, slope, _: _identity(n, x) * (where(x > 0, 1, slope) if n < 2 else 1),
    "relu6": lambda n, x, *_: _clamp(n, x, 0, 6),
    "hardtanh": _clamp,
    "softshrink": lambda n, x, lambd, _: where(
        x.abs() <= lambd, 0, _identity(n, x - lambd * x.sign())
    ),
    "trelu": lambda n, x, theta, _: where(x <= theta, 0, _identity(n, x)),
    "hardsigmoid": lambda n, x, *_: (_clamp(n, x, -3, 3) + 3 * (n == 0)) / 6,
    "celu": lambda n, x, alpha, _: _joined(n, x, _celu_left(0, n, x, alpha), _identity(n, x)),
    "selu": lambda n, x, *_: 1.0507009873554805 * elu(n, x, 1.6732632423543772),
    "logsigmoid": lambda n, x, *_: -((-1) ** n) * _softplus(n, -x),
    "tanhshrink": lambda n, x, *_: x.tanh() ** 2 if n == 1 else _identity(n, x) - tanh(n, x),
    "silu": lambda n, x, *_: _gated(n, x, _logistic),
    "gelu": lambda n, x, *_: _gated(n, x, _normal),
    "gelu_tanh": lambda n, x, *_: _gated(n, x, _logistic_of_cubic),
    "sin": lambda n, x, *_: (x.cos() if n % 2 else x.sin()) * (-1) ** (n // 2),
    "quadratic_bend": lambda n, x, scale, rate: (
        scale * (rate * x).tanh() if n == 0 else -2 * _identity(n, x)
    ),
    "linear_bend": lambda n, x, slope, _: where((x < 0) & (n == 0), slope, 0),
}

# f(k, n, x, parameter): also k >= 1 times by the parameter, for the rows that learn theirs.
BY_PARAMETER: dict[str, Callable[..., Tensor]] = {
    "leaky_relu": lambda k, n, x, _: where((x > 0) | (k > 1), 0, _identity(n, x)),
    "elu": lambda k, n, x, _: (
        _joined(n, x, _exponential(n, x), 0) if k == 1 else torch.zeros_like(x)
    ),
    "celu": lambda k, n, x, alpha: _joined(n, x, _celu_left(k, n, x, alpha), 0),
}
