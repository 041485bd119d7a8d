"""Pullbacks, Jacobians, Hessians and the penalty, and what all six helpers promise alike."""

import copy

import pytest
import torch
from support.helpers import check_derivatives, mlp, random
from torch import func, nn
from torch.autograd.function import once_differentiable

import torchnnx

# Each takes a function from (B, 2) to (B, 2), and returns a tuple.
HELPERS = {
    "value_and_vjp": lambda f, x: torchnnx.value_and_vjp(f, x, x * 2),
    "value_and_jvp": lambda f, x: torchnnx.value_and_jvp(f, x, x * 2),
    "batched_jacobian": lambda f, x: (torchnnx.batched_jacobian(f, x),),
    "batched_hessian": lambda f, x: (torchnnx.batched_hessian(f, x),),
    "gradient_penalty": lambda f, x: (torchnnx.gradient_penalty(f, x),),
    "laplacian": lambda f, x: tuple(torchnnx.laplacian(f, x)),
}
BATCHED = list(HELPERS)[2:]
every_helper = pytest.mark.parametrize("name", HELPERS)


def per_row(transform, f, x):
    return func.vmap(transform(lambda row: f(row[None])[0]))(x)


def by_torch_func(name, f, x):
    if name == "value_and_vjp":
        y, pull = func.vjp(f, x)
        return y, *pull(x * 2)
    if name == "value_and_jvp":
        return func.jvp(f, (x,), (x * 2,))
    jacobian, hessian = per_row(func.jacrev, f, x), per_row(func.hessian, f, x)
    return {
        "batched_jacobian": (jacobian,),
        "batched_hessian": (hessian,),
        "gradient_penalty": ((jacobian.sum(1).norm(dim=1) - 1).square().mean(),),
        "laplacian": (f(x), jacobian, hessian.diagonal(0, -2, -1).sum(-1)),
    }[name]


def layer(w):
    return lambda x: torchnnx.dense(x * x, w, w[0], "tanh")


@every_helper
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_values_in_every_grad_mode(name, mode):
    w, x = random(2, 2, requires_grad=True), random(3, 2)
    expected = by_torch_func(name, lambda x: (x * x @ w.T + w[0]).tanh(), x)
    with mode():
        actual = HELPERS[name](layer(w), x.clone())
    torch.testing.assert_close(actual, expected)
    assert {result.requires_grad for result in actual} == {mode is torch.enable_grad}


@every_helper
def test_no_graph_is_kept_for_nothing(name):
    x = random(3, 2)
    assert not any(result.requires_grad for result in HELPERS[name](layer(random(2, 2)), x))
    assert not x.requires_grad


@pytest.mark.gradcheck
@pytest.mark.parametrize("name", list(HELPERS)[:-1])
def test_finite_differences(name):
    inputs = random(2, 2, requires_grad=True), random(3, 2, requires_grad=True)
    check_derivatives(lambda w, x: HELPERS[name](layer(w), x), inputs)


@every_helper
def test_under_torch_func(name):
    def gradients(helper):
        def loss(w, x):
            return sum(result.square().sum() for result in helper(layer(w), x))

        return func.vmap(func.grad(loss, (0, 1)))(w, x)

    w, x = random(2, 2, 2), random(2, 3, 2)
    expected = gradients(lambda f, x: by_torch_func(name, f, x))
    torch.testing.assert_close(gradients(HELPERS[name]), expected)


@every_helper
def test_compiles_as_one_graph(name):
    def loss(w, x):
        return sum(result.square().sum() for result in HELPERS[name](layer(w), x))

    torch.compiler.reset()
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    w, x = random(2, 2, requires_grad=True), random(3, 2)
    torch._dynamo.mark_dynamic(x, 0)  # specializing on the batch size would raise
    actual, expected = (torch.autograd.grad(each(w, x), w) for each in (compiled, loss))
    torch.testing.assert_close(actual, expected)


