import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.convolution_reference import LARGER_LAYERS, SMALL_LAYERS, Layer
from support.helpers import FLOATS, LAYOUTS, laid_out, random
from torch.testing import assert_close

import torchnnx
from torchnnx._kernels import backend, composed

ALGORITHMS = ["im2col", "direct", "auto", "vendor"]


def own_algorithms():
    """On a GPU, "auto" is "direct" or "vendor", whose roundings are the library's affair."""
    on_gpu = backend.backend_for(torch.empty(0)) not in (backend.cpu, composed)
    return ALGORITHMS[: 2 if on_gpu else 3]


@pytest.mark.parametrize("layer", SMALL_LAYERS + LARGER_LAYERS, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS[:2])
@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_matches_the_definition(isa, layer, layout, dtype):
    tensors = layer.tensors(dtype=dtype, layout=layout)
    for algorithm in own_algorithms():
        layer.assert_matches_naive(tensors, algorithm)


@pytest.mark.parametrize("layer", SMALL_LAYERS + LARGER_LAYERS[:11], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS[:2])
@pytest.mark.parametrize("dtype", FLOATS[2:], ids=str)
def test_half_types_round_once(isa, layer, layout, dtype):
    tensors = layer.tensors(dtype=dtype, layout=layout)
    for algorithm in own_algorithms():
        layer.assert_matches_naive(tensors, algorithm)


@pytest.mark.parametrize("layer", SMALL_LAYERS + LARGER_LAYERS[:1], ids=str)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_any_strides(layer, algorithm):
    layer.assert_matches_naive(layer.tensors(layout="strided"), algorithm)
    x, weight, bias, cotangent = layer.tensors()
    mixed = laid_out(x, "channels_last"), weight, bias, cotangent
    layer.assert_matches_naive(mixed, algorithm)
    # Whole numbers: the roundings of repeated terms would all point the same way.
    repeated = [t[..., :1].mul(4).round().expand_as(t) for t in (x, weight, bias, cotangent)]
    layer.assert_matches_naive(repeated, algorithm)
    offset = [torch.cat([t.new_zeros(1), t.flatten()])[1:].view_as(t) for t in layer.tensors()]
    layer.assert_matches_naive(offset, algorithm)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("x_layout", LAYOUTS[:2])
@pytest.mark.parametrize("weight_layout", LAYOUTS[:2])
def test_matches_stock_values_and_formats(rank, algorithm, x_layout, weight_layout):
    x = random(2, 4, *[6] * rank, dtype=torch.float32, layout=x_layout)
    weight = random(4, 2, *[3] * rank, dtype=torch.float32, layout=weight_layout)
    bias = random(4, dtype=torch.float32)
    for ours, stock, options in [
        (torchnnx.conv, getattr(F, f"conv{rank}d"), (2, 1, 2, 2)),
        (torchnnx.conv_transpose, getattr(F, f"conv_transpose{rank}d"), (2, 1, 1, 2, 1)),
        (torchnnx.conv_transpose, getattr(F, f"conv_transpose{rank}d"), (1, 3, 1, 2, 2)),
    ]:
        y = ours(x, weight, bias, *options, algorithm=algorithm)
        assert_close(y, stock(x.double(), weight.double(), bias.double(), *options).float())
        last = rank > 1 and "channels_last" in (x_layout, weight_layout)
        assert y.stride() == laid_out(y, LAYOUTS[last]).stride()
        assert_close(ours(x[1], weight, bias, *options, algorithm=algorithm), y[1])


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_same_padding_with_a_stride(algorithm):
    x, weight = torch.tensor([[[1.0, 2, 3, 4]]]), torch.tensor([[[1.0, 10, 100]]])
    options = {"stride": 2, "padding": "same", "algorithm": algorithm}
    y = torchnnx.conv(x, weight, **options)
    assert y.tolist() == [[[321, 43]]]
    assert_close(
        torchnnx.conv_transpose(y, weight, **options),
        torchnnx.conv_data_grad(y, weight, 4, **options),
    )
    assert torchnnx.conv(x, weight, padding="valid", algorithm=algorithm).tolist() == [[[321, 432]]]


