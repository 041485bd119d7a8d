import inspect
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from support.activation_reference import FORMS, nested_derivatives
from support.helpers import (
    DEVICE,
    FLOATS,
    LAYOUTS,
    assert_same_bits,
    assert_same_derivatives,
    backend_in_use,
    laid_out,
    random,
    threads,
)

import torchnnx
from torchnnx._kernels import backend, composed

each_form = pytest.mark.parametrize("form", FORMS, ids=str)
each_dtype = pytest.mark.parametrize("dtype", FLOATS, ids=str)


@each_form
def test_matches_stock_to_order_two_at_kinks_too(form, isa):
    x = torch.cat([random(70) * 3, torch.tensor([0, -0.0, *form.kinks], dtype=torch.float64)])
    actual, expected = (nested_derivatives(f, x, 2) for f in (form.ours, form.stock))
    torch.testing.assert_close(actual, expected, rtol=1e-11, atol=1e-12)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@each_form
def test_half_types_compute_in_float32_and_round_once(form, dtype, isa):
    x = random(67, dtype=dtype) * 3
    wide = nested_derivatives(form.ours, x.float(), 2)
    if form.name in ("tanh", "sigmoid"):  # order 2 is two kernels, and y's gradient lies between
        y = form.ours(point := x.float().requires_grad_())
        (slope,) = torch.autograd.grad(y.sum(), point, create_graph=True)
        (by_y,) = torch.autograd.grad(slope.sum(), y)
        (wide[2],) = torch.autograd.grad(y, point, by_y.to(dtype).float())
    for actual, expected in zip(nested_derivatives(form.ours, x, 2), wide, strict=True):
        assert_same_bits(actual, expected.to(dtype))


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
@each_form
def test_a_value_does_not_depend_on_its_position(form, dtype, isa):
    x = torch.cat([random(70, dtype=dtype) * 4, random(5, dtype=dtype) * 1e7])
    whole = nested_derivatives(form.ours, x, 2)
    for part in (slice(1, None), slice(3, 4), slice(70, 72), slice(None, None, 3)):
        for actual, expected in zip(nested_derivatives(form.ours, x[part], 2), whole, strict=True):
            assert_same_bits(actual, expected[part])


@each_dtype
@pytest.mark.parametrize("cotangent_layout", [*LAYOUTS, "expanded"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layouts_give_the_same_bits_in_stocks_format(layout, cotangent_layout, dtype, isa):
    x, cotangent = random(3, 11, 7, 9, dtype=dtype), random(3, 1, 7, 1, dtype=dtype)
    bias, cotangent = random(11, dtype=dtype), cotangent.expand_as(x)

    def run(x, cotangent):
        y = torchnnx.bias_act(x.requires_grad_(), bias, "silu")
        return y, *torch.autograd.grad(y, x, cotangent)

    expected = run(x.clone(), cotangent.contiguous())
    x = laid_out(x, layout)
    if cotangent_layout != "expanded":
        cotangent = laid_out(cotangent, cotangent_layout)
    for actual, wanted in zip(run(x, cotangent), expected, strict=True):
        assert_same_bits(actual, wanted)
        assert actual.stride() == F.silu(x).stride()


@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3), (1, 1), (2,) * 9])
def test_any_rank_and_empty_tensors(shape):
    x = random(*shape).permute(*reversed(range(len(shape))), *[] if shape else [()])
    actual, expected = (nested_derivatives(f, x, 2) for f in (torchnnx.tanh, torch.tanh))
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("count", [1, 3])
def test_a_large_tensor_equals_its_pieces_on_any_thread_count(count, isa):
    if backend_in_use() is not backend.cpu:
        pytest.skip("only the CPU binary has a path for large tensors")
    x = torch.linspace(-9, 9, 2**21 + 45)
    pieces = [nested_derivatives(torchnnx.hardswish, piece, 3) for piece in x.split(2**19 + 1)]
    with threads(count):
        for order, whole in enumerate(nested_derivatives(torchnnx.hardswish, x, 3)):
            assert_same_bits(whole, torch.cat([piece[order] for piece in pieces]))


