"""`partials`, `bilaplacian`, `divergence` and `taylor`: their results, costs and errors."""

import math
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support.helpers import RecordedOps, assert_same_bits, check_derivatives, mlp, random, threads
from support.laplacian_reference import nested_laplacian, with_gradients
from support.taylor_reference import check_partials, nested_partials
from torch import func, nn
from torch.profiler import profile
from torch.testing import assert_close

import torchnnx as nx
from torchnnx._kernels.backend import runs_cpu_kernels
from torchnnx._ops.jet.plan import plan_for, single

pytestmark = pytest.mark.filterwarnings(
    "error::torchnnx.LaplacianFallbackWarning", "ignore:.*rule for torch.Tensor.lgamma as"
)
PLATE = {(0, 0, 0, 0): 1, (0, 0, 1, 1): 2, (1, 1, 1, 1): 1}
REQUESTS = {
    "value": [()],
    "KdV": [(), (0,), (1,), (1, 1, 1)],
    "plate": [PLATE],
    "sums of unequal orders": [{(0,): 1, (1, 1): -0.3, (): 2}, {(1, 2, 2): 0.5, (0, 1): 3}, (1, 0)],
    "in any order, and twice": [(2, 0, 1), (0, 1, 2), {(1, 0): 1, (0, 1): 2}],
    "order 5": [(0, 0, 1, 2, 2)],
    "order 6": [(1,) * 6, {(0, 0, 0, 1, 1, 2): 1, (2,) * 6: -2}],
}
FORMS = {
    "stack": lambda model: model,
    "free-form": lambda model: lambda x: model(2 * x - 1) * x[:, :1].exp() / (2 + x[:, 1:2].cos()),
    "without a rule": lambda model: lambda x: (model(x) + 4).lgamma().sin(),
    "permuted rows": lambda model: lambda x: (model(x.flip(0)) + 4).lgamma().flip(0),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", REQUESTS)
def test_against_nested_autograd(name, form):
    model = mlp(3, 5, 4, 2)
    terms = REQUESTS[name]
    ops = check_partials(FORMS[form](model), random(4, 3), [*model.parameters()], *terms)
    assert bool(ops) == (form in ("without a rule", "permuted rows"))


def test_names_and_coefficients():
    x, c = random(5, 3), random(5, requires_grad=True)
    t, p, q = x.T
    terms = ("", "t", "yxx", {"t": 1, (1, 1): c, "xy": c[0]}, {"xy": 1, "yx": -1})
    found = nx.partials(lambda x: x[:, 0] * x[:, 1] ** 3 * x[:, 2], x, *terms, names="txy")
    mixed = p**3 * q + c * 6 * t * p * q + c[0] * 3 * t * p**2
    assert_close(found, (t * p**3 * q, p**3 * q, 6 * t * p, mixed, torch.zeros_like(t)))
    assert_close(*[torch.autograd.grad(each.sum(), c) for each in (found[3], mixed)])


@pytest.mark.parametrize(
    ("operators", "channels"),
    [
        ([single((0, 0, 0)), single((1,))], 5),
        ([(((0, 0), 1.0), ((1, 1), 1.0), ((2, 2), 1.0))], 5),
        ([(((0,), 1.0), ((1, 1), -0.1))], 3),
        ([tuple(PLATE.items())], 9),
    ],
)
def test_only_the_needed_channels_are_carried(operators, channels):
    assert len(plan_for(tuple(operators))) == channels


class Siren(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(a, b) for a, b in ((2, 8), (8, 8), (8, 1)))
        self.gain = nn.Parameter(torch.tensor(0.7))

    def forward(self, x, t):
        h = torch.cat([x / 3 - 1, t], 1)
        h = torch.sin(30 * self.layers[0](h))
        h = F.silu(self.gain * (self.layers[1](h) / 2 + 1))
        return -(h @ self.layers[2].weight.T + self.layers[2].bias)


def test_a_free_form_chain_is_one_kernel_each_way():
    model = Siren().double()
    x, parameters = random(5, 2), [*model.parameters()]
    assert check_partials(lambda x: model(*x.split(1, 1)), x, parameters, (1,), (0, 0, 0)) == []
    with RecordedOps() as recorded:
        nx.partials(model, x.split(1, 1), (0, 0, 0))[0].sum().backward()
    names = ("jet_stack", "jet_stack_grad", "jet_dense", "jet_function", "jet_function_grad")
    counts = [recorded.names.count(f"torchnnx::{name}") for name in names]
    assert counts == ([1, 1, 0, 0, 0] if runs_cpu_kernels(x) else [0, 0, 3, 2, 2])


def test_an_op_without_a_rule_costs_only_itself():
    before, after, calls = mlp(2, 6, 3), mlp(3, 6, 1), []
    before[1].register_forward_hook(lambda *_: calls.append("forward"))

    def f(x):
        return after((before(x) + 4).lgamma())

    warns = pytest.warns(nx.LaplacianFallbackWarning, match=r"bilaplacian: .*lgamma.*that part")
    with warns, profile() as profiled:
        nx.bilaplacian(f, random(4, 2))
    assert calls == ["forward"]
    passed = {event.name.rpartition(" ")[2] for event in profiled.events()}
    assert "LgammaBackward0" in passed
    assert not any(name.startswith("torchnnx::") and "Backward" in name for name in passed)


@pytest.mark.parametrize("dims", [None, [2, 0], 1])
@pytest.mark.parametrize("form", ["stack", "free-form", "without a rule"])
def test_bilaplacian(form, dims):
    f, x = FORMS[form](mlp(3, 4, 2)), random(3, 3)
    each = [dims] if isinstance(dims, int) else dims
    expected = nested_laplacian(lambda x: nested_laplacian(f, x, each)[2], x, each)[2]
    assert_close(nx.bilaplacian(f, x, dims=dims), expected)


@pytest.mark.parametrize(
    ("outputs", "dims", "pairs"),
    [
        (3, None, [(0, 0), (1, 1), (2, 2)]),
        (3, (2, 1), [(1, 1), (2, 2)]),
        (2, (1, 2), [(0, 1), (1, 2)]),
        (2, (-1, 0), [(0, 2), (1, 0)]),
    ],
)
@pytest.mark.parametrize("compiled", [False, True])
def test_divergence(outputs, dims, pairs, compiled):
    model, x = mlp(3, 5, outputs), random(4, 3)
    jacobian = nested_laplacian(model, x)[1]
    divergence = torch.compile(nx.divergence, backend="eager") if compiled else nx.divergence
    expected = model(x), sum(jacobian[:, i, j] for i, j in pairs)
    assert_close(divergence(model, x, dims=dims), expected)


class Opaque(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, cotangent):
        slope = ctx.saved_tensors[0].detach().cpu().cos().numpy()
        return torch.from_numpy(slope * cotangent.detach().cpu().numpy()).to(cotangent)


def test_a_backward_outside_autograd_still_gives_first_derivatives():
    x = random(4, 2)
    with pytest.warns(nx.LaplacianFallbackWarning, match="Opaque.*cannot be differentiated"):
        _, divergence = nx.divergence(lambda x: Opaque.apply(x) + x, x)
    assert_close(divergence, (x.cos() + 1).sum(1))


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x.sin().prod(1),
        lambda x: (x - x.mean(0)).softmax(0) @ x.T,
        lambda x: x.square().sum().log() * x.max(),
        lambda x: (x.exp().sum(0) + 1).lgamma(),
        lambda x: F.conv1d(x[None], x.sin()[None, :, :2], x[0, :1]).tanh(),
        lambda x: nx.conv(x[None], x.sin()[None, :, :2], x[0, :1], activation="tanh"),
        lambda x: F.batch_norm(x, None, None, training=True).tanh(),
        lambda x: torch.ones_like(x),
    ],
)
def test_taylor(f):
    warnings.simplefilter("ignore", nx.LaplacianFallbackWarning)
    x, v = random(4, 3, requires_grad=True), random(4, 3, requires_grad=True)

    def on_line(t):
        with nx.accelerated():  # stock's batch norm is wrong from order 3
            return f(x + t[0] * v)[None]

    t = x.new_zeros(1, 1)
    expected = [
        each[0] + 0 * x.sum() for each in nested_partials(on_line, t, *[(0,) * n for n in range(5)])
    ]
    under_vmap = func.vmap(lambda v: nx.taylor(f, x, v, 4))(v[None])
    for actual in (nx.taylor(f, x, v, 4), [each[0] for each in under_vmap]):
        assert_close(list(actual), expected)
        if actual[1].requires_grad:
            assert_close(*[with_gradients(each, [x, v]) for each in (actual, expected)])


