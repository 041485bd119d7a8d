"""The norms and softmax give stock's values, layouts and running statistics."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import formulas
from support.helpers import FLOATS, assert_same_bits, derivatives, random, threads
from torch import func
from torch.testing import assert_close

import torchnnx as nx

NAMES = ["layer_norm", "rms_norm", "group_norm", "batch_norm", "instance_norm", "softmax"]
NAMES += ["log_softmax"]


def call(space, name, x, weight=None, bias=None):
    return {
        "layer_norm": lambda f: f(x, x.shape[-1:], weight, bias),
        "rms_norm": lambda f: f(x, x.shape[-1:], weight, 1e-5),
        "group_norm": lambda f: f(x, 2, weight, bias),
        "batch_norm": lambda f: f(x, None, None, weight, bias, True),
        "instance_norm": lambda f: f(x, None, None, weight, bias),
        "softmax": lambda f: f(x, 1),
        "log_softmax": lambda f: f(x, -1),
    }[name](getattr(space, name))


def operands(name, shape, dtype=torch.float64, layout="contiguous"):
    size = shape[-1] if name in ("layer_norm", "rms_norm") else shape[1]
    count = 0 if "softmax" in name else 1 if name == "rms_norm" else 2
    return [random(*shape, dtype=dtype, layout=layout), *random(count, size, dtype=dtype)]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "shape", [(3, 4, 5), (2, 6, 9, 11), (2, 34, 3, 2, 4), (0, 4, 3, 3)], ids=str
)
@pytest.mark.parametrize("layout", ["contiguous", "channels_last", "strided"])
def test_values_and_strides(name, shape, layout, isa):
    inputs = operands(name, shape, layout=layout)
    if name == "instance_norm" and shape[0] == 0:  # stock refuses it
        assert call(nx, name, *inputs).shape == shape
        return
    actual, expected = call(nx, name, *inputs), call(F, name, *inputs)
    assert_close(actual, expected, rtol=1e-12, atol=1e-12)
    if actual.numel() and len(shape) > 3:
        assert actual.stride() == expected.stride()


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_round_once_and_take_float32_parameters(name, dtype):
    x, *parameters = operands(name, (3, 4, 9, 70), dtype)
    actual = call(nx, name, x, *parameters)
    exact = call(formulas, name, x.double(), *[each.double() for each in parameters])
    assert_close(actual.double(), exact, rtol=torch.finfo(dtype).eps * 0.51, atol=1e-5)
    assert_same_bits(call(nx, name, x, *[each.float() for each in parameters]), actual)


# Long groups are cut into parts, and many short ones share a tile.
LARGE = [(2, 2, 300, 470), (300, 4, 5, 7), (1, 130, 33, 31), (70_000, 2, 3), (2, 2, 140_001)]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("shape", LARGE, ids=str)
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_large_inputs_are_right_and_have_the_same_bits_on_any_threads(name, shape, layout):
    inputs = operands(name, shape, layout=layout)
    cotangent, direction = random(2, *shape)

    def run(space):
        leaves = [each.detach().requires_grad_() for each in inputs]
        y = call(space, name, *leaves)
        first = torch.autograd.grad(y, leaves, cotangent, create_graph=True)
        second = torch.autograd.grad(first[0], leaves, direction, materialize_grads=True)
        return y, *first, *second

    with threads(1):
        results = run(nx)
    for actual, expected in zip(results, run(formulas), strict=True):
        assert_close(actual, expected, rtol=0, atol=1e-10 * (1 + expected.abs().max().item()))
    with threads(7):
        for pair in zip(run(nx), results, strict=True):
            assert_same_bits(*pair)


@pytest.mark.parametrize("name", ["layer_norm", "batch_norm", "softmax"])
def test_order_three_has_the_same_bits_on_any_threads(name):
    inputs, results = operands(name, (3, 2, 40_000), torch.float32), []
    for count in (1, 3):
        with threads(count):
            outputs = [call(nx, name, *[each.requires_grad_() for each in inputs])]
            for _ in range(3):
                outputs = torch.autograd.grad(
                    outputs[0], inputs, inputs[0], create_graph=True, materialize_grads=True
                )
            results.append(outputs)
    for pair in zip(*results, strict=True):
        assert_same_bits(*pair)


@pytest.mark.parametrize("name", NAMES[:5])
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize(
    ("centre", "spread"), [(1e4, 1), (-1e6, 8), (0, 1e25), (3e37, 1e36), (0, 1e-30)], ids=str
)
def test_float32_stays_accurate_at_any_magnitude(name, layout, centre, spread):
    x = (centre + spread * random(3, 4, 9, 10, layout=layout)).float()
    cotangent = random(*x.shape, dtype=torch.float32)
    for actual, exact in zip(
        *[
            (y, *pull(cotangent.to(y.dtype)))
            for space, point in ((nx, x), (formulas, x.double()))
            for y, pull in [func.vjp(lambda x, space=space: call(space, name, x), point)]
        ],
        strict=True,
    ):
        assert_close(actual.double(), exact, rtol=0, atol=1e-5 * exact.abs().max().item())


def test_a_mean_that_dwarfs_the_spread():
    x = torch.tensor([9999.0, 10001.0]).expand(1, 2, 1, 2)
    y = nx.group_norm(x.contiguous(memory_format=torch.channels_last), 2)
    assert_close(y, torch.tensor([-0.999995, 0.999995]).expand_as(y), rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", ["layer_norm", "group_norm", "batch_norm", "instance_norm"])
@pytest.mark.parametrize("value", [0.0, 0.1, -3e38])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_constant_input_gives_zeros_and_finite_derivatives(name, value, dtype):
    results = derivatives(
        lambda x: call(nx, name, x), [torch.full((3, 4, 7), value, dtype=dtype)], 2
    )
    assert not results[0][0].any() and all(each.isfinite().all() for (each,) in results)


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("dtype", FLOATS)
def test_logits_of_minus_infinity(dim, dtype, isa):
    x = random(5, 37, dtype=dtype)
    x[1::2, 1::3] = -math.inf
    hidden = x == -math.inf
    assert_close(nx.log_softmax(x, dim), F.log_softmax(x.double(), dim).to(dtype))
    for (result,) in derivatives(lambda x: nx.softmax(x, dim), [x], 3):
        assert result.isfinite().all() and not result[hidden].any()


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("special", [math.nan, math.inf])
def test_nan_and_infinity_spoil_only_their_own_group(name, special, isa):
    x = random(3, 4, 19)
    x[1, 2, 18] = special
    assert torch.equal(call(nx, name, x).isfinite(), call(formulas, name, x).isfinite())


def test_several_axes_and_none():
    x, weight, bias = random(2, 3, 4), random(3, 4), random(3, 4)
    assert_close(nx.layer_norm(x, (3, 4), weight, bias), F.layer_norm(x, (3, 4), weight, bias))
    assert_close(nx.layer_norm(x[0, 0], 4), F.layer_norm(x[0, 0], (4,)))
    assert_close(nx.rms_norm(x.float() / 1e3, [2, 3, 4]), F.rms_norm(x.float() / 1e3, [2, 3, 4]))
    assert nx.softmax(x[0, 0, 0]).item() == 1 and nx.log_softmax(x[0, 0, 0], 0).item() == 0
    assert nx.softmax(x[:, :0], 1).shape == (2, 0, 4)


def tracked(space, name, x, running, training):
    return getattr(space, name)(x, *running, None, None, training, 0.3)


tracking = pytest.mark.parametrize("name", ["batch_norm", "instance_norm"])


@tracking
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize(
    "way", ["eager", "twice differentiated", "hessian", "functionalized", "compiled"]
)
def test_running_statistics_move_once_a_call(name, training, layout, way):
    x = random(3, 4, 2, 2, layout=layout)
    ours, stock = ([torch.full((4,), v, dtype=x.dtype) for v in (0.5, 2)] for _ in range(2))
    expected = tracked(F, name, x, stock, training)

    def f(x, running=ours):
        return tracked(nx, name, x, running, training)

    if way == "twice differentiated":
        actual = derivatives(f, [x], 2)[0][0]
    elif way == "hessian":
        actual = func.jacfwd(
            func.jacrev(lambda x: ((y := f(x)).sin().sum(), y), has_aux=True), has_aux=True
        )(x)[1]
    elif way == "functionalized":
        actual = func.functionalize(f)(x, ours)
    elif way == "compiled":
        torch.compiler.reset()
        actual = torch.compile(f, fullgraph=True, backend="aot_eager")(x.requires_grad_())
    else:
        actual = f(x)
    assert_close((actual, ours), (expected, stock))


@tracking
def test_running_statistics_under_vmap(name):
    x, ours = random(2, 3, 4, 5), [random(2, 4), random(2, 4).exp()]
    stock = [each.clone() for each in ours]
    expected = [tracked(F, name, x[i], [each[i] for each in stock], True) for i in range(2)]
    actual = func.vmap(lambda x, running: tracked(nx, name, x, running, True))(x, ours)
    assert_close((actual, ours), (torch.stack(expected), stock))
    with pytest.raises(RuntimeError, match="not the running statistics"):
        func.vmap(lambda x: tracked(nx, name, x, [each[0] for each in ours], True))(x)


def test_an_empty_batch_leaves_the_running_statistics():
    mean, var = torch.zeros(2), torch.ones(2)
    nx.batch_norm(torch.empty(0, 2, 3), mean, var, training=True)
    assert mean.tolist() == [0, 0] and var.tolist() == [1, 1]
