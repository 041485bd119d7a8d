"""A compiled function may differentiate in any way, and so may its caller."""

import pytest
import torch
from support.compiled import compare, eager, grads, rand, replays
from support.helpers import mlp
from torch import func, nn
from torch.autograd import forward_ad, functional, grad, gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint

import torchnnx


def dual(f, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()))).tangent


WAYS = {
    "func.grad": lambda f, x: func.grad(lambda x: f(x).sum())(x),
    "func.hessian": lambda f, x: func.hessian(lambda x: f(x).sum())(x),
    "vmap of jacrev": lambda f, x: func.vmap(func.jacrev(f))(x),
    "jvp of jvp": lambda f, x: func.jvp(lambda x: func.jvp(f, (x,), (x,))[1], (x,), (x,)),
    "dual": dual,
    "looping hessian": lambda f, x: functional.hessian(lambda x: f(x).sum(), x),
    "vectorized hessian": lambda f, x: functional.hessian(lambda x: f(x).sum(), x, vectorize=True),
    "hvp": lambda f, x: functional.hvp(lambda x: f(x).sum(), x, x),
    "penalty": lambda f, x: torchnnx.gradient_penalty(f, x),
    "batched_hessian": lambda f, x: torchnnx.batched_hessian(f, x),
    "laplacian": lambda f, x: torchnnx.laplacian(f, x),
    "value_and_jvp": lambda f, x: torchnnx.value_and_jvp(f, x, x),
}


@pytest.mark.parametrize("name", WAYS)
def test_inside(name):
    def scenario(wrap):
        model = mlp(2, 5, 1)
        f = wrap(lambda x: WAYS[name](lambda x: model(x).sin(), x))
        for _ in range(2):
            yield f(rand(3, 2))

    compare(scenario, count=1)


@pytest.mark.parametrize("name", WAYS)
def test_outside(name):
    def scenario(wrap):
        model = mlp(2, 5, 1)
        f = wrap(lambda x: model(x).sin())
        for _ in range(2):
            yield f(rand(3, 2)), WAYS[name](f, rand(3, 2))

    compare(scenario)


