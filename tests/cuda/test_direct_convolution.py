"""Every combination of strip, channel lanes, layout and alignment in the direct kernels."""

import pytest
import torch
from support.convolution_reference import Layer
from support.cuda_helpers import PLACEMENTS, placed, small_integers
from support.helpers import FLOATS, assert_same_bits, laid_out

import torchnnx

CHANNELS = {
    "depthwise": {"inputs": 1, "outputs": 1, "groups": 8},
    "odd-depthwise": {"inputs": 1, "outputs": 1, "groups": 3},
    "whole-blocks": {"inputs": 4, "outputs": 4, "groups": 2},
    "ragged-blocks": {"inputs": 3, "outputs": 5, "groups": 2},
    "to-one": {"inputs": 3, "outputs": 1},
}
# Kernel, stride, padding and dilation along the rows.
WINDOWS = [
    *[(kernel, 1, kernel // 2, 1) for kernel in (1, 3, 5, 7, 9)],
    *[(kernel, 2, kernel // 2, 1) for kernel in (1, 3, 5, 7)],
    (4, 1, (3, 0), 1),
    (3, 2, (0, 1), 1),
    (4, 2, 1, 1),
    (5, 2, 6, 1),
    (3, 1, 2, 2),
    (3, 6, 5, 4),
]


def assert_exact(layer, dtype, placement):
    tensors = [placed(small_integers(like, dtype), placement) for like in layer.tensors()]
    for actual, expected in zip(layer.ours(*tensors, "direct"), layer.naive(*tensors), strict=True):
        assert torch.equal(actual, expected.to(dtype)), (str(layer), dtype, placement)


@pytest.mark.parametrize("channels", CHANNELS.values(), ids=CHANNELS)
@pytest.mark.parametrize("window", WINDOWS, ids=str)
def test_strips(window, channels):
    kernel, stride, padding, dilation = window
    options = {"stride": (1, stride), "padding": (1, padding), "dilation": (1, dilation)}
    aligned, ragged = (Layer((3, size), (2, kernel), **channels, **options) for size in (16, 11))
    for placement in PLACEMENTS:
        assert_exact(aligned, torch.float32, placement)
    for placement in PLACEMENTS[:2]:
        assert_exact(ragged, torch.float32, placement)
        assert_exact(aligned, torch.bfloat16 if kernel % 4 == 1 else torch.float16, placement)


@pytest.mark.parametrize("channels", CHANNELS.values(), ids=CHANNELS)
@pytest.mark.parametrize("placement", PLACEMENTS[:2])
def test_filter_gradient_in_several_chunks_and_patches(channels, placement):
    assert_exact(Layer((40, 112), (3, 3), **channels, padding=1), torch.float32, placement)
    assert_exact(Layer((3, 9, 8), (2, 8, 7), **channels, padding=3), torch.float32, placement)


@pytest.mark.parametrize("kernel", [3, 5])
@pytest.mark.parametrize("size", [(1, 4), (9, 12), (8, 8), (7, 7), (6, 14)], ids=str)
@pytest.mark.parametrize("padding", ["same", ((6, 0), (1, 7)), ((0, 9), (4, 0))], ids=str)
def test_depthwise_tiles_have_the_bits_of_the_general_kernel(kernel, size, padding):
    padding = kernel // 2 if padding == "same" else padding
    layer = Layer(size, (kernel, kernel), **CHANNELS["odd-depthwise"], padding=padding)
    for dtype, placement in zip(FLOATS[1:], ["contiguous+1", *["contiguous"] * 2], strict=True):
        assert_exact(layer, dtype, placement)
    x, weight, bias, y = layer.tensors(dtype=torch.float32)
    x[0, 0, -1, -1] = y[0, 1, 0, 0] = weight[2, 0, 0, 0] = torch.inf
    tiled = layer.ours(x, weight, bias, y, "direct")
    general = layer.ours(laid_out(x, "strided"), weight, bias, laid_out(y, "strided"), "direct")
    torch.testing.assert_close(tiled[:2], general[:2], rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(tiled[2], general[2], equal_nan=True)  # summed in another order


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("algorithm", ["direct", "im2col"])
def test_positions_beyond_32_bits(dtype, algorithm):
    """Of each window's two taps, only one meets the input."""
    far, options = 2**35, {"algorithm": algorithm}
    x, weight = (small_integers(torch.empty(shape), dtype) for shape in ((2, 2, 9), (3, 2, 2)))
    inputs = (x.requires_grad_(), weight.requires_grad_())
    results = []
    for distance in (far, 10):
        y = torchnnx.conv(x, weight, None, 2, [(distance, 0)], distance, **options)
        results.append((y, *torch.autograd.grad(y, inputs, torch.ones_like(y))))
    for actual, expected in zip(*results, strict=True):
        assert torch.equal(actual, expected)


@pytest.mark.parametrize("channels", CHANNELS.values(), ids=CHANNELS)
@pytest.mark.parametrize("stride", [1, 2])
def test_a_sample_depends_on_neither_its_batch_nor_its_placement(channels, stride):
    layer = Layer((6, 8), (3, 3), **channels, stride=stride, padding=1, batch=3)
    x, weight, bias, y = layer.tensors(dtype=torch.float32)
    alone = layer.ours(x[1:2], weight, bias, y[1:2], "direct")
    for placement in PLACEMENTS:
        together = layer.ours(placed(x, placement), weight, bias, placed(y, placement), "direct")
        for single, batched in zip(alone[:2], together[:2], strict=True):
            assert_same_bits(single, batched[1:2])


def test_an_infinity_reaches_only_the_taps_that_meet_it():
    x = torch.ones(1, 1, 7)
    x[..., -1] = torch.inf
    gradient = torchnnx.conv_filter_grad(x, torch.ones(1, 1, 5), 3, algorithm="direct")
    assert gradient.flatten().tolist() == [5, 5, torch.inf]


@pytest.mark.parametrize("channels", CHANNELS.values(), ids=CHANNELS)
@pytest.mark.parametrize("placement", PLACEMENTS[:2])
@pytest.mark.parametrize("algorithm", ["direct", "im2col"])
def test_activation_with_a_parameter_per_channel(channels, placement, algorithm):
    layer = Layer((3, 8), (3, 3), **channels, padding=1)
    x, weight, bias, y = (
        placed(small_integers(like, torch.float32), placement) for like in layer.tensors()
    )
    prelu = torch.nn.PReLU(len(weight))
    prelu.weight.data = torch.arange(len(weight)) / 4
    fused = torchnnx.conv(x, weight, bias, *layer.options, activation=prelu, algorithm=algorithm)
    expected = prelu(layer.naive(x, weight, bias, y)[0].float())
    assert torch.equal(fused, expected)
    assert torch.equal(*(torch.autograd.grad(z, prelu.weight, y)[0] for z in (fused, expected)))