def test_taylor_of_a_number_and_to_a_high_order():
    x = torch.tensor(0.5, dtype=torch.float64)
    found = nx.taylor(lambda x: 1 / (1 - x), x, torch.ones_like(x), 12)
    assert_close(
        torch.stack(found), x.new_tensor([math.factorial(n) * 2 ** (n + 1) for n in range(13)])
    )
    assert_close(nx.taylor(torch.exp, x, x, 0), (x.exp(),))


CALLS = {
    "partials": lambda f, x: nx.partials(f, x, (0, 4), {(1, 1, 3): 2, (2,): 1}),
    "bilaplacian": lambda f, x: nx.bilaplacian(f, x, dims=(0, 3)),
    "divergence": lambda f, x: nx.divergence(f, x, dims=(4, 0)),
    "laplacian": nx.laplacian,
    "batched_jacobian": nx.batched_jacobian,
    "batched_hessian": nx.batched_hessian,
}


@pytest.mark.parametrize("name", CALLS)
def test_a_tuple_of_inputs(name):
    model, t, x = mlp(5, 4, 2), random(3), random(3, 2, 2)
    before = t.clone()

    def f(t, x):
        return model(torch.cat([t.mul_(2)[:, None], x.view(3, 4)], 1))

    whole = torch.cat([t[:, None], x.flatten(1)], 1)
    assert_close(
        CALLS[name](f, (t, x)), CALLS[name](lambda z: f(z[:, 0].clone(), z[:, 1:].clone()), whole)
    )
    assert torch.equal(t, before)


