"""What has no rule, or would fool one, still gets nested autograd's numbers, and is named."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support.helpers import mlp, needs_torchscript, random
from support.laplacian_reference import check_laplacian, nested_laplacian
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchnnx

pytestmark = pytest.mark.filterwarnings("ignore::torchnnx.LaplacianFallbackWarning")


class Cube(torch.autograd.Function):
    """Its forward pass hides from every tracer, and its backward is not the true one."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.from_numpy(x.detach().cpu().numpy() ** 3).to(x.device)

    @staticmethod
    def backward(ctx, cotangent):
        return 5 * ctx.saved_tensors[0] ** 2 * cotangent


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        with torch.enable_grad():
            return x.sin()

    @staticmethod
    def backward(ctx, cotangent):
        return -cotangent


def changes_a_base(x):
    h = x * 2
    column = h[:, :1]
    h.mul_(x)
    return column * x


def changes_a_view(x):
    h = x * 2
    h[:, 0].sin_()
    return h * x


def changes_without_grad(x):
    h = x + 2
    with torch.no_grad():
        h.mul_(3)
    return h.sin()


def changes_data(x):
    h = x + 2
    h.data.mul_(3)
    return h.sin()


def hooks_a_gradient(x):
    h = x * 2
    h.register_hook(lambda gradient: gradient.clone())
    return h.sin()


def fills_a_view(x):
    out = torch.zeros_like(x)
    out[:, 0].add_(x[:, 1].sin())
    return out * x


def takes_a_gradient(x):
    return torch.autograd.grad(F.dropout(x.sin()).prod(1).sum(), x, create_graph=True)[0]


CASES = [
    (lambda x: x.lgamma() * x, "lgamma"),
    (lambda x: torch.cummin(x * x, 1)[0].sort(1)[0], "cummin"),
    (lambda x: torch.linalg.svdvals(x[:, None] * x[..., None] + x.diag_embed()), "svdvals"),
    (lambda x: x[torch.arange(3), torch.tensor([2, 0, 0])][:, None] * x, "getitem"),
    (lambda x: torch.cummax(x.sin(), 1)[0].lgamma() + torch.special.xlogy(x, x.exp()), "xlogy"),
    (lambda x: torch.special.xlogy(h := x.exp(), (h + 2).lgamma()), "xlogy"),
    (lambda x: (x * 1j).logcumsumexp(1).real, "logcumsumexp"),
    (lambda x: torch.div(x, 0.3, rounding_mode="floor") * x, "div"),
    (lambda x: x.tanh_().mul(2).lgamma_(), "lgamma_"),
    (lambda x: Cube.apply(x) * x, "Cube"),
    (lambda x: Reversed.apply(x), "Reversed"),
    (lambda x: checkpoint(lambda h: h.lgamma() * h, x, use_reentrant=False), "lgamma"),
    (lambda x: torch.vmap(lambda row: row.sin() * row)(x), "torch.func"),
    (lambda x: torch.func.grad(lambda h: (h * x).sin().sum())(x), "torch.func"),
    (lambda x: torch.func.jvp(torch.sin, (x,), (x,))[1], "torch.func"),
    (changes_a_base, "in-place"),
    (changes_a_view, "in-place"),
    (changes_without_grad, "in-place"),
    (changes_data, "in-place"),
    (hooks_a_gradient, "register_hook"),
    (lambda x: torch.lgamma(input=x), "lgamma"),
    (fills_a_view, "in-place"),
    (takes_a_gradient, "autograd.grad"),
    (lambda x: torchnnx.value_and_vjp(torch.sin, x, x)[1], "autograd.grad"),
    (lambda x: x.flip(0).sin().flip(0), "flip"),
]


@pytest.mark.parametrize(("middle", "cause"), CASES, ids=[cause for _, cause in CASES])
def test_op_without_a_rule(middle, cause):
    before, after = mlp(3, 4, 3), mlp(3, 4, 2)
    parameters = [*before.parameters(), *after.parameters()]
    for dims in (None, [2]):
        ops = check_laplacian(
            lambda x: after(middle(before(x))), random(3, 3), parameters, dims=dims
        )
        assert any(cause in op for op in ops), ops


