import math

import pytest
import torch
import torch.nn.functional as F
from support import pooling_reference as reference
from support.helpers import (
    FLOATS,
    LAYOUTS,
    assert_same_bits,
    assert_same_derivatives,
    check_derivatives,
    random,
    threads,
)
from support.pooling_cases import LARGE, SMALL

from torchnnx import col2im, im2col
from torchnnx._base.window import make_window
from torchnnx._kernels import backend


def check_against_reference(x, options):
    columns = im2col(x, **options)
    assert_same_bits(columns, reference.im2col(x, **options))
    integers = torch.randint(-100, 100, columns.shape).to(x.dtype)  # exact sums, rounded once
    size = tuple(x.shape[2:])
    assert_same_bits(col2im(integers, size, **options), reference.col2im(integers, size, **options))


@pytest.mark.parametrize(("size", "options"), SMALL)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_values(size, options, layout, isa):
    for dtype in FLOATS:
        check_against_reference(random(2, 3, *size, dtype=dtype, layout=layout), options)


@pytest.mark.parametrize(("size", "options"), LARGE)
def test_images_of_many_boxes(size, options, isa):
    check_against_reference(random(1, 2, *size, dtype=torch.float32), options)


@pytest.mark.parametrize("stride", [1, 2, 3])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_rows_around_each_vector_width(stride, dtype, isa):
    for length in (1, 2, 3, 4, 7, 8, 9, 16, 17, 31, 32, 33, 67):
        x = random(1, 1, 2, length * stride, dtype=dtype)
        check_against_reference(x, {"kernel_size": 2, "stride": stride, "padding": "same"})


@pytest.mark.parametrize("shape", [(2, 3, 7, 9), (3, 7, 9), (0, 3, 7, 9)], ids=str)
def test_against_stock(shape):
    options = {"kernel_size": (3, 2), "stride": (1, 2), "padding": (2, 1), "dilation": (2, 1)}
    x = random(*shape)
    columns = F.unfold(x, **options)
    assert_same_bits(im2col(x, **options), columns)
    torch.testing.assert_close(
        col2im(columns, (7, 9), **options), F.fold(columns, (7, 9), **options), check_stride=True
    )


@pytest.mark.parametrize("leading", [(2, 1, 3), (2, 0, 3), (2, 0)], ids=str)
def test_any_leading_axes(leading):
    x = random(*leading, 5)
    planes = x.reshape(math.prod(leading[:-1]), *x.shape[-2:])
    columns = im2col(x, (2,))
    assert_same_bits(columns, im2col(planes, 2).view(*leading[:-1], 2 * leading[-1], 4))
    assert_same_bits(col2im(columns, (5,), 2), col2im(im2col(planes, 2), (5,), 2).view(x.shape))


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_the_number_of_windows_tells_the_rank_among_ints(rank):
    x = random(2, 3, *[4] * rank)
    assert_same_bits(col2im(im2col(x, 2, 2), 4, 2, 2), x)


@pytest.mark.gradcheck
@pytest.mark.parametrize(("size", "options"), SMALL)
def test_finite_differences(size, options):
    x = random(2, 2, *size, layout="channels_last", requires_grad=True)
    check_derivatives(lambda x: im2col(x, **options), [x])
    columns = random(*im2col(x, **options).shape, requires_grad=True)
    check_derivatives(lambda columns: col2im(columns, size, **options), [columns])


def test_orders_up_to_4_match_stock():
    assert_same_derivatives(
        lambda x: col2im(im2col(x, 3, 2, 1).sin(), (5, 6), 3, 2, 1),
        lambda x: F.fold(F.unfold(x, 3, 1, 1, 2).sin(), (5, 6), 3, 1, 1, 2),
        [random(2, 2, 5, 6)],
        order=4,
        rtol=1e-9,
        atol=1e-14,
    )


def test_vmap():
    samples = random(2, 3, 4, 5, 6)
    actual = torch.vmap(lambda x: col2im(im2col(x, 2), (5, 6), 2), 1, 1)(samples)
    torch.testing.assert_close(actual, col2im(im2col(samples, (2, 2)), (5, 6), 2))


def test_same_bits_on_any_threads_and_in_any_batch(isa):
    columns = random(3, 2 * 9, 80 * 70, dtype=torch.float32)
    with threads(1):
        expected = col2im(columns, (80, 70), 3, 1, 1)
    for count in (2, 7):
        with threads(count):
            assert_same_bits(col2im(columns, (80, 70), 3, 1, 1), expected)
            assert_same_bits(col2im(columns[1:2], (80, 70), 3, 1, 1), expected[1:2])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: im2col(torch.ones(4, 4), 2), ValueError, "^im2col: .*Pass a sequence"),
        (lambda: im2col(torch.ones(1, 1, 4).long(), 2), TypeError, "^im2col: x has dtype"),
        (lambda: im2col(torch.ones(1, 1, 4), 5), ValueError, "^im2col: .*kernel_size 5"),
        (lambda: im2col(torch.ones(1, 1, 4), 2, None), TypeError, "^im2col: stride"),
        (lambda: col2im([1.0], 4, 2), TypeError, "^col2im: columns must be"),
        (lambda: col2im(torch.ones(3), 4, 2), ValueError, r"^col2im: columns has shape \(3,\)"),
        (lambda: col2im(torch.ones(1, 3, 3), 4, 2), ValueError, "a multiple of 2, 3"),
        (lambda: col2im(torch.ones(1, 4, 8), (4, 4), 2), ValueError, "a multiple of 4, 9"),
        (lambda: col2im(torch.ones(1, 2, 3), (4,) * 4, 2), ValueError, "1 to 3 entries"),
        (lambda: col2im(torch.ones(1, 2, 3), 4.0, 2), TypeError, "^col2im: output_size"),
        (lambda: col2im(torch.ones(1, 2, 3), (4,), (2, 2)), ValueError, "kernel_size has 2"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_the_binary_refuses_tensors_that_do_not_fit():
    with torch.device("cpu"):
        x, columns = torch.ones(2, 3, 5), torch.ones(2, 6, 4)
    window = make_window("", (5,), 2, 1, 0, 1)
    for wrong in (
        columns[:1],
        columns[:, :5].clone(),
        columns[..., :3],
        columns.double(),
        columns.mT.contiguous().mT,
    ):
        with pytest.raises(ValueError):
            backend.cpu.im2col(wrong, x, window)
        with pytest.raises(ValueError):
            backend.cpu.col2im(x, wrong, window)
