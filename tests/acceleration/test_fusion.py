"""An accelerated `Sequential` runs a layer and its activation as one op, and nothing can tell."""

import copy
import operator

import pytest
import torch
from helpers import assert_same_bits
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchnnx

ACTIVATIONS = [
    *(nn.ReLU(), nn.ReLU(inplace=True), nn.ReLU6(), nn.LeakyReLU(0.2), nn.LeakyReLU(-0.5)),
    *(nn.Tanh(), nn.Sigmoid(), nn.GELU("tanh"), nn.ELU(0.5), nn.Softplus(2, 1), nn.Hardtanh(-2, 3)),
]


def critic(activation):
    layers = [nn.Conv2d(3, 5, 3, 2, 1), activation, nn.Conv2d(5, 4, 2, padding="valid"), activation]
    layers += [nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16, 7), activation, nn.Linear(7, 1)]
    return torchnnx.accelerate(copy.deepcopy(nn.Sequential(*layers)))


def in_turn(model, x):
    for layer in model:
        x = layer(x)
    return x


def fusions(run):
    with torch.autograd.profiler.profile() as profile:
        run()
    return sum(event.name.startswith("torchnnx::conv_act") for event in profile.function_events)


def to_second_order(call, model, x):
    y = call(x)
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    loss = slope.square().sum() + y.square().sum()
    return y, slope, *torch.autograd.grad(loss, [x, *model.parameters()])


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=repr)
def test_the_bits_are_those_of_the_layers_in_turn(activation):
    model, x = critic(activation), torch.randn(4, 3, 10, 10, requires_grad=True)
    assert fusions(lambda: model(x)) == 3
    expected = to_second_order(lambda x: in_turn(model, x), model, x)
    for actual, wanted in zip(to_second_order(model, model, x), expected, strict=True):
        assert_same_bits(actual, wanted)


@pytest.mark.parametrize("index", [0, 1])
@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook", "full_backward_hook"])
def test_a_hook_gets_its_call(index, kind):
    model = torchnnx.accelerate(nn.Sequential(nn.Linear(3, 3), nn.Tanh()))
    x, calls = torch.randn(2, 3, requires_grad=True), []
    getattr(model[index], f"register_{kind}")(lambda *_: calls.append(1))
    assert fusions(lambda: model(x).sum().backward()) == 0
    assert calls == [1]


def test_a_hook_on_the_sequence_gets_its_call():
    model = torchnnx.accelerate(nn.Sequential(nn.Linear(3, 3), nn.Tanh()))
    model.register_forward_hook(lambda module, args, y: y * 0)
    assert not model(torch.randn(2, 3)).any()


def test_a_patched_class_is_obeyed(monkeypatch):
    model = torchnnx.accelerate(nn.Sequential(nn.Linear(3, 3), nn.Tanh()))
    monkeypatch.setattr(nn.Tanh, "forward", lambda self, x: x * 0)
    assert not model(torch.randn(2, 3)).any()


def test_a_patched_layer_is_obeyed():
    model = torchnnx.accelerate(nn.Sequential(nn.Conv1d(3, 3, 1), nn.Tanh()))
    model[0]._conv_forward = lambda x, weight, bias: x * 0
    assert not model(torch.randn(2, 3, 4)).any()


def test_a_compiled_layer_is_called():
    model = torchnnx.accelerate(nn.Sequential(nn.Linear(3, 3), nn.Tanh()))
    model[0].compile(backend="eager")
    assert fusions(lambda: model(torch.randn(2, 3))) == 0


@pytest.mark.parametrize("rest", [[], [nn.Tanh()]], ids=str)
@pytest.mark.parametrize(
    "layer", [nn.Linear(3, 3), nn.Conv1d(3, 3, 1), nn.ConvTranspose1d(3, 3, 1)]
)
def test_the_input_of_a_frozen_layer_may_be_changed(layer, rest):
    stock, x = nn.Sequential(layer, *rest), torch.randn(2, 3, 3, requires_grad=True)
    layer.weight.requires_grad_(False)
    gradients = []
    for model, add in (
        (stock, torch.add),
        (torchnnx.accelerate(copy.deepcopy(stock)), operator.iadd),
    ):
        h = x.clone()
        h = add(h, model(h))
        gradients.append(torch.autograd.grad(h.square().sum(), (x, model[0].bias)))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("rest", [[], [nn.Identity()], [nn.Dropout(0.5, inplace=True)]], ids=str)
def test_a_result_may_still_be_changed_in_place(rest):
    stock = nn.Sequential(nn.Linear(3, 3), nn.LeakyReLU(0.1), *rest)
    x, gradients = torch.randn(4, 3, requires_grad=True), []
    for model in (stock, torchnnx.accelerate(copy.deepcopy(stock))):
        torch.manual_seed(0)
        gradients += torch.autograd.grad(model(x).mul_(-2).sum(), x)
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    ("layers", "shape"),
    [
        ([nn.Conv1d(3, 3, 3, padding=1, padding_mode="reflect"), nn.Tanh()], (2, 3, 5)),
        ([nn.Conv1d(3, 3, 3), nn.Tanh()], (3, 5)),
        ([nn.Conv3d(3, 3, 3, padding="same"), nn.ReLU()], (2, 3, 4, 4, 4)),
        ([nn.Linear(3, 3), nn.PReLU(3)], (2, 3, 3)),
        ([nn.Linear(3, 3), nn.ReLU(), nn.Linear(3, 3), nn.GELU()], (2, 4, 3)),
        ([nn.Linear(3, 3), nn.Tanh()], (3,)),
        ([], (3,)),
    ],
    ids=str,
)
def test_other_layers_and_shapes(layers, shape):
    stock, x = nn.Sequential(*layers), torch.randn(shape)
    for parameter in stock.parameters():
        nn.init.normal_(parameter, std=0.3)
    torch.testing.assert_close(torchnnx.accelerate(copy.deepcopy(stock))(x), stock(x))


def test_a_wrong_input_gets_stocks_error():
    with pytest.raises(RuntimeError, match="channels"):
        critic(nn.ReLU())(torch.randn(1, 2, 10, 10))


def test_half_types_and_checkpoints_stay_unfused():
    model, x = critic(nn.Tanh()), torch.randn(4, 3, 10, 10, requires_grad=True)
    assert fusions(lambda: checkpoint(model, x, use_reentrant=False).sum().backward()) == 0
    assert fusions(lambda: torch.autocast("cpu")(model)(x)) == 0
    assert fusions(lambda: model.bfloat16()(x.bfloat16())) == 0


def test_coverage_counts_each_layer():
    report = torchnnx.coverage(critic(nn.Tanh()), torch.randn(4, 3, 10, 10))
    assert report.ours["conv2d"] == 2 and report.ours["tanh"] == 3


def test_a_layer_keeps_its_own_algorithm():
    model = torchnnx.accelerate(nn.Sequential(nn.Conv2d(32, 32, 3), nn.Tanh()))
    torchnnx.accelerate(model[0], algorithm="im2col")
    x = torch.randn(2, 32, 12, 12)
    assert_same_bits(model(x), in_turn(model, x))
