"""Users' autograd Functions and hooks mean in a compiled function what they do eagerly."""

import pytest
import torch
from support.compiled import compare, rand, replays
from torch.autograd import grad


class Reversed(torch.autograd.Function):
    scale = 2.0

    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, cotangent):
        return -Reversed.scale * cotangent


class Clipped(Reversed):
    @staticmethod
    def backward(ctx, cotangent):
        return cotangent.tanh() / 10


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x.clone()

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent * ctx.scale, None


@replays()
def test_detach_functions_and_hooks_keep_their_meaning(wrap):
    weight, seen = rand(3, requires_grad=True), {}
    weight.register_hook(lambda gradient: gradient + 1)

    @wrap
    def f(x):
        y = Reversed.apply(x * weight)
        y.register_hook(lambda gradient: seen.update(gradient=gradient.detach()))
        with torch.no_grad():
            z = y.exp()
        return y.sin() * z * x.detach()

    for Reversed.scale in (2.0, 2.0, 3.0, 2.0):
        yield grad(f(x := rand(3, requires_grad=True)).sum(), (x, weight)), seen


@pytest.mark.parametrize("kind", ["prints", "appends", "NumPy"])
def test_a_backward_pass_that_cannot_be_replayed(kind, capsys):
    def scenario(wrap):
        log = []
        hook = {
            "prints": lambda gradient: print(gradient.sum()),
            "appends": log.append,
            "NumPy": lambda gradient: torch.from_numpy(gradient.numpy() * 2),
        }[kind]

        @wrap
        def f(x):
            y = x.exp()
            y.register_hook(hook)
            return y.sin().sum()

        points = [rand(3, requires_grad=True) for _ in range(3)]
        for x, loss in [(x, f(x)) for x in points][::-1]:
            yield grad(loss, x), log, capsys.readouterr().out
        yield grad(f(x), x), log, capsys.readouterr().out

    compare(scenario, refusal="cannot be replayed")


@replays(count=1)
def test_a_function_saves_an_argument_that_no_op_reads(wrap):
    f = wrap(lambda x, weight: Scaled.apply(x, weight).sin())
    for _ in range(2):
        yield grad(f(x := rand(3, requires_grad=True), rand(3)).sum(), x)


def test_a_hook_that_writes_to_a_result():
    def scenario(wrap):
        @wrap
        def f(x):
            y, seen = x.exp(), []
            y.register_hook(seen.append)
            return y.sin().sum(), seen

        for _ in range(3):
            loss, seen = f(rand(3, requires_grad=True))
            yield loss.backward(), seen

    compare(scenario, refusal="a list that is one call's own")


@replays(count=1)
def test_a_hook_on_a_weight_that_only_another_result_uses(wrap):
    a, b, seen = rand(3, requires_grad=True), rand(3, requires_grad=True), []
    b.register_post_accumulate_grad_hook(lambda _: seen.append("accumulated"))
    f = wrap(lambda x: ((hidden := (a * x).sin()).sum(), (hidden * b).sum()))
    for which in (0, 1, 0):
        results = f(rand(3))
        with b.register_hook(hook := lambda gradient: seen.append(gradient * 2)):
            yield results[which].backward(), a.grad, b.grad, seen
            assert list(b._backward_hooks.values()) == [hook]


@pytest.mark.parametrize("is_hook", [True, False])
def test_a_clipped_gradient_before_two_heads(is_hook):
    def scenario(wrap):
        @wrap
        def f(x, weight):
            hidden = x.exp() if is_hook else Clipped.apply(x.exp())
            if is_hook:
                hidden.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
            return hidden.sum(), (hidden * weight).sum()

        x, weight = rand(2, 3, requires_grad=True)
        yield grad(sum(f(x, weight)), x, create_graph=True)

    compare(scenario, refusal="that would see")


@replays(count=1)
def test_a_function_that_frees_its_context(wrap):
    class Frugal(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.slope = x.cos()
            return x.sin()

        @staticmethod
        def backward(ctx, cotangent):
            gradient = cotangent * ctx.slope
            del ctx.slope
            return gradient

    f = wrap(lambda x: Frugal.apply(x))
    for records in (False, False, True):
        yield grad(f(x := rand(3, requires_grad=True)).sum(), x, create_graph=records)


@replays(count=1)
def test_a_hook_on_a_result(wrap):
    @wrap
    def f(x):
        (hidden := x.exp()).register_hook(lambda gradient: gradient.clamp(-0.5, 0.5))
        return hidden.sin(), hidden

    for _ in range(2):
        y, hidden = f(x := rand(5, requires_grad=True))
        yield grad((y + hidden).sum(), (hidden, x))


WRITES = {
    "attribute": lambda ctx, cotangent: ctx.slopes[0].mul_(cotangent),
    "constant": lambda ctx, cotangent: ctx.slopes[0].mul_(2) * cotangent,
    "saved": lambda ctx, cotangent: ctx.saved_tensors[0].mul_(cotangent),
    "view": lambda ctx, cotangent: ctx.saved_tensors[0][0].sub_(1) * cotangent,
    "input": lambda ctx, cotangent: ctx.saved_tensors[1].mul_(cotangent),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_function_that_writes_to_its_context(name):
    class Thrifty(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.slopes = [x.cos()]
            ctx.save_for_backward(x.cos(), x)
            return x.sin()

        backward = staticmethod(WRITES[name])

    def scenario(wrap):
        f = wrap(lambda x: Thrifty.apply(x * 2) * 3)
        for way in ("once", "records", "twice", "records", "once"):
            loss = f(x := rand(3, requires_grad=True)).sin().sum()
            (slope,) = grad(loss, x, create_graph=way == "records", retain_graph=way != "once")
            try:
                yield slope, way != "once" and grad(loss + slope.sin().sum(), x)
            except RuntimeError as error:
                yield slope, str(error)[:45]

    compare(scenario, count=1)


@replays(count=1)
def test_an_attribute_of_a_context_is_changed_before_the_backward_pass(wrap):
    f = wrap(lambda x, scale: Scaled.apply(x, scale).sin())
    for _ in range(2):
        y = f(x := rand(3, requires_grad=True), scale := rand(3))
        yield scale.add_(1), grad(y.sum(), x)
