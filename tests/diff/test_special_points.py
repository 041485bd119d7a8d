"""Each elementwise rule against mpmath, at its special points and in its tails."""

import math

import mpmath as mp
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import torchnnx as nx
from torchnnx.diff.rules import RULES
from torchnnx.diff.rules.table import Rule, checked

pytestmark = pytest.mark.filterwarnings("error::torchnnx.LaplacianFallbackWarning")
ORDER = 6
NEAR_ZERO = (0, 1e-30, 1e-8, -1e-4, 0.3)
LINE = (*NEAR_ZERO, -1, 2.5, 7, -25, 60)
POSITIVE = (1e-5, 0.3, 1, 7, 1e4, 1e30)
INSIDE = (*NEAR_ZERO, -0.9, 1 - 2**-12)


def sigmoid(x):
    return 1 / (1 + mp.exp(-x))


def softplus(x):
    return mp.log1p(mp.exp(x))


def gelu_tanh(x):
    return x * sigmoid(mp.sqrt(8 / mp.pi) * (x + mp.mpf("0.044715") * x**3))


# Ours, the exact function, and the points.
FUNCTIONS = {
    **{n: (getattr(torch, n), getattr(mp, n), LINE) for n in ("exp", "expm1", "sinh", "cosh")},
    **{n: (getattr(torch, n), getattr(mp, n), LINE) for n in ("sin", "cos", "tanh", "erf", "erfc")},
    **{n: (getattr(torch, n), getattr(mp, n), (*LINE, 1e30)) for n in ("atan", "asinh")},
    **{n: (getattr(torch, n), getattr(mp, n), INSIDE) for n in ("asin", "acos", "atanh")},
    **{n: (getattr(torch, n), getattr(mp, n), POSITIVE) for n in ("log", "log10", "sqrt")},
    "tan": (torch.tan, mp.tan, (*NEAR_ZERO, 1.57, 60)),
    "acosh": (torch.acosh, mp.acosh, (1 + 2**-12, 2, 1e4, 1e30)),
    "exp2": (torch.exp2, lambda x: 2**x, LINE),
    "ndtr": (torch.special.ndtr, mp.ncdf, (*NEAR_ZERO, -1, 7)),
    "sinc": (torch.sinc, mp.sincpi, (*NEAR_ZERO, 0.32, 0.7, -1, 1.3, 2.2, 2.3, 7.25)),
    "log2": (torch.log2, lambda x: mp.log(x, 2), POSITIVE),
    "log1p": (torch.log1p, mp.log1p, (*NEAR_ZERO, -0.999, 1e30)),
    "logit": (torch.logit, lambda x: mp.log(x / (1 - x)), (1e-5, 0.25, 0.75, 1 - 2**-12)),
    "rsqrt": (torch.rsqrt, lambda x: x**-0.5, POSITIVE),
    "reciprocal": (torch.reciprocal, lambda x: 1 / x, (*POSITIVE, -2)),
    "x ** 2.5": (lambda x: x**2.5, lambda x: x**2.5, POSITIVE[:-1]),
    "x ** 4": (lambda x: x**4, lambda x: x**4, (0, 1e-8, -3, 1e4)),
    "x ** tensor(4)": (lambda x: x ** x.new_tensor(4), lambda x: x**4, (0, 1e-8, -3, 1e4)),
    "3 ** x": (lambda x: 3**x, lambda x: 3**x, LINE),
    "x ** x": (lambda x: x**x, lambda x: x**x, (1e-3, 0.3, 1, 7)),
    "hypot": (lambda x: x.hypot(x.new_tensor(2)), lambda x: mp.hypot(x, 2), (0, 0.3, -1, 2.5)),
    "atan2": (lambda x: x.new_tensor(2).atan2(x), lambda x: mp.atan2(2, x), (0, 0.3, -1, 60)),
    "logaddexp": (lambda x: x.logaddexp(x.new_zeros(())), softplus, LINE),
    "sigmoid": (torch.sigmoid, sigmoid, LINE),
    "softplus": (nx.softplus, softplus, LINE),
    "logsigmoid": (F.logsigmoid, lambda x: -softplus(-x), LINE),
    "silu": (F.silu, lambda x: x * sigmoid(x), LINE),
    "mish": (F.mish, lambda x: x * mp.tanh(softplus(x)), LINE),
    "gelu": (F.gelu, lambda x: x * mp.ncdf(x), LINE),
    "gelu_tanh": (lambda x: F.gelu(x, approximate="tanh"), gelu_tanh, LINE),
    "lisht": (nx.lisht, lambda x: x * mp.tanh(x), LINE),
    "logcosh": (nx.logcosh, lambda x: mp.log(mp.cosh(x)), LINE),
    "tanhshrink": (F.tanhshrink, lambda x: x - mp.tanh(x), LINE),
    "softsign": (F.softsign, lambda x: x / (1 + abs(x)), (-1, 2.5, 1e4)),
    "elu": (F.elu, mp.expm1, (-1e-4, -1, -25)),
    # A huge or tiny argument with a tangent of its own size.
    "log(exp)": (lambda x: x.exp().log() * x, lambda x: x * x, (-60, 60)),
    "log1p(exp)": (lambda x: x.exp().log1p(), softplus, (-60, 0, 60)),
    "sqrt(exp)": (lambda x: x.exp().sqrt(), lambda x: mp.exp(x / 2), (-60, 60)),
    "1 / (1 + exp)": (lambda x: 1 / (1 + (-x).exp()), sigmoid, (-60, 0, 60)),
    "atan(exp)": (lambda x: x.exp().atan(), lambda x: mp.atan(mp.exp(x)), (-60, 0, 30)),
}


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_against_mpmath(name, dtype):
    """An error counts against the derivative, or against the change in it from x's rounding."""
    ours, exact, points = FUNCTIONS[name]
    x, info = torch.tensor(points, dtype=dtype), torch.finfo(dtype)
    by_kernel, by_formula = (nx.taylor(ours, x, torch.ones_like(x), n) for n in (4, ORDER))
    for i, point in enumerate(x.tolist()):
        with mp.workdps(70):
            step = mp.ldexp(max(abs(point), 1), -100)
            expected = [mp.diff(exact, point, n, h=step) for n in range(ORDER + 2)]
        for n in range(1, ORDER + 1):
            # Near a zero of one derivative, its neighbours give the size of the terms.
            terms = abs(expected[n]) + abs(expected[n + 1]) * max(abs(point), 1e-30)
            if "(" in name or name in ("lisht", "mish", "x ** x", "hypot"):
                terms += math.factorial(n) * max(map(abs, expected[1:n] or [0]))
            allowed = 200 * info.eps * terms + info.tiny / info.eps + 1e-50
            for found in (by_kernel, by_formula):
                if n < len(found) and abs(expected[n]) < info.max / 1e3:
                    assert abs(found[n][i].item() - expected[n]) <= allowed, (point, n)


