"""Functions that change what they have used, and the corners of the rules."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.helpers import random
from support.laplacian_reference import check_laplacian
from torch.testing import assert_close

import torchnnx as nx

pytestmark = pytest.mark.filterwarnings("error::torchnnx.LaplacianFallbackWarning")


@pytest.mark.parametrize("kind", [list, np.array])
def test_an_index_that_changes_afterwards(kind):
    def f(x):
        index = kind([0, 1])
        y = x[:, index]
        index[0] = 2
        return y.sin()

    assert check_laplacian(f, random(4, 3), reference=lambda x: x[:, :2].sin()) == []


@pytest.mark.parametrize("batch", [1, 4])
def test_a_bound_of_a_slice_that_changes_afterwards(batch):
    def f(x):
        start = torch.tensor(0)
        y = x[:, start : start + 1]
        start -= 2
        return y.sin()

    assert check_laplacian(f, random(batch, 3)) == []


@pytest.mark.parametrize("write", [lambda c: c.data.mul_(2), lambda c: setattr(c, "data", c * 2)])
def test_a_constant_whose_data_is_written(write):
    def f(x):
        before, after = torch.ones_like(x), torch.ones_like(x)
        write(before)
        y = x * before + after
        write(after)
        return y.sin()

    assert check_laplacian(f, random(4, 3)) == []


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x.sin().view(1, 3, 1).sum(0).gather(0, torch.tensor([[1]])),
        lambda x: (x.diag_embed() + 1).det().gather(0, torch.tensor([0])),
        lambda x: x.sin().sum(0).scatter_add(0, torch.tensor([1]), x[0, :1])[None] ** 2,
    ],
)
def test_one_row_outlives_its_axis(f):
    assert check_laplacian(f, random(1, 3)) == []


def test_arguments_that_are_left_to_autograd():
    x = random(4, 3)
    assert check_laplacian(lambda x: x.sin().max(dim=torch.tensor(1))[0], x) == ["torch.Tensor.max"]
    assert check_laplacian(lambda x: x.sigmoid().logit(0.6) * x, x) == ["torch.Tensor.logit"]


def test_a_negative_base_under_an_exponent_that_does_not_move():
    x = torch.tensor([-2.5, 0.0, 1.5], dtype=torch.float64)
    found = nx.taylor(lambda x: x ** torch.where(x > 9, x, 3), x, torch.ones_like(x), 2)
    assert_close(found, (x**3, 3 * x**2, 6 * x))


@pytest.mark.parametrize("f", [torch.linalg.inv, lambda a: torch.linalg.solve(a, a[0])])
def test_the_value_alone_of_an_inverse(f):
    a = random(3, 3)
    assert_close(nx.taylor(f, a, a, 0), (f(a),))


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x.norm(dim=1),
        lambda x: torch.linalg.norm(x, dim=1),
        lambda x: torch.linalg.vector_norm(x, dim=1),
        lambda x: F.normalize(x),
        lambda x: (x * 10).std(1),
        lambda x: (x * 100).repeat(1, 4).mean(1).log(),
        lambda x: (x * 10) / (x.flip(1) * 10),
        lambda x: F.linear(x, torch.eye(2, dtype=x.dtype) * 100) / 1e5,
        lambda x: F.linear(x / 4096, torch.eye(2, dtype=x.dtype) * 512) * 256,
    ],
)
def test_no_step_of_a_rule_leaves_the_range_of_float16(f):
    x = torch.tensor([[300.0, 400.0]], dtype=torch.float64)
    found, expected = nx.laplacian(f, x.half()).gradient, nx.laplacian(f, x).gradient
    assert_close(found, expected.half(), rtol=2e-3, atol=0)


def test_a_direction_made_in_inference_mode():
    with torch.inference_mode():
        x, v = random(2, 3), random(2, 3)
        assert_close(nx.taylor(torch.sin, x, v, 1), (x.sin(), x.cos() * v))
