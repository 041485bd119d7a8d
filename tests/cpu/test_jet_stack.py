"""The kernel that takes a jet through a whole `Sequential`, on enough points for many chunks."""

import itertools
from unittest import mock

import pytest
import torch
from support.helpers import assert_same_bits, random, threads
from torch import nn
from torch.autograd import grad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchnnx
from torchnnx._kernels import backend
from torchnnx._ops.jet import programs
from torchnnx._ops.jet.plan import laplacian_plan
from torchnnx._ops.jet.stack import JetStack


def mlp(*widths):
    pairs = itertools.pairwise(widths)
    return nn.Sequential(*[each for pair in pairs for each in (nn.Linear(*pair), nn.Tanh())][:-1])


def tied():
    shared = nn.Linear(5, 5)
    return nn.Sequential(nn.Linear(2, 5), shared, nn.SiLU(), shared, nn.GELU())


def partly_frozen():
    model = nn.Sequential(nn.Linear(3, 20, bias=False), nn.ELU(), mlp(20, 33, 2))
    model[2][0].weight.requires_grad_(False)
    model[2][2].bias.requires_grad_(False)
    return model


def transposed_weight():
    model = mlp(3, 7, 1)
    model[0].weight = nn.Parameter(torch.randn(3, 7).t())
    return model


# A model, and the shape of its input.
CASES = {
    "narrow": (lambda: mlp(2, 10, 10, 1), (1031, 2)),
    "ragged": (lambda: mlp(5, 70, 17, 129, 3), (333, 5)),
    "widest": (lambda: mlp(1, 256, 256, 1), (300, 1)),
    "a point to a chunk": (lambda: mlp(70, 256, 1), (13, 70)),
    "one layer": (lambda: nn.Linear(4, 3), (700, 4)),
    "rows of several axes": (lambda: mlp(2, 9, 1), (150, 3, 2)),
    "tied": (tied, (900, 2)),
    "partly frozen": (partly_frozen, (500, 3)),
    "transposed weight": (transposed_weight, (50, 3)),
}


@pytest.fixture
def launches(monkeypatch):
    calls = []
    monkeypatch.setitem(backend.by_device, "cpu", backend.cpu)

    def counting(name, kernel):
        return lambda *args: (calls.append(name), kernel(*args))[1]

    for name in ("jet_stack", "jet_stack_grad"):
        monkeypatch.setattr(backend.cpu, name, counting(name, getattr(backend.cpu, name)))
    return calls


def build(case, dtype):
    make, shape = CASES[case]
    model, x = make().to(dtype), random(*shape, dtype=dtype, requires_grad=True)
    return model, x, [x, *[each for each in model.parameters() if each.requires_grad]]


def one_by_one():
    return mock.patch.object(JetStack, "fits", return_value=False)


def step(f, x, inputs, **options):
    results = torchnnx.laplacian(f, x)
    return *results, *grad(sum(each.sin().mean() for each in results), inputs, **options)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_it_matches_the_layers_one_by_one(isa, launches, case, dtype):
    model, x, inputs = build(case, dtype)
    with one_by_one():
        expected = step(model, x, inputs)
    assert_close(step(model, x, inputs), expected)
    assert_close(step(model, x, inputs[1:])[3:], expected[4:])
    assert_close(step(model, x, x)[3], expected[3])
    with torch.no_grad():
        assert_close(torchnnx.laplacian(model, x), expected[:3])
    assert launches == ["jet_stack", "jet_stack_grad"] * 3 + ["jet_stack"]


@pytest.mark.parametrize("case", CASES)
def test_its_gradients_are_differentiable(case):
    model, x, inputs = build(case, torch.float64)

    def second_order(f):
        first = step(f, x, inputs, create_graph=True)[3:]
        return first, grad(sum(each.square().sum() for each in first), inputs)

    with one_by_one():
        expected = second_order(model)
    assert_close(second_order(model), expected)


@pytest.mark.parametrize("case", CASES)
def test_the_same_bits_on_any_thread_count_and_in_any_batch(isa, case):
    model, x, inputs = build(case, torch.float32)
    cotangents = [torch.randn_like(each) for each in torchnnx.laplacian(model, x)]

    def run(rows):
        results = torchnnx.laplacian(model, x[rows])
        return *results, *grad(results, inputs, [each[rows] for each in cotangents])

    with threads(1):
        expected = run(slice(None))
    for count in (2, 7):
        with threads(count):
            for actual, wanted in zip(run(slice(None)), expected, strict=True):
                assert_same_bits(actual, wanted)
    *alone, by_x = run(slice(9, 10))[:4]
    for actual, wanted in zip([*alone, by_x[9:10]], expected, strict=False):
        assert_same_bits(actual, wanted[9:10])


def test_a_point_that_is_not_finite_stays_in_its_row():
    model, x, _ = build("narrow", torch.float32)
    clean, spoiled = torchnnx.laplacian(model, x), x.detach().clone()
    spoiled[5] = torch.tensor([torch.inf, torch.nan])
    others = torch.arange(len(x)) != 5
    for actual, expected in zip(torchnnx.laplacian(model, spoiled), clean, strict=True):
        assert actual[5].isnan().all()
        assert_same_bits(actual[others], expected[others])


def test_under_a_checkpoint_and_with_batched_cotangents():
    model, x, inputs = build("tied", torch.float64)
    cotangents = random(2, len(x), 5)

    def gradients(f):
        y = checkpoint(lambda x: torchnnx.laplacian(f, x).laplacian, x, use_reentrant=False)
        z = torchnnx.laplacian(f, x).laplacian
        return [grad(each, inputs, cotangents, is_grads_batched=True) for each in (y, z)]

    with one_by_one():
        expected = gradients(model)
    assert_close((gradients(model), gradients(lambda x: model(x))), (expected, expected))


def test_a_changed_weight_is_noticed():
    model, x, inputs = build("narrow", torch.float32)
    y = torchnnx.laplacian(model, x).laplacian
    with torch.no_grad():
        model[2].weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        grad(y.sum(), inputs)


def test_the_kernel_refuses_tensors_that_do_not_fit():
    ones = torch.ones
    good = {"result": ones(4, 9, 5), "saved": ones(4, 16, 5), "jet": ones(4, 9, 17)}
    good |= {"weight": ones(5, 17), "bias": ones(5)}

    def call(result, saved, jet, weight, bias):
        program = programs.activation(laplacian_plan(2, (0, 1)).text)
        backend.cpu.jet_stack(result, saved, jet, [(weight, bias, "tanh", 0.0, 0.0)], program)

    call(**good)
    for name, tensor in good.items():
        for wrong in (tensor[1:], tensor.double(), torch.stack([tensor, tensor], -1)[..., 0]):
            with pytest.raises(ValueError, match="jet_stack"):
                call(**{**good, name: wrong})
