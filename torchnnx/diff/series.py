"""The derivatives of elementary functions, from order 0 to n.

Those that take a scale s give sʳ f⁽ʳ⁾(x), which stays in range where f⁽ʳ⁾(x) would not.
"""

import math
from typing import Any

import torch
from torch import Tensor

from torchnnx._core.kinds import total
from torchnnx._kernels.composed.activation_formulas import gaussian

_SINC_TERMS = 16  # of each series, and one more for each order
_DIRECT_POWERS = 8  # beyond, a power may underflow though its product with a factorial does not


def beside(x: Tensor, value: Any) -> Tensor:
    """A number or a tensor with the dtype and device of x. A number is not copied from the host."""
    return value.to(x) if isinstance(value, Tensor) else x.new_full((), value)


def exponential(n: int, x: Tensor, base: Any) -> list[Tensor]:
    rate, derivatives = beside(x, base), [base**x]
    rate = rate.masked_fill(rate == 0, 1).log()  # as in stock, 0 ** x is flat
    for _ in range(n):
        derivatives.append(derivatives[-1] * rate)
    return derivatives


def logarithm(n: int, value: Tensor, x: Tensor, s: Tensor, factor: float = 1) -> list[Tensor]:
    ratio, derivatives = s / x, [value]
    for r in range(1, n + 1):
        derivatives.append(ratio * factor if r == 1 else derivatives[-1] * ratio * (1 - r))
    return derivatives


def power(n: int, x: Tensor, s: Tensor, p: Any) -> list[Tensor]:
    """A derivative that vanishes everywhere does so at x = 0 too."""
    falling: Any = 1.0
    # A complex quotient would lose the sign of a zero, and with it the side of the branch cut.
    base = torch.complex(x.real / s, x.imag / s) if x.is_complex() else x / s
    size, derivatives = s**p, [x**p]
    for r in range(1, n + 1):
        falling = falling * (p - (r - 1))
        if not isinstance(p, Tensor) and falling and r > max(p.real + 2, _DIRECT_POWERS):
            derivatives.append(derivatives[-1] / base * (p - (r - 1)))
            continue
        if isinstance(p, Tensor):
            powers = torch.where((falling == 0) & (base == 0), 1, base) ** (p - r)
        else:
            powers = base ** (p - r if falling else 0)
        derivatives.append(powers * size * falling)
    return derivatives


def sine(n: int, x: Tensor) -> list[Tensor]:
    turns = [x.sin(), x.cos()]
    return [-turns[r % 2] if r & 2 else turns[r % 2] for r in range(n + 1)]


def riccati(n: int, value: Tensor, a: int, b: int, c: int) -> list[Tensor]:
    """Of a function with t' = a + b t + c t², by Leibniz's rule."""
    t = [value]
    for m in range(n):
        rest = total([c * math.comb(m, j) * t[j] * t[m - j] for j in range(m + 1)]) + a * (m == 0)
        t.append(rest + b * t[m] if b else rest)
    return t


def error_function(n: int, value: Tensor, x: Tensor, rate: float, factor: float) -> list[Tensor]:
    """Of a function whose slope is `factor * exp(-rate x² / 2)`."""
    return [value, *[each * factor for each in gaussian(n - 1, x.clamp(-1e3, 1e3), rate)]][: n + 1]


def inverse(
    n: int, value: Tensor, x: Tensor, s: Tensor, constant: int, sign: int, a: float
) -> list[Tensor]:
    """Of a function whose slope is g = qᵃ for q = constant + sign x², by q g' = a q' g."""
    size = x.detach().abs().clamp(min=1)  # q is kept as q / size², which cannot overflow
    u, one, step = x / size, 1 / size, s / size
    q = u * u + one * one if constant == sign else sign * ((x - 1) * one) * ((x + 1) * one)
    linear, square = 2 * sign * u * step / q, 2 * sign * step * step / q
    g = [q**a * (step * one if a == -1 else step)]
    for m in range(n - 1):
        curved = m * (a - (m - 1) / 2) * square * g[m - 1] if m else 0
        g.append((a - m) * linear * g[m] + curved)
    return [value, *g][: n + 1]


def sinc(n: int, x: Tensor) -> list[Tensor]:
    """With z = πx, z f⁽ʳ⁾ + r f⁽ʳ⁻¹⁾ = sin⁽ʳ⁾ z. Near 0 that cancels, and a series serves."""
    z = x * math.pi
    turns, derivatives = sine(3, z), list[Tensor]()
    for r in range(n + 1):
        is_near = z.abs() < r + 1
        near = torch.where(is_near, z, 0)
        square = near * near
        even: Any = 1
        odd: Any = 1
        for k in range(2 * (_SINC_TERMS + r), 0, -2):
            even = 1 - even * square / ((r + k) * (r + k + 1))
            odd = 1 - odd * square / ((r + k + 1) * (r + k + 2))
        series = (turns[(r + 1) % 4] * even + turns[r % 4] * odd * near / (r + 2)) / (r + 1)
        far = (turns[r % 4] - (r * derivatives[-1] if r else 0)) / torch.where(is_near, 1, z)
        derivatives.append(torch.where(is_near, series, far))
    return [each * math.pi**r for r, each in enumerate(derivatives)]
