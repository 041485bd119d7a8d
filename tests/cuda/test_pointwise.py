"""The activation kernels' ways of reading their operands, and the channel sums' ways of cutting."""

import math

import mpmath
import pytest
import torch
from support.activation_accuracy import ulp
from support.activation_reference import nested_derivatives
from support.cuda_helpers import PLACEMENTS, placed, small_integers
from support.helpers import FLOATS, assert_same_bits, backend_in_use, random

import torchnnx


def derivative(x, bias, parameter, multipliers, order, placement, name="elu"):
    result = placed(torch.empty_like(x), placement)
    multipliers = [*multipliers, *[None] * 4][:4]
    backend_in_use().activation(
        result, x, bias, parameter, multipliers, name, 0.3, 0.0, 1, order, 0
    )
    return result


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    "shape", [(2, 8, 4, 4), (3, 5, 7, 3), (1, 3, 1, 1), (3, 3, 29, 31)], ids=str
)
@pytest.mark.parametrize("order", [0, 2, 5])
def test_same_bits_in_any_placement(dtype, shape, order):
    x, *factors = (random(*shape, dtype=dtype) for _ in range(4))
    factors.append(random(shape[0], 1, shape[2], 1, dtype=dtype).expand(shape))
    bias, alpha = (random(shape[1], dtype=dtype) for _ in range(2))
    # With every element as a channel of its own, all operands are dense and alike.
    flat = [t.reshape(1, -1) for t in (x, *factors)]
    per_element = [t[:, None, None].expand(shape).flatten() for t in (bias, alpha)]
    expected = derivative(flat[0], *per_element, flat[1:], order, "contiguous").view(shape)
    for i, placement in enumerate(PLACEMENTS):
        mixed = [placed(m, PLACEMENTS[(i + j) % 4]) for j, m in enumerate(factors[:3])]
        actual = derivative(
            placed(x, placement), bias, alpha, [*mixed, factors[3]], order, placement
        )
        assert_same_bits(actual, expected)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", ["relu", "leaky_relu", "hardswish", "tanh"])
@pytest.mark.parametrize("count", [8, 2056, 15000])
def test_dense_calls_have_the_bits_of_any_other(dtype, name, count):
    x, *factors = (random(1, count, dtype=dtype) * 4 for _ in range(5))
    x[0, :3], factors[0][0, :3] = torch.tensor([-4, -0.0, 0]), math.inf
    for order, used in [(0, 0), (0, 1), (1, 1), (1, 2), (2, 4)]:
        dense, general = (
            derivative(placed(x, where), None, None, factors[:used], order, where, name)
            for where in ("contiguous", "contiguous+1")
        )
        assert torch.equal(dense.isnan(), general.isnan())
        assert_same_bits(dense.nan_to_num(), general.nan_to_num())


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_the_sine_of_every_power_of_two_and_near_its_zeros(dtype):
    exponents = range(13, math.frexp(torch.finfo(dtype).max)[1])
    points = [math.ldexp(1.2345678901234567 * (-1) ** (e // 3), e) for e in exponents]
    points += [k * math.pi / 2 for k in (10**4, 10**4 + 1, 10**6, 10**6 + 1, 10**9 + 3)]
    # Of all doubles and all floats, these are nearest to a multiple of pi / 2.
    points.append(6381956970095103 * 2.0**797 if dtype is torch.float64 else 16367173 * 2.0**72)
    x = torch.tensor(points, dtype=dtype)
    with mpmath.workprec(1200):
        pairs = [[float(f(point)) for point in x.tolist()] for f in (mpmath.sin, mpmath.cos)]
    exact = torch.tensor(pairs, dtype=torch.float64)
    for actual, expected in zip(
        nested_derivatives(torchnnx.sin, x, 3), [*exact, *-exact], strict=True
    ):
        assert ((actual - expected).abs() <= 3 * ulp(expected, dtype)).all()
    assert torchnnx.sin(torch.tensor([math.inf, -math.inf], dtype=dtype)).isnan().all()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    "shape",
    [(3, 2, 9000), (3, 2, 3001), (700, 68, 1), (900, 19, 1), (5, 70, 4), (0, 3, 2)],
    ids=str,
)
def test_channel_sums(dtype, shape):
    def channel_sum(x):
        result = x.new_empty(shape[1])
        backend_in_use().channel_sum(result, x, 1)
        return result

    exact = small_integers(torch.empty(shape), dtype)
    assert torch.equal(channel_sum(exact), exact.double().sum((0, 2)).to(dtype))
    x = random(*shape, dtype=dtype)
    assert_same_bits(channel_sum(placed(x, "contiguous+1")), channel_sum(x))
