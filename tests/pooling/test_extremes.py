"""Windows that are not staged, because they are huge, sparse, or over an odd count of lanes."""

import math

import pytest
import torch
from support import pooling_reference as reference
from support.helpers import LAYOUTS, assert_same_bits, assert_same_derivatives, random, threads

import torchnnx

# The shape, then the kernel size, stride, padding and dilation.
WINDOWS = {
    "dilated": ((1, 1, 210, 230), 2, 1, 0, 100),
    "dilated and padded": ((1, 2, 41000), 3, 2, 17000, 17000),
    "sparse": ((3, 5, 700), 2, 32, 1, 1),
    "sparse volume": ((1, 9, 9, 10, 40), 2, (4, 3, 5), 0, 1),
    "one plane": ((1, 1, 60, 70), (40, 45), 5, 2, 1),
    "odd channels": ((2, 19, 9, 11), 3, 2, 1, 1),
    "many odd channels": ((2, 85, 6, 13), 3, 1, 1, 1),
    "few long windows": ((2, 17, 13, 15), (10, 12), 1, 0, 1),
    "whole signal": ((2, 3, 20001), 20001, 1, 0, 1),
    "nearly whole signal": ((1, 2, 9000), 8990, 100, 0, 1),
    "four windows of many signals": ((3, 7, 100), 3, 32, 1, 1),
    "whole image": ((2, 3, 95, 91), (95, 91), 1, 0, 1),
    "upper image": ((1, 2, 99, 91), (95, 91), 7, 0, 1),
}
every_window = pytest.mark.parametrize("window", WINDOWS.values(), ids=WINDOWS)
every_layout = pytest.mark.parametrize("layout", LAYOUTS[:2])


def pool(module, kind, options):
    leading = (2.5,) if kind == "lpnormpool" else ()
    return lambda x: getattr(module, kind)(x, *leading, *options)


@every_window
@every_layout
@pytest.mark.parametrize("kind", ["maxpool", "meanpool", "lpnormpool"])
def test_values_and_derivatives(isa, kind, window, layout):
    x, options = random(*window[0], layout=layout, requires_grad=True), window[1:]
    assert_same_derivatives(pool(torchnnx, kind, options), pool(reference, kind, options), [x])


@every_window
@every_layout
def test_ties_and_nans_keep_their_winners(isa, window, layout):
    x = random(*window[0], dtype=torch.float32, layout=layout).round()
    x[0, 0][..., ::97] = math.nan
    actual = torchnnx.maxpool(x, *window[1:], return_indices=True)
    expected = reference.maxpool(x, *window[1:], return_indices=True)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@every_window
@pytest.mark.parametrize("kind", ["meanpool", "lpnormpool"])
def test_the_same_bits_in_any_batch_and_layout(isa, kind, window):
    f, x = pool(torchnnx, kind, window[1:]), random(9, *window[0][1:], dtype=torch.float32)
    with threads(1):
        whole = f(x)
    with threads(3):
        assert_same_bits(f(x[-1:]), whole[-1:])
        assert_same_bits(f(x.movedim(1, -1).contiguous().movedim(-1, 1)), whole)


def test_a_long_norm_has_its_curvature_where_a_stretch_is_zero():
    x = random(1, 1, 9000)
    x[..., :500] = 0
    direction = torch.zeros_like(x).index_fill_(2, torch.tensor(7), 1)
    _, curvature = torch.autograd.functional.hvp(
        lambda x: torchnnx.lpnormpool(x, 2, 9000).sum(), x, direction
    )
    torch.testing.assert_close(curvature, direction / x.norm())


@pytest.mark.parametrize("kind", ["maxpool", "meanpool"])
def test_few_large_windows_of_many_images(on_cpu, isa, kind):
    x, options = random(2, 9, 260, 257), ((259, 256), 1)
    with threads(1):
        alone = pool(torchnnx, kind, options)(x[-1:, -1:])
    assert_same_bits(pool(torchnnx, kind, options)(x)[-1:, -1:], alone)
    stock = {"maxpool": torch.nn.functional.max_pool2d, "meanpool": torch.nn.functional.avg_pool2d}
    torch.testing.assert_close(pool(torchnnx, kind, options)(x), stock[kind](x, *options))
