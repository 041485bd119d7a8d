"""Exact zeros stay exact in the layers that take Winograd's transforms."""

import pytest
import torch
from support.convolution_reference import Layer
from support.helpers import assert_same_bits, threads

import torchnnx

TRANSFORMED = [
    Layer((12, 13), (3, 3), 64, 64, padding=1),
    Layer((8, 8), (3, 3), 150, 70, padding=1, batch=4),
    Layer((40, 38), (3, 3), 41, 35, groups=2, padding=((1, 1), (0, 2))),
    Layer((24, 16), (3, 3), 48, 40, padding=(3, 2), dilation=(3, 2)),
    Layer((24, 28), (4, 4), 70, 72, stride=2, padding=1),
    Layer((24, 24), (6, 6), 40, 48, stride=2, padding=2),
]
every_layer = pytest.mark.parametrize("layer", TRANSFORMED, ids=str)
every_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16])


def test_a_causal_filter_stays_exactly_causal(isa):
    weight, x = torch.randn(64, 64, 3, 3), torch.randn(1, 64, 16, 16, requires_grad=True)
    weight.view(64, 64, 9)[..., 4:] = 0
    (slope,) = torch.autograd.grad(torchnnx.conv(x, weight, padding=1)[..., 8, 8].sum(), x)
    assert slope.flatten(2)[..., : 8 * 16 + 8].any()
    assert not slope.flatten(2)[..., 8 * 16 + 8 :].any()


@pytest.mark.parametrize(
    ("start", "row"), [((1, 1e8), (1, 0, 0)), ((0, 1), (0.1, 0.3, 0))], ids=["one-hot", "stencil"]
)
def test_a_sparse_filter_gives_what_a_direct_sum_gives(isa, start, row):
    x, weight = torch.zeros(1, 32, 8, 8), torch.zeros(32, 32, 3, 3)
    x[0, 0, 3, :2], weight[0, 0, 1] = torch.tensor(start), torch.tensor(row)
    y = torchnnx.conv(x, weight, padding=1)
    assert y[0, 0, 3, 1] == torch.tensor(start[0] * row[0] + start[1] * row[1], dtype=y.dtype)
    assert (y >= 0).all()


@pytest.mark.parametrize(("kernel", "stride"), [(3, 1), (4, 2), (6, 2)])
@pytest.mark.parametrize("zeros", ["one tap", "a tenth", "one group", "none"])
def test_the_weights_decide_whether_to_transform(isa, kernel, stride, zeros):
    layer = Layer((24, 24), (kernel, kernel), 96, 96, 2, stride, (kernel - 1) // 2)
    _, weight, _, _ = tensors = layer.tensors(dtype=torch.float32)
    if zeros == "one tap":
        weight[..., 0, 1] = 0
    if zeros == "a tenth":
        weight *= torch.rand_like(weight) > 0.1
    if zeros == "one group":
        weight[96:, :, -1] = 0
    pairs = zip(layer.ours(*tensors, "auto")[:2], layer.ours(*tensors, "im2col"), strict=False)
    assert [torch.equal(*pair) for pair in pairs] == [zeros != "none"] * 2


def test_one_causal_filter_among_dense_ones_ignores_later_rows(isa):
    weight, x = torch.randn(64, 64, 3, 3), torch.randn(1, 64, 16, 16)
    weight[5, :, 2] = 0
    before = torchnnx.conv(x, weight, padding=1)
    for row in (8, 9):
        raised = x.clone()
        raised[:, :, row] += 1000
        assert_same_bits(torchnnx.conv(raised, weight, padding=1)[:, 5, :row], before[:, 5, :row])


@every_layer
@every_dtype
def test_a_single_zero_weight_passes_nothing_on(isa, layer, dtype):
    """With one input and one cotangent, each result is a single product, or none."""
    x, weight, bias, y = layer.tensors(dtype=dtype)
    for tap in range(weight[0, 0].numel()):
        output, input = (int(torch.randint(size, ())) for size in weight.shape[:2])
        masked, lone_x, lone_y = weight.clone(), torch.zeros_like(x), torch.zeros_like(y)
        masked[output, input].view(-1)[tap] = 0
        channel = output // layer.outputs * layer.inputs + input
        lone_x[0, channel, 4, 4], lone_x[1, channel, 5, 5] = 1.1, 0.7
        lone_y[0, output, 4, 4], lone_y[1, output, 5, 5] = 1.1, 0.7
        tensors = lone_x, masked, 0 * bias, lone_y
        results = layer.ours(*tensors)[:2], layer.ours(*tensors, "im2col")[:2]
        for fast, direct in zip(*results, strict=True):
            assert not fast[direct == 0].any()
            torch.testing.assert_close(fast, direct, rtol=4e-3, atol=1e-5)


def sparse_operands(kind, x, y):
    rows = torch.arange(x.shape[2])[:, None]
    if kind == "top row":
        return x * (rows == 0), y
    if kind == "last column":
        return x * (torch.arange(x.shape[3]) == x.shape[3] - 1), y
    if kind == "one channel's top row":
        x[:, -1, 1:] = 0
        return x, y
    if kind == "one cotangent's top row":
        y[:, -1, 1:] = 0
        return x, y
    if kind == "halves":
        y[:, :, : y.shape[2] // 2] = 0
        return x * (rows < x.shape[2] // 2), y
    return x * (torch.rand(x.shape) < 0.1), y * (torch.rand(y.shape) < 0.02)


@every_layer
@every_dtype
@pytest.mark.parametrize(
    "kind",
    ["top row", "last column", "one channel's top row", "one cotangent's top row", "halves", "few"],
)
def test_a_tap_without_products_has_a_gradient_of_zero(isa, layer, dtype, kind):
    x, weight, bias, y = layer.tensors(dtype=dtype)
    x, y = sparse_operands(kind, x, y)
    gradient = torchnnx.conv_filter_grad(x, y, layer.kernel, *layer.options)
    products = layer.naive(x != 0, weight, bias, y != 0)[2]
    assert not gradient[products == 0].any()
    layer.assert_matches_naive((x, weight, bias, y))


@every_layer
def test_a_few_zeros_keep_the_transforms_and_the_same_bits(isa, layer):
    x, weight, bias, y = layer.tensors(dtype=torch.float32)
    weight *= torch.rand_like(weight) > 0.01 / weight[0, 0].numel()
    tensors = x.relu(), weight, bias, y * (torch.rand_like(y) < 0.05)
    layer.assert_matches_naive(tensors)
    with threads(1):
        expected = layer.ours(*tensors)
    assert not any(map(torch.equal, expected, layer.ours(*tensors, "im2col")))
    with threads(7):
        for actual, wanted in zip(layer.ours(*tensors), expected, strict=True):
            assert_same_bits(actual, wanted)
    alone = layer.ours(tensors[0][-1:], weight, bias, tensors[3][-1:])
    for actual, together in zip(alone[:2], expected[:2], strict=True):
        assert_same_bits(actual, together[-1:])
