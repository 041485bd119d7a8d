"""The fused activation of a jet, its fused gradient, and the linear layer."""

import pytest
import torch
from helpers import FLOATS, check_derivatives, laid_out, random

from torchnnx._activation_table import ROWS, Formula
from torchnnx._kernels import backend
from torchnnx._ops.activation.pointwise import at
from torchnnx._ops.laplacian.activation import jet_activation, jet_activation_grad
from torchnnx._ops.laplacian.dense import jet_dense


def by_formula(jet, named, summed):
    f0, f1, f2 = (at(jet[:1], Formula(*named)).along((), n) for n in range(3))
    squares = jet[1 : 1 + summed].square().sum(0)
    return torch.cat([f0, f1 * jet[1:-1], f1 * jet[-1] + f2 * squares])


def compare(jet, cotangent, named, summed):
    exact = jet.double().detach().requires_grad_()
    value = by_formula(exact, named, summed)
    expected = value, *torch.autograd.grad(value, exact, cotangent.double())
    actual = (
        jet_activation(jet, Formula(*named), summed),
        jet_activation_grad(jet, cotangent, Formula(*named), summed),
    )
    epsilon = torch.finfo(jet.dtype).eps
    tolerance = epsilon if jet.itemsize == 2 else 64 * epsilon  # half types round once
    assert {result.dtype for result in actual} == {jet.dtype}
    torch.testing.assert_close(actual, expected, check_dtype=False, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", ROWS)
def test_every_activation(name, isa):
    for dtype in FLOATS[:2]:
        compare(random(5, 37, dtype=dtype), random(5, 37, dtype=dtype), (name, 0.5, 2.0), 2)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("shape", "summed"), [((2,), 0), ((3, 1), 1), ((4, 0), 1), ((6, 3, 8), 4), ((4, 2051), 1)]
)
def test_sizes_and_dtypes(shape, summed, dtype, isa):
    compare(random(*shape, dtype=dtype), random(*shape, dtype=dtype), ("tanh", 0.0, 0.0), summed)


def test_strides_and_odd_offsets():
    jet, cotangent = random(65, dtype=torch.float32)[1:].view(4, 16), torch.ones(()).expand(4, 16)
    compare(jet, cotangent, ("silu", 0.0, 0.0), 2)
    compare(laid_out(jet, "strided"), jet, ("silu", 0.0, 0.0), 2)


@pytest.mark.gradcheck
@pytest.mark.parametrize("summed", [1, 3])
def test_activation_derivatives(summed):
    jet, cotangent = (random(5, 2, 2, requires_grad=True) for _ in range(2))
    options = (Formula("tanh"), summed)
    check_derivatives(lambda jet: jet_activation(jet, *options), (jet,))
    check_derivatives(lambda *both: jet_activation_grad(*both, *options), (jet, cotangent))


@pytest.mark.gradcheck
def test_dense_derivatives():
    shapes = (4, 2, 3), (2, 3), (2,)
    check_derivatives(jet_dense, [random(*shape, requires_grad=True) for shape in shapes])


@pytest.mark.parametrize("dims", [(2, None, None), (None, 0, None), (None, None, 1), (0, 1, 0)])
def test_dense_under_vmap(dims):
    samples = [[random(*shape) for _ in range(2)] for shape in ((4, 2, 3), (5, 3), (5,))]
    samples = [pair[:1] * 2 if d is None else pair for pair, d in zip(samples, dims, strict=True)]
    args = [p[0] if d is None else torch.stack(p, d) for p, d in zip(samples, dims, strict=True)]
    expected = torch.stack([jet_dense(*sample) for sample in zip(*samples, strict=True)])
    torch.testing.assert_close(torch.vmap(jet_dense, dims)(*args), expected)


@pytest.mark.parametrize(
    ("jet", "cotangent", "name", "summed"),
    [
        ((4, 8), (4, 7), "tanh", 1),
        ((4, 8), (3, 8), "tanh", 1),
        ((1, 8), (1, 8), "tanh", 0),
        ((), (), "tanh", 0),
        ((4, 8), (4, 8), "tanh", 3),
        ((4, 8), (4, 8), "tanh", -1),
        ((4, 8), (4, 8), "unknown", 1),
    ],
)
def test_the_binary_refuses_what_does_not_fit(jet, cotangent, name, summed):
    result, jet, cotangent = (torch.zeros(shape, device="cpu") for shape in (jet, jet, cotangent))
    with pytest.raises(ValueError, match="jet_activation_grad"):
        backend.cpu.jet_activation_grad(result, jet, cotangent, name, 0.0, 0.0, summed)
