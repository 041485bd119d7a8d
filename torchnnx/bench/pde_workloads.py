"""The PDE rows beyond a dense PINN: few of many coordinates, first order, complex and sparse."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import grad
from torch.func import jvp, vmap

import torchnnx
from torchnnx.bench.kernels import filling, random
from torchnnx.bench.measure import Row, Run, Trial
from torchnnx.bench.pde_models import LogWavefunction, Psiformer, SumOverNodes, TriPlanes, mlp
from torchnnx.bench.step import slope_of


def _step(model: nn.Module, residual: Callable[[], Tensor]) -> Run:
    parameters = [*model.parameters()]
    return lambda: grad((residual() - 1).square().mean(), parameters, materialize_grads=True)


def _few_of_many(by_directions: bool, device: torch.device) -> Trial:
    model, x = mlp(1000, 128, 128, 128, 1).to(device), random(filling((128, 1000), device), device)
    dims = torch.randperm(1000)[:16].tolist()
    along = random((16, 1000), device) if by_directions else torch.eye(1000, device=device)[dims]
    options: Any = {"directions": along} if by_directions else {"dims": dims}

    def curvature(v: Tensor) -> Any:
        v = v.expand_as(x)
        return jvp(lambda x: jvp(model, (x,), (v,))[1], (x,), (v,))[1]

    ours = _step(model, lambda: torchnnx.laplacian(model, x, **options).laplacian)
    return Trial(ours, [_step(model, lambda: vmap(curvature)(along).sum(0))], tolerance=1e-3)


_GRADIENTS: dict[str, Callable[[nn.Module, Tensor], Tensor]] = {
    "partials": lambda f, x: torch.cat(torchnnx.partials(f, x, "x", "y", "z", names="xyz"), 1),
    "batched_jacobian": lambda f, x: torchnnx.batched_jacobian(f, x)[:, 0],
}


def _eikonal(build: Callable[[], nn.Module], gradient: Any, device: torch.device) -> Trial:
    model, x = build().to(device), random(filling((4096, 3), device), device).tanh()
    point = x.clone().requires_grad_()
    ours = _step(model, lambda: gradient(model, x).norm(dim=1))
    stock = _step(model, lambda: slope_of(model(point), point).norm(dim=1))
    return Trial(ours, [stock], tolerance=1e-3, shows_memory=True)


def _schroedinger(device: torch.device) -> Trial:
    """i h_t + h_xx / 2 + |h|² h = 0. Stock differentiates the two parts of h."""
    model, x = mlp(2, *[100] * 4, 2).to(device), random(filling((4096, 2), device), device)
    point = x.clone().requires_grad_()

    def field(x: Tensor) -> Tensor:
        return torch.complex(*model(x).unbind(1))

    def ours() -> Tensor:
        h, rest = torchnnx.partials(field, x, "", {"t": 1j, "xx": 0.5}, names="xt")
        return torch.view_as_real(rest + h.abs().square() * h)

    def nested() -> Tensor:
        u, v = model(point).unbind(1)
        (u_x, u_t), (v_x, v_t) = slope_of(u, point).unbind(1), slope_of(v, point).unbind(1)
        u_xx, v_xx, density = slope_of(u_x, point)[:, 0], slope_of(v_x, point)[:, 0], u * u + v * v
        return torch.stack([u_xx / 2 - v_t + density * u, v_xx / 2 + u_t + density * v], 1)

    return Trial(_step(model, ours), [_step(model, nested)], tolerance=1e-3, shows_memory=True)


def _laplacian_alone(
    build: Callable[[], nn.Module],
    points: tuple[int, int],
    dtype: torch.dtype,
    device: torch.device,
) -> Trial:
    """Without a gradient, as variational Monte Carlo takes it."""
    model = build().to(device, dtype).requires_grad_(False)
    x = random(filling(points, device), device, dtype=dtype)

    def parts(y: Tensor) -> list[Tensor]:
        return [y.real, y.imag] if y.is_complex() else [y]

    def trace(y: Tensor, point: Tensor) -> Tensor:
        rows = [grad(each.sum(), point, retain_graph=True)[0] for each in slope_of(y, point).T]
        return torch.stack([row[:, i] for i, row in enumerate(rows)]).sum(0)

    def nested() -> list[Tensor]:
        point = x.detach().requires_grad_()
        return [trace(part, point) for part in parts(model(point))]

    ours = torch.no_grad()(lambda: parts(torchnnx.laplacian(model, x).laplacian))
    tolerance = 1e-6 if dtype is torch.float64 else 1e-2  # near a node of ψ, float32 cancels
    return Trial(ours, [nested], tolerance=tolerance, shows_memory=True)


def rows() -> list[Row]:
    def eikonal(name: str, build: Callable[[], nn.Module]) -> Row:
        cases: Any = {k: functools.partial(_eikonal, build, v) for k, v in _GRADIENTS.items()}
        return Row(f"PDE: eikonal, {name}", 1.15, cases)

    def alone(build: Any, points: tuple[int, int], dtype: torch.dtype = torch.float32) -> Any:
        return functools.partial(_laplacian_alone, build, points, dtype)

    fermi_net = alone(lambda: LogWavefunction(6), (128, 18), torch.float64)
    real, complex_ = [alone(functools.partial(Psiformer, 10, c), (32, 30)) for c in (False, True)]
    nodes = alone(lambda: SumOverNodes(4, *[100] * 4, 1), (20, 128))
    return [
        Row("PDE: 16 of 1000 coordinates", 2.5, {"step": functools.partial(_few_of_many, False)}),
        Row("PDE: 16 directions", 2.5, {"step": functools.partial(_few_of_many, True)}),
        eikonal("3-256⁴-1", lambda: mlp(3, *[256] * 4, 1)),
        # An older stock may not differentiate grid_sample twice, which leaves nothing to compare.
        *[eikonal("tri-planes", TriPlanes)] * (torch.__version__ >= "2.13"),
        Row("PDE: Schrödinger", 2.5, {"step": _schroedinger}),
        Row("PDE: sum over nodes", 50, {"32 nodes": nodes}),
        Row("PDE: Laplacian of log ψ", 3, {"6 electrons": fermi_net}),
        Row("PDE: Psiformer, real orbitals", 5, {"10 electrons": real}),
        Row("PDE: Psiformer, complex orbitals", 3, {"10 electrons": complex_}),
    ]
