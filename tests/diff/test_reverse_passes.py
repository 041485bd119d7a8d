"""Only what is asked for is carried, and reverse passes give what the jets would."""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support.compiled import compare
from support.helpers import RecordedOps, mlp, random
from support.laplacian_reference import check_laplacian, nested_laplacian, with_gradients
from support.taylor_reference import check_partials
from torch import func
from torch.testing import assert_close

import torchnnx as nx
from torchnnx.diff import engine, reverse

pytestmark = pytest.mark.filterwarnings("ignore::torchnnx.LaplacianFallbackWarning")

FORMS = {
    "stack": lambda model: model,
    "free-form": lambda model: lambda x: model(x.sin()) * x.square().sum(1, True).sqrt(),
    "without a rule": lambda model: lambda x: (model(x) + 4).lgamma(),
    "permuted rows": lambda model: lambda x: model(x.flip(0)).flip(0),
}
every_form = pytest.mark.parametrize("form", FORMS)
SLOPES = [(0,), (1,), (2,)]


@pytest.fixture(autouse=True)
def as_if_large(monkeypatch):
    monkeypatch.setattr(reverse, "_OVERHEAD", 0)


def channels(call):
    """Of the jets that a call starts."""
    start, counts = engine.Request.start, []

    def counting(request, x, **options):
        counts.append(len(request.plan()))
        return start(request, x, **options)

    with mock.patch.object(engine.Request, "start", counting):
        call()
    return counts


@every_form
def test_few_of_many_coordinates(form):
    model, x = mlp(140, 4, 2), random(3, 140)
    f = FORMS[form](model)
    check_laplacian(f, x, [*model.parameters()], dims=[7, 2])
    assert channels(lambda: nx.laplacian(f, x, dims=[7, 2])) == [4]
    with torch.inference_mode():
        found = nx.laplacian(f, x, dims=7)
    assert_close(tuple(found), nested_laplacian(f, x, [7]))


def test_one_of_4000_coordinates_is_carried_as_partials_does(monkeypatch):
    monkeypatch.undo()
    model, x = mlp(4000, 4, 1), random(8, 4000)
    assert channels(lambda: nx.laplacian(model, x, dims=[0])) == [3]
    assert channels(lambda: nx.partials(model, x, (0, 0))) == [3]


@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad, RecordedOps])
def test_an_unused_branch_stays_out_of_a_wide_gradient(context):
    x = random(3, 40)

    def f(x):
        return torch.where(x.mul_(2) > 0, x.sqrt(), x * x).sum(1)

    with context():
        assert channels(lambda: nx.laplacian(f, x, dims=0)) == [3]
        assert_close(
            nx.laplacian(f, x, dims=0).gradient, torch.where(x > 0, (2 * x).rsqrt(), 8 * x)
        )


def test_the_gradient_of_many_outputs_is_carried():
    model, x = mlp(6, 4, 30), random(3, 6)
    assert channels(lambda: nx.laplacian(model, x, dims=[0])) == [8]


@every_form
@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize(("count", "carried"), [(2, 7), (130, 5)])
def test_directions(count, carried, shared, form):
    model, x = mlp(count, 4, 2), random(4, count, requires_grad=True)
    f, v = FORMS[form](model), random(*[4] * (not shared), 3, count, requires_grad=True)
    hessian = func.vmap(func.hessian(lambda row: f(row[None])[0]))(x)
    along = torch.einsum("boij,bki,bkj->bo", hessian, *[v.expand(4, 3, count)] * 2)
    expected = (*nested_laplacian(f, x, [0])[:2], along)
    found = nx.laplacian(f, x, directions=v)
    assert_close(*[with_gradients(each, [x, v, *model.parameters()]) for each in (found, expected)])
    assert channels(lambda: nx.laplacian(f, x, directions=v)) == [carried]
    assert_close(func.vmap(lambda v: nx.laplacian(f, x, directions=v)[2])(v[None])[0], along)


@pytest.mark.parametrize("shape", [(3,), (3, 2, 2), (0, 2)])
def test_directions_in_rows_of_any_shape(shape):
    x, v = random(*shape), random(5, *shape[1:])
    assert_close(nx.laplacian(torch.exp, x, directions=v).laplacian, x.exp() * v.square().sum(0))


X = torch.zeros(3, 2, device="cpu")


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"directions": X, "dims": 0}, ValueError, "both dims and directions"),
        ({"directions": [[1.0, 0]]}, TypeError, "directions must be a torch.Tensor"),
        ({"directions": X.double()}, TypeError, "one dtype"),
        ({"directions": X[0]}, ValueError, r"expected \(k, 2\) or \(3, k, 2\)"),
        ({"directions": X.T}, ValueError, "directions has shape"),
        ({"directions": X[:0]}, ValueError, "k at least 1"),
        ({"directions": X.expand(2, 3, 2)}, ValueError, "directions has shape"),
    ],
)
def test_bad_directions(options, error, text):
    with pytest.raises(error, match=f"laplacian: .*{text}"):
        nx.laplacian(torch.sin, X, **options)


@every_form
def test_first_derivatives_of_one_output_go_in_reverse(form):
    model, x = mlp(3, 200, 1), random(4, 3)
    f = FORMS[form](model)
    for _ in range(2):  # the second call remembers where the rows went
        ops = check_partials(f, x, [*model.parameters()], (), *SLOPES, {(0,): 2, (): 1})
        assert bool(ops) == (form in ("without a rule", "permuted rows"))
    assert channels(lambda: nx.partials(f, x, *SLOPES)) == []
    assert channels(lambda: nx.batched_jacobian(f, x)) == []
    assert channels(lambda: nx.partials(f, x, (0,))) == [2]


