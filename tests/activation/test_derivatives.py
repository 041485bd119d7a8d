import math

import pytest
import torch
from support.activation_reference import FORMS, nested_derivatives, prelu, prelu_module
from support.helpers import (
    FLOATS,
    RecordedOps,
    assert_same_bits,
    assert_same_derivatives,
    check_derivatives,
    random,
    threads,
)
from torch.func import grad, jacfwd, jacrev, vmap

import torchnnx

LEARNED = {
    "leaky_relu": lambda x, p: torch.where(x > 0, x, p * x),
    "elu": lambda x, p: torch.where(x > 0, x, p * x.expm1()),
    "celu": lambda x, p: torch.where(x > 0, x, p * (x / p).expm1()),
}
each_learned = pytest.mark.parametrize("name", LEARNED)


def positive(*shape):
    return (torch.rand(shape, dtype=torch.float64) + 0.5).requires_grad_()


@pytest.mark.gradcheck
@pytest.mark.parametrize("form", FORMS, ids=str)
def test_gradcheck(form):
    check_derivatives(form.ours, [(random(2, 5) * 3).requires_grad_()])


@pytest.mark.gradcheck
@pytest.mark.parametrize("shape", [(), (1,), (3,)])
@each_learned
def test_gradcheck_with_a_tensor_parameter(name, shape):
    x = random(2, 3, 2, requires_grad=True)
    check_derivatives(getattr(torchnnx, name), [x, positive(*shape)])


@pytest.mark.gradcheck
@pytest.mark.parametrize("dim", [0, 1, -1])
@pytest.mark.parametrize("activation", [None, "relu", "leaky_relu", "gelu", torch.cos])
def test_gradcheck_of_bias_act(activation, dim):
    x = random(2, 3, 4, requires_grad=True)
    inputs = [x, random(x.shape[dim], requires_grad=True)]
    check_derivatives(lambda x, bias: torchnnx.bias_act(x, bias, activation, dim=dim), inputs)


@pytest.mark.gradcheck
def test_gradcheck_of_glu_and_rrelu():
    def rrelu(x):
        torch.manual_seed(0)
        return torchnnx.rrelu(x, training=True)

    x = random(3, 4, requires_grad=True)
    check_derivatives(torchnnx.glu, [x])
    assert torch.autograd.gradcheck(rrelu, [x], check_forward_ad=True)
    assert torch.autograd.gradgradcheck(rrelu, [x])


@pytest.mark.parametrize("shape", [(1,), (3,)])
@each_learned
def test_mixed_derivatives_by_input_and_parameter(name, shape):
    inputs = [random(2, 3, 2), positive(*shape)]
    ours, reference = getattr(torchnnx, name), lambda x, p: LEARNED[name](x, p[:, None])
    assert_same_derivatives(ours, reference, inputs, order=4)


def test_more_cotangents_than_the_kernel_has_slots():
    x = random(4)

    def nest(function):
        inputs = [x.clone().requires_grad_(), torch.linspace(1, 2, 4).double().requires_grad_()]
        result = function(inputs[0])
        for _ in range(6):
            (result,) = torch.autograd.grad(result, inputs[0], inputs[1], create_graph=True)
        return torch.autograd.grad(result.sum(), inputs)

    torch.testing.assert_close(nest(torchnnx.sin), nest(torch.sin))


@pytest.mark.parametrize("order", range(1, 5))
def test_each_order_is_one_kernel_call(order):
    x, bias = random(2, 3, requires_grad=True), random(3)
    result, cotangents = torchnnx.bias_act(x, bias, "mish"), [random(2, 3) for _ in range(order)]
    for cotangent in cotangents:
        with RecordedOps() as recorded:
            (result,) = torch.autograd.grad(result, x, cotangent, create_graph=True)
    assert [name for name in recorded.names if "detach" not in name] == ["torchnnx::activation"]


@pytest.mark.parametrize("name", ["relu", "leaky_relu", "hardtanh", "hardswish"])
def test_a_vanished_derivative_stays_on_the_graph(name):
    x = random(5, requires_grad=True)
    result = getattr(torchnnx, name)(x)
    for order in range(1, 6):
        (result,) = torch.autograd.grad(result.sum(), x, create_graph=True)
        assert order < 3 or not result.any()
    assert not torch.autograd.grad(result.sum(), x)[0].any()


