"""Against the formulas in float64. tests/conformance has every nesting of modes to order 3."""

import pytest
import torch
from support import formulas
from support.helpers import assert_same_derivatives, check_derivatives, laid_out, random
from support.nestings import assert_derivatives_in_every_nesting
from torch.autograd import forward_ad
from torch.testing import assert_close

import torchnnx as nx

MEAN, VAR = torch.linspace(-1, 1, 4).double(), torch.linspace(1, 2, 4).double()
# Each takes a namespace, x, the weight and the bias, and has the parameters' shape beside it.
OPS = {
    "layer_norm": (lambda s, x, w, b: s.layer_norm(x, (3, 5), w, b), (3, 5)),
    "rms_norm": (lambda s, x, w, b: s.rms_norm(x, (5,), w, 1e-3), (5,)),
    "group_norm": (lambda s, x, w, b: s.group_norm(x, 2, w, b), (4,)),
    "batch_norm": (lambda s, x, w, b: s.batch_norm(x, None, None, w, b, True), (4,)),
    "batch_norm, eval": (lambda s, x, w, b: s.batch_norm(x, MEAN.to(x), VAR.to(x), w, b), (4,)),
    "instance_norm": (lambda s, x, w, b: s.instance_norm(x, None, None, w, b), (4,)),
    "softmax": (lambda s, x, w, b: s.softmax(x, 1), None),
    "log_softmax": (lambda s, x, w, b: s.log_softmax(x, -1), None),
}
FORMS = [
    (name, given)
    for name, (_, shape) in OPS.items()
    for given in (
        [""] if shape is None else ["", "w"] if name == "rms_norm" else ["", "w", "b", "wb"]
    )
]


def prepared(name, given, layout):
    op, shape = OPS[name]

    def function(space):
        def f(x, *parameters):
            named = dict(zip(given, parameters, strict=True))
            return op(space, x, named.get("w"), named.get("b"))

        return f

    inputs = [random(2, 4, 3, 5, layout=layout), *[random(*shape) for _ in given]]
    return function(nx), function(formulas), [each.requires_grad_() for each in inputs]


@pytest.mark.parametrize(("name", "given"), FORMS)
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_reverse_mode_to_order_four(name, given, layout):
    assert_same_derivatives(*prepared(name, given, layout), order=4, rtol=1e-8, atol=1e-10)


@pytest.mark.parametrize(("name", "given"), FORMS)
def test_gradcheck(name, given):
    ours, _, inputs = prepared(name, given, "channels_last")
    check_derivatives(ours, inputs)


@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("layouts", [("contiguous", "channels_last"), ("channels_last", "strided")])
def test_a_cotangent_in_another_layout(name, layouts):
    *functions, (x,) = prepared(name, "", layouts[0])
    cotangent = laid_out(random(*x.shape), layouts[1])
    assert_close(*[torch.autograd.grad(f(x), x, cotangent) for f in functions])


@pytest.mark.parametrize(
    "norm",
    [
        lambda x: nx.layer_norm(x, 3),
        lambda x: nx.batch_norm(x[:, None], None, None, training=True),
        lambda x: nx.instance_norm(x[None, None]),
        lambda x: nx.group_norm(x[None], 1),
    ],
    ids=["layer", "batch", "instance", "group"],
)
def test_known_derivatives(norm):
    def f(s):
        return norm(torch.stack([s, torch.ones_like(s), torch.full_like(s, 3)])).flatten()[0]

    assert_derivatives_in_every_nesting(f, 0.0, [0.2290822917, 0.1963549877, 0.1823278282], 1e-9)


def test_backward_through_softmax_s_tangent():
    x = torch.tensor([1.0, 0.0], dtype=torch.float64, requires_grad=True)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(nx.softmax(forward_ad.make_dual(x, x.detach()))).tangent
    expected = torch.tensor([-0.090858, 0.090858], dtype=x.dtype)
    assert_close(torch.autograd.grad(tangent[0], x)[0], expected, rtol=0, atol=1e-6)


def test_the_parameters_of_an_empty_batch_get_zeros():
    x, weight = random(0, 3, requires_grad=True), random(3, requires_grad=True)
    gradients = torch.autograd.grad(nx.layer_norm(x, 3, weight, weight).sum(), (x, weight))
    assert_close(gradients, (torch.zeros_like(x), torch.zeros_like(weight)))


def test_running_statistics_have_no_derivative():
    x, mean = random(3, 4), random(4)
    with pytest.raises(RuntimeError, match="no derivative by its running_mean"):
        torch.func.jvp(lambda mean: nx.batch_norm(x, mean, VAR.to(x)), (mean,), (mean,))