def laplacian_at(f, *point, dtype=torch.float64):
    return nx.laplacian(f, torch.tensor([point], dtype=dtype)).laplacian.item()


@pytest.mark.parametrize(
    ("f", "expected"),
    [
        (lambda x: x.relu() ** 1.5, 0.375),
        (lambda x: x.clamp(min=0).sqrt(), -0.03125),
        (lambda x: torch.maximum(x, torch.zeros_like(x)).sqrt(), -0.03125),
        (lambda x: torch.where(x > 0, x, 0) ** 0.5, -0.03125),
        (lambda x: F.hardtanh(x, 0, 9).sqrt() * x.clamp(0, 9).sqrt(), 0),
    ],
)
def test_a_zero_tangent_times_an_infinite_slope_is_zero(f, expected):
    w = torch.ones(2, dtype=torch.float64, requires_grad=True)
    result = nx.laplacian(lambda x: f(x * w).sum(1), w.new_tensor([[-1, 4]]))
    assert result.laplacian.item() == pytest.approx(expected)
    (gradient,) = torch.autograd.grad(sum(part.sum() for part in result), w)
    assert gradient[0] == 0
    assert gradient[1].isfinite()


def test_an_angle_that_rests_at_the_origin():
    x = torch.tensor([[-1.0]])
    assert [*map(float, nx.laplacian(lambda x: x.relu().atan2(x.relu()), x))] == [0, 0, 0]
    assert nx.laplacian(lambda x: (x + 1).atan2(x.relu()), x).gradient.isnan()


def test_sinc_at_and_near_zero():
    assert laplacian_at(torch.sinc, 0) == pytest.approx(-3.289868)
    assert laplacian_at(torch.sinc, 1e-4, dtype=torch.float32) == pytest.approx(-3.289868)


def test_a_norm_at_zero_gives_no_wrong_number():
    for square in (lambda n: n**2, lambda n: n * n, lambda n: n ** n.new_tensor(2)):
        found = laplacian_at(lambda x, square=square: (-square(x.norm(dim=1))).exp(), 0, 0)
        assert found == -4 or math.isnan(found)
    assert laplacian_at(lambda x: x.relu().norm(dim=1), -1, -2) == 0


def test_a_singular_matrix_has_a_determinant_with_derivatives():
    x = torch.zeros(1, 4, dtype=torch.float64)
    found = nx.partials(lambda x: x.view(-1, 2, 2).det(), x, (0,), (0, 3), (1, 2))
    assert [each.item() for each in found] == [0, 1, -1]


