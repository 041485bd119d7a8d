"""One training step on each of several PDEs, beside nested `autograd.grad`."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd import grad

import torchnnx
from torchnnx.bench import pde_workloads
from torchnnx.bench.kernels import filling, random
from torchnnx.bench.measure import Row, Run, Trial
from torchnnx.bench.pde_models import Gated, mlp
from torchnnx.bench.step import slope_of

Residual = Callable[[Any, Tensor], Tensor]


class Problem(NamedTuple):
    model: Callable[[], nn.Module]
    points: tuple[int, int]
    ours: Residual
    nested: Residual
    by_hand: Residual | None = None


def _trace(slope: Tensor, x: Tensor) -> Tensor:
    return torch.stack([slope_of(slope[:, i], x)[:, i] for i in range(x.shape[1])]).sum(0)


def nested_laplacian(model: Any, x: Tensor) -> Tensor:
    return _trace(slope_of(model(x), x), x)


def _laplacian(model: Any, x: Tensor) -> Tensor:
    return torchnnx.laplacian(model, x).laplacian.view(-1)


def _taylor_by_hand(model: Any, x: Tensor, directions: Tensor, order: int) -> list[Tensor]:
    """A tanh MLP's value, and its derivatives to order 4 along each direction, in torch's ops."""
    z: list[Any] = [x, directions[:, None].expand(-1, *x.shape)]
    for layer in model:
        if isinstance(layer, nn.Linear):
            z = [layer(z[0]), *[each @ layer.weight.T for each in z[1:]]]
            continue
        t = z[0].tanh()
        f1 = 1 - t * t
        f2, f3, f4 = -2 * t * f1, f1 * (6 * t * t - 2), f1 * t * (16 - 24 * t * t)
        a, b, c, d = [*z[1:], 0, 0, 0][:4]
        third = f1 * c + 3 * f2 * a * b + f3 * a**3
        fourth = f1 * d + f2 * (4 * a * c + 3 * b * b) + 6 * f3 * a * a * b + f4 * a**4
        z = [t, f1 * a, f1 * b + f2 * a * a, third, fourth][: order + 1]
    return [each[..., 0] for each in z]


def _laplacian_by_hand(model: Any, x: Tensor) -> Tensor:
    return _taylor_by_hand(model, x, torch.eye(x.shape[1], device=x.device), 2)[2].sum(0)


def _bilaplacian_by_hand(model: Any, x: Tensor) -> Tensor:
    angles = torch.arange(3, device=x.device) * (math.pi / 3)
    directions = torch.stack([angles.cos(), angles.sin()], 1)
    return _taylor_by_hand(model, x, directions, 4)[4].sum(0) * (8 / 9)


def _evolution(widths: tuple[int, ...], points: int, linear: dict[int, float]) -> Problem:
    """u_t + u u_x, and these multiples of higher derivatives by x."""

    def ours(model: Any, x: Tensor) -> Tensor:
        rest = {"t": 1.0} | {"x" * order: weight for order, weight in linear.items()}
        u, u_x, others = torchnnx.partials(model, x, "", "x", rest, names="xt")
        return (u * u_x + others)[:, 0]

    def nested(model: Any, x: Tensor) -> Tensor:
        u = model(x)[:, 0]
        by_x, u_t = slope_of(u, x).unbind(1)
        total = u_t + u * by_x
        for order in range(2, max(linear) + 1):
            by_x = slope_of(by_x, x)[:, 0]
            total = total + linear[order] * by_x if order in linear else total
        return total

    def by_hand(model: Any, x: Tensor) -> Tensor:
        along_x, along_t = torch.eye(2, device=x.device).split(1)
        u = _taylor_by_hand(model, x, along_x, max(linear))
        total = _taylor_by_hand(model, x, along_t, 1)[1] + u[0] * u[1]
        return (total + sum(weight * u[order] for order, weight in linear.items()))[0]

    return Problem(lambda: mlp(*widths), (points, 2), ours, nested, by_hand)


def _burgers_of_two(model: Any, x: Tensor) -> Tensor:
    def forward(x: Tensor, t: Tensor) -> Any:
        return model(torch.cat([x, t], 1))

    terms = ("", "x", {"t": 1, "xx": -0.01})
    u, u_x, rest = torchnnx.partials(forward, x.split(1, 1), *terms, names="xt")
    return (u * u_x + rest)[:, 0]


def _momentum(d: Callable[[int, str], Tensor]) -> Tensor:
    """From the derivatives of a stream function and a pressure. u = ψ_y, and v = -ψ_x."""
    u, v = d(0, "y"), -d(0, "x")
    first = d(0, "yt") + u * d(0, "yx") + v * d(0, "yy") + d(1, "x")
    second = -d(0, "xt") - u * d(0, "xx") - v * d(0, "xy") + d(1, "y")
    return torch.stack([first - 0.01 * d(0, "y*"), second + 0.01 * d(0, "x*")])


def _navier_stokes(model: Any, x: Tensor) -> Tensor:
    terms: dict[str, Any] = {t: t for t in ("x", "y", "xt", "yt", "xx", "xy", "yx", "yy")}
    terms |= {t + "*": {t + "xx": 1, t + "yy": 1} for t in "xy"}
    found = dict(zip(terms, torchnnx.partials(model, x, *terms.values(), names="xyt"), strict=True))
    return _momentum(lambda output, term: found[term][:, output])


def _nested_navier_stokes(model: Any, x: Tensor) -> Tensor:
    slopes, outputs = dict[tuple[int, str], Tensor](), model(x)

    def slope(output: int, term: str) -> Tensor:
        if (output, term) not in slopes:
            y = slope(output, term[:-1])[:, "xyt".index(term[-1])] if term else outputs[:, output]
            slopes[output, term] = slope_of(y, x)
        return slopes[output, term]

    def d(output: int, term: str) -> Tensor:
        if term[-1] == "*":
            return d(output, term[0] + "xx") + d(output, term[0] + "yy")
        return slope(output, term[:-1])[:, "xyt".index(term[-1])]

    residual = _momentum(d)
    slopes.clear()  # `slope` refers to itself, and would keep them
    return residual


def _equilibrium(hessian: Tensor) -> Tensor:
    """Navier's equations, from (B, displacement, 2, 2)."""
    return hessian.diagonal(0, 2, 3).sum(2) + 2 * hessian.diagonal(0, 1, 2).sum(2)


