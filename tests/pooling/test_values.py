import math

import pytest
import torch
import torch.nn.functional as F
from support import pooling_reference as reference
from support.helpers import FLOATS, LAYOUTS, assert_same_bits, laid_out, random
from support.pooling_cases import LARGE, MANY_TAPS, SMALL

from torchnnx import lpnormpool, maxpool, meanpool

pytestmark = pytest.mark.usefixtures("isa")

INTEGERS = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
DENSE = LAYOUTS[:2]


def few_values(*shape, dtype=torch.float32, layout="contiguous"):
    """Small integers: ties are common, and sums are exact in any order."""
    return laid_out(torch.randint(-3, 4, shape).to(dtype), layout)


def with_transposes(function, x):
    """The value, the gradient, and the gradient's derivative by the cotangent."""
    generator = torch.Generator("cpu").manual_seed(1)
    x = x.detach().requires_grad_()
    y = function(x)
    cotangent, direction = (
        torch.randint(-3, 4, t.shape, generator=generator, device="cpu").to(t) for t in (y, x)
    )
    (gradient,) = torch.autograd.grad(y, x, cotangent.requires_grad_(), create_graph=True)
    return y, gradient, *torch.autograd.grad(gradient, cotangent, direction)


def assert_matches(ours, theirs, x, **tolerances):
    expected = [result.to(x.dtype) for result in with_transposes(theirs, x.double())]
    torch.testing.assert_close(with_transposes(ours, x), expected, equal_nan=True, **tolerances)


def check_maxpool(x, **options):
    expected = reference.maxpool(x, **options, return_indices=True)
    actual = maxpool(x, **options, return_indices=True)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert_same_bits(maxpool(x, **options), actual[0])
    if x.is_floating_point():
        functions = (lambda x: maxpool(x, **options), lambda x: reference.maxpool(x, **options))
        assert_matches(*functions, x, rtol=0, atol=0)


def check_meanpool(x, **options):
    # The terms of a gradient cancel, so its error goes by their size and not by its own.
    atol = 32 * torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
    functions = (lambda x: meanpool(x, **options), lambda x: reference.meanpool(x, **options))
    assert_matches(*functions, x, rtol=2 * torch.finfo(x.dtype).eps, atol=atol)


@pytest.mark.parametrize(("size", "options"), SMALL)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_maxpool(size, options, layout):
    for dtype, ceil_mode in zip(FLOATS, (False, True, False, True), strict=True):
        check_maxpool(
            few_values(2, 19, *size, dtype=dtype, layout=layout), **options, ceil_mode=ceil_mode
        )


@pytest.mark.parametrize(("size", "options"), SMALL + MANY_TAPS)
@pytest.mark.parametrize("layout", DENSE)
def test_maxpool_with_nans_and_infinities(size, options, layout):
    for dtype in FLOATS[:2]:
        x = random(1, 9, *size, dtype=dtype, layout=layout)
        x[:, :3][x[:, :3] > 1] = math.nan
        x[:, 2:5][x[:, 2:5] < 1] = -math.inf
        x[:, 4:6][x[:, 4:6] > 1] = math.inf
        check_maxpool(x, **options)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
@pytest.mark.parametrize("layout", DENSE)
def test_maxpool_of_integers(dtype, layout):
    x = torch.randint(0, 3, (2, 11, 6, 9))
    if dtype is not torch.bool:  # neighbours at both ends of the range must stay apart
        limits = torch.iinfo(dtype)
        x = torch.where(torch.rand(x.shape) < 0.2, limits.max - x, limits.min + x)
    x = laid_out(x.to(dtype), layout)
    check_maxpool(x, kernel_size=2, padding=2)
    check_maxpool(x, kernel_size=5, stride=1, padding=(5, 2))


@pytest.mark.parametrize(("size", "options"), SMALL + MANY_TAPS)
@pytest.mark.parametrize("layout", DENSE)
def test_meanpool(size, options, layout):
    variants = [
        {"ceil_mode": True},
        {"ceil_mode": True, "count_include_pad": False},
        {"divisor_override": -3},
        {},
    ]
    for dtype, variant in zip(FLOATS, variants, strict=True):
        check_meanpool(few_values(1, 11, *size, dtype=dtype, layout=layout), **options, **variant)


