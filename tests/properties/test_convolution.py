import math

import torch
from hypothesis import strategies as st
from support.convolution_reference import Layer
from support.strategies import (
    PADDINGS,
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

MOST_PRODUCTS = 50_000  # in one sample and tap, which keeps the reference quick

algorithms = st.sampled_from(["auto", "im2col", "direct"])
# Inputs and outputs of a group, and groups: few, depthwise, grouped, wide and lopsided.
channels = st.one_of(
    st.tuples(between(1, 5), between(1, 9), st.just(1)),
    st.tuples(st.just(1), st.sampled_from([1, 1, 1, 2]), between(2, 40)),
    st.tuples(between(1, 9), between(1, 9), between(2, 5)),
    st.tuples(between(6, 50), between(6, 50), st.just(1)),
    st.tuples(*[st.sampled_from([1, 2, 3, 16, 64, 131, 290, 0])] * 2, st.just(1)),
)


@st.composite
def layers(draw):
    inputs, outputs, groups = draw(channels)
    cost = groups * (inputs * outputs + 8 * (inputs + outputs)) + 8
    size, kernel, stride, padding, dilation = draw_window(draw, max(MOST_PRODUCTS // cost, 1))
    return Layer(size, kernel, inputs, outputs, groups, stride, padding, dilation, draw(batches))


@st.composite
def winograd_layers(draw):
    """Wide enough for "auto" to choose Winograd's transforms on the CPU."""
    kernel, stride = draw(st.sampled_from([(3, 1), (3, 1), (4, 2)]))
    size = tuple(draw(between(6 * stride, 11 * stride)) for _ in range(2))
    inputs, outputs = draw(between(32, 50)), draw(between(32, 50))
    padding = draw(st.sampled_from([(1, 1), (0, 0), (0, 2)])), draw(PADDINGS)
    groups, batch = draw(st.sampled_from([(1, 1), (1, 2), (1, 4), (2, 2)]))
    return Layer(size, (kernel, kernel), inputs, outputs, groups, stride, padding, 1, batch)


COMMON = {
    "dtype": floats,
    "kind": elements,
    "drawn": operands,
    "thread_count": thread_counts,
    "cut": between(0, 7),
}


def make_tensors(layer, dtype, kind, drawn):
    """NaN and infinities go into x or the cotangent: what padding times one gives is open."""
    kinds = [kind] * 4
    if kind == "special":
        kinds = ["ties"] * 4
        kinds[3 * (drawn[1].seed % 2)] = kind
    return [o.make(s, dtype, k) for o, s, k in zip(drawn, layer.shapes, kinds, strict=True)]


def assert_sums(actual, exact, terms, kind):
    """Sums of products of eighths have no error at all."""
    assert_rounded(actual, exact, terms if kind == "any" else 0)


def check_layer(layer, algorithm, dtype, kind, drawn, thread_count, cut):
    x, weight, bias, y = make_tensors(layer, dtype, kind, drawn)
    bias = bias if drawn[2].seed % 2 else None

    def run(samples):
        return layer.ours(x[samples], weight, bias, y[samples], algorithm)

    results, taps = run(slice(None)), math.prod(layer.kernel)
    terms = (layer.inputs * taps + 1, layer.outputs * taps, layer.batch * math.prod(y.shape[2:]))
    for triple in zip(results, layer.naive(x, weight, bias, y), terms, strict=True):
        assert_sums(*triple, kind)
    if bias is None and kind != "special":
        assert_adjoint(*zip(results, (y, x, weight), strict=True), terms=max(terms))
    assert_reproducible(run, results, thread_count, layer.batch, cut, per_sample=2)


@for_all(layer=layers(), algorithm=algorithms, **COMMON)
def test_the_three_members(**case):
    check_layer(**case)


@for_all(layer=winograd_layers(), **COMMON)
def test_wide_layers(**case):
    check_layer(algorithm="auto", **case)


@for_all(layer=layers(), algorithm=algorithms, **COMMON)
def test_transposed(layer, algorithm, dtype, kind, drawn, thread_count, cut):
    x, weight, _, y = make_tensors(layer, dtype, kind, drawn)
    bias = drawn[2].make(x.shape[1:2], dtype, "any" if kind == "any" else "ties")
    stride, padding, dilation, groups = layer.options
    spans = zip(layer.size, layer.kernel, stride, padding, dilation, strict=True)
    unread = [(size + sum(p) - d * (k - 1) - 1) % s for size, k, s, p, d in spans]
    options = (stride, padding, unread, groups, dilation)

    def run(samples):
        return [torchnnx.conv_transpose(y[samples], weight, bias, *options, algorithm=algorithm)]

    results = run(slice(None))
    exact = layer.naive(x, weight, None, y)[1] + bias.double().view(len(bias), *[1] * len(stride))
    assert_sums(results[0], exact, layer.outputs * math.prod(layer.kernel) + 1, kind)
    assert_reproducible(run, results, thread_count, layer.batch, cut, per_sample=1)


widths = st.one_of(between(0, 9), between(10, 70), st.sampled_from([128, 257, 600]))


@for_all(rows=st.one_of(batches, between(6, 150)), inputs=widths, outputs=widths, **COMMON)
def test_dense(rows, inputs, outputs, dtype, kind, drawn, thread_count, cut):
    shapes = (rows, inputs), (outputs, inputs), (outputs,), (rows, outputs)
    x, weight, bias, y = (o.make(s, dtype, kind) for o, s in zip(drawn, shapes, strict=True))

    def run(samples):
        leaves = [tensor.detach().requires_grad_() for tensor in (x[samples], weight, bias)]
        result = torchnnx.dense(*leaves)
        return result.detach(), *torch.autograd.grad(result, leaves, y[samples])

    results = run(slice(None))
    a, w, b, c = (tensor.double() for tensor in (x, weight, bias, y))
    exact = a @ w.T + b, c @ w, c.T @ a, c.sum(0)
    for triple in zip(results, exact, (inputs + 1, outputs, rows, rows), strict=True):
        assert_rounded(*triple)
    assert_reproducible(run, results, thread_count, rows, cut, per_sample=2)