@each_dtype
@pytest.mark.parametrize("parameters", [(), (0.3,)])
@pytest.mark.parametrize("name", ["leaky_relu", "elu", "celu"])
def test_values_and_gradients_keep_the_dtype(name, parameters, dtype):
    x = torch.tensor([-10, -1, 0, 1, 10], dtype=dtype)
    actual = nested_derivatives(lambda x: getattr(torchnnx, name)(x, *parameters), x, 1)
    expected = nested_derivatives(lambda x: getattr(F, name)(x, *parameters), x.double(), 1)
    torch.testing.assert_close(actual, [each.to(dtype) for each in expected])


@pytest.mark.parametrize(
    "name", ["relu", "leaky_relu", "elu", "tanh", "silu", "mish", "gelu", "softsign", "sin"]
)
def test_the_sign_of_zero_is_kept(name):
    if backend_in_use() is composed:
        pytest.skip("a series adds zeros, which drops the sign")
    zeros = torch.tensor([0.0, -0.0])
    assert_same_bits(getattr(torchnnx, name)(zeros), zeros)


def test_derivatives_at_exactly_zero():
    zero = torch.zeros(1, dtype=torch.float64)
    assert nested_derivatives(lambda x: torchnnx.leaky_relu(x, 0.2), zero, 1)[1] == 0.2
    assert nested_derivatives(lambda x: torchnnx.elu(x, 1.5), zero, 2)[1:] == [1.5, 0]


@pytest.mark.parametrize("name", ["relu", "relu6", "hardtanh", "softshrink", "trelu", "hardswish"])
def test_a_flat_piece_stops_an_infinite_cotangent(name):
    x = torch.tensor([0.25 if name == "softshrink" else -4.0], requires_grad=True)
    y = getattr(torchnnx, name)(x)
    assert torch.autograd.grad(y, x, torch.tensor([math.inf]))[0] == 0


def test_celu_with_a_negative_alpha_grows_without_nan():
    x = torch.tensor([-3e5, -300, -20, -1e-9, 2], dtype=torch.float64)
    actual, expected = (
        nested_derivatives(lambda x, f=f: f(x, -0.5), x, 1) for f in (torchnnx.celu, F.celu)
    )
    torch.testing.assert_close(actual, expected, rtol=1e-13, atol=0)
    assert [each[0] for each in actual] == [-math.inf, math.inf]


@pytest.mark.parametrize("beta", [0.7, -1.3])
def test_softplus_has_a_threshold_only_in_the_drop_in_form(beta):
    x = random(50) * 8
    ours, stock = (lambda x, f=f: f(x, beta, 3) for f in (torchnnx.functional.softplus, F.softplus))
    assert_same_derivatives(ours, stock, [x])
    torch.testing.assert_close(torchnnx.softplus(x, beta), (beta * x).exp().log1p() / beta)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32, torch.int64], ids=str)
def test_relu_and_relu6_take_integers(dtype):
    x = torch.arange(-3, 9).to(dtype)
    assert_same_bits(torchnnx.relu(x), F.relu(x))
    assert_same_bits(torchnnx.relu6(x), x.clamp(0, 6))


@pytest.mark.parametrize("dim", [0, 1, -1])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_glu_matches_stock(layout, dim):
    x = random(2, 4, 3, 6, layout=layout)
    assert_same_derivatives(lambda x: torchnnx.glu(x, dim), lambda x: F.glu(x, dim), [x], 3)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("bounds", [(), (0.1, 0.9)])
def test_rrelu_matches_stock_and_leaves_the_generator_where_stock_does(bounds, training):
    x = torch.cat([random(3, 9), torch.zeros(1, 9)])

    def run(function):
        torch.manual_seed(1)
        results = nested_derivatives(lambda x: function(x, *bounds, training=training), x, 1)
        return results, torch.rand(1)

    if training and DEVICE != "cpu":  # there stock's draws follow its own launch geometry
        slopes, (low, high) = run(torchnnx.rrelu)[0][1][x <= 0], bounds or (1 / 8, 1 / 3)
        assert low <= slopes.min() < slopes.max() <= high
    else:
        torch.testing.assert_close(run(torchnnx.rrelu), run(F.rrelu))


def test_functions_have_real_signatures_and_aliases():
    parameters = inspect.signature(torchnnx.hardtanh).parameters
    assert list(parameters)[:3] == ["x", "min_val", "max_val"]
    assert parameters["min_val"].default == -1
    assert torchnnx.leakyrelu is torchnnx.leaky_relu and torchnnx.swish is torchnnx.silu
    assert pickle.loads(pickle.dumps(torchnnx.mish)) is torchnnx.mish
