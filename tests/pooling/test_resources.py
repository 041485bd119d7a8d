"""Same bits whatever the threads, the batch or the layout; and what is kept for backward."""

import pytest
import torch
from support.helpers import LAYOUTS, assert_same_bits, laid_out, random, threads

from torchnnx import lpnormpool, maxpool, meanpool
from torchnnx._ops.pooling.maximum import MaxPool

FUNCTIONS = {
    "max": lambda x: maxpool(x, 3, 1, 1),
    "max-large": lambda x: maxpool(x, 7, 1, 3),
    "mean": lambda x: meanpool(x, 3, 2, 1),
    "mean-separable": lambda x: meanpool(x, 5, 1, 2, count_include_pad=False),
    "norm": lambda x: lpnormpool(x, 2.7, 3, 2, 1),
}
each_function = pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)


def value_and_gradient(function, x):
    x = x.detach().requires_grad_()
    y = function(x)
    return y, *torch.autograd.grad(y, x, y * y - 1)


@each_function
@pytest.mark.parametrize("layout", LAYOUTS[:2])
@pytest.mark.parametrize("shape", [(3, 11, 60, 41), (1, 1, 300, 200)], ids=str)
def test_same_bits_on_any_number_of_threads(function, layout, shape, isa):
    x = random(*shape, dtype=torch.float32, layout=layout)
    with threads(1):
        expected = value_and_gradient(function, x)
    for count in (2, 3, 7):
        with threads(count):
            for pair in zip(value_and_gradient(function, x), expected, strict=True):
                assert_same_bits(*pair)


@each_function
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(5, 11, 9, 13), (5, 2, 120, 100)], ids=str)
def test_a_sample_does_not_depend_on_its_batch_or_layout(function, layout, shape, isa):
    x = random(*shape, dtype=torch.float32)
    whole = value_and_gradient(function, laid_out(x, layout))
    for part in (slice(0, 1), slice(2, 5)):
        for alone, together in zip(value_and_gradient(function, x[part]), whole, strict=True):
            assert_same_bits(alone, together[part])


def saved_bytes(function, x):
    """Of the tensors kept for backward other than `x` itself, per element of the result."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = function(x)
    return sum(t.nbytes for t in saved if t.data_ptr() != x.data_ptr()) / y.numel()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_saved_bytes(layout):
    x = random(2, 3, 20, 20, dtype=torch.float32, layout=layout, requires_grad=True)
    assert saved_bytes(maxpool, x) == 1
    assert saved_bytes(lambda x: maxpool(x, return_indices=True)[0], x) == 1
    assert saved_bytes(lambda x: maxpool(x, (15, 17), 1), x) == 1
    assert saved_bytes(lambda x: maxpool(x, 16, 1), x) == 4
    assert saved_bytes(meanpool, x) == 0
    assert saved_bytes(lambda x: lpnormpool(x, 2), x) == 4


def test_no_winners_are_recorded_without_a_derivative(monkeypatch):
    calls, allocate = [], MaxPool.allocate
    monkeypatch.setattr(MaxPool, "allocate", lambda op: calls.append(op) or allocate(op))
    x = random(1, 2, 4, 4, requires_grad=True)
    torch.set_default_device(None)  # a default device is a mode, which calls cannot go around
    try:
        maxpool(x.detach())
        with torch.no_grad():
            maxpool(x)
        assert not calls
        maxpool(x)
        assert len(calls) == 1
    finally:
        torch.set_default_device(None if x.is_cpu else x.device.type)
