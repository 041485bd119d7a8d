import math

import pytest
import torch
from support import pooling_reference as reference
from support.helpers import (
    LAYOUTS,
    RecordedOps,
    assert_same_derivatives,
    check_derivatives,
    derivatives,
    random,
)
from support.pooling_cases import SMALL

import torchnnx

POOLS = {
    "max": lambda source, x, **options: source.maxpool(x, **options),
    "mean": lambda source, x, **options: source.meanpool(x, **options, count_include_pad=False),
    "l2": lambda source, x, **options: source.lpnormpool(x, 2, **options),
    "l2.7": lambda source, x, **options: source.lpnormpool(x, 2.7, **options),
}
WINDOW = {"kernel_size": 3, "stride": 2, "padding": 1}
each_pool = pytest.mark.parametrize("pool", POOLS.values(), ids=POOLS)


@pytest.mark.gradcheck
@each_pool
@pytest.mark.parametrize(("size", "options"), SMALL)
@pytest.mark.parametrize(("layout", "ceil_mode"), [("contiguous", False), ("channels_last", True)])
def test_finite_differences(pool, size, options, layout, ceil_mode):
    def function(x):  # a window of padding alone has the maximum -inf
        return pool(torchnnx, x, **options, ceil_mode=ceil_mode).clamp(min=-100)

    check_derivatives(function, [random(2, 2, *size, layout=layout, requires_grad=True)])


@pytest.mark.gradcheck
@pytest.mark.parametrize(
    "function",
    [
        lambda x: torchnnx.maxpool(x, **WINDOW, return_indices=True),
        lambda x: torchnnx.maxpool(x, (2,)),
        lambda x: torchnnx.meanpool(x, **WINDOW, divisor_override=2),
        *[lambda x, p=p: torchnnx.lpnormpool(x, p, **WINDOW) for p in (1, 1.5, 3, math.inf)],
    ],
    ids=["indices", "last-axis", "divisor", "l1", "l1.5", "l3", "l-inf"],
)
def test_whole_jacobians(function):
    x = random(1, 1, 3, 4, layout="strided", requires_grad=True)
    check_derivatives(function, [x], fast_mode=False)


@pytest.mark.gradcheck
@each_pool
@pytest.mark.parametrize("order", [1, 2])
def test_finite_differences_of_orders_3_and_4(pool, order):
    def derivative(x):
        result = pool(torchnnx, x, **WINDOW)
        for _ in range(order):
            (result,) = torch.autograd.grad(result.sin().sum(), x, create_graph=True)
        return result

    x = random(1, 2, 4, 5, requires_grad=True)
    assert torch.autograd.gradgradcheck(derivative, [x], fast_mode=True)


@each_pool
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("size", [(9,), (5, 6), (3, 4, 5)], ids=str)
def test_orders_up_to_4_match_the_reference(pool, layout, size):
    assert_same_derivatives(
        lambda x: pool(torchnnx, x, **WINDOW),
        lambda x: pool(reference, x, **WINDOW),
        [random(2, 3, *size, layout=layout)],
        order=4,
        rtol=1e-9,
        atol=1e-14,
    )


@each_pool
def test_nested_forward_mode_matches_the_reference(pool):
    x, direction = random(1, 2, 4, 5), random(1, 2, 4, 5)

    def third_derivative(source):
        def along(function):
            return lambda x: torch.func.jvp(function, (x,), (direction * x,))[1]

        gradient = torch.func.grad(lambda x: pool(source, x, **WINDOW).sin().sum())
        return along(along(gradient))(x), along(along(along(lambda x: pool(source, x, **WINDOW))))(
            x
        )

    torch.testing.assert_close(third_derivative(torchnnx), third_derivative(reference))


@pytest.mark.parametrize("p", [None, 1, math.inf])
def test_vanishing_derivatives_stay_on_the_graph(p):
    x = random(1, 2, 4, 4, requires_grad=True)
    result = torchnnx.maxpool(x) if p is None else torchnnx.lpnormpool(x, p)
    for order in range(1, 5):
        (result,) = torch.autograd.grad(result.sum(), x, create_graph=True)
        assert result.any() == (order == 1)


@each_pool
@pytest.mark.parametrize("dim", [0, 2, 4])
def test_vmap_takes_as_many_kernel_calls_as_one_sample(pool, dim):
    def gradient(x):
        return torch.func.grad(lambda x: pool(torchnnx, x, **WINDOW).square().sum())(x)

    samples = random(3, 2, 2, 5, 4)
    with RecordedOps() as single:
        gradient(samples[0])
    with RecordedOps() as mapped:
        actual = torch.vmap(gradient, dim)(samples.movedim(0, dim))
    torch.testing.assert_close(actual, torch.stack([gradient(x) for x in samples]))
    calls = [[name for name in ops.names if "torchnnx" in name] for ops in (single, mapped)]
    assert calls[0] == calls[1] != []


def test_vmap_of_indices():
    samples = random(3, 2, 2, 5, 4)
    actual = torch.vmap(lambda x: torchnnx.maxpool(x, return_indices=True))(samples)
    torch.testing.assert_close(actual, torchnnx.maxpool(samples, (2, 2), return_indices=True))


@each_pool
def test_no_stock_pooling_runs_at_any_order(pool):
    with RecordedOps() as ops:
        derivatives(lambda x: pool(torchnnx, x, **WINDOW), [random(1, 2, 4, 5)], 3)
    assert {name.split("::")[0] for name in ops.names if "pool" in name} == {"torchnnx"}
