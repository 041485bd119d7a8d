import math

import mpmath
import pytest
import torch
from support.helpers import FLOATS, assert_same_bits, derivatives

from torchnnx import lpnormpool, maxpool, meanpool

pytestmark = pytest.mark.usefixtures("isa")

NAN, INF = math.nan, math.inf


def row(values, dtype=torch.float64):
    return torch.tensor([[values]], dtype=dtype, requires_grad=dtype.is_floating_point)


def flat(tensor):
    return tensor.flatten().tolist()


def gradient(y, x):
    return flat(*torch.autograd.grad(y.sum(), x))


def test_one_element():
    x = torch.full((1, 1, 1, 1), 3.0, dtype=torch.float64, requires_grad=True)
    assert gradient(maxpool(x, 1), x) == [1]


def test_padding_of_more_than_half_a_window():
    assert flat(maxpool(row([3, 1, 4, 1, 5]), 3, 1, 2, 2)) == [4, 1, 5, 1, 5]


def test_a_window_that_misses_the_input():
    x = torch.tensor([[[1.0], [2.0], [3.0]]], dtype=torch.float64, requires_grad=True)
    y, indices = maxpool(x, 2, 1, 1, 2, return_indices=True)
    assert (flat(y), flat(indices)) == ([-INF] * 3, [-1] * 3)
    assert gradient(y * y.new_tensor([[10], [20], [0]]), x) == [0] * 3
    for y in (
        meanpool(x, 2, 1, 1, 2, count_include_pad=False),
        lpnormpool(x, 2, 2, 1, 1, 2),
        lpnormpool(x, INF, 2, 1, 1, 2),
    ):
        assert flat(y) == gradient(y, x) == [0] * 3


def test_integers_and_bool():
    assert flat(maxpool(row([-4, -2, -9, -7], torch.int64))) == [-2, -7]
    assert flat(maxpool(row([1, 0, 0, 0], torch.bool))) == [True, False]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    ("values", "winner"),
    [([2, NAN, 9, NAN], 3), ([NAN, 1, 9, 2], 0), ([1, 7, 7, 0], 1), ([-0.0, 0.0, -1, 0.0], 0)],
)
def test_ties_and_nans(values, winner, dtype):
    x = row(values, dtype)
    y, indices = maxpool(x, 4, return_indices=True)
    assert (str(y.item()), indices.item()) == (str(float(values[winner])), winner)
    assert gradient(y, x) == [i == winner for i in range(4)]


def test_padding_never_wins():
    assert flat(maxpool(row([-INF] * 4), 3, 2, 1, return_indices=True)[1]) == [0, 1]


def test_overlapping_windows_add():
    x = row([0, 1, 5, 1, 0])
    assert gradient(maxpool(x, 3, 1), x) == [0, 0, 3, 0, 0]


def test_a_nan_cotangent_reaches_only_its_winner():
    x = row([1, 2, 4, 3])
    assert str(gradient(maxpool(x) * x.new_tensor([NAN, INF]), x)) == "[0.0, nan, inf, 0.0]"


def test_a_window_far_longer_than_the_input():
    x, window = row([1, 3, 2]), (10**9 + 1, 1, 10**9 // 2)
    y, indices = maxpool(x, *window, return_indices=True)
    assert (flat(y), flat(indices), gradient(y, x)) == ([3] * 3, [1] * 3, [0, 3, 0])
    assert flat(meanpool(x, *window, count_include_pad=False)) == [2] * 3


def test_the_count_includes_padding_but_no_overhang():
    assert flat(meanpool(row([3, 3, 3, 3]), 3, 2, 1, ceil_mode=True)) == [2, 3, 1.5]
    assert flat(meanpool(row([3, 3, 3, 3]), 3, 2, "same")) == [3, 2]


@pytest.mark.parametrize(("dtype", "count"), [(torch.bfloat16, 512), (torch.float16, 4096)])
def test_half_types_sum_in_float32(dtype, count):
    assert meanpool(row([1] * count, dtype), count, divisor_override=1).item() == count
    x = row([1], dtype)
    assert gradient(maxpool(x, count, 1, count - 1), x) == [count]
    assert gradient(meanpool(x, count, 1, count - 1, divisor_override=1), x) == [count]


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
@pytest.mark.parametrize("p", [1, 1.01, 2, 2.5, 7, 40.3, 1000, 1e9, 1e25])
def test_norms_neither_overflow_nor_underflow(p, dtype):
    limits = torch.finfo(dtype)
    for size in (limits.max / 8, 1, limits.tiny * 8):
        x = row([size, -size, size / 2, -size / 8], dtype)
        y = lpnormpool(x, p, 4)
        with mpmath.workdps(60):
            values = [mpmath.mpf(value) for value in flat(x)]
            norm = sum(abs(value) ** p for value in values) ** (1 / mpmath.mpf(p))
            slopes = [float(mpmath.sign(v) * abs(v / norm) ** (mpmath.mpf(p) - 1)) for v in values]
        assert y.item() == pytest.approx(float(norm), rel=4 * limits.eps, abs=0)
        assert gradient(y * 16, x) == pytest.approx(
            [16 * s for s in slopes], rel=0, abs=64 * limits.eps
        )


@pytest.mark.parametrize("p", [1, 1.5, 2, 3, 4.2, INF])
def test_a_window_of_zeros_has_zero_derivatives_of_every_order(p):
    for (result,) in derivatives(lambda x: lpnormpool(x, p), [row([0, 0, 0, 2, -1, 3])], 4):
        assert result.isfinite().all()
        assert not result[..., : result.shape[-1] // 3].any()


def test_curvature_of_the_euclidean_norm_at_a_zero_element():
    hessian = torch.autograd.functional.hessian(lambda x: lpnormpool(x, 2).sum(), row([0, 4]))
    assert flat(hessian) == pytest.approx([0.25, 0, 0, 0], abs=1e-15)


@pytest.mark.parametrize("p", [1, 2, 2.3, INF])
def test_norms_of_infinities_and_nans(p):
    assert str(flat(lpnormpool(row([1, -INF, NAN, 2, INF, NAN]), p))) == "[inf, nan, nan]"


def test_a_huge_p_is_the_largest_magnitude():
    x = row([1, -3, 2, 0.5], torch.float32)
    assert_same_bits(lpnormpool(x, 1e300), x.new_tensor([[[3, 2]]]))
