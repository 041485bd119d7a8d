"""Every form of every activation, each with a reference in torch ops and one in mpmath."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from mpmath import cosh, exp, expm1, log, log1p, mpf, ncdf, pi, sin, sqrt, tanh

import torchnnx


class Form(NamedTuple):
    name: str
    parameters: dict
    exact: Callable
    composite: Callable | None = None  # where torch.nn.functional has no such function
    kinks: tuple = ()

    def __str__(self):
        arguments = ", ".join(f"{key}={value}" for key, value in self.parameters.items())
        return f"{self.name}({arguments})" if arguments else self.name

    def ours(self, x, **options):
        return getattr(torchnnx, self.name)(x, **self.parameters, **options)

    def stock(self, x):
        return self.composite(x) if self.composite else getattr(F, self.name)(x, **self.parameters)


def clamp(x, low, high):
    return min(max(x, mpf(low)), mpf(high))


def leaky(slope):
    return lambda x: x if x > 0 else slope * x


def elu(alpha, scale=1):
    return lambda x: x if x > 0 else alpha * expm1(x / scale)


def softplus(x):
    return max(x, 0) + log1p(exp(-abs(x)))


def gelu(x):
    return x * ncdf(x) if abs(x) < 100 else max(x, mpf(0))


def gelu_tanh(x):
    return x / (1 + exp(-sqrt(8 / pi) * (x + mpf("0.044715") * x**3)))


def selu(x):
    return mpf("1.0507009873554804934193349852946") * elu(mpf("1.6732632423543772848170429916717"))(
        x
    )


def softplus_form(**parameters):
    beta = parameters.get("beta", 1)
    return Form(
        "softplus",
        parameters,
        lambda x: softplus(beta * x) / beta,
        lambda x: F.softplus(x, beta, 700 if x.dtype == torch.float64 else 80),
    )


def trelu_form(**parameters):
    theta = parameters.get("theta", 1)
    exact, composite = lambda x: x * (x > theta), lambda x: F.threshold(x, theta, 0)
    return Form("trelu", parameters, exact, composite, (theta,))


FORMS = [
    Form("relu", {}, leaky(0), kinks=(0,)),
    Form("leaky_relu", {}, leaky(0.01), kinks=(0,)),
    Form("leaky_relu", {"negative_slope": -0.5}, leaky(-0.5), kinks=(0,)),
    Form("relu6", {}, lambda x: clamp(x, 0, 6), kinks=(0, 6)),
    Form("hardtanh", {}, lambda x: clamp(x, -1, 1), kinks=(-1, 1)),
    Form("hardtanh", {"min_val": -0.5, "max_val": 2}, lambda x: clamp(x, -0.5, 2), kinks=(-0.5, 2)),
    Form("softshrink", {}, lambda x: x - clamp(x, -0.5, 0.5), kinks=(-0.5, 0.5)),
    Form("softshrink", {"lambd": 1.25}, lambda x: x - clamp(x, -1.25, 1.25), kinks=(-1.25, 1.25)),
    trelu_form(),
    trelu_form(theta=-0.75),
    Form(
        "hardsigmoid", {}, lambda x: clamp(x + 3, 0, 6) / 6, lambda x: F.relu6(x + 3) / 6, (-3, 3)
    ),
    Form("hardswish", {}, lambda x: x * clamp(x + 3, 0, 6) / 6, kinks=(-3, 3)),
    Form("elu", {}, elu(1), kinks=(0,)),
    Form("elu", {"alpha": 1.75}, elu(1.75), kinks=(0,)),
    Form("celu", {}, elu(1), kinks=(0,)),
    Form("celu", {"alpha": 0.5}, elu(0.5, 0.5), kinks=(0,)),
    Form("selu", {}, selu, kinks=(0,)),
    Form("sigmoid", {}, lambda x: 1 / (1 + exp(-x))),
    Form("logsigmoid", {}, lambda x: -softplus(-x)),
    softplus_form(),
    softplus_form(beta=2),
    Form("tanh", {}, tanh),
    Form("tanhshrink", {}, lambda x: x - tanh(x)),
    Form("lisht", {}, lambda x: x * tanh(x), lambda x: x * x.tanh()),
    Form("logcosh", {}, lambda x: log(cosh(x)), lambda x: x.cosh().log()),
    Form("silu", {}, lambda x: x / (1 + exp(-x))),
    Form("mish", {}, lambda x: x * tanh(softplus(x))),
    Form("gelu", {}, gelu),
    Form("gelu", {"approximate": "tanh"}, gelu_tanh),
    Form("softsign", {}, lambda x: x / (1 + abs(x)), kinks=(0,)),
    Form("sin", {}, sin, torch.sin),
]


def nested_derivatives(function, x, order):
    """The value and the derivatives of an elementwise function, by nested backward passes."""
    x = x.detach().requires_grad_()
    results = [function(x)]
    for _ in range(order):
        last = results[-1]
        options = {"create_graph": True, "materialize_grads": True}
        zeros = torch.zeros_like(x)
        results += torch.autograd.grad(last.sum(), x, **options) if last.requires_grad else [zeros]
    return [result.detach() for result in results]


def prelu(x, slopes):
    return torch.where(x > 0, x, x * slopes.reshape(-1, *[1] * (x.ndim - 2)))


def prelu_module(slopes):
    """An nn.PReLU around any tensor, a transform's wrapper included."""
    module = torch.nn.PReLU()
    del module.weight
    module.weight = slopes
    return module
