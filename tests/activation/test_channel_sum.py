import pytest
import torch
from support.helpers import FLOATS, LAYOUTS, assert_same_bits, check_derivatives, random, threads
from torch.func import vmap

from torchnnx._ops.activation.channels import channel_add, channel_broadcast, channel_sum

SHAPES = [(1, 1), (37, 10), (4099, 3), (70, 1100), (3, 5, 7, 7), (40, 6, 5), (2, 3, 300), (0, 3, 2)]


def reference(x, dim):
    return x.double().movedim(dim, 0).flatten(1).sum(1)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_sums_of_small_integers_are_exact(shape, layout, dtype, isa):
    x = random(*shape, dtype=dtype, layout=layout).mul_(2).round_()
    for dim in range(len(shape)):
        assert_same_bits(channel_sum(x, dim), reference(x, dim).to(dtype) + 0)


@pytest.mark.parametrize("shape", [(1, 2, 100001), (50001, 3), (9001, 16), (700, 4, 49)], ids=str)
def test_long_sums_are_accurate_and_the_same_on_any_thread_count(shape, isa):
    x = torch.rand(shape) + 1
    with threads(1):
        total = channel_sum(x, 1)
    torch.testing.assert_close(total.double(), reference(x, 1), rtol=3e-7, atol=0)
    for count in (2, 7):
        with threads(count):
            assert_same_bits(channel_sum(x, 1), total)


@pytest.mark.gradcheck
@pytest.mark.parametrize("dim", [0, 1, 2])
def test_gradcheck(dim):
    x = random(2, 3, 4, requires_grad=True)
    values = random(x.shape[dim], requires_grad=True)
    check_derivatives(lambda x: channel_sum(x, dim).square(), [x])
    check_derivatives(lambda values: channel_broadcast(values, x.shape, dim).square(), [values])
    check_derivatives(lambda x, values: channel_add(x, values, dim).square(), [x, values])


@pytest.mark.parametrize("dim", [0, 1])
def test_vmap(dim):
    x, values = random(3, 3, 5), random(3, 5)
    torch.testing.assert_close(vmap(lambda x: channel_sum(x, dim), 2, 1)(x), x.sum(1 - dim))
    spread = values.unsqueeze(1 - dim).expand_as(x)
    torch.testing.assert_close(
        vmap(lambda v: channel_broadcast(v, (3, 3), dim), 1, 2)(values), spread
    )
    torch.testing.assert_close(
        vmap(lambda *a: channel_add(*a, dim), (2, 1), 2)(x, values), x + spread
    )
