"""The two definitions of each activation, in C++ and as a formula in the table, must agree."""

import mpmath
import pytest
import torch
from support.activation_reference import FORMS, nested_derivatives

import torchnnx
from torchnnx._base.activation_table import Formula
from torchnnx._kernels import backend, composed
from torchnnx._ops.activation.pointwise import at


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_the_formula_agrees_with_the_kernel(form, monkeypatch):
    tails = [-800, -45, -25, 0, 25, 45, 800, *form.kinks]
    x = torch.cat([torch.linspace(-7, 7, 40), torch.tensor(tails)]).double().cpu()
    monkeypatch.setitem(backend.by_device, "cpu", backend.cpu)
    expected = nested_derivatives(form.ours, x, 5)
    monkeypatch.setitem(backend.by_device, "cpu", composed)
    for actual, wanted in zip(nested_derivatives(form.ours, x, 5), expected, strict=True):
        close = (actual - wanted).abs() <= 1e-10 * wanted.abs() + 1e-13 * (x.abs() < 8)
        assert close.all(), x[~close]


@pytest.mark.parametrize("name", ["tanh", "mish", "gelu"])
def test_orders_continue_past_the_last_that_the_kernels_take(name):
    exact = next(form.exact for form in FORMS if form.name == name)
    x = torch.tensor([0.75]).double()
    if name == "tanh":  # its graph is stock's, which triples with each order
        results = [at(x, Formula(name)).along((), order) for order in range(19)]
    else:
        results = nested_derivatives(getattr(torchnnx, name), x, 18)
    with mpmath.workdps(30):
        expected = [float(value) for value in mpmath.diffs(exact, mpmath.mpf(0.75), 18)]
    assert [result.item() for result in results] == pytest.approx(expected, rel=1e-9)