@pytest.mark.parametrize(("size", "options"), SMALL)
@pytest.mark.parametrize("layout", DENSE)
def test_lpnormpool(size, options, layout):
    for dtype, p in zip(FLOATS * 2, (1, 2, 3, 1.5, 2.7, 11, math.inf, 2), strict=True):
        eps = torch.finfo(dtype).eps
        assert_matches(
            lambda x, p=p: lpnormpool(x, p, **options, ceil_mode=True),
            lambda x, p=p: reference.lpnormpool(x, p, **options, ceil_mode=True),
            few_values(1, 11, *size, dtype=dtype, layout=layout) + 0.5,
            rtol=eps,
            atol=1e-13 if dtype is torch.float64 else 5e-5,
        )


@pytest.mark.parametrize(("size", "options"), LARGE)
@pytest.mark.parametrize(("channels", "layout"), [(1, "contiguous"), (3, "channels_last")])
def test_images_of_many_boxes(size, options, channels, layout):
    x = few_values(1, channels, *size, layout=layout)
    check_maxpool(x, **options)
    check_meanpool(x, **options, count_include_pad=False)


@pytest.mark.parametrize("layout", DENSE)
@pytest.mark.parametrize("shape", [(2, 603, 4, 5), (150, 17, 4, 5), (3, 40, 33, 18)], ids=str)
def test_many_planes(shape, layout):
    x = few_values(*shape, layout=layout)
    check_maxpool(x, kernel_size=3, stride=2, padding=1)
    check_meanpool(x, kernel_size=3, stride=2, padding=1)


@pytest.mark.parametrize("layout", DENSE)
def test_a_result_larger_than_the_cache(layout):
    x = few_values(2, 32, 129, 130, layout=layout).requires_grad_()
    results = [(y, *torch.autograd.grad(y, x, y)) for y in (maxpool(x), F.max_pool2d(x, 2))]
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("ceil_mode", [False, True])
@pytest.mark.parametrize("window", [(2, None, 0), (3, 2, 1), (2, 3, 1)], ids=str)
def test_against_stock(rank, layout, ceil_mode, window):
    x = random(2, 3, *(8, 5, 6)[:rank], layout=layout)
    stock_max, stock_mean = (getattr(F, f"{name}_pool{rank}d") for name in ("max", "avg"))
    pairs = [
        (maxpool, stock_max, {}),
        (meanpool, stock_mean, {}),
        (meanpool, stock_mean, {"count_include_pad": False}),
    ]
    if rank > 1:
        pairs.append((meanpool, stock_mean, {"divisor_override": 5}))
    placed = (x, x.cpu())  # some releases' channels-last CUDA avg_pool2d has a wrong gradient
    for *functions, options in pairs:
        actual, expected = (
            with_transposes(lambda x, f=f, o=options: f(x, *window, ceil_mode=ceil_mode, **o), x)
            for f, x in zip(functions, placed, strict=True)
        )
        torch.testing.assert_close(actual, expected, rtol=1e-14, atol=1e-14, check_device=False)
        assert actual[0].stride() == expected[0].stride()
    assert maxpool(x, *window).stride() == stock_max(x, *window).stride()
    actual, expected = (
        f(x, *window, ceil_mode=ceil_mode, return_indices=True) for f in (maxpool, stock_max)
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_stride=True)


@pytest.mark.parametrize("leading", [(), (3,), (2, 3), (2, 1, 3), (0, 2, 3), (2, 0)], ids=str)
@pytest.mark.parametrize("size", [(7,), (5, 6), (3, 4, 5)], ids=str)
def test_any_leading_axes(leading, size):
    x, kernel = random(*leading, *size), (2,) * len(size)
    planes = x.reshape(math.prod(leading), 1, *size)
    for function in (
        lambda x: maxpool(x, kernel),
        lambda x: meanpool(x, kernel),
        lambda x: lpnormpool(x, 3, kernel),
    ):
        y, gradient, _ = with_transposes(function, x)
        expected = with_transposes(function, planes)
        assert y.shape == (*leading, *[length // 2 for length in size])
        assert_same_bits(y, expected[0].view(y.shape))
        assert_same_bits(gradient, expected[1].view(x.shape))
    indices = maxpool(x, kernel, return_indices=True)[1].flatten(len(leading))
    assert_same_bits(
        x.flatten(len(leading)).gather(-1, indices), maxpool(x, kernel).flatten(len(leading))
    )


def test_views_with_zero_strides_odd_offsets_and_a_lazy_sign():
    base = few_values(2 * 3 * 6 * 7 + 1)
    x = base[1:].view(2, 3, 6, 7)
    for view in (x, x[:1, :, :1].expand(2, 3, 6, 7), x.mT, torch.complex(x, x).conj().imag):
        check_maxpool(view, kernel_size=3, stride=2)
        check_meanpool(view, kernel_size=3, stride=2)
