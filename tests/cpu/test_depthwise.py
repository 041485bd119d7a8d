"""Depthwise layers with small windows, which are read in place or as whole planes."""

import itertools
import random

import pytest
import torch
from support.convolution_reference import Layer
from support.helpers import FLOATS, LAYOUTS, assert_same_bits, laid_out, threads

import torchnnx

KERNELS = [(3, 3)] * 4 + [(1, 1), (2, 2), (1, 9), (9, 1), (4, 2), (2, 2, 2), (1, 3, 3), (3, 3, 1)]
# Around a vector, around a task's block, and with a last block shorter than a vector.
CHANNELS = [4, 8, 9, 16, 17, 24, 66, 72, 130, 257, 272]


def draw_layer(draw):
    kernel = draw.choice(KERNELS)
    stride = tuple(draw.choice([1, 1, 2, 2, 3]) for _ in kernel)
    dilation = tuple(draw.choice([1, 1, 1, 2]) for _ in kernel)
    padding = tuple((draw.choice([0, 1, 1, 5]), draw.choice([0, 1, 1, 5])) for _ in kernel)
    longest = draw.choice([5, 20, 45]) if len(kernel) == 2 else 9
    size = tuple(
        max(draw.randint(1, longest), d * (k - 1) + 1 - sum(p))
        for k, d, p in zip(kernel, dilation, padding, strict=True)
    )
    return Layer(size, kernel, 1, 1, draw.choice(CHANNELS), stride, padding, dilation)


@pytest.mark.parametrize("seed", range(40))
def test_every_pair_of_layouts(isa, seed):
    draw = random.Random(seed)
    layer = draw_layer(draw)
    x, weight, bias, y = layer.tensors(dtype=draw.choice([torch.float32, *FLOATS]))
    expected = layer.ours(x, weight, bias, y, "im2col")
    for first, second in itertools.product(LAYOUTS[:2], LAYOUTS):
        tensors = laid_out(x, second), laid_out(weight, first), bias, laid_out(y, first)
        output, data_gradient, _ = layer.ours(*tensors)
        assert_same_bits(output, expected[0])
        assert_same_bits(data_gradient, expected[1])
        layer.assert_matches_naive(tensors)


@pytest.mark.parametrize("stride", [1, 2])
def test_a_tensor_larger_than_the_caches(isa, stride):
    layer = Layer((61, 70), (3, 3), 1, 1, 264, stride, 1)
    tensors = layer.tensors(dtype=torch.float32, layout="channels_last")
    layer.assert_matches_naive(tensors)
    with threads(1):
        expected = layer.ours(*tensors)
    with threads(5):
        for actual, wanted in zip(layer.ours(*tensors), expected, strict=True):
            assert_same_bits(actual, wanted)


@pytest.mark.parametrize("layout", LAYOUTS[:2])
@pytest.mark.parametrize("operand", [0, 1, 3], ids=["x", "weight", "cotangent"])
@pytest.mark.parametrize("channel", [0, 17, 20])
def test_an_infinity_stays_in_its_channel(isa, layout, operand, channel):
    layer = Layer((9, 10), (3, 3), 1, 1, 21, padding=1)
    tensors = layer.tensors(dtype=torch.float32, layout=layout)
    tensors[operand][(channel, 0, 0, 0) if operand == 1 else (1, channel, 0, 9)] = torch.inf
    results = zip(layer.ours(*tensors), layer.ours(*tensors, "im2col"), (1, 1, 0), strict=True)
    for actual, expected, axis in results:
        torch.testing.assert_close(actual, expected, equal_nan=True)
        assert set(actual.isfinite().logical_not().nonzero()[:, axis].tolist()) <= {channel}


@pytest.mark.parametrize("layout", LAYOUTS[:2])
@pytest.mark.parametrize("size", [(7, 7), (35, 33)], ids=str)
@pytest.mark.parametrize("channels", [21, 272])
def test_a_fused_activation(isa, layout, size, channels):
    layer = Layer(size, (3, 3), 1, 1, channels, padding=1)
    x, weight, bias, _ = layer.tensors(dtype=torch.float32, layout=layout)
    fused = torchnnx.conv(x, weight, bias, *layer.options, activation="silu")
    assert_same_bits(fused, torchnnx.silu(torchnnx.conv(x, weight, bias, *layer.options)))
