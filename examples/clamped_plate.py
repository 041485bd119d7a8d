"""Bends a square plate that is clamped on all sides, with a physics-informed network.

The deflection obeys bilaplacian(w) = load, a fourth-order equation, and both w and its slope vanish
on the boundary. The load is that of a known solution, so the script can report the true error.
"""

import argparse
import math

import matplotlib.pyplot as plt
import torch
from torch import nn
from tqdm import trange

import torchnnx


def solution(points):
    x, y = (math.pi * points).unbind(1)
    return x.sin() ** 2 * (y.sin() ** 2 + 0.5 * (2 * y).sin() ** 2)


def load(points):
    """With sin²(k t) = (1 - cos 2kt) / 2, each term of the solution is a product of cosines."""
    x, y = (2 * math.pi * points).unbind(1)

    def term(k):
        across, along = x.cos(), (k * y).cos()
        return 4 * math.pi**4 * ((1 + k * k) ** 2 * across * along - across - k**4 * along)

    return term(1) + 0.5 * term(2)


class Plate(nn.Module):
    """An ordinary stock model, times a factor that clamps it on the boundary."""

    def __init__(self, width=48):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(2, width),
            nn.Tanh(),
            nn.Linear(width, width),
            nn.Tanh(),
            nn.Linear(width, width),
            nn.Tanh(),
            nn.Linear(width, 1),
        )

    def forward(self, points):
        envelope = (4 * points * (1 - points)).prod(1) ** 2
        return envelope * self.layers(4 * points - 2).squeeze(1)


def train(plate, steps, batch=1024):
    optimizer = torch.optim.Adam(plate.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps)
    progress = trange(steps, desc="training")
    for _ in progress:
        points = torch.rand(batch, 2)
        residual = torchnnx.bilaplacian(plate, points) - load(points)
        loss = (residual / 1e4).square().mean()  # the load reaches 10⁴ and more
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        progress.set_postfix(loss=f"{loss.item():.2e}", refresh=False)


def draw(w, error, relative_error, path):
    figure = plt.figure(figsize=(10, 4), layout="constrained")
    surface, errors = figure.add_subplot(1, 2, 1, projection="3d"), figure.add_subplot(1, 2, 2)
    ticks = torch.linspace(0, 1, len(w))
    surface.plot_surface(*torch.meshgrid(ticks, ticks, indexing="xy"), w.numpy(), cmap="viridis")
    surface.set(title="Network's deflection", xlabel="x", ylabel="y")
    limit = error.abs().max().item()
    options = {"vmin": -limit, "vmax": limit, "origin": "lower", "extent": (0, 1, 0, 1)}
    figure.colorbar(errors.imshow(error, "RdBu_r", **options))
    errors.set(title=f"Error (relative L2: {relative_error:.3%})", xlabel="x", ylabel="y")
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=6000)
    parser.add_argument("--output", default="clamped_plate.png")
    options = parser.parse_args()

    torch.manual_seed(0)
    plate = Plate()
    train(plate, options.steps)

    ticks = torch.linspace(0, 1, 129)
    grid = torch.cartesian_prod(ticks, ticks).flip(1)  # x runs along each row of the picture
    with torch.no_grad():
        w, exact = plate(grid).view(129, 129), solution(grid).view(129, 129)
    relative_error = ((w - exact).norm() / exact.norm()).item()
    draw(w, w - exact, relative_error, options.output)
    print(f"relative L2 error {relative_error:.3%}; saved {options.output}")


if __name__ == "__main__":
    main()
