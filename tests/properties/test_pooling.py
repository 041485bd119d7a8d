import math

import torch
from hypothesis import strategies as st
from support import pooling_reference as reference
from support.strategies import (
    assert_adjoint,
    assert_reproducible,
    assert_rounded,
    batches,
    between,
    draw_window,
    elements,
    floats,
    for_all,
    operands,
    thread_counts,
)

import torchnnx

MOST_ELEMENTS = 4000  # in a sample


@st.composite
def geometries(draw):
    """The input's shape, and the window's options."""
    channels = draw(st.sampled_from([1, 1, 2, 3, 4, 7, 8, 9, 16, 19, 33, 70, 0]))
    size, kernel, stride, padding, dilation = draw_window(draw, MOST_ELEMENTS // (channels + 1))
    padding = draw(st.sampled_from([padding] * 5 + ["same"]))
    return (draw(batches), channels, *size), (kernel, stride, padding, dilation)


COMMON = {
    "geometry": geometries(),
    "kind": elements,
    "drawn": operands,
    "thread_count": thread_counts,
    "cut": between(0, 7),
}


def check(ours, naive, x, cotangent, thread_count, cut, terms):
    """Returns the value and the gradient, each with the operand that the adjoint pairs it with."""
    wide = x.detach().double().requires_grad_()
    value = naive(wide)
    y = cotangent(value.shape)

    def run(samples):
        leaf = x[samples].detach().requires_grad_()
        result = ours(leaf)
        return result.detach(), *torch.autograd.grad(result, leaf, y[samples])

    results = run(slice(None))
    exact = value.detach(), *torch.autograd.grad(value, wide, y.double())
    for actual, expected in zip(results, exact, strict=True):
        assert actual.dtype == x.dtype
        assert_rounded(actual, expected, terms)
    assert_reproducible(run, results, thread_count, len(x), cut, per_sample=2)
    return zip(results, (y, x), strict=True)


def check_linear(name, shape, options, named, dtype, kind, drawn, thread_count, cut):
    """For an op that is linear, or like the maximum its own tangent."""
    x, taps = drawn[0].make(shape, dtype, kind), math.prod(options[0])
    ours, naive = getattr(torchnnx, name), getattr(reference, name)
    pairs = check(
        lambda x: ours(x, *options, **named),
        lambda x: naive(x, *options, **named),
        x,
        lambda shape: drawn[1].make(shape, dtype, kind),
        *(thread_count, cut, taps),
    )
    if kind != "special":
        pairs = [(result.nan_to_num(neginf=0), operand) for result, operand in pairs]
        assert_adjoint(*pairs, terms=taps)


@for_all(ceil_mode=st.booleans(), dtype=floats, **COMMON)
def test_maxpool(geometry, ceil_mode, **rest):
    check_linear("maxpool", *geometry, {"ceil_mode": ceil_mode}, **rest)


ORDERED = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]


@for_all(ceil_mode=st.booleans(), dtype=floats | st.sampled_from(ORDERED), **COMMON)
def test_maxpool_indices(geometry, ceil_mode, dtype, kind, drawn, thread_count, cut):
    shape, options = geometry
    x = drawn[0].make(shape, dtype, kind if dtype.is_floating_point else "any")

    def run(samples):
        alone = torchnnx.maxpool(x[samples], *options, ceil_mode=ceil_mode)
        both = torchnnx.maxpool(x[samples], *options, ceil_mode=ceil_mode, return_indices=True)
        return alone, *both

    results = run(slice(None))
    y, indices = reference.maxpool(x, *options, ceil_mode=ceil_mode, return_indices=True)
    torch.testing.assert_close(results, (y, y, indices), rtol=0, atol=0, equal_nan=True)
    assert_reproducible(run, results, thread_count, len(x), cut, per_sample=3)


MEAN_OPTIONS = {
    "ceil_mode": st.booleans(),
    "count_include_pad": st.booleans(),
    "divisor_override": st.sampled_from([None, None, None, 3]),
}


@for_all(named=st.fixed_dictionaries(MEAN_OPTIONS), dtype=floats, **COMMON)
def test_meanpool(geometry, named, **rest):
    check_linear("meanpool", *geometry, named, **rest)


@for_all(dtype=floats, **COMMON)
def test_im2col(geometry, **rest):
    check_linear("im2col", *geometry, {}, **rest)


@for_all(dtype=floats, **COMMON)
def test_col2im(geometry, dtype, kind, drawn, thread_count, cut):
    shape, options = geometry
    offsets, _ = reference.windows(shape[2:], *options)
    taps = offsets.shape[-1]
    check(
        lambda columns: torchnnx.col2im(columns, shape[2:], *options),
        lambda columns: reference.col2im(columns, shape[2:], *options),
        drawn[0].make((shape[0], shape[1] * taps, offsets.numel() // taps), dtype, kind),
        lambda shape: drawn[1].make(shape, dtype, kind),
        *(thread_count, cut, taps),
    )


@for_all(p=st.sampled_from([1, 2, 3, 2.5, 7]), ceil_mode=st.booleans(), dtype=floats, **COMMON)
def test_lpnormpool(geometry, p, ceil_mode, dtype, kind, drawn, thread_count, cut):
    shape, options = geometry
    x, terms = drawn[0].make(shape, dtype, kind), math.prod(options[0]) * (1 + p)

    def ours(x):
        return torchnnx.lpnormpool(x, p, *options, ceil_mode=ceil_mode)

    def naive(x):
        return reference.lpnormpool(x, p, *options, ceil_mode=ceil_mode)

    if kind == "any" and x.all():
        check(ours, naive, x, lambda shape: drawn[1].make(shape, dtype), thread_count, cut, terms)
    else:  # the formula has no derivative in a window of zeros or infinities
        results = [ours(x)]
        assert_rounded(results[0], naive(x.double()), terms)
        assert_reproducible(lambda part: [ours(x[part])], results, thread_count, len(x), cut, 1)