def test_a_small_batch_is_not_worth_reverse_passes(monkeypatch):
    monkeypatch.undo()
    model = mlp(3, 64, 1)
    for f in (model, lambda x: model(x)):
        assert channels(lambda f=f: nx.partials(f, random(64, 3), *SLOPES)) == [4]
        assert channels(lambda f=f: nx.partials(f, random(4096, 3), *SLOPES)) == []


def test_following_the_rows_again_runs_no_op():
    model, x = mlp(3, 4, 1), random(5, 3)
    for _ in range(2):
        with RecordedOps() as recorded:
            nx.partials(lambda x: model(x.cos()), x, *SLOPES)
    assert not any("jet" in name for name in recorded.names)


@pytest.mark.parametrize("call", [nx.batched_jacobian, lambda f, x: nx.partials(f, x, *SLOPES)])
def test_remembered_rows_hide_no_mixing(call):
    x = random(3, 3)
    call(lambda x: x.cumsum(1)[:, 0], x)
    for f in (lambda x: x.cumsum(0)[:, 0], lambda x: x.T.cumsum(1)[:, 0], lambda x: x.cumsum(1)[0]):
        with pytest.raises(ValueError, match="mixes the rows"):
            call(f, x)


def overwrites_a_result(x, w):
    return (x * w).tanh().mul_(2)


def overwrites_an_input(x, w):
    h = x * 2
    h += F.linear(h, w.diag())
    return h


def writes_unseen(x, w):
    h = x * w
    y = h.sin()
    h.data.add_(1)
    return y


@pytest.mark.parametrize("context", [torch.enable_grad, RecordedOps])
@pytest.mark.parametrize(
    "g",
    [
        lambda x, w: torch.where(x * w > 0, (x * w).sqrt(), (x * w) ** 3),
        lambda x, w: torch.where(x < 2, x * w, (x * -1e3).exp()),
        lambda x, w: (x.relu() * w).sqrt(),
        lambda x, w: (x * w).relu() ** 1.5,
        lambda x, w: (x.clamp(-2, 2) * w / 4).asin(),
        lambda x, w: (x * 1e3).exp().clamp(max=2) * w,
        lambda x, w: torch.minimum((x * 1e3).exp(), x * w),
        lambda x, w: torch.full_like(x, 8).scatter_reduce(
            1, torch.zeros_like(x).long(), x * w, "amax", include_self=False
        ),
        overwrites_a_result,
        overwrites_an_input,
        writes_unseen,
    ],
)
def test_reverse_passes_are_left_out_where_they_would_differ(g, context):
    w = torch.full((3,), 2.0, dtype=torch.float64, requires_grad=True)
    x = w.new_tensor([[-1, 4, 0.5]] * 2)
    with context():
        found = nx.partials(lambda x: g(x, w).sum(1), x, *SLOPES)
    expected = [nx.partials(lambda x: g(x, w).sum(1), x, term)[0] for term in SLOPES]
    assert all(each.isfinite().all() for each in found)
    assert_close(*[with_gradients(each, [w]) for each in (found, expected)], equal_nan=True)


def test_an_overflow_that_a_slice_drops_leaves_the_slopes_finite():
    x = torch.tensor([[0.0, 1e3, 1e3]] * 2)
    found = nx.partials(lambda x: x.exp()[:, 0], x, *SLOPES)
    assert torch.stack(found, 1).tolist() == [[1, 0, 0]] * 2


@pytest.mark.parametrize("call", [nx.batched_jacobian, lambda f, x: nx.partials(f, x, *SLOPES)[0]])
@pytest.mark.parametrize("write", [lambda t: t.detach().add_(1), lambda t: t.data.add_(1)])
def test_constants_may_change_before_the_backward_pass(write, call):
    model, x, c = mlp(3, 4, 1), random(4, 3), random(3)

    def loss():
        return call(lambda x: model(c * x * c), x).square().sum()

    expected, late = torch.autograd.grad(loss(), model[0].weight), loss()
    for each in (c, *model.parameters()):
        write(each)
    assert_close(torch.autograd.grad(late, model[0].weight), expected)


def test_a_stack_in_reverse_may_write_in_place_and_keeps_its_biases():
    model = torch.nn.Sequential(
        torch.nn.Softplus(), mlp(3, 200, 3), torch.nn.Tanh(), torch.nn.ReLU(True), mlp(3, 1)
    )
    x, weight = random(9, 3), model[1][0].weight
    expected = torch.autograd.grad(nx.partials(model, x, (0,))[0].sum(), weight)
    found = nx.partials(model, x, *SLOPES)[0].sum()
    model[1][0].bias.data += math.pi
    assert_close(torch.autograd.grad(found, weight), expected)


@pytest.mark.parametrize("form", ["stack", "free-form"])
def test_under_compile(form):
    def scenario(wrap):
        narrow, wide = mlp(3, 200, 1), mlp(40, 4, 1)

        @wrap
        def step(x, v):
            results = [
                *nx.partials(FORMS[form](narrow), x[:, :3], *SLOPES),
                nx.batched_jacobian(lambda x: narrow(x.cos()), x[:, :3]),
                *nx.laplacian(FORMS[form](wide), x, dims=[3, 5]),
                *nx.laplacian(FORMS[form](wide), x, directions=v),
            ]
            return with_gradients(results, [*narrow.parameters(), *wide.parameters()])

        for rows in (3, 3, 5, 6):
            yield step(random(rows, 40), random(2, 40))

    compare(scenario)
