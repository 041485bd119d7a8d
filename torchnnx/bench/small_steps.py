"""Small steps under `compile`, where Python would take most of the time.

Both sides run the same stock code. JAX and torchdiffeq are used where they are installed.
"""

import copy
import functools
import importlib
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd import grad
from torch.autograd.functional import hessian

import torchnnx
from torchnnx.bench.field_steps import VISCOSITY
from torchnnx.bench.hessians import CHECKED, NETWORKS, check, stock_layers
from torchnnx.bench.kernels import random, row
from torchnnx.bench.measure import Row, Run, Trial
from torchnnx.bench.pde_models import mlp

INNER_STEPS, INNER_RATE = 5, 0.01


def _trial(step: Callable[..., Any], args: Sequence[Tensor], peers: dict[str, Run]) -> Trial:
    compiled = torchnnx.compile(step, strict=True)
    return Trial(lambda: compiled(*args), [lambda: step(*args)], peers)


def _by_jax(make: Callable[..., Any], model: nn.Module, args: Sequence[Tensor]) -> dict[str, Run]:
    """`make(jax)` gives the step as a function of the parameters and the arguments."""
    if importlib.util.find_spec("jax") is None or not args[0].is_cpu:
        return {}
    jax = importlib.import_module("jax")
    step = jax.jit(make(jax))
    arrays = jax.tree.map(lambda x: jax.numpy.asarray(x.detach()), ([*model.parameters()], *args))
    return {"jax.jit": lambda: jax.block_until_ready(step(*arrays))}


def _applied(parameters: Sequence[Any], x: Any, linear: Any, activation: Any) -> Any:
    for i in range(0, len(parameters), 2):
        x = linear(activation(x) if i else x, *parameters[i : i + 2])
    return x


def _jax_linear(x: Any, weight: Any, bias: Any) -> Any:
    return x @ weight.T + bias


def _jax_maml(jax: Any) -> Any:
    def loss(parameters: Any, x: Any, y: Any) -> Any:
        return ((_applied(parameters, x, _jax_linear, jax.nn.relu) - y) ** 2).mean()

    def adapted(fast: Any, x: Any, y: Any, *query: Any) -> Any:
        for _ in range(INNER_STEPS):
            fast = jax.tree.map(lambda p, g: p - INNER_RATE * g, fast, jax.grad(loss)(fast, x, y))
        return loss(fast, *query)

    return jax.value_and_grad(adapted)


def maml(widths: Sequence[int], device: torch.device) -> Trial:
    model = mlp(*widths).to(device)  # only its parameters are used

    def loss(parameters: Sequence[Tensor], x: Tensor, y: Tensor) -> Tensor:
        return F.mse_loss(_applied(parameters, x, F.linear, F.relu), y)

    def step(x: Tensor, y: Tensor, *query: Tensor) -> list[Tensor]:
        fast: list[Tensor] = [*model.parameters()]
        for _ in range(INNER_STEPS):
            slopes = grad(loss(fast, x, y), fast, create_graph=True)
            fast = [p - INNER_RATE * g for p, g in zip(fast, slopes, strict=True)]
        outer = loss(fast, *query)
        return [outer.detach(), *grad(outer, [*model.parameters()])]

    support, query = random((10, 1), device), random((10, 1), device)
    args = support, support.sin(), query, query.sin()
    return _trial(step, args, _by_jax(_jax_maml, model, args))


def _jax_burgers(jax: Any) -> Any:
    def loss(parameters: Any, points: Any) -> Any:
        def u(points: Any) -> Any:
            return _applied(parameters, points, _jax_linear, jax.numpy.tanh)[:, 0]

        slopes = jax.grad(lambda points: u(points).sum())
        u_x, u_t = slopes(points).T
        u_xx = jax.grad(lambda points: slopes(points)[:, 0].sum())(points)[:, 0]
        return ((u_t + u(points) * u_x - VISCOSITY * u_xx) ** 2).mean()

    return jax.value_and_grad(loss)