def test_taylor_of_a_tuple():
    a, b = random(3), random(2, 3)
    assert_close(
        nx.taylor(torch.mul, (a, b), (b[0], b), 2), (a * b, b[0] * b + a * b, 2 * b[0] * b)
    )


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("form", ["stack", "free-form", "without a rule"])
def test_in_every_context(name, form):
    f, x = FORMS[form](mlp(5, 4, 2)), random(3, 5)

    def call(x):
        results = CALLS[name](f, x)
        return [results] if isinstance(results, torch.Tensor) else [*results]

    expected = call(x)
    for context in (torch.no_grad, torch.inference_mode):
        with context():
            actual = call(x.clone())
        assert_close(actual, expected)
        assert not any(each.requires_grad for each in actual)
    assert_close([each[0] for each in func.vmap(call)(x[None])], expected)
    assert_close(call(x[:0]), [each[:0] for each in expected])
    assert_close(call(x[:1]), [each[:1] for each in expected])


def test_compiled():
    model, x = mlp(2, 3, 1), random(3, 2)

    def call(x, t):
        f = lambda x, t: model(torch.stack([x, t], 1))  # noqa: E731
        return (
            *nx.partials(f, (x, t), "", {"t": 1, "xxx": x}, names="xt"),
            nx.bilaplacian(f, (x, t), dims=0),
            *nx.taylor(f, (x, t), (t, x), 2),
        )

    torch.compiler.reset()
    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    assert_close(*[with_gradients(each(*x.T), [*model.parameters()]) for each in (compiled, call)])


@pytest.mark.gradcheck
@pytest.mark.parametrize("last", [torch.sqrt, torch.Tensor.lgamma])
def test_finite_differences(last):
    def call(w, x):
        return nx.partials(lambda x: last(F.linear(x, w).tanh().prod(1) + 2), x, (0, 0, 1), PLATE)

    check_derivatives(call, (random(2, 2, requires_grad=True), random(2, 2, requires_grad=True)))


def test_the_same_bits_on_any_thread_count():
    model, x = mlp(2, 48, 48, 2, dtype=torch.float32), torch.randn(1301, 2)
    runs = []
    for count in (1, 3):
        with threads(count):
            results = nx.partials(FORMS["free-form"](model), x, (), PLATE)
            runs.append(with_gradients(results, [*model.parameters()]))
    for first, second in zip(*runs, strict=True):
        assert_same_bits(first, second)