@replays(count=1)
def test_four_orders_while_an_optimizer_steps(wrap):
    model = wrap(mlp(2, 5, 5, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for order in (0, 1, 3, 2, 3):
        loss = model(x := rand(3, 2, requires_grad=True)).sin().sum()
        for _ in range(order):
            loss = loss + grad(loss, x, create_graph=True)[0].sin().sum()
        optimizer.zero_grad()
        loss.backward()
        yield loss, x.grad, grads(model)
        optimizer.step()


def test_gradcheck():
    f = torchnnx.compile(lambda x, w: (torch.conv1d(x, w).tanh(), x.sum().exp()), strict=True)
    inputs = rand(1, 2, 4, requires_grad=True), rand(2, 2, 2, requires_grad=True)
    assert gradcheck(f, inputs, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(f, inputs, check_batched_grad=True, check_fwd_over_rev=True)


@replays()
def test_a_backward_pass_under_vmap_or_with_a_tangent(wrap):
    f = wrap(lambda x: x.sin() * x.flip(0))
    y = f(x := rand(3, requires_grad=True))
    yield func.vmap(lambda v: grad(y, x, v, retain_graph=True))(rand(4, 3))
    yield dual(lambda v: grad(y, x, v)[0], rand(3))


@replays()
def test_the_state_may_change_before_the_backward_pass(wrap):
    model = wrap(nn.Sequential(mlp(2, 4, 4), nn.Dropout(0.5), nn.Linear(4, 1).double()))
    first = model(x := rand(3, 2, requires_grad=True))
    weights = {name: each * 2 for name, each in model.named_parameters()}
    second = func.functional_call(model, weights, (x,))
    third = model.eval()(x)
    model[2] = nn.Identity()
    for y in (second, third, first):
        yield grad(grad(y.sum(), x, create_graph=True)[0].square().sum(), model[0][0].weight)


@replays(count=1)
def test_an_argument_and_a_weight_trade_places(wrap):
    f, (a, b) = wrap(lambda x, y: (x.t() @ y.sin()).exp()), rand(2, 2, 2).unbind()
    f(a.requires_grad_(), b.requires_grad_())
    yield grad(f(b, a).sum(), (a, b))


@replays(count=1)
def test_a_result_that_is_a_new_leaf(wrap):
    model = mlp(2, 4, 1)

    @wrap
    def f(x):
        x = x.clone().detach().requires_grad_()
        return model(x), x

    for _ in range(2):
        y, x = f(rand(3, 2))
        grad(y.sum(), x, create_graph=True)[0].square().sum().backward()
        yield x.grad, grads(model)[:-1]


@replays(count=1)
def test_results_that_depend_on_each_other(wrap):
    first, second = mlp(2, 4, 3), mlp(3, 4, 1)

    @wrap
    def f(x):
        inner = x * 3
        inner.register_hook(lambda gradient: gradient * 0.5)
        hidden = first(inner)
        return second(hidden) * first(x).sum(), hidden

    for _ in range(2):
        y, hidden = f(x := rand(3, 2, requires_grad=True))
        hidden.register_hook(lambda gradient: gradient * 2)
        (slope,) = grad(y.sum(), hidden, create_graph=True)
        (slope.square().sum() + y.sum()).backward()
        yield slope, x.grad, grads(first), grads(second)


@replays(count=1)
def test_an_unused_parameter_gets_no_gradient(wrap):
    used, other = rand(2, requires_grad=True), rand(2, requires_grad=True)
    f = wrap(lambda: (used * other.detach(), other * 2))
    f()[0].sum().backward()
    yield used.grad, other.grad


def test_the_errors_of_a_backward_pass_are_autograds():
    def scenario(wrap):
        f = wrap(lambda x, y: (x * x + y).exp())
        for change in (None, 0, 1, 2):
            leaf = rand(3, requires_grad=True)
            tensors = [leaf + 1, leaf + 2]
            tensors.append(f(*tensors))
            loss = tensors[2].sum()
            loss.backward() if change is None else tensors[change].add_(1)
            try:
                yield loss.backward(), leaf.grad
            except RuntimeError as error:
                yield str(error)[:45]

    compare(scenario, count=1)


@replays(count=1)
def test_a_field_that_differentiates_by_an_argument_with_a_history(wrap):
    model = mlp(2, 4, 2)

    @wrap
    def field(z):
        velocity = model(z)
        columns = [grad(velocity[:, i].sum(), z, create_graph=True)[0][:, i] for i in range(2)]
        return velocity, sum(columns)

    z, density = rand(3, 2, requires_grad=True) * 1, 0
    for _ in range(3):
        velocity, divergence = field(z)
        z, density = z + 0.1 * velocity, density + divergence
    (z.square().sum() + density.sum()).backward()
    yield z, grads(model)


@pytest.mark.parametrize("is_first", [True, False])
def test_arguments_that_were_computed_from_each_other(is_first):
    def scenario(wrap):
        f = wrap(lambda x, u: grad((u * x).sum(), x, retain_graph=True))
        for is_connected in (is_first, True, False):
            x, other = rand(3, requires_grad=True), rand(3, requires_grad=True)
            yield f(x, (x if is_connected else other).sin())

    compare(scenario, refusal="through the graph behind args[1]")


def test_a_backward_pass_that_leaves_the_function():
    def scenario(wrap):
        f, x = wrap(lambda y: y.square().sum().backward()), rand(3, requires_grad=True)
        for _ in range(2):
            yield f(x.sin()), x.grad

    compare(scenario, refusal="into the graph behind args[0]")


@replays(count=1)
def test_inside_another_compiled_function(wrap):
    inner = wrap(mlp(2, 4, 1))
    outer = wrap(lambda x: grad(inner(x.requires_grad_()).sum(), x)[0])
    for _ in range(2):
        yield outer(rand(3, 2)), inner(rand(3, 2))


def test_inside_torchs_compile():
    model, x = mlp(2, 4, 1), rand(3, 2)
    inner = torchnnx.compile(lambda x: model(x).sin(), strict=True)
    outer = torch.compile(lambda x: inner(x) * 2, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(outer(x), eager(lambda x: model(x).sin())(x) * 2)


@replays(count=1)
def test_a_result_may_be_changed_in_place(wrap):
    model = wrap(mlp(2, 3, 2))
    for _ in range(2):
        y = model(x := rand(4, 5, 2, requires_grad=True))
        y += x
        yield grad(grad(y.relu_().sum(), x, create_graph=True)[0].square().sum(), model[0].weight)


@replays(count=1)
def test_a_gradient_can_be_differentiated_by_the_result(wrap):
    f = wrap(lambda x: (x * 2).exp())
    y = f(x := rand(3, requires_grad=True))
    yield grad(grad(y.sum(), x, create_graph=True)[0].square().sum(), y)


@replays(count=1)
def test_a_cotangent_that_is_passed_on(wrap):
    f = wrap(lambda x, y: x + y.sin())
    x, y, v = (rand(3, requires_grad=True) for _ in range(3))
    yield grad(sum(g.exp().sum() for g in grad(f(x, y), (x, y), v, create_graph=True)), (v, y))


@replays(count=1)
def test_second_order_meta_learning(wrap):
    model = mlp(1, 4, 1)

    @wrap
    def inner_step(weights, x):
        loss = func.functional_call(model, weights, (x,)).square().mean()
        slopes = grad(loss, list(weights.values()), create_graph=True)
        return {name: w - 0.1 * g for (name, w), g in zip(weights.items(), slopes, strict=True)}

    weights = {name: each * 1 for name, each in model.named_parameters()}
    for _ in range(3):
        weights = inner_step(weights, rand(5, 1))
    func.functional_call(model, weights, (rand(5, 1),)).sin().sum().backward()
    yield grads(model)


@replays(count=1)
def test_a_pass_from_one_result_leaves_the_others_alone(wrap):
    a, b, steps = rand(3, requires_grad=True), rand(3, requires_grad=True), []
    b.register_post_accumulate_grad_hook(lambda _: steps.append(1))
    f = wrap(lambda x: ((a * x).sin(), (a * x).cos(), ((a * x).detach() * b).sin()))
    for y in f(rand(3)):
        yield y.sum().backward(), a.grad, b.grad, len(steps)


@replays(count=1)
def test_heads_on_one_trunk(wrap):
    trunk, heads = mlp(2, 4, 4), [mlp(4, 3, 1), mlp(4, 1), nn.Identity()]

    @wrap
    def f(x):
        hidden = trunk(x)
        return [head(hidden * 2) for head in heads]

    leaves = [each for module in (trunk, *heads) for each in module.parameters()]
    for used in ([0, 1, 2], [0, 2], [1], [0, 1]):
        results = f(x := rand(3, 2, requires_grad=True))
        loss = sum(results[i].sin().sum() for i in used)
        yield grad(loss, [x, *leaves], retain_graph=True, allow_unused=True)
        yield loss.backward(), [each.grad for each in leaves]


@replays(count=1)
def test_views_among_the_results_can_be_changed_in_place(wrap):
    f = wrap(lambda x: (x.flatten(), *(lambda y: (y[:, :1], y[:, 1:]))(x.sin() * 2)))
    for _ in range(2):
        leaf = rand(2, 3, requires_grad=True)
        flat, first, second = f(x := leaf * 2)
        yield grad((first * second.clamp_(-1, 1)).sum(), leaf, retain_graph=True)
        yield grad((flat.relu_() + x.view(-1)).square().sum(), leaf)


@replays(count=1)
def test_a_result_that_is_a_view_of_another_view(wrap):
    f = wrap(lambda x: (y := x.sin(), turned := y.t(), turned.t()))
    for _ in range(2):
        _, turned, back = f(rand(2, 3, requires_grad=True))
        yield grad(back.exp().sum(), turned)


@replays(count=1)
def test_a_checkpoint_draws_for_a_count_that_depends_on_values(wrap):
    def noisy(x):
        return x.sin() * torch.rand_like(x[x > 0]).sum()

    f = wrap(lambda x: checkpoint(noisy, x, use_reentrant=False))
    for _ in range(2):
        yield grad(f(x := rand(20, requires_grad=True)).sum(), x)
