import math

import pytest
import torch
from support.activation_accuracy import DTYPES, NEAR_ZERO, ulp, worst_errors
from support.activation_reference import FORMS, nested_derivatives
from support.helpers import FLOATS, backend_in_use

import torchnnx
from torchnnx._base.activation_table import ROWS
from torchnnx._kernels import composed

POINTS = 200
BOUNDS = [4, 64, 64, 64, 64]  # in ulp, by order

each_form = pytest.mark.parametrize("form", FORMS, ids=str)


@pytest.fixture
def kernels(isa):
    if backend_in_use() is composed:
        pytest.skip("the bounds are the kernels'; test_composed.py holds this backend to them")


def test_every_row_is_tested_with_and_without_its_parameters():
    tested = {(form.name, tuple(form.parameters)) for form in FORMS}
    variants = {name for row in ROWS.values() for _, name in row.variants[1:]}
    for row in ROWS.values():
        if row.name not in variants:
            assert {(row.name, ()), (row.name, tuple(dict(row.defaults)))} <= tested
        for value, _ in row.variants[1:]:
            assert any(f.name == row.name and value in f.parameters.values() for f in FORMS)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@each_form
def test_orders_to_four_match_mpmath(form, dtype, kernels):
    worst = worst_errors(form.ours, FORMS.index(form), dtype, POINTS)
    for order, (error, where, broken) in enumerate(worst):
        assert error <= BOUNDS[order] and not broken, f"order {order} at {where}"


@each_form
def test_orders_five_and_six_match_mpmath(form, kernels):
    worst = worst_errors(form.ours, FORMS.index(form), torch.float64, 60, order=6)
    for order, (error, where, broken) in enumerate(worst):
        assert error <= 256 and not broken, f"order {order} at {where}"


@each_form
def test_float32_matches_float64_on_a_far_denser_grid(form, kernels):
    x = torch.cat([torch.randn(12000) * 1.5, torch.linspace(-110, 110, 4001)])
    exact = nested_derivatives(form.ours, x.double(), 5)
    for n, result in enumerate(nested_derivatives(form.ours, x, 4)):
        scale = exact[n].abs().maximum(NEAR_ZERO * exact[n + 1].abs()) if n else exact[n]
        assert ((result - exact[n]).abs() / ulp(scale, torch.float32)).max() <= BOUNDS[n]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("name", "order", "slope"),
    [
        ("tanh", 2, -2),
        ("tanh", 4, 16),
        ("sigmoid", 2, -1 / 8),
        ("silu", 3, -1 / 2),
        ("lisht", 3, -8),
        ("logcosh", 1, 1),
        ("sin", 2, -1),
        ("gelu", 3, -4 / math.sqrt(2 * math.pi)),
    ],
)
def test_a_zero_at_the_origin_keeps_its_relative_accuracy(name, order, slope, dtype, kernels):
    x = torch.tensor([1e-10, -1e-20, 1e-30], dtype=dtype)
    result = nested_derivatives(getattr(torchnnx, name), x, order)[-1]
    torch.testing.assert_close(result, slope * x, rtol=16 * torch.finfo(dtype).eps, atol=0)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@each_form
def test_every_order_is_finite_at_finite_inputs(form, dtype, isa):
    sizes = torch.tensor([0, 1e-30, 20, 100, 800, 1e4, torch.finfo(dtype).max / 2], dtype=dtype)
    x = torch.cat([sizes, -sizes])
    for result in nested_derivatives(form.ours, x, 6):
        assert result.isfinite().all()
    for result in nested_derivatives(lambda x: form.ours(x) * 0, x, 3):
        assert not result.any()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@each_form
def test_infinities_give_the_limits_and_nan_stays_nan(form, dtype, kernels):
    far = torch.tensor([-1e30, 1e30], dtype=dtype)
    assert form.ours(far * math.nan).isnan().all()
    if form.name == "sin":
        assert form.ours(far * math.inf).isnan().all()
        return
    limits = nested_derivatives(form.ours, far, 4)
    for result, limit in zip(nested_derivatives(form.ours, far * math.inf, 4), limits, strict=True):
        torch.testing.assert_close(result, limit.where(limit.abs() < 1e20, limit * math.inf))


def test_known_tails():
    def last(function, x, order, dtype=torch.float64):
        return nested_derivatives(function, torch.tensor([x], dtype=dtype), order)[-1].item()

    close = {"rel": 1e-4, "abs": 0}
    assert last(torchnnx.sigmoid, 45, 1) == pytest.approx(2.8625e-20, **close)
    assert last(torchnnx.tanh, 25, 1) == pytest.approx(7.7150e-22, **close)
    assert last(torchnnx.silu, 45, 2) == pytest.approx(-1.2309e-18, **close)
    assert last(torchnnx.tanh, 10, 2, torch.float32) == pytest.approx(-1.6489e-8, **close)
