"""Layers that take another kernel than the usual GEMM."""

import pytest
import torch
from support.convolution_reference import Layer
from support.helpers import FLOATS, LAYOUTS, assert_same_bits, random, threads

import torchnnx

# Few, large windows, or very many phases: the data gradient is a product and a col2im.
SCATTERED = [
    Layer((300,), (300,), 3, 5, batch=7),
    Layer((1100,), (1097,), 1, 300, batch=3),
    Layer((1300,), (260,), 2, 4, stride=260, batch=3),
    Layer((900,), (300,), 2, 3, 2, stride=290, padding=((7, 100),), batch=3),
    Layer((9, 280), (3, 280), 1, 6, batch=5),
    Layer((14, 13), (12, 11), 37, 9, batch=30),
    Layer((14, 31), (7, 10), 3, 20, 2, (1, 2), (1, 0), (2, 3), batch=3),
    Layer((6, 7, 9), (6, 7, 3), 24, 3, padding=(0, 0, 1), batch=3),
    Layer((20, 20), (19, 19), 1, 1, 5, batch=3),
    Layer((12, 40), (12, 39), 19, 2, batch=2),
    # One task, which the threads share in bands.
    Layer((30, 31, 12), (29, 31, 3), 24, 3, padding=(1, 0, 1), batch=1),
    Layer((90, 70), (44, 69), 8, 6, dilation=(2, 1), batch=1),
]


@pytest.mark.parametrize("layer", SCATTERED, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_a_scattered_data_gradient(isa, layer, layout, dtype):
    x, weight, _, y = tensors = layer.tensors(dtype=dtype, layout=layout)
    layer.assert_matches_naive(tensors)

    def gradient(y):
        return torchnnx.conv_data_grad(y, weight, x.shape[2:], *layer.options)

    with threads(1):
        whole = gradient(y)
    with threads(7):
        assert_same_bits(gradient(y), whole)
        assert_same_bits(gradient(y[-1:]), whole[-1:])


@pytest.mark.parametrize("outputs", [1, 2, 3, 4])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_few_outputs_are_scattered_with_the_bits_of_many(isa, outputs, dtype):
    y, weight = random(2, 8, 3, 2, dtype=dtype), random(8, 7, 12, 11, dtype=dtype)
    y[:, outputs:] = 0
    few = torchnnx.conv_data_grad(y[:, :outputs], weight[:outputs], (14, 12))
    assert_same_bits(few, torchnnx.conv_data_grad(y, weight, (14, 12)))


def test_a_scattered_transpose_adds_its_bias(isa):
    y, weight, bias = random(3, 4, 2), random(4, 5, 300), random(5)
    expected = torch.nn.functional.conv_transpose1d(y, weight, bias)
    torch.testing.assert_close(torchnnx.conv_transpose(y, weight, bias), expected)


THIN = [(1, 5000, 1), (37, 2100, 3), (1, 1, 5000), (5, 700, 2101), (300, 70, 2), (2, 3, 4100)]


@pytest.mark.parametrize("sizes", THIN, ids=str)
@pytest.mark.parametrize("dtype", FLOATS)
def test_a_thin_product_has_the_bits_of_the_gemm(isa, sizes, dtype):
    rows, inputs, outputs = sizes
    x, weight, bias, y = (
        random(*shape, dtype=dtype, requires_grad=True)
        for shape in [(rows, inputs), (outputs, inputs), (outputs,), (rows, outputs)]
    )
    with threads(3):
        thin = torchnnx.dense(x, weight, bias)
        by_x, by_weight = torch.autograd.grad(thin, (x, weight), y)
    general = torchnnx.conv(x[..., None], weight[..., None], bias)[..., 0]
    assert_same_bits(thin, general)
    assert_same_bits(by_x, torch.autograd.grad(general, x, y)[0])
    exact = y.double().t() @ x.double()
    tolerance = 4 * torch.finfo(dtype).eps * float(exact.detach().abs().max())
    torch.testing.assert_close(by_weight.double(), exact, rtol=0, atol=tolerance)