def test_a_large_singular_matrix_has_them_too():
    def f(x):
        return torch.cat([x, x + 1, x.new_ones(1, 3)], 1).diag_embed().det()

    def step(x):
        return torch.cat(nx.partials(f, x, (0,), (0, 0)))

    x = torch.zeros(1, 1, dtype=torch.float64)
    for way in (step, nx.compile(step, strict=True), lambda x: torch.vmap(step)(x[None])[0]):
        assert way(x).tolist() == pytest.approx([1, 2])


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("small", [0, 1e-20, 1e-9, 1e-4])
@pytest.mark.parametrize(("size", "lacking"), [(5, 1), (6, 2), (9, 3), (5, 5), (7, 6)])
def test_a_determinant_of_any_rank_and_scale(size, lacking, small, dtype):
    """Against the product of the diagonal that the matrix is made from."""
    turn = torch.linalg.qr(torch.randn(size, size, dtype=torch.float64))[0]
    scale = torch.logspace(-6, 6, size, dtype=torch.float64)[:, None]
    diagonal = torch.tensor([small] * lacking + [1.5] * (size - lacking), dtype=torch.float64)
    diagonal.requires_grad_()
    x, order = torch.zeros(1, dtype=dtype), max(lacking, 2)

    def det(x):
        return (scale * turn * (diagonal + x) @ turn.T).to(dtype).det()

    def found(f):
        results = torch.stack(nx.taylor(f, x, torch.ones_like(x), order)[1:]).double()
        return results, torch.autograd.grad(results[-1], diagonal)[0]

    for actual, expected in zip(found(det), found(lambda x: (diagonal + x).prod()), strict=True):
        tolerance = 30 * torch.finfo(dtype).eps ** 0.5 * max(expected.abs().max().item(), 1)
        assert_close(actual, expected, rtol=0, atol=tolerance)


def test_a_nearly_singular_determinant_keeps_float32_s_precision():
    turns = torch.linalg.qr(torch.randn(20, 5, 5, dtype=torch.float64))[0]
    scale = torch.logspace(-6, 6, 5, dtype=torch.float64)[:, None]
    diagonal = torch.tensor([1e-4] + [1.5] * 4, dtype=torch.float64)

    def det(x):
        return (scale * turns * (diagonal + x) @ turns.mT).float().det()

    second = nx.taylor(det, torch.zeros(1), torch.ones(1), 2)[2]
    assert_close(second, torch.full((20,), 8 * 1.5**3 + 12e-4 * 1.5**2))


@pytest.mark.parametrize(
    ("f", "exact", "dtype"),
    [
        (lambda x: (20 + x).sqrt(), lambda x: mp.sqrt(20 + x), torch.float32),
        (lambda x: (1 + x / 20).sqrt(), lambda x: mp.sqrt(1 + x / 20), torch.float32),
        (lambda x: (1 + x / 16).log(), lambda x: mp.log(1 + x / 16), torch.float32),
        (lambda x: 1 / (1 + x / 16), lambda x: 1 / (1 + x / 16), torch.float32),
        (lambda x: (x / 16).tan(), lambda x: mp.tan(x / 16), torch.float32),
        (lambda x: (x / 16).atan(), lambda x: mp.atan(x / 16), torch.float32),
        (lambda x: (4e8 + x).sqrt(), lambda x: mp.sqrt(4e8 + x), torch.float64),
    ],
)
def test_a_high_order_leaves_the_range_only_if_its_result_does(f, exact, dtype):
    x = torch.tensor(0.5, dtype=dtype)
    found = nx.taylor(f, x, torch.ones_like(x), 40)
    assert {each.dtype for each in found} == {dtype}
    with mp.workdps(320):
        assert found[40].item() == pytest.approx(float(mp.diff(exact, 0.5, 40)), rel=1e-5, abs=0)


def changes_a_copy(x):
    h = x.T + 1
    h.contiguous().mul_(3)
    return h.T


def changes_itself(x):
    h = (x + 1).T.clone(memory_format=torch.contiguous_format)
    h.contiguous().mul_(3)
    return h.T


@pytest.mark.parametrize(("f", "slope"), [(changes_a_copy, 1), (changes_itself, 3)])
def test_the_value_is_the_functions_own_whatever_it_aliases(f, slope):
    x = torch.randn(3, 2)
    value, gradient, _ = nx.laplacian(f, x)
    assert torch.equal(value, f(x))
    assert_close(gradient, slope * torch.eye(2).expand(3, 2, 2))


def test_the_value_has_the_functions_own_bits():
    def f(x):
        return torch.atan2(x, x.cos()).tanh() / x.norm(dim=1, keepdim=True) + x.var(1, True, True)

    x = torch.randn(50, 3)
    assert torch.equal(nx.laplacian(f, x).value, nx.accelerated()(f)(x))


@pytest.mark.parametrize("error", [TypeError, RuntimeError, IndexError])
def test_a_bug_in_a_rule_raises(monkeypatch, error):
    def broken(input: nx.diff.jet.Jet):
        raise error("a bug")

    monkeypatch.setitem(RULES, torch.exp, Rule(checked(broken)))
    with pytest.raises(error, match="a bug"):
        nx.laplacian(torch.exp, torch.ones(2, 2))