def _nested_elasticity(model: Any, x: Tensor) -> Tensor:
    slopes = [slope_of(u, x) for u in model(x).unbind(1)]
    rows = [torch.stack([slope_of(each, x) for each in slope.unbind(1)], 1) for slope in slopes]
    return _equilibrium(torch.stack(rows, 1))


def _flow(d: int) -> Problem:
    def ours(model: Any, x: Tensor) -> Tensor:
        velocity, divergence = torchnnx.divergence(model, x)
        return divergence + velocity.sum(1)

    def nested(model: Any, x: Tensor) -> Tensor:
        velocity = model(x)
        return _trace(velocity, x) + velocity.sum(1)

    return Problem(lambda: mlp(d, 64, 64, 64, d), (512, d), ours, nested)


def _poisson(points: int, *widths: int) -> Problem:
    model = functools.partial(mlp, *widths)
    return Problem(model, (points, widths[0]), _laplacian, nested_laplacian, _laplacian_by_hand)


_BURGERS = _evolution((2, *[20] * 8, 1), 10_000, {2: -0.01})
_FOUR_OF_50 = (2, 50, 50, 50, 50, 1)
# Each with its target.
PROBLEMS: dict[str, tuple[Problem, float | None]] = {
    "Laplacian, 2-10-10-1": (_poisson(4096, 2, 10, 10, 1), None),
    "Laplacian, 2-64³-1": (_poisson(4096, 2, 64, 64, 64, 1), 3.8),
    "Laplacian, 10-128³-1": (_poisson(1024, 10, 128, 128, 128, 1), 5.5),
    "Burgers": (_BURGERS, 2.5),
    "Burgers, forward(x, t)": (_BURGERS._replace(ours=_burgers_of_two, by_hand=None), 2.2),
    "KdV": (_evolution(_FOUR_OF_50, 4096, {3: 0.0025}), 3.5),
    "Kuramoto-Sivashinsky": (_evolution(_FOUR_OF_50, 4096, {2: 1.0, 4: 1.0}), 6),
    "biharmonic": (
        Problem(
            lambda: mlp(2, 64, 64, 64, 1),
            (4096, 2),
            lambda model, x: torchnnx.bilaplacian(model, x)[:, 0],
            lambda model, x: _trace(slope_of(nested_laplacian(model, x), x), x),
            _bilaplacian_by_hand,
        ),
        8,
    ),
    "Navier-Stokes": (
        Problem(lambda: mlp(3, *[20] * 8, 2), (5000, 3), _navier_stokes, _nested_navier_stokes),
        3,
    ),
    "elasticity": (
        Problem(
            lambda: mlp(2, 64, 64, 64, 2),
            (4096, 2),
            lambda model, x: _equilibrium(torchnnx.batched_hessian(model, x)),
            _nested_elasticity,
        ),
        3,
    ),
    "gated MLP": (Problem(lambda: Gated(128, 3), (2048, 2), _laplacian, nested_laplacian), 2.5),
    "divergence, d = 2": (_flow(2), 1.8),
    "divergence, d = 8": (_flow(8), 3.5),
}


def _training_step(problem: Problem, compile_peer: bool, device: torch.device) -> Trial:
    model, x = problem.model().to(device), random(filling(problem.points, device), device)
    parameters = [*model.parameters()]

    def step(residual: Residual, f: Any = model, points: Tensor = x) -> Run:
        def loss() -> Tensor:
            return (residual(f, points) - 1).square().mean()

        return lambda: grad(loss(), parameters, materialize_grads=True)

    nested = step(problem.nested, points=x.detach().requires_grad_())
    trial = Trial(step(problem.ours), [nested], tolerance=1e-3, shows_memory=True)
    if isinstance(model, nn.Sequential) and problem.ours is not _burgers_of_two:
        trial.peers["free-form"] = step(problem.ours, lambda x: model(x))
    if compile_peer and problem.by_hand is not None:
        torch.compiler.reset()
        trial.peers["compiled by hand"] = step(torch.compile(problem.by_hand, dynamic=False))
    return trial


def rows(compile_peer: bool = False) -> list[Row]:
    steps = [
        Row(f"PDE: {name}", target, {"step": functools.partial(_training_step, p, compile_peer)})
        for name, (p, target) in PROBLEMS.items()
    ]
    return steps + pde_workloads.rows()
