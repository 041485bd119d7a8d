"""Measures the activations against mpmath. Run as a module, it prints their errors and stock's."""

import functools
import itertools
import math
import sys

import mpmath
import torch

from support.activation_reference import FORMS, nested_derivatives

ORDER = 4
DTYPES = [torch.float32, torch.float64]
# Within this distance of one of its zeros, a derivative's bound is absolute.
NEAR_ZERO = 0.25


def grid(dtype, count):
    """Dense where the functions bend, then the tails out to the ends of the dtype's range."""
    info, generator = torch.finfo(dtype), torch.Generator().manual_seed(0)

    def spread(low, high, share):
        steps = round(count * share)
        jitter = torch.rand(steps, dtype=torch.float64, device="cpu", generator=generator)
        return low + (torch.arange(steps, device="cpu") + jitter) * ((high - low) / steps)

    smallest = info.tiny * info.eps
    far = torch.cat(
        [
            spread(6, 40, 0.06),
            spread(40, -1.05 * math.log(smallest), 0.04),
            spread(-20, 25, 0.04).exp2(),
            spread(math.log2(smallest), math.log2(info.max) - 1, 0.01).exp2(),
            torch.tensor([smallest, info.tiny, info.max], dtype=torch.float64, device="cpu"),
        ]
    )
    return torch.cat([spread(-2, 2, 0.35), spread(-6, 6, 0.35), far, -far]).to(dtype)


def exact_derivatives(function, x, order):
    """Central differences, at enough bits to leave over 70 correct even in a vanishing tail."""
    size = min(abs(x), 20)
    step_bits = 48 + max(0, -math.frexp(x)[1])
    tail_bits = 3 * min(abs(x), 400) + size**3 / 8
    with mpmath.workprec(int(90 + order * step_bits + tail_bits + max(0, math.frexp(x)[1]))):
        step, reach = mpmath.ldexp(1, -step_bits), (order + 1) // 2
        row = [function(x + i * step) for i in range(-reach, reach + 1)]
        results, noise = [], abs(row[reach]) * mpmath.eps * 2**12
        for n in range(order + 1):
            difference = (row[(len(row) - 1) // 2] + row[len(row) // 2]) / 2
            results.append(difference / step**n if abs(difference) > noise else mpmath.mpf(0))
            row = [b - a for a, b in itertools.pairwise(row)]
        return results


@functools.cache
def reference(index, dtype, count, order=ORDER):
    """The points, and for each order the exact value as a sum of two float64 tensors."""
    form = FORMS[index]
    x = grid(dtype, count)
    x = x[[value not in form.kinks for value in x.tolist()]]
    exact = [exact_derivatives(form.exact, value, order + 1) for value in x.tolist()]
    high = [[float(value) for value in row] for row in exact]
    low = [[float(value - float(value)) for value in row] for row in exact]
    return x, *(torch.tensor(part, dtype=torch.float64, device="cpu").T for part in (high, low))


def ulp(values, dtype):
    info = torch.finfo(dtype)
    exponents = torch.frexp(values.abs().clamp(info.tiny, info.max)).exponent
    return torch.exp2(exponents.double() - 1) * info.eps


def worst_errors(function, index, dtype, count, order=ORDER):
    """For each order: the largest error in ulp, where it is, and the false NaNs and infinities."""
    x, high, low = reference(index, dtype, count, order)
    results = nested_derivatives(function, x.to(torch.get_default_device()), order)
    worst = []
    for n, result in enumerate(results):
        scale = high[n].abs()
        if n > 0:
            scale = scale.maximum(NEAR_ZERO * high[n + 1].abs())
        errors = ((result.cpu().double() - high[n]) - low[n]).abs() / ulp(scale, dtype)
        broken = ~errors.isfinite() & (result.cpu() != high[n].to(dtype))
        errors = errors.nan_to_num(0, 0)
        worst.append((errors.max().item(), x[errors.argmax()].item(), int(broken.sum())))
    return worst


def figure(error, _, broken):
    text = f"{error:.1f}" if error < 1000 else f"{error:.0e}" if error < 1e6 else "lost"
    return text + "†" * (broken > 0)


def print_table(dtype, count):
    print(f"\n### {str(dtype).removeprefix('torch.')}\n")
    print("| Function | Value | 1st | 2nd | 3rd | 4th | Stock: value | 1st | 2nd | 3rd | 4th |")
    print("|---|" + "--:|" * 10)
    for index, form in enumerate(FORMS):
        ours, stock = (worst_errors(f, index, dtype, count) for f in (form.ours, form.stock))
        print(f"| `{form}` |", " | ".join(figure(*each) for each in ours + stock), "|")


if __name__ == "__main__":
    for each in DTYPES:
        print_table(each, int(sys.argv[1]) if len(sys.argv) > 1 else 2000)
