"""A fused layer's backward pass takes the activation's slope and the bias's gradient at once."""

import pytest
import torch
from support.helpers import FLOATS, assert_same_bits, laid_out, random, threads
from torch.autograd import grad

import torchnnx
from torchnnx._kernels import backend

# Long runs in parts, short ones, strips of columns, joined rows, one element, and none.
SHAPES = [
    (3, 2, 151, 149),
    (3, 5, 7, 3),
    (70, 33, 7, 5),
    (1003, 3, 1, 1),
    (1, 37, 1, 1),
    (0, 2, 3, 3),
]


@pytest.fixture
def calls(monkeypatch):
    seen, kernel = [], backend.cpu.slopes_and_sum
    monkeypatch.setattr(backend.cpu, "slopes_and_sum", lambda *args: seen.append(kernel(*args)))
    return seen


@pytest.mark.parametrize("dtype", FLOATS[:2])
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("activation", ["leaky_relu", "gelu"])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_bits_are_those_of_two_passes(shape, activation, layout, dtype, isa, calls):
    channels = shape[1]
    x, weight = (
        laid_out(random(*shape, dtype=dtype), layout),
        random(channels, channels, 1, 1, dtype=dtype),
    )
    inputs = [each.requires_grad_() for each in (x, weight, random(channels, dtype=dtype))]
    y = torchnnx.conv(*inputs, activation=activation)
    cotangent = torch.empty_strided(y.shape, y.stride(), dtype=dtype).normal_()
    recorded = grad(y, inputs, cotangent, create_graph=True)
    assert not calls
    with threads(3):
        for fused, apart in zip(grad(y, inputs, cotangent), recorded, strict=True):
            assert_same_bits(fused, apart)
    assert len(calls) == 1


def test_the_binary_refuses_what_does_not_fit():
    z, sums = torch.zeros(2, 3, 4, device="cpu"), torch.zeros(3, device="cpu")
    for arguments in [
        (z, sums[:2], z, z),
        (z[:1], sums, z, z),
        (z, sums, z, z.mT.contiguous().mT),
        (z, sums, z, z.double()),
        (z.half(), sums.half(), z.half(), z.half()),
        (sums, sums, sums, sums),
    ]:
        with pytest.raises((ValueError, TypeError), match="slopes_and_sum"):
            backend.cpu.slopes_and_sum(*arguments, "relu", 0.0, 0.0)
