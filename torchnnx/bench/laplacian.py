"""`python -m torchnnx.bench.laplacian`: a PINN step's time and memory by input dimension."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn

import torchnnx
from torchnnx.bench.measure import best_times, peak_bytes
from torchnnx.bench.pde_models import mlp
from torchnnx.bench.pdes import nested_laplacian

POINTS, WIDTH = 1024, 64
METHODS: dict[str, Callable[[nn.Module, Tensor], Tensor]] = {
    "nested autograd": lambda model, x: nested_laplacian(model, x.detach().requires_grad_()),
    "Sequential": lambda model, x: torchnnx.laplacian(model, x).laplacian,
    "free-form": lambda model, x: torchnnx.laplacian(lambda x: model(x), x).laplacian,
}


def _step(method: str, model: nn.Module, x: Tensor) -> None:
    loss = METHODS[method](model, x).square().mean()
    torch.autograd.grad(loss, list(model.parameters()), allow_unused=True)


def main() -> None:
    print(
        f"tanh MLP d-{WIDTH}-{WIDTH}-{WIDTH}-1, {POINTS} points, {torch.get_num_threads()} threads"
    )
    for inputs in (2, 10, 50):
        model, x = mlp(inputs, WIDTH, WIDTH, WIDTH, 1), torch.randn(POINTS, inputs)
        runs = [functools.partial(_step, method, model, x) for method in METHODS]
        times = best_times(runs, 1.5, x.device)
        for method, run, seconds in zip(METHODS, runs, times, strict=True):
            speed = f"{seconds * 1e3:8.1f} ms{times[0] / seconds:6.1f}x"
            print(f"d = {inputs:<4}{method:<16}{speed}{peak_bytes(run) / 2**20:8.1f} MiB")


if __name__ == "__main__":
    main()
