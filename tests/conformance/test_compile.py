"""torch.compile and compiled autograd. Every case goes into one graph, as compiling is slow."""

import contextlib

import pytest
import torch
from support.critic import make_critic, make_images, scores_and_penalty
from support.op_cases import CASES, pattern, patterns
from support.sampling import FULL
from torch import func
from torch._dynamo import compiled_autograd

import torchnnx


@pytest.fixture(autouse=True)
def fresh_compiler():
    """torch's graph caches are off: their keys do not cover our derivative rules."""
    torch.compiler.reset()
    with (
        torch._inductor.config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield
    torch.compiler.reset()


@pytest.fixture
def cases(request):
    """A sampled run compiles its share of the cases."""
    share = 1 if FULL else request.config.getoption("--share")
    return [case for i, case in enumerate(CASES) if i * share % 1 < share]


def together(side, transform=lambda f, *args: f(*args)):
    """One function of some cases' arguments, with its results by case name."""
    functions = {case.name: getattr(case, side) for case in CASES}
    return lambda args: {name: transform(functions[name], *each) for name, each in args.items()}


def with_gradients(function, cases, around_backward=contextlib.nullcontext):
    inputs = {case.name: case.inputs(requires_grad=True) for case in cases}
    results = function(inputs)
    cotangents = [pattern(y) for y in results.values()]
    with around_backward():
        torch.autograd.backward(list(results.values()), cotangents)
    return {name: (y, [x.grad for x in inputs[name]]) for name, y in results.items()}


def test_inductor(cases):
    compiled = torch.compile(together("ours"), fullgraph=True)
    torch.testing.assert_close(
        with_gradients(compiled, cases), with_gradients(together("stock"), cases)
    )


def test_one_graph_serves_every_size(cases):
    compiled = torch.compile(together("ours"), fullgraph=True, dynamic=True, backend="aot_eager")
    with torch.fx.experimental._config.patch(use_duck_shape=False):
        torch.testing.assert_close(
            with_gradients(compiled, cases), with_gradients(together("stock"), cases)
        )
    larger = [case.enlarged() for case in cases]
    with torch.compiler.set_stance("fail_on_recompile"):
        actual = with_gradients(compiled, larger)
    torch.testing.assert_close(actual, with_gradients(together("stock"), larger))


def test_around_a_penalty(cases):
    def penalty(f, *inputs):
        return func.grad(lambda *args: f(*args).sin().sum())(*inputs)

    compiled = torch.compile(together("ours", penalty), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(
        with_gradients(compiled, cases), with_gradients(together("stock", penalty), cases)
    )


def test_around_jvp(cases):
    args = {case.name: (case.inputs(), patterns(case.inputs())) for case in cases}
    compiled = torch.compile(together("ours", func.jvp), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(args), together("stock", func.jvp)(args))


def compiling_backward():
    return compiled_autograd._enable(torch.compile(fullgraph=True, backend="eager"))


def test_compiled_autograd(cases):
    actual = with_gradients(together("ours"), cases, compiling_backward)
    torch.testing.assert_close(actual, with_gradients(together("stock"), cases))


def penalty_gradients(critic, backward=torch.Tensor.backward):
    backward(scores_and_penalty(critic, make_images())[1])
    return [parameter.grad for parameter in critic.parameters()][:-1]


def test_compiled_autograd_on_a_penalty():
    def backward(loss):
        with compiling_backward():
            loss.backward()

    def make(slope):
        critic = make_critic(inplace=True)
        critic[1].negative_slope = slope
        return critic

    for slope in (0.2, 0.5):  # a graph cached for the first must not serve the second
        actual = penalty_gradients(torchnnx.convert(make(slope)), backward)
        torch.testing.assert_close(actual, penalty_gradients(make(slope)))


def test_an_eager_backward_pass_started_from_compiled_code():
    backward = torch.compile(lambda loss: loss.backward(), backend="eager")
    actual = penalty_gradients(torchnnx.convert(make_critic()), backward)
    torch.testing.assert_close(actual, penalty_gradients(make_critic()))


def test_a_graph_break_on_either_side_of_our_ops():
    def step(critic, images):
        hidden = torch.compiler.disable(critic[:3])(images)
        critic[3:](hidden).sin().sum().backward()
        return [parameter.grad for parameter in critic.parameters()]

    compiled = torch.compile(step, backend="aot_eager")
    actual = compiled(torchnnx.convert(make_critic(inplace=True)), make_images())
    torch.testing.assert_close(actual, step(make_critic(), make_images()))
