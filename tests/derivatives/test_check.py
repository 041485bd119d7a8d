"""`check` finds wrong derivatives, names their cause, raises no false alarm and changes nothing."""

import copy
import dataclasses
import random
import types

import numpy
import pytest
import torch
import torch.nn.functional as F
from support.helpers import Calling, needs_torchscript
from torch import nn
from torch.autograd.function import once_differentiable
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchnnx as nx


def cube(first=1.0, second=1.0):
    """x³, whose first or second derivative is too large by a factor."""

    class Slope(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return 3 * x * x * first

        @staticmethod
        def backward(ctx, g):
            return g * 6 * ctx.saved_tensors[0] * second

    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x**3

        @staticmethod
        def backward(ctx, g):
            return g * Slope.apply(ctx.saved_tensors[0])

    return Cube.apply


def deep(middle):
    def layers():
        return [layer for _ in range(2) for layer in (nn.Linear(8, 8), nn.Tanh())]

    return nn.Sequential(*layers(), middle, *layers())


def message(*args, **kwargs):
    with pytest.raises(nx.DerivativeError) as caught:
        nx.check(*args, **kwargs)
    assert isinstance(caught.value, AssertionError)
    return str(caught.value)


def test_the_table_has_every_nesting():
    def nestings(**options):
        lines = str(nx.check(torch.sin, torch.randn(3), **options)).splitlines()
        assert all(line.endswith("ok") for line in lines[1:])
        return [line.split("  ")[0] for line in lines[1:]]

    assert nestings(forward=False) == ["reverse", "reverse over reverse"]
    assert nestings(order=1) == ["reverse", "forward"]
    third = {
        each.removesuffix(" (torch.func)") for each in nestings(order=3) if each.count("over") == 2
    }
    assert len(third) == 8


@pytest.mark.parametrize(("factors", "order"), [((1.001, 1), 1), ((1, 1.001), 2)])
def test_one_part_in_a_thousand_is_traced_to_its_function(factors, order):
    text = message(deep(Calling(cube(*factors))), torch.randn(4, 8), forward=False)
    assert f"order {order} by reverse" in text and "finite differences give" in text
    assert "op: the autograd.Function Cube" in text and "module: 4 (Calling)" in text
    caller = Calling.forward.__code__
    assert f"{caller.co_filename}:{caller.co_firstlineno + 1}" in text
    assert "does not mend" in text


def test_a_right_function_passes_without_forward_mode():
    model, x = deep(Calling(cube())), torch.randn(4, 8)
    assert len(nx.check(model, x, forward=False).rows) == 2
    text = message(model, x)
    assert "order 1 by forward raises" in text and "Function Cube" in text


def test_a_function_that_is_differentiable_once():
    class Exp(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: ctx.save_for_backward(x) or x.exp())
        backward = staticmethod(once_differentiable(lambda ctx, g: g * ctx.saved_tensors[0].exp()))

    text = message(lambda x: Exp.apply(x.sin()), torch.randn(3), forward=False)
    assert "order 2" in text and "Function Exp" in text


def test_stock_s_layer_norm_is_named_and_mended():
    model, x = deep(nn.LayerNorm(8)), torch.randn(4, 8)
    text = message(model, x)
    assert "op: torch.nn.functional.layer_norm" in text and "module: 4 (LayerNorm)" in text
    assert "accelerate mends" in text
    assert "order 3 by reverse over reverse over reverse" in message(
        model, x, order=3, forward=False
    )
    assert nx.check(nx.accelerate(model), x).rows


def test_the_model_s_own_dtype_is_tried_too():
    model, x = nn.LSTM(3, 2), torch.randn(2, 1, 3)
    if not (x.is_cpu and torch.backends.mkldnn.is_available()):
        pytest.skip("only oneDNN's LSTM differs by dtype")
    text = message(model, x, order=1)
    assert (
        "in its own dtype, raises" in text and "torch.lstm" in text and "accelerate mends" in text
    )
    assert nx.check(model.double(), x.double(), order=1).rows


def test_a_cut_in_the_graph_is_named():
    assert "op: torch.Tensor.detach" in message(lambda x: x.sin() * x.detach(), torch.randn(3))


def test_a_parameter_counts_unless_it_is_frozen():
    model = Calling(None)
    model.weight = nn.Parameter(torch.randn(3))
    model.forward = types.MethodType(lambda self, x: x * cube(2)(self.weight), model)
    assert "Function Cube" in message(model, torch.randn(3), forward=False)
    assert nx.check(model.requires_grad_(False), torch.randn(3), forward=False).rows


def in_float32(x):
    wide = x.to(torch.float32) + torch.zeros(8)
    scaled = (wide * wide.float().square().mean(-1, keepdim=True).rsqrt()).type_as(x)
    return F.softmax(scaled, -1, dtype=torch.float32).to(x.dtype)


def forces(x):
    x.requires_grad = True
    return torch.autograd.grad(x.tanh().sum(), x, create_graph=True)[0]


def with_numbers_of_its_own(x):
    return x.sin() * random.random() + numpy.random.rand() * x


QUIET = {
    "dropout": (nn.Dropout(), {}),
    "batch norm": (nn.BatchNorm1d(8), {}),
    "casts": (Calling(in_float32), {}),
    "other generators": (Calling(with_numbers_of_its_own), {}),
    "a checkpoint": (Calling(lambda x: checkpoint(in_float32, x, use_reentrant=False)), {}),
    "a gradient inside": (Calling(forces), {"forward": False}),
    "a mask": (Calling(lambda x: x.masked_fill(x > 0.3, -1e30).softmax(-1)), {}),
}


@pytest.mark.parametrize("name", QUIET)
def test_no_false_alarm(name):
    middle, options = QUIET[name]
    assert nx.check(nx.accelerate(deep(middle)), torch.randn(4, 8), **options).rows


@pytest.mark.filterwarnings("error:check")
@pytest.mark.parametrize(
    "f",
    [torch.relu, torch.amax, torch.norm, lambda x: x.abs() ** 2, lambda x: x.relu() - (-x).relu()],
)
def test_no_false_alarm_on_a_kink(f):
    assert nx.check(f, torch.zeros(5)).rows


@pytest.mark.filterwarnings("error:check")
def test_no_false_alarm_among_many_kinks():
    x = torch.randn(200_000)
    assert nx.check(lambda x: x.relu().sin(), x, forward=False).rows
    assert "Cube" in message(lambda x: cube(1, 1.001)(x.relu()), x, forward=False)


@pytest.mark.parametrize("large", [1e4, 1e9, torch.finfo(torch.float64).max, torch.inf])
@nx.accelerated()
def test_large_arguments(large):
    x, mask = torch.randn(2), torch.tensor([0, 1, -large], dtype=torch.float64)
    assert nx.check(lambda x, mask: (x[:, None] * mask.exp()).sin(), x, mask).rows
    assert "Cube" in message(
        lambda x, mask: cube(1.001)(x) * mask.exp().sum(), x, mask, forward=False
    )


def test_steps_that_round_are_no_fault():
    for seed in range(8):
        assert nx.check(lambda x: (x - 1e6).sin(), torch.tensor(1e6 + seed / 7).double()).rows


def test_a_smooth_special_point_is_checked_where_it_is():
    assert "cumprod" in message(lambda x: x.cumprod(0), torch.tensor([2.0, 0, -3, 0, 1]))


def test_any_containers():
    @dataclasses.dataclass
    class Batch:
        positions: torch.Tensor
        index: torch.Tensor

    def f(batch, *, more, power):
        return {
            "a": [Batch(batch.positions[batch.index].exp(), 1)],
            "b": (power(more["x"]) * 1j, None),
        }

    batch, more = Batch(torch.randn(3), torch.tensor([2, 0])), {"x": torch.randn(2)}
    assert nx.check(f, batch, more=more, power=torch.square).rows
    assert "Cube" in message(f, batch, more=more, power=cube(2), forward=False)


@needs_torchscript
def test_a_scripted_module_is_widened_and_checked():
    model = nn.Sequential(nn.Linear(3, 3), torch.jit.script(nn.Linear(3, 2)), nn.Tanh())
    assert nx.check(model, torch.randn(4, 3), forward=False).rows


@pytest.mark.parametrize("closes_over", [False, True])
def test_nothing_changes(closes_over):
    class Caching(nn.Module):
        cache = None

        def forward(self, x):
            self.cache = torch.arange(8.0) if self.cache is None else self.cache
            return x.mul_(self.cache + torch.rand(8, generator=generator))

    generator = torch.Generator().manual_seed(1)
    model = nx.accelerate(nn.Sequential(Caching(), nn.BatchNorm1d(8), nn.Dropout()))
    x = torch.randn(4, 8)

    def state():
        drawn = torch.get_rng_state(), generator.get_state(), numpy.random.get_state()[1]
        return copy.deepcopy((x, model.state_dict(), drawn, random.getstate()[1]))

    before = state()
    with torch.no_grad():
        nx.check((lambda x: model(x)) if closes_over else model, x)
    assert_close(state(), before, rtol=0, atol=0)
    assert model[0].cache is None and model[1].weight.grad is None and not x.requires_grad


def test_the_number_of_calls_does_not_grow_with_the_parameters():
    def calls(width):
        count = []
        nx.check(lambda w: count.append(1) or w.sin(), torch.randn(width))
        return len(count)

    assert calls(3) == calls(3000) < 50


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: nx.check(x), TypeError, "f must be"),
        (lambda x: nx.check(torch.sin, x, order=0), ValueError, "order"),
        (lambda x: nx.check(torch.sin, x, forward="no"), TypeError, "forward"),
        (lambda x: nx.check(torch.sin, x.long()), ValueError, "no floating-point argument"),
        (lambda x: nx.check(torch.argmax, x), ValueError, "no floating-point tensor"),
        (lambda x: nx.check(torch.sqrt, x - 5), ValueError, "NaN"),
        (
            lambda x: nx.check(lambda x: x * random.SystemRandom().random(), x),
            ValueError,
            "each time",
        ),
        (lambda x: nx.check(torch.mm, x, x), RuntimeError, "matrix"),
        (lambda x: torch.func.grad(lambda x: nx.check(torch.sin, x))(x), RuntimeError, "inside"),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words):
        call(torch.rand(3))


def test_a_rule_s_own_rounding_is_told_from_a_small_fault():
    def square_with(error):
        class Square(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(x)
                return x * x

            @staticmethod
            def backward(ctx, cotangent):
                (x,) = ctx.saved_tensors
                return 2 * x * cotangent * (1 + 1e-4 * error(x))

        return Square.apply

    x, options = torch.tensor([0.7], dtype=torch.float64), {"order": 1, "forward": False}
    assert nx.check(square_with(lambda x: (1e12 * x).sin()), x, **options).rows
    with pytest.raises(nx.DerivativeError, match="order 1"):
        nx.check(square_with(torch.ones_like), x, **options)