@every_helper
def test_a_compiled_caller_with_a_graph_break(name):
    def results(x):
        return HELPERS[name](lambda x: x.sin() if x.sum() > -100 else x, x)

    torch.compiler.reset()
    x = random(3, 2)
    torch.testing.assert_close(torch.compile(results, backend="eager")(x), results(x))


def test_a_graph_break_where_there_is_a_choice_of_mode():
    def results(x):
        f = lambda x: x.sin() if x.sum() > -100 else x  # noqa: E731
        return torchnnx.partials(f, x, (0,)), tuple(torchnnx.laplacian(f, x, dims=0))

    torch.compiler.reset()
    x = random(3, 2)
    torch.testing.assert_close(torch.compile(results, backend="eager")(x), results(x))


@every_helper
def test_a_compiled_model_is_run_eagerly(name):
    model, x = mlp(2, 4, 2), random(3, 2)
    actual, expected = (
        torch.autograd.grad(HELPERS[name](f, x)[-1].square().sum(), model[0].weight)
        for f in (torch.compile(model, backend="aot_eager"), model)
    )
    torch.testing.assert_close(actual, expected)


@every_helper
def test_a_closure_over_x_and_a_function_that_overwrites_its_input(name):
    x = random(3, 2, requires_grad=True)
    original = x.detach().clone()
    actual = HELPERS[name](lambda z: z.mul_(2).sin() * x, x)
    torch.testing.assert_close(actual, HELPERS[name](lambda z: (2 * z).sin() * original, x))
    assert torch.equal(x, original)


@every_helper
@pytest.mark.parametrize("f", [torch.ones_like, lambda x: 3 * x], ids=["constant", "linear"])
def test_vanishing_derivatives_are_zeros(name, f):
    x = random(3, 2)
    torch.testing.assert_close(HELPERS[name](f, x), by_torch_func(name, f, x))


@every_helper
def test_empty_batch(name):
    model = mlp(2, 3, 2)
    results = zip(*(HELPERS[name](model, random(n, 2)) for n in (0, 1)), strict=True)
    for empty, single in results:
        assert empty.shape == (0, *single.shape[1:]) if single.ndim else empty == 0


def test_shapes_with_several_axes():
    def f(x):
        return (x.flatten(1).cumsum(1)[:, :4].sin() * x[:, 0, :1]).view(-1, 2, 1, 2)

    x = random(5, 3, 2)
    torch.testing.assert_close(torchnnx.batched_jacobian(f, x), per_row(func.jacrev, f, x))
    torch.testing.assert_close(torchnnx.batched_hessian(f, x), per_row(func.hessian, f, x))


def test_hessian_of_tanh():
    x = torch.tensor([[1, 2, 3.4]], dtype=torch.float64)
    gradient = x.new_tensor([[0.41997434161402614, 0.07065082485316443, 0.004445193185743657]])
    diagonal = x.new_tensor([[-0.6397, -0.136219, -0.0088706]])

    def f(x):
        return torchnnx.tanh(x).sum(1)

    result = torchnnx.laplacian(f, x)
    for actual in (torchnnx.batched_jacobian(f, x), result.gradient):
        torch.testing.assert_close(actual, gradient, rtol=1e-14, atol=0)
    expected = diagonal.diag_embed(), diagonal.sum(1)
    actual = torchnnx.batched_hessian(f, x), result.laplacian
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=0)