@pytest.mark.parametrize("size", [5, 6, 7])
@pytest.mark.parametrize("stride", [1, 2, 3, 9])
def test_same_padding_rounds_the_size_up(size, stride):
    y = torchnnx.conv(random(1, 1, size), random(1, 1, 4), None, stride, "same", 2)
    assert y.shape[2] == -(-size // stride)


def test_flip_kernel_is_true_convolution():
    x, weight = torch.tensor([[[1.0, 2, 3, 4]]]), torch.tensor([[[1.0, 10, 100]]])
    assert torchnnx.conv(x, weight, flip_kernel=True).tolist() == [[[123, 234]]]
    x, weight, _, y = Layer((5, 6), (3, 2)).tensors(requires_grad=True)
    expected = torch.autograd.grad(F.conv2d(x, weight.flip(2, 3)), (x, weight), y)
    assert_close(torchnnx.conv_data_grad(y, weight, (5, 6), flip_kernel=True), expected[0])
    assert_close(torchnnx.conv_filter_grad(x, y, (3, 2), flip_kernel=True), expected[1])


def test_gradients_without_a_batch_axis():
    layer = Layer((5, 6), (3, 2), batch=1)
    x, weight, _, y = tensors = layer.tensors()
    _, data_gradient, filter_gradient = layer.naive(*tensors)
    assert_close(torchnnx.conv_data_grad(y[0], weight, x[0].shape), data_gradient[0])
    assert_close(torchnnx.conv_filter_grad(x[0], y[0], (3, 2)), filter_gradient)


@pytest.mark.parametrize("algorithm", own_algorithms())
def test_filter_gradient_equals_a_loop_and_finite_differences(algorithm):
    x, weight, ones = random(10, 3, 7, 7), random(1, 3, 3, 3), torch.ones(10, 1, 5, 5).double()
    gradient = torchnnx.conv_filter_grad(x, ones, 3, algorithm=algorithm)
    for c, i, j in torch.cartesian_prod(*[torch.arange(3)] * 3).tolist():
        value = gradient[0, c, i, j].item()
        assert value == pytest.approx(x[:, c, i : i + 5, j : j + 5].sum().item(), abs=1e-13)
        step = torch.zeros_like(weight)
        step[0, c, i, j] = 1e-4
        up, down = (torchnnx.conv(x, weight + s, algorithm=algorithm) for s in (step, -step))
        assert value == pytest.approx((up - down).sum().item() / 2e-4, abs=1e-5)


@pytest.mark.parametrize("algorithm", own_algorithms())
@pytest.mark.parametrize(("dtype", "batch"), [(torch.bfloat16, 512), (torch.float16, 4096)])
def test_half_types_sum_in_float32(algorithm, dtype, batch):
    x = torch.ones(batch, 1, 1, 1, dtype=dtype)
    weight, bias = torch.ones(1, 1, 1, 1, dtype=dtype), torch.zeros(1, dtype=dtype)
    y = torchnnx.conv(x, weight.requires_grad_(), bias.requires_grad_(), algorithm=algorithm)
    assert [g.item() for g in torch.autograd.grad(y, (weight, bias), x)] == [batch, batch]


@pytest.mark.parametrize("layer", [LARGER_LAYERS[i] for i in (0, 1, 2, 7, 9, 10, -3, -2)], ids=str)
@pytest.mark.parametrize("algorithm", own_algorithms())
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_a_non_finite_input_reaches_only_what_reads_it(isa, layer, algorithm, value):
    x, *others = layer.tensors(dtype=torch.float32)
    x[0, 0, 2, -1] = x[-1, -1, -1, 0] = value
    for actual, expected in zip(
        layer.ours(x, *others, algorithm), layer.naive(x, *others), strict=True
    ):
        assert_close(actual.double(), expected, rtol=1e-4, atol=1e-3, equal_nan=True)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("empty", ["batch", "inputs", "outputs"])
def test_empty_tensors(algorithm, empty):
    layer = Layer((5, 6), (3, 2), groups=2)._replace(**{empty: 0})
    layer.assert_matches_naive(layer.tensors(), algorithm)


@pytest.mark.parametrize("sequence", [list, torch.Size, np.array])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_the_gradients_take_any_sequence_of_sizes(sequence, batch):
    x, weight = random(*batch, 3, 6, 5).requires_grad_(), random(4, 3, 3, 2).requires_grad_()
    y = random(*batch, 4, 4, 4)
    by_x, by_weight = torch.autograd.grad(F.conv2d(x, weight), (x, weight), y)
    assert_close(torchnnx.conv_filter_grad(x, y, sequence((3, 2))), by_weight)
    for size in (x.shape, x.shape[-2:]):
        assert_close(torchnnx.conv_data_grad(y, weight, sequence(size)), by_x)