def burgers(widths: Sequence[int], device: torch.device) -> Trial:
    model = mlp(*widths).to(device)

    def step(points: Tensor) -> list[Tensor]:
        u = model(points)[:, 0]
        (slopes,) = grad(u.sum(), points, create_graph=True)
        u_x, u_t = slopes[:, 0], slopes[:, 1]
        u_xx = grad(u_x.sum(), points, create_graph=True)[0][:, 0]
        loss = (u_t + u * u_x - VISCOSITY * u_xx).square().mean()
        return [loss.detach(), *grad(loss, [*model.parameters()])]

    args = (random((256, 2), device).requires_grad_(),)
    return _trial(step, args, _by_jax(_jax_burgers, model, args))


def _jax_hessian(jax: Any) -> Any:
    network = functools.partial(_applied, linear=_jax_linear, activation=jax.numpy.tanh)
    return jax.hessian(network, argnums=1)


def point_hessian(widths: Sequence[int], device: torch.device) -> Trial:
    model, args = mlp(*widths).to(device), (random((1, widths[0]), device),)
    return _trial(lambda x: [hessian(model, x)], args, _by_jax(_jax_hessian, model, args))


def network_hessian(
    shapes: Sequence[Sequence[int]], device: torch.device, front_end: Callable[..., Tensor]
) -> Trial:
    def step(x: Tensor, weight: Tensor) -> list[Tensor]:
        return [front_end(lambda x: stock_layers(x, weight).square().sum(), x)]

    return _trial(step, [random(shape, device) for shape in shapes], {})


def _check(shapes: Sequence[Sequence[int]], device: torch.device, checker: Any) -> Trial:
    return check(shapes, device, checker, torchnnx.compile(stock_layers, strict=True))


class Field(nn.Module):
    """A continuous flow's velocity, and the change of its log density."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.network = mlp(3, 32, 32, 2).to(device)

    def forward(self, time: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        z = state[0].requires_grad_()
        velocity = self.network(torch.cat([z, time.expand(len(z), 1)], 1))
        slopes = [grad(velocity[:, i].sum(), z, create_graph=True)[0][:, i] for i in range(2)]
        return velocity, -(slopes[0] + slopes[1])


def flow(options: dict[str, Any], device: torch.device) -> Trial:
    odeint = importlib.import_module("torchdiffeq").odeint
    stock, x = Field(device), random((256, 2), device).requires_grad_()
    times = torch.tensor([0.0, 1.0], device=device)

    def step(field: nn.Module) -> list[Tensor]:
        z, change = odeint(field, (x, x.new_zeros(len(x))), times, **options)
        loss = (z[-1].square().sum(1) / 2 + change[-1]).mean()
        return [loss.detach(), *grad(loss, [*field.parameters()])]

    ours = torchnnx.compile(copy.deepcopy(stock), strict=True)
    return Trial(lambda: step(ours), [lambda: step(stock)])


SOLVERS = {
    "rk4": {"method": "rk4", "options": {"step_size": 0.125}},
    "dopri5": {"method": "dopri5", "rtol": 1e-5, "atol": 1e-5},
}


def rows() -> list[Row]:
    network = functools.partial(row, target=5, build=network_hessian, cases=NETWORKS)
    checking = functools.partial(row, target=1, build=_check, cases=CHECKED)
    found = [
        row("compiled: second-order MAML", 20, maml, {"1-40-40-1": (1, 40, 40, 1)}),
        row("compiled: Burgers by autograd", 5, burgers, {"2-32-32-32-1": (2, 32, 32, 32, 1)}),
        row("compiled: one point's hessian", 8, point_hessian, {"2-10-10-1": (2, 10, 10, 1)}),
        network("compiled: hessian, looping", front_end=hessian),
        network("compiled: torch.func.hessian", front_end=lambda f, x: torch.func.hessian(f)(x)),
        checking("compiled: gradcheck", checker=torch.autograd.gradcheck),
        checking("compiled: gradgradcheck", checker=torch.autograd.gradgradcheck),
    ]
    has_solver = importlib.util.find_spec("torchdiffeq") is not None
    return found + [row("compiled: flow under torchdiffeq", 2, flow, SOLVERS)] * has_solver