def test_the_warning_names_the_ops_at_the_callers_line():
    with pytest.warns(torchnnx.LaplacianFallbackWarning, match="torch.lgamma as f") as caught:
        torchnnx.laplacian(lambda x: torch.lgamma(x).digamma().sin(), torch.rand(2, 2))
    assert caught[0].message.ops == ("torch.lgamma", "torch.Tensor.digamma")
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("f", "cause"),
    [
        (lambda x: x.roll(1, 0).roll(-1, 0), r"Tensor.roll as f uses it \(it may mix.*all of f"),
        (lambda x: torch.div(x, 2, rounding_mode="floor"), r"\(it rounds\).*that part of f"),
    ],
)
def test_the_warning_gives_the_cause(f, cause):
    with pytest.warns(torchnnx.LaplacianFallbackWarning, match=cause):
        torchnnx.laplacian(f, torch.rand(2, 2))


def test_fallback_with_the_batch_on_another_axis():
    def f(x):
        spread = torch.stack([x.sin(), x * x]).flatten(1)  # (2, B * 3)
        return spread.lgamma().view(2, -1, 3).sum(0)

    assert check_laplacian(f, random(4, 3)) == ["torch.Tensor.lgamma"]


@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_torchscript():
    model = mlp(2, 4, 1)
    traced = torch.jit.trace(model, random(3, 2))
    (op,) = check_laplacian(lambda x: traced(x.sin()), random(3, 2), [*model.parameters()])
    assert "TorchScript" in op


def test_an_unused_op_without_a_rule_costs_nothing():
    def f(x):
        with torch.no_grad():
            scale = x.lgamma() * x
        return x.sin() * scale * x.sort(1)[0].detach() * (x.digamma() > 0)

    assert check_laplacian(f, random(3, 2)) == []


def test_side_effects_happen_once():
    model = nn.Sequential(
        nn.utils.parametrizations.spectral_norm(nn.Linear(2, 5)),
        nn.Dropout(0.3),
        nn.Unflatten(1, (1, 5)),
        nn.InstanceNorm1d(1, track_running_stats=True),
        nn.LocalResponseNorm(1),
        nn.Tanh(),
        nn.Linear(5, 1),
    ).double()
    twin, x = copy.deepcopy(model), random(6, 2)
    torch.manual_seed(1)
    with pytest.warns(torchnnx.LaplacianFallbackWarning, match="local_response_norm"):
        actual = torchnnx.laplacian(model, x)
    torch.manual_seed(1)
    torch.testing.assert_close(tuple(actual), nested_laplacian(twin, x))
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("inner_rule", [True, False])
def test_laplacian_of_a_laplacian(inner_rule):
    model = mlp(2, 4, 1)

    def f(x):
        return model(x) if inner_rule else model(x).exp().lgamma()

    check_laplacian(
        lambda x: torchnnx.laplacian(f, x).laplacian,
        random(3, 2),
        [*model.parameters()],
        reference=lambda x: nested_laplacian(f, x)[2],
    )


def test_a_tensor_that_escapes_is_an_ordinary_one():
    model, x, kept = mlp(2, 4, 1), random(3, 2, requires_grad=True), []
    model[1].register_forward_hook(lambda module, args, output: kept.append(output))
    torchnnx.laplacian(model, x)
    model(x)
    assert type(kept[0]) is torch.Tensor
    actual, expected = (
        (h, *torch.autograd.grad(h.square().sum(), [x, *model[0].parameters()])) for h in kept
    )
    torch.testing.assert_close(actual, expected)


def test_a_tensor_from_an_earlier_call_is_a_constant():
    x, kept = random(3, 2), []
    torchnnx.laplacian(lambda x: kept.append(x.sin()) or x, x)
    actual = torchnnx.laplacian(lambda z: z.exp() * kept[0], x)
    torch.testing.assert_close(actual.laplacian, x.exp() * x.sin())


def test_errors_are_the_functions_own():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        torchnnx.laplacian(mlp(3, 4, 1), random(5, 2))
    assert check_laplacian(torch.sin, random(5, 2)) == []
