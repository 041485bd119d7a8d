"""Networks of coordinates, each with a step that trains on their derivatives by those."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call, grad, hessian, vmap

import torchnnx
from torchnnx.bench.pde_models import mlp
from torchnnx.bench.step import Step, gradients, slope_of

VISCOSITY = 0.01


class FreeForm(nn.Module):
    def __init__(self, *widths: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(*sides) for sides in itertools.pairwise(widths))

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        *hidden, last = self.layers
        h = torch.cat([x, t], 1)
        for layer in hidden:
            h = torch.tanh(layer(h))
        return last(h)


class Constrained(FreeForm):
    """It meets Burgers' initial and boundary conditions, whatever its weights."""

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        return t * (1 - x**2) * super().forward(x, t) - torch.sin(math.pi * x)


class PirateNet(nn.Module):
    """Fourier features, and residual blocks that two encodings gate (Wang et al., 2024)."""

    frequencies: Tensor

    def __init__(self, width: int, depth: int = 3) -> None:
        super().__init__()
        self.register_buffer("frequencies", torch.randn(3, width // 2))
        self.u, self.v, self.head = [nn.Linear(width, outputs) for outputs in (width, width, 1)]
        self.blocks: Any = nn.ModuleList(
            nn.ModuleList(nn.Linear(width, width) for _ in range(3)) for _ in range(depth)
        )
        self.shares = nn.Parameter(torch.full((depth,), 0.5))  # training starts them at 0

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        periodic = torch.cat([torch.cos(math.pi * x), torch.sin(math.pi * x), t], 1)
        phases = periodic @ self.frequencies
        h = torch.cat([phases.cos(), phases.sin()], 1)
        u, v = torch.tanh(self.u(h)), torch.tanh(self.v(h))
        for (*gated, last), share in zip(self.blocks, self.shares, strict=True):
            z = h
            for layer in gated:
                gate = torch.tanh(layer(z))
                z = gate * u + (1 - gate) * v
            h = share * torch.tanh(last(z)) + (1 - share) * h
        return self.head(h)


class Kan(nn.Module):
    """Each edge has a cubic B-spline and a multiple of SiLU (Liu et al., 2024)."""

    knots: Tensor

    def __init__(self, *widths: int, intervals: int = 5) -> None:
        super().__init__()
        self.register_buffer("knots", torch.arange(-3, intervals + 4) * (2 / intervals) - 1)
        pairs = list(itertools.pairwise(widths))
        self.bases = nn.ModuleList(nn.Linear(a, b, bias=False) for a, b in pairs)
        self.splines = nn.ModuleList(nn.Linear(a * (intervals + 3), b, False) for a, b in pairs)

    def _splines_at(self, x: Tensor) -> Tensor:
        x, knots = x.unsqueeze(-1), self.knots
        values = ((x >= knots[:-1]) & (x < knots[1:])).to(x.dtype)
        for k in (1, 2, 3):
            rising = (x - knots[: -k - 1]) / (knots[k:-1] - knots[: -k - 1])
            falling = (knots[k + 1 :] - x) / (knots[k + 1 :] - knots[1:-k])
            values = rising * values[..., :-1] + falling * values[..., 1:]
        return values.flatten(1)

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        h = torch.cat([x, t], 1)
        for base, spline in zip(self.bases, self.splines, strict=True):
            h = base(F.silu(h)) + spline(self._splines_at(h))
        return h


class HashGrid(nn.Module):
    """A distance field on grids of hashed features (Müller et al., 2022), in plain torch."""

    corners: Tensor

    def __init__(self, levels: int, entries: int, width: int) -> None:
        super().__init__()
        self.register_buffer("corners", torch.tensor([*itertools.product((0, 1), repeat=3)]))
        self.tables = nn.ParameterList(0.1 * torch.randn(entries, 2) for _ in range(levels))
        hidden = nn.Linear(2 * levels + 3, width), nn.Softplus(100), nn.Linear(width, width)
        self.network = nn.Sequential(*hidden, nn.Softplus(100), nn.Linear(width, 1))

    def forward(self, x: Tensor) -> Tensor:
        features = [x]
        for level, table in enumerate(self.tables):
            scaled = x * (16 << level // 2) * (1 + level % 2 / 2)
            cell = scaled.floor()
            i, j, k = (cell.long()[:, None] + self.corners).unbind(-1)
            index = (i ^ j * 2654435761 ^ k * 805459861) % table.shape[0]
            within = (scaled - cell)[:, None]
            a, b, c = torch.where(self.corners == 1, within, 1 - within).unbind(-1)
            features.append((table[index] * (a * b * c)[..., None]).sum(1))
        return self.network(torch.cat(features, 1))


def _nested(model: nn.Module, x: Tensor, t: Tensor, diffusion: float) -> Sequence[Tensor]:
    x, t = x.detach().requires_grad_(), t.detach().requires_grad_()
    u = model(x, t)
    u_x, u_t = torch.autograd.grad(u.sum(), (x, t), create_graph=True)
    return u, u_x, u_t - diffusion * slope_of(u_x, x)


def _by_partials(model: nn.Module, x: Tensor, t: Tensor, diffusion: float) -> Sequence[Tensor]:
    return torchnnx.partials(model, (x, t), "", "x", {"t": 1, "xx": -diffusion}, names="xt")


def _burgers(derivatives: Callable[..., Any], model: nn.Module, x: Tensor, t: Tensor) -> Any:
    u, u_x, linear = derivatives(model, x, t, VISCOSITY)
    return gradients((linear + u * u_x).square().mean(), model)


def _allen_cahn(derivatives: Callable[..., Any], model: nn.Module, x: Tensor, t: Tensor) -> Any:
    u, _, linear = derivatives(model, x, t, 1e-4)
    return gradients((linear + 5 * u**3 - 5 * u).square().mean(), model)


def _evolution(equation: Any, model: nn.Module, points: int, nested: bool = False) -> Step:
    batch = 2 * torch.rand(points, 1) - 1, torch.rand(points, 1)
    stock, ours = [functools.partial(equation, each) for each in (_nested, _by_partials)]
    return Step(model, stock if nested else ours, [batch], stock)


burgers, allen_cahn = [functools.partial(_evolution, each) for each in (_burgers, _allen_cahn)]


def eikonal(model: nn.Module, points: int) -> Step:
    def step(model: nn.Module, x: Tensor, distances: Tensor) -> Sequence[Tensor]:
        x = x.detach().requires_grad_()
        found = model(x)
        penalty = (slope_of(found, x).norm(dim=1) - 1).square().mean()
        return gradients(F.mse_loss(found, distances) + 0.1 * penalty, model)

    # On a lattice, so that float32 and float64 find the same cells.
    x = torch.randint(2**12, (points, 3)) / 2**12
    return Step(model, step, [(x, (x - 0.5).norm(dim=1, keepdim=True) - 0.3)])


def point_jacobians(widths: Sequence[int], points: int) -> Step:
    """Of each point's Poisson residual by the parameters, as natural gradients need."""

    def step(laplacian: Callable[..., Tensor], model: nn.Module, x: Tensor) -> Sequence[Tensor]:
        def residual(parameters: dict[str, Tensor], point: Tensor) -> Tensor:
            u = functools.partial(functional_call, model, parameters)
            return laplacian(u, point) + torch.sin(math.pi * point).prod()

        parameters = {name: each.detach() for name, each in model.named_parameters()}
        return list(vmap(grad(residual), (None, 0))(parameters, x).values())

    ours = functools.partial(step, lambda u, x: torchnnx.laplacian(u, x[None]).laplacian.sum())
    stock = functools.partial(step, lambda u, x: hessian(u)(x)[0].trace())
    return Step(mlp(*widths), ours, [(torch.rand(points, widths[0]),)], stock)
