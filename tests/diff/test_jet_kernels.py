"""The kernels on jets: a function, a product, their fused gradients, and the linear layer."""

import pytest
import torch
from support.helpers import FLOATS, check_derivatives, laid_out, random

from torchnnx._base.activation_table import ROWS, Formula
from torchnnx._kernels import backend, jet_terms
from torchnnx._ops.activation.pointwise import at
from torchnnx._ops.jet.dense import jet_dense
from torchnnx._ops.jet.elementwise import NO_FORMULA, activated, jet_function, jet_product
from torchnnx._ops.jet.plan import laplacian_plan, plan_for, single

PLAN = plan_for((single((0, 0, 1)), (((0, 0, 0, 0), 1.0), ((1, 1), -0.5))))


def plan_text(jet, summed):
    return laplacian_plan(len(jet) - 2, tuple(range(summed))).text


def activation(jet, named, summed):
    return torch.ops.torchnnx.jet_function(jet, None, *named, 0, plan_text(jet, summed))


def activation_grad(jet, cotangent, named, summed):
    plan = plan_text(jet, summed)
    return torch.ops.torchnnx.jet_function_grad(jet, None, cotangent, *named, 0, plan)[0]


def by_formula(jet, named, summed):
    f0, f1, f2 = (at(jet[:1], Formula(*named)).along((), n) for n in range(3))
    squares = jet[1 : 1 + summed].square().sum(0)
    return torch.cat([f0, f1 * jet[1:-1], f1 * jet[-1] + f2 * squares])


def compare(jet, cotangent, named, summed):
    exact = jet.double().detach().requires_grad_()
    value = by_formula(exact, named, summed)
    expected = value, *torch.autograd.grad(value, exact, cotangent.double())
    actual = (
        activation(jet, named, summed),
        activation_grad(jet, cotangent, named, summed),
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


@pytest.mark.parametrize("dtype", FLOATS)
def test_whole_packs_have_the_bits_of_single_elements(dtype):
    def run(jet):
        plan = plan_for((single((0, 1)),)).text
        y = activated(jet.requires_grad_(), Formula("gelu"), plan)
        return y, *torch.autograd.grad(y, jet, jet)

    jet = random(4, 1201, dtype=dtype)
    for whole, singly in zip(run(jet[:, :-1].clone()), run(jet), strict=True):
        assert torch.equal(whole, singly[:, :-1])


@pytest.mark.gradcheck
@pytest.mark.parametrize("summed", [1, 3])
def test_activation_derivatives(summed):
    jet, cotangent = (random(5, 2, 2, requires_grad=True) for _ in range(2))
    options = ("tanh", 0.0, 0.0), summed
    check_derivatives(lambda jet: activation(jet, *options), (jet,))
    check_derivatives(lambda *both: activation_grad(*both, *options), (jet, cotangent))


def with_gradients(y, *inputs, **options):
    cotangent = torch.arange(y.numel()).view(y.shape).cos().to(y.dtype)
    return y, *torch.autograd.grad(y, inputs, cotangent, **options)


@pytest.mark.parametrize("name", ROWS)
def test_every_activation_to_order_4(name, isa):
    """Fused, against its list of derivatives, and against the sum over Faà di Bruno's terms."""
    jet, formula = random(len(PLAN), 71, requires_grad=True), Formula(name, 0.5, 2.0)
    f = [at(jet[0], formula, dim=0).along((), n) for n in range(5)]
    terms = [
        [w * f[len(path)] * jet[[*path]].prod(0) for path, w in each.items()]
        for each in PLAN.faa_di_bruno
    ]
    expected = with_gradients(torch.stack([f[0], *map(sum, terms[1:])]), jet, retain_graph=True)
    listed = jet_function(jet, torch.stack(f), NO_FORMULA, 0, PLAN.text)
    for y in (activated(jet, formula, PLAN.text), listed):
        torch.testing.assert_close(with_gradients(y, jet), expected)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("size", [0, 1, 63, 64, 2051])
def test_product(size, dtype, isa):
    a, b = (random(len(PLAN), size, dtype=dtype, requires_grad=True) for _ in range(2))
    x, y = (each.detach().double().requires_grad_() for each in (a, b))
    exact = torch.stack([sum(w * x[i] * y[j] for i, j, w in terms) for terms in PLAN.leibniz])
    cotangent, product = torch.randn_like(a), jet_product(a, b, PLAN.text, False)
    actual = product, *torch.autograd.grad(product, (a, b), cotangent)
    expected = exact, *torch.autograd.grad(exact, (x, y), cotangent.double())
    tolerance = torch.finfo(dtype).eps * (1 if a.itemsize == 2 else 64)
    torch.testing.assert_close(actual, expected, check_dtype=False, rtol=tolerance, atol=tolerance)


@pytest.mark.gradcheck
def test_derivatives_of_a_product_and_of_a_function():
    plan = plan_for((single((0, 0, 1)),)).text
    a, b, f = (random(count, 2, requires_grad=True) for count in (6, 6, 4))
    for transposed in (False, True):
        check_derivatives(lambda a, b, t=transposed: jet_product(a, b, plan, t), (a, b))
    check_derivatives(lambda a, f: jet_function(a, f, NO_FORMULA, 0, plan), (a, f))
    check_derivatives(lambda a: activated(a, Formula("tanh"), plan, 1), (a,))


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


FIRST = jet_terms.FIRST_OPERAND


@pytest.mark.parametrize(
    ("operand", "terms", "name"),
    [
        ((1, 7), [(FIRST, 0, FIRST + 1)], ""),
        ((), [(FIRST, 0, FIRST + 1)], ""),
        ((1, 8), [], ""),
        ((1, 8), [(FIRST + 1, 0, FIRST + 1)], ""),
        ((1, 8), [(-1, 0, FIRST + 1)], ""),
        ((1, 8), [(FIRST, 0, FIRST)], ""),
        ((1, 8), [(FIRST, 0, FIRST + 2)], ""),
        ((1, 8), [(FIRST, 0, 2**30)], ""),
        ((1, 8), [(FIRST, 1, FIRST + 1)], "unknown"),
    ],
)
def test_the_binary_refuses_what_does_not_fit(operand, terms, name):
    result, jet = (torch.zeros(shape, device="cpu") for shape in ((1, 8), operand))
    program = b"".join(jet_terms.TERM.pack(1, *term, 0) for term in terms)
    with pytest.raises(ValueError, match="jet_program"):
        backend.cpu.jet_program([result], [jet], program, name, 0.0, 0.0)
