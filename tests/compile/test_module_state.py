"""The next call sees a change to a module's layers, parameters, options or hooks."""

import pytest
import torch
from support.compiled import compare, rand, replays
from support.helpers import mlp
from torch import nn
from torch.nn import functional


def double(module, args, output):
    return output * 2


MODULE_CHANGES = {
    "parameter": lambda model, _: setattr(model[0], "weight", nn.Parameter(rand(4, 3))),
    "data": lambda model, _: setattr(model[0].weight, "data", rand(3, 4).t()),
    "frozen": lambda model, _: model.requires_grad_(False),
    "no bias": lambda model, _: setattr(model[0], "bias", None),
    "tied": lambda model, _: setattr(model[4], "weight", model[2].weight),
    "layer": lambda model, _: model.__setitem__(1, nn.SiLU()),
    "option": lambda model, _: setattr(model[1], "negative_slope", 0.5),
    "longer": lambda model, _: model.append(nn.Tanh()),
    "eval": lambda model, _: model.eval(),
    "hook": lambda model, _: model[0].register_forward_hook(double),
    "pre-hook": lambda model, _: model.register_forward_pre_hook(lambda _, args: args[0] + 1),
    "global hook": lambda _, patch: patch.setitem(
        nn.modules.module._global_forward_hooks, 0, double
    ),
    "backward hook": lambda m, _: m[2].register_full_backward_hook(lambda _, g, __: (g[0] * 3,)),
    "tensor hook": lambda model, _: model[0].bias.register_hook(lambda gradient: gradient * 3),
    "forward": lambda model, _: setattr(model[1], "forward", torch.sin),
    "class": lambda _, patch: patch.setattr(nn.LeakyReLU, "forward", lambda _, x: x.sin()),
    "functional": lambda _, patch: patch.setattr(functional, "leaky_relu", lambda x, *_: x.cos()),
}


@pytest.mark.parametrize("is_whole_step", [False, True])
@pytest.mark.parametrize("name", MODULE_CHANGES)
def test_a_change_to_a_module_is_seen(name, is_whole_step):
    def scenario(wrap):
        model = mlp(3, 4, 4, 4, activation=nn.LeakyReLU).append(nn.Dropout())

        def step(x):
            model.zero_grad()
            model(x).square().sum().backward()

        step, _ = (wrap(step), None) if is_whole_step else (step, wrap(model))
        with pytest.MonkeyPatch.context() as patch:
            for i in range(4):
                step(x := rand(2, 3, requires_grad=True))
                yield x.grad, [each.grad for each in model.parameters()]
                if i == 1:
                    MODULE_CHANGES[name](model, patch)

    compare(scenario)


@replays()
def test_a_weight_that_is_frozen_when_a_derivative_is_first_needed(wrap):
    model = wrap(mlp(2, 3, 1))
    points = [rand(2, 2, requires_grad=True) for _ in range(2)]
    for x, y, is_frozen in zip(points, [*map(model, points)], (True, False), strict=True):
        model.requires_grad_(not is_frozen)
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    yield torch.autograd.grad(slope.square().sum(), model[0].weight)
