"""What follows the processor: bfloat16 products, matrix units and the sizes of the caches."""

import contextlib

import pytest
import torch
from support.convolution_reference import LARGER_LAYERS, Layer
from support.helpers import LAYOUTS, assert_same_bits, threads

import torchnnx
from torchnnx._kernels.backend import cpu
from torchnnx._ops.convolution import libraries

# Odd counts leave half a pair of channels, or of samples.
PAIRED_LAYERS = [
    Layer((9, 11), (3, 3), 17, 19, padding=1, batch=5),
    Layer((10, 9), (4, 4), 32, 16, stride=2, padding=1, batch=4),
    Layer((6, 7), (3, 2), 16, 18, groups=3, dilation=2, batch=2),
    Layer((6, 7), (3, 2), 17, 18, groups=2, batch=3),
    Layer((5, 7), (1, 1), 601, 136, batch=7),
    Layer((70,), (5,), 65, 33, stride=3, padding=4, batch=1),
    Layer((3, 4, 5), (2, 2, 2), 18, 21, batch=6),
]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("layer", PAIRED_LAYERS, ids=str)
def test_bfloat16_products_sum_in_float32(isa, layer, layout):
    x, weight, bias, y = tensors = layer.tensors(dtype=torch.bfloat16, layout=layout)
    layer.assert_matches_naive(tensors)
    with threads(1):
        expected = layer.ours(*tensors)
    with threads(7):
        for actual, wanted in zip(layer.ours(*tensors), expected, strict=True):
            assert_same_bits(actual, wanted)
    for alone, wanted in zip(layer.ours(x[-1:], weight, bias, y[-1:]), expected[:2], strict=False):
        assert_same_bits(alone, wanted[-1:])


@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize(
    "shape", [(1, 16, 16), (5, 33, 70), (130, 768, 17), (64, 20, 300)], ids=str
)
def test_dense_bfloat16_layers(isa, shape, offset):
    rows, inputs, outputs = shape

    def integers(*shape):  # whose sums are exact, at an address that may split the pairs
        flat = torch.randint(-3, 4, (shape[0] * shape[1] + offset,)).bfloat16()
        return flat[offset:].view(shape)

    x, weight = integers(rows, inputs).requires_grad_(), integers(outputs, inputs).requires_grad_()
    cotangent, y = integers(rows, outputs), torchnnx.dense(x, weight, None, "relu")
    wide = [each.detach().double().requires_grad_() for each in (x, weight)]
    exact = (wide[0] @ wide[1].T).relu()
    expected = exact, *torch.autograd.grad(exact, wide, cotangent.double())
    results = y, *torch.autograd.grad(y, (x, weight), cotangent)
    for actual, wanted in zip(results, expected, strict=True):
        assert torch.equal(actual, wanted.bfloat16())


def test_an_infinity_does_not_meet_the_zero_of_a_half_pair(isa):
    layer = Layer((4, 5), (1, 1), 17, 17, batch=5)
    tensors = layer.tensors(dtype=torch.bfloat16)
    tensors[0][4, 16, 0, 0] = tensors[3][4, 16, 1, 1] = torch.inf
    for actual, expected in zip(layer.ours(*tensors), layer.naive(*tensors), strict=True):
        assert torch.equal(actual.isinf(), expected.isinf())
        assert torch.equal(actual.isnan(), expected.isnan())


@pytest.mark.parametrize(
    ("rows", "dtype", "is_deterministic", "is_ours"),
    [
        (256, torch.bfloat16, False, False),
        (256, torch.bfloat16, True, True),
        (255, torch.bfloat16, False, True),
        (256, torch.float32, False, True),
    ],
)
def test_large_bfloat16_layers_go_to_matrix_units(
    monkeypatch, rows, dtype, is_deterministic, is_ours
):
    monkeypatch.setattr(libraries, "LEAVES_MATRIX_UNITS_IDLE", True)
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: is_deterministic)
    x, weight = (torch.randint(-1, 2, (count, 512)).to(dtype) for count in (rows, 512))
    with torch.autograd.profiler.profile() as profile:
        y = torchnnx.dense(x, weight)
    assert any("mm" in event.name for event in profile.function_events) != is_ours
    assert torch.equal(y, (x.float() @ weight.float().T).to(dtype))


@contextlib.contextmanager
def caches(*sizes):
    before = cpu.caches()
    cpu.assume_caches(*sizes)
    try:
        yield
    finally:
        cpu.assume_caches(*before)


def assert_no_cache_changes_a_bit(run):
    with caches(1, 1, 1):
        small, expected = cpu.caches(), run()
    with caches(2**40, 2**40, 2**40):
        assert all(map(int.__gt__, cpu.caches(), small))
        for actual, wanted in zip(run(), expected, strict=True):
            assert_same_bits(actual, wanted)


@pytest.mark.parametrize("layout", LAYOUTS[:2])
@pytest.mark.parametrize(
    "layer",
    [*LARGER_LAYERS, Layer((60, 60), (3, 3), 64, 64, padding=1), Layer((90, 90), (5, 5), 20, 24)],
    ids=str,
)
def test_convolutions_under_other_caches(layer, layout):
    tensors = layer.tensors(dtype=torch.float32, layout=layout)
    assert_no_cache_changes_a_bit(lambda: layer.ours(*tensors))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torchnnx.maxpool(x, 3, 2, 1),
        lambda x: torchnnx.meanpool(x, 7, 1, 3),
        lambda x: torchnnx.meanpool(x, 3, 2),
        lambda x: torchnnx.lpnormpool(x, 3, 4, 2),
        torchnnx.gelu,
    ],
)
@pytest.mark.parametrize("shape", [(2, 20, 90, 100), (1, 2, 400, 400)], ids=str)
def test_pooling_under_other_caches(function, shape):
    x = torch.randn(shape, requires_grad=True)
    assert_no_cache_changes_a_bit(lambda: (y := function(x), *torch.autograd.grad(y, x, y)))


def test_a_stack_under_other_caches():
    widths = [(3, 200), (200, 200), (200, 1)]
    net = torch.nn.Sequential(*(m for w in widths for m in (torch.nn.Linear(*w), torch.nn.Tanh())))
    x = torch.rand(300, 3)

    def run():
        result = torchnnx.laplacian(net, x).laplacian
        return result, *torch.autograd.grad(result.square().sum(), list(net.parameters()))

    assert_no_cache_changes_a_bit(run)


def test_the_limit_counts_the_products_that_were_done():
    x, weight = torch.randn(1, 64, 18, 18), torch.randn(64, 64, 3, 3)
    direct = 16 * 16 * weight.numel()
    for algorithm, done in (("im2col", direct), ("auto", direct / 2.25)):
        before = cpu.saved_products()
        torchnnx.conv(x, weight, algorithm=algorithm)
        assert direct - (cpu.saved_products() - before) == pytest.approx(done)