def test_hessian_of_an_mlp_agrees_in_both_modes_and_trains():
    model, x = torchnnx.convert(mlp(2, 10, 10, 1)), random(16, 2)
    hessian = torchnnx.batched_hessian(model, x)
    for outer in (func.jacfwd, func.jacrev):
        torch.testing.assert_close(hessian, per_row(lambda f: outer(func.jacrev(f)), model, x))  # noqa: B023

    optimizer, losses = torch.optim.Adam(model.parameters(), 0.05), []
    for _ in range(25):
        optimizer.zero_grad()
        losses.append((torchnnx.batched_hessian(model, x) - torch.eye(2) / 4).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize("target", [0, 1.0, 0.3])
def test_penalty_of_a_convolutional_critic(target):
    stock = nn.Sequential(
        nn.Conv2d(2, 3, 3), nn.LeakyReLU(0.2), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(12, 2)
    ).double()
    ours, x = torchnnx.convert(copy.deepcopy(stock)), random(4, 2, 6, 6, requires_grad=True)
    (gradient,) = torch.autograd.grad(stock(x).sum(), x, create_graph=True)
    penalties = {
        ours: torchnnx.gradient_penalty(ours, x.detach(), target=target),
        stock: (gradient.flatten(1).norm(dim=1) - target).square().mean(),
    }
    actual, expected = (
        (penalty, *torch.autograd.grad(penalty, [*model.parameters()], materialize_grads=True))
        for model, penalty in penalties.items()
    )
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(("target", "curvature"), [(0.0, 2.0), (1.0, 0.0)])
def test_penalty_where_the_critic_is_flat(target, curvature):
    w = torch.zeros(2, dtype=torch.float64, requires_grad=True)
    penalty = torchnnx.gradient_penalty(lambda x: x @ w, random(3, 2), target=target)
    (gradient,) = torch.autograd.grad(penalty, w, create_graph=True)
    assert (penalty.item(), gradient.tolist()) == (target**2, [0, 0])
    assert torch.autograd.grad(gradient.sum(), w)[0].tolist() == pytest.approx([curvature] * 2)


def test_penalty_sums_half_types_in_float32():
    x = torch.zeros(2, 4, dtype=torch.float16)
    assert torchnnx.gradient_penalty(lambda x: 200 * x, x, target=390).item() == 100


class Once(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    @once_differentiable
    def backward(ctx, cotangent):
        return ctx.saved_tensors[0].cos() * cotangent


@pytest.mark.parametrize("name", ["value_and_jvp", "batched_hessian", "laplacian"])
def test_a_missing_second_derivative_is_not_taken_for_zero(name):
    with pytest.raises(RuntimeError, match="once_differentiable"):
        HELPERS[name](Once.apply, random(3, 2))


@pytest.mark.parametrize("name", BATCHED)
@pytest.mark.parametrize("f", [torch.sum, lambda x: x.sum(0), torch.flatten])
def test_output_without_the_batch_axis(name, f):
    with pytest.raises(ValueError, match=rf"{name}: .* lacks the batch axis; expected \(3, ...\)"):
        HELPERS[name](f, random(3, 2))


@every_helper
def test_bad_arguments(name):
    x = random(3, 2)
    for f, point, message in [
        (None, x, "must be a function"),
        (torch.sin, [1.0], "x must be a torch.Tensor"),
        (torch.sin, x.long(), "x has dtype"),
        (lambda x: (x, None), x, r"output\[1\] of .* must be a torch.Tensor"),
        (lambda x: {}, x, "returned no tensor"),
        (lambda x: x > 0, x, "output of .* has dtype"),
    ]:
        with pytest.raises(TypeError, match=f"{name}: .*{message}"):
            HELPERS[name](f, point)
    if name in BATCHED:
        with pytest.raises(ValueError, match=f"{name}: x has no axes"):
            HELPERS[name](torch.sin, x[0, 0])


@pytest.mark.parametrize("helper", [torchnnx.value_and_vjp, torchnnx.value_and_jvp])
def test_bad_direction(helper):
    with pytest.raises(ValueError, match=r"v has shape \(2,\); expected \(3, 2\)"):
        helper(torch.sin, random(3, 2), random(2))
    with pytest.raises(TypeError, match="v has dtype"):
        helper(torch.sin, random(3, 2), torch.ones(3, 2))


@pytest.mark.parametrize(
    ("target", "error"), [(-1, ValueError), (torch.nan, ValueError), ("1", TypeError)]
)
def test_bad_target(target, error):
    with pytest.raises(error, match="gradient_penalty: target"):
        torchnnx.gradient_penalty(torch.sin, random(3, 2), target=target)
