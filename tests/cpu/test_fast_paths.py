"""The kernels that read contiguous tensors in place give what the general ones give."""

import itertools

import pytest
import torch
from support.convolution_reference import Layer
from support.helpers import FLOATS, assert_same_bits, laid_out, threads

import torchnnx


def pooled_to_second_order(x, kernel, layout, cotangent, direction):
    x = laid_out(x, layout).requires_grad_()
    cotangent = laid_out(cotangent, layout).requires_grad_()
    y, indices = torchnnx.maxpool(x, kernel, return_indices=True)
    (scattered,) = torch.autograd.grad(y, x, cotangent, create_graph=True)
    (gathered,) = torch.autograd.grad(scattered, cotangent, laid_out(direction, layout))
    return y, indices, scattered, gathered, torchnnx.maxpool(x.detach(), kernel)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("kernel", [(1, 2), (1, 4), (2, 2), (3, 4), (2, 2, 2), (4, 4, 4)], ids=str)
def test_adjoining_windows(isa, dtype, kernel):
    specials = torch.tensor([torch.nan, torch.inf, -torch.inf, -0.0], dtype=dtype)
    for width, extra in itertools.product([4, 7, 8, 13, 16, 37, 4096, 4099], [0, 1]):
        outputs = (*[2 if width < 100 else 1] * (len(kernel) - 1), width)
        sizes = zip(outputs, kernel, strict=True)
        shape = (2, 3, *(count * k + extra * (k > 1) for count, k in sizes))
        x = torch.randint(-2, 3, shape).to(dtype)
        x = torch.where(torch.rand(shape) < 0.03, specials[torch.randint(4, shape)], x)
        x[0, 0] = -torch.inf
        others = torch.randint(-9, 9, (2, 3, *outputs)).to(dtype).neg(), torch.randn_like(x)
        expected = pooled_to_second_order(x, kernel, "channels_last", *others)
        with threads(3):
            results = pooled_to_second_order(x, kernel, "contiguous", *others)
        for actual, wanted in zip(results, expected, strict=True):
            assert_same_bits(actual, wanted)


SIZES = [(1, 17), (2, 32), (3, 33), (4, 9), (7, 5), (9, 49), (45, 100), (5, 2100)]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("size", SIZES, ids=str)
def test_depthwise_stencils(isa, dtype, size):
    layer = Layer(size, (3, 3), 1, 1, 9, padding=1)
    tensors = layer.tensors(dtype=dtype)
    layer.assert_matches_naive(tensors)
    with threads(1):
        results = layer.ours(*tensors)
    for actual, wanted in zip(results[:2], layer.ours(*tensors, "im2col"), strict=False):
        assert_same_bits(actual, wanted)
    with threads(5):
        assert_same_bits(layer.ours(*tensors)[2], results[2])


def test_a_stencil_in_one_slice_of_a_deep_window(isa):
    x, weight = torch.randn(1, 2, 1, 4, 19), torch.randn(2, 1, 1101, 3, 3)
    deep = torchnnx.conv_data_grad(x, weight, x.shape, padding=(550, 1, 1), groups=2)
    flat = torchnnx.conv_data_grad(x[:, :, 0], weight[:, :, 550], (4, 19), padding=1, groups=2)
    torch.testing.assert_close(deep[:, :, 0], flat)


@pytest.mark.parametrize("operand", [0, 1, 3], ids=["x", "weight", "cotangent"])
@pytest.mark.parametrize("column", [0, 1, 2, 14, 16, 17])
def test_a_stencil_meets_an_infinity_once(isa, operand, column):
    layer = Layer((6, 18), (3, 3), 1, 1, 8, padding=1)
    tensors = layer.tensors(dtype=torch.float32)
    tensors[operand][(1, 0, 0, column % 3) if operand == 1 else (1, 1, 2, column)] = torch.inf
    for actual, expected in zip(layer.ours(*tensors), layer.ours(*tensors, "im2col"), strict=True):
        torch.testing.assert_close(actual, expected, equal_nan=True)


@pytest.mark.parametrize("activation", [torch.nn.Tanh(), torch.nn.PReLU(8)], ids=repr)
def test_a_stencil_with_an_activation(isa, activation):
    layer = Layer((70, 41), (3, 3), 1, 1, 8, padding=1)
    x, weight, bias, y = layer.tensors(dtype=torch.float32)
    for slopes in activation.parameters():
        torch.nn.init.normal_(slopes)
    x.requires_grad_()
    results = []
    for algorithm in ("auto", "im2col"):
        options = {"activation": activation, "algorithm": algorithm}
        output = torchnnx.conv(x, weight, bias, *layer.options, **options)
        results.append((output, *torch.autograd.grad(output, x, y)))
    for actual, wanted in zip(*results, strict=True):
        assert_same_bits(actual, wanted)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["leaky_relu", "tanh"])
def test_half_types_are_streamed_unchanged(isa, dtype, name):
    x = torch.randn(2**23 + 77).to(dtype).requires_grad_()
    function = getattr(torchnnx, name)
    assert_same_bits(function(x), torch.cat([function(part) for part in x.split(2**18)]))


@pytest.mark.parametrize("dtype", FLOATS[2:], ids=str)
@pytest.mark.parametrize("name", ["relu", "leaky_relu", "relu6", "hardtanh", "softshrink", "trelu"])
def test_piecewise_half_types_without_staging(isa, dtype, name):
    every_value = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)

    def to_order_2(layout, count):
        x, cotangent = (
            laid_out(each[:count], layout).requires_grad_() for each in (every_value, factors)
        )
        y = getattr(torchnnx, name)(x)
        (slope,) = torch.autograd.grad(y, x, cotangent, create_graph=True)
        return y, slope, *torch.autograd.grad(slope, (x, cotangent), cotangent)

    factors = torch.randn_like(every_value)
    for count in (2**16, 2**16 - 13, 3):
        for actual, staged in zip(
            to_order_2("contiguous", count), to_order_2("strided", count), strict=True
        ):
            assert_same_bits(actual, staged)