@pytest.mark.parametrize(
    ("helper", "widths", "by_jets"),
    [
        (nx.batched_jacobian, (2, 4, 5), True),
        (nx.batched_jacobian, (30, 4, 1), False),
        (nx.batched_hessian, (2, 4, 2), True),
        (nx.batched_hessian, (15, 4, 1), False),
    ],
)
def test_the_batched_helpers_take_the_cheaper_way(helper, widths, by_jets):
    model, x = mlp(*widths), random(3, widths[0])
    reference = func.jacrev if helper is nx.batched_jacobian else func.hessian
    for f in (model, lambda x: model(x)):
        with mock.patch("torch.autograd.grad", wraps=torch.autograd.grad) as reverse_pass:
            result = helper(f, x)
        assert reverse_pass.called != by_jets
        assert_close(result, func.vmap(reference(model))(x))


X = torch.zeros(3, 2, device="cpu")


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: nx.partials(torch.sin, X), TypeError, "one or more terms"),
        (lambda: nx.partials(torch.sin, X, 0), TypeError, "a term must be a tuple"),
        (lambda: nx.partials(torch.sin, X, (2,)), ValueError, "coordinates 0 to 1"),
        (lambda: nx.partials(torch.sin, X, (0.0,)), TypeError, "each coordinate"),
        (lambda: nx.partials(torch.sin, X, "x"), ValueError, "needs names"),
        (lambda: nx.partials(torch.sin, X, "xz", names="xy"), ValueError, "has 'z'"),
        (lambda: nx.partials(torch.sin, X, "x", names="xx"), ValueError, "2 different letters"),
        (lambda: nx.partials(torch.sin, X, "x", names="xyz"), ValueError, "2 different letters"),
        (lambda: nx.partials(torch.sin, X, "x", names=2), TypeError, "names must be"),
        (lambda: nx.partials(torch.sin, X, {}), ValueError, "is empty"),
        (lambda: nx.partials(torch.sin, X, {(0,): "1"}), TypeError, "coefficient of"),
        (lambda: nx.partials(torch.sin, X, {(0,): math.nan}), ValueError, "finite"),
        (lambda: nx.partials(torch.sin, X, {(0,): X.T}), ValueError, r"expected \(3,\)"),
        (lambda: nx.partials(torch.sin, X, {(0,): X[None]}), ValueError, r"to \(3, 2\)"),
        (lambda: nx.partials(torch.sin, X, {(0,): complex(1, math.inf)}), ValueError, "finite"),
        (lambda: nx.partials(torch.sin, X, (0,) * 65), ValueError, "the limit is 64"),
        (lambda: nx.partials(torch.sin, X.repeat(1, 20), (*range(40),)), ValueError, "4096"),
        (lambda: nx.bilaplacian(torch.sin, X.repeat(1, 5000)), ValueError, "4096 channels"),
        (lambda: nx.bilaplacian(torch.sin, X, dims=2), ValueError, "bilaplacian: dims"),
        (lambda: nx.bilaplacian(torch.sum, X), ValueError, "lacks the batch axis"),
        (lambda: nx.divergence(lambda x: x[:, 0], X), ValueError, "has 1 elements; expected 2"),
        (lambda: nx.divergence(torch.sin, ()), ValueError, "empty tuple"),
        (lambda: nx.laplacian(torch.mul, (X, X[:2])), ValueError, r"x\[1\] has 2 rows"),
        (lambda: nx.laplacian(torch.mul, (X, X.double())), TypeError, "one dtype"),
        (lambda: nx.laplacian(torch.mul, (X, 1)), TypeError, "x must be"),
        (lambda: nx.taylor(torch.sin, X, X, -1), ValueError, "order is -1"),
        (lambda: nx.taylor(torch.sin, X, X, 1.0), TypeError, "order"),
        (lambda: nx.taylor(torch.sin, X, X[0], 1), ValueError, "v has shape"),
        (lambda: nx.taylor(torch.mul, (X, X), X, 1), ValueError, "v has 1"),
    ],
)
def test_bad_input(call, error, text):
    with pytest.raises(error, match=text):
        call()