def test_a_vanished_derivative_gives_the_bias_zeros():
    x, bias = random(2, 3, requires_grad=True), random(3, requires_grad=True)
    y = torchnnx.bias_act(x, bias, "leaky_relu")
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    slope.sum().backward()
    assert not x.grad.any() and not bias.grad.any()


def test_the_nth_derivative_of_a_scaled_elu():
    x = torch.tensor([-0.5], dtype=torch.float64)
    results = nested_derivatives(lambda x: 3 * torchnnx.elu(2 * x), x, 8)
    expected = [3 * 2**n / math.e for n in range(1, 9)]
    assert [result.item() for result in results[1:]] == pytest.approx(expected, rel=1e-14)


def test_the_hessian_of_a_sum_of_tanh():
    x, total = torch.tensor([1, 2, 3.4], dtype=torch.float64), lambda x: torchnnx.tanh(x).sum()
    gradient = [0.41997434161402614, 0.07065082485316443, 0.004445193185743657]
    assert grad(total)(x).tolist() == pytest.approx(gradient, rel=1e-14)
    expected = x.new_tensor([-0.6397, -0.136219, -0.0088706]).diag()
    hessian = torch.autograd.functional.hessian(total, x)
    torch.testing.assert_close(hessian, expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@each_learned
def test_a_parameters_gradient_has_its_dtype_and_true_value(name, dtype):
    x, parameter = torch.tensor([-10, -1, 0, 1, 10], dtype=dtype), torch.tensor(0.5, dtype=dtype)
    actual = grad(lambda p: getattr(torchnnx, name)(x, p).sum())(parameter)
    expected = grad(lambda p: LEARNED[name](x.double(), p).sum())(parameter.double())
    torch.testing.assert_close(actual, expected.to(dtype))


def test_a_scalar_parameter_may_have_another_dtype():
    slope = torch.tensor(0.25, requires_grad=True)
    y = torchnnx.leaky_relu(torch.tensor([-2, 3], dtype=torch.float64), slope)
    y.sum().backward()
    assert y.tolist() == [-0.5, 3] and y.dtype == torch.float64 and slope.grad == -2


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_parameter_gradients_do_not_depend_on_the_thread_count(layout):
    x = random(6, 5, 60, 50, dtype=torch.float32, layout=layout)

    def gradients():
        inputs = [torch.full((size,), 0.5, requires_grad=True) for size in (5, 1)]
        y = torchnnx.elu(torchnnx.bias_act(x, inputs[0], "tanh"), inputs[1])
        return torch.cat(torch.autograd.grad(y, inputs, x))

    with threads(1):
        expected = gradients()
    with threads(3):
        assert_same_bits(gradients(), expected)


@pytest.mark.parametrize("slopes", [1, 3])
@pytest.mark.parametrize(
    "dims", [(0, None, None), (None, 0, None), (None, None, 1), (2, 1, None), (3, 0, 0)]
)
def test_vmap_over_any_argument(dims, slopes):
    shapes = [(2, 3, 4), (3,), (slopes,)]
    inputs = [
        random(*shape) if dim is None else random(5, *shape).movedim(0, dim)
        for shape, dim in zip(shapes, dims, strict=True)
    ]

    def ours(x, bias, slope):
        return torchnnx.bias_act(x, bias, prelu_module(slope)) + torchnnx.leaky_relu(x, slope)

    def stock(x, bias, slope):
        return prelu(x + bias[:, None], slope) + prelu(x, slope)

    actual, expected = (
        vmap(grad(lambda *args, f=f: f(*args).sin().sum(), (0, 1, 2)), dims)(*inputs)
        for f in (ours, stock)
    )
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("outer", [jacfwd, jacrev])
@pytest.mark.parametrize("inner", [jacfwd, jacrev])
def test_nested_transforms_by_input_and_parameter(inner, outer):
    inputs = random(2, 2), positive(2)
    actual, expected = (
        outer(inner(f, (0, 1)), (0, 1))(*inputs) for f in (torchnnx.celu, LEARNED["celu"])
    )
    torch.testing.assert_close(actual, expected)
