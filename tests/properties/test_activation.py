import math

import torch
from hypothesis import strategies as st
from support.activation_reference import FORMS, prelu, prelu_module
from support.strategies import (
    assert_adjoint,
    assert_reproducible,
    assert_rounded,
    batches,
    between,
    elements,
    floats,
    for_all,
    operands,
    thread_counts,
)

import torchnnx

MOST_ELEMENTS = 6000  # in a sample


@st.composite
def shapes(draw, least_rank=1):
    shape, room = [draw(batches)], MOST_ELEMENTS
    for _ in range(draw(between(least_rank - 1, 7))):
        size = min(draw(st.sampled_from([1, 2, 2, 3, 3, 5, 8, 17, 33, 130, 1031])), room)
        shape.append(size)
        room //= size
    return tuple(shape)


COMMON = {"dtype": floats, "kind": elements, "thread_count": thread_counts, "cut": between(0, 7)}


def value_and_gradients(function, inputs, cotangent):
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    result = function(*leaves)
    return result.detach(), *torch.autograd.grad(result, leaves, cotangent)


@for_all(
    form=st.sampled_from(FORMS),
    shape=shapes(),
    scale=st.sampled_from([1, 8, 32]),
    drawn=operands,
    **COMMON,
)
def test_every_activation(form, shape, scale, dtype, kind, drawn, thread_count, cut):
    x, y = drawn[0].make(shape, dtype, kind, scale), drawn[1].make(shape, dtype)

    def run(samples):
        return value_and_gradients(form.ours, [x[samples]], y[samples])

    results, finite = run(slice(None)), x.isfinite()
    exact = value_and_gradients(form.stock, [x.double()], y.double())
    for actual, expected in zip(results, exact, strict=True):
        assert actual.dtype == dtype
        assert_rounded(actual.where(finite, 0), expected.where(finite, 0), 4 * scale)
    assert results[0][x.isnan()].isnan().all()
    if form.name != "sin":
        assert not results[0][x.isinf()].isnan().any()
    assert_reproducible(run, results, thread_count, len(x), cut, per_sample=2)


def ours(x, bias, slopes):
    return torchnnx.bias_act(x, bias, prelu_module(slopes))


def naive(x, bias, slopes):
    return prelu(x + bias.view(-1, *[1] * (x.ndim - 2)), slopes)


@for_all(shape=shapes(least_rank=2), drawn=operands, **COMMON)
def test_a_bias_and_a_slope_per_channel(shape, dtype, kind, drawn, thread_count, cut):
    x, y = drawn[0].make(shape, dtype, kind), drawn[1].make(shape, dtype)
    bias, slopes = (o.make(shape[1:2], dtype, "ties") for o in drawn[2:])

    def run(samples):
        return value_and_gradients(ours, [x[samples], bias, slopes], y[samples])

    results, finite = run(slice(None)), x.isfinite()
    exact = value_and_gradients(naive, [t.double() for t in (x, bias, slopes)], y.double())
    for actual, expected in zip(results[:2], exact, strict=False):
        assert_rounded(actual.where(finite, 0), expected.where(finite, 0), 2)
    if kind != "special":
        # A channel's sum adds terms of at most 2 that were already rounded to the dtype.
        allowed = torch.finfo(dtype).eps * 2 * math.prod(shape) / shape[1]
        for actual, expected in zip(results[2:], exact[2:], strict=True):
            assert ((actual - expected).abs() <= allowed).all()
        if not bias.any():
            assert_adjoint((results[0], y), (results[1], x), terms=1)
    assert_reproducible(run, results, thread_count, len(x), cut, per_sample=2)
