"""Trains a MeanFlow model that draws an 8x8 digit in one step.

The network learns the mean velocity between two times of a flow from noise to data. Its target
holds the network's own derivative along the flow, which `torch.func.jvp` gives. The model is all
stock modules, whose fused attention has no jvp. The one added line is `torchnnx.accelerate`.
"""

import argparse

import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_digits
from torch import nn
from tqdm import trange

import torchnnx


class MeanVelocity(nn.Module):
    """A transformer whose tokens are the rows of the image."""

    def __init__(self, width=96, depth=3):
        super().__init__()
        self.rows, self.digits = nn.Linear(8, width), nn.Embedding(10, width)
        self.positions = nn.Parameter(torch.randn(8, width))
        self.times = nn.Sequential(nn.Linear(2, width), nn.SiLU(), nn.Linear(width, width))
        options = {"dropout": 0, "activation": "gelu", "batch_first": True, "norm_first": True}
        layers = [nn.TransformerEncoderLayer(width, 3, 2 * width, **options) for _ in range(depth)]
        self.body = nn.Sequential(*layers, nn.LayerNorm(width), nn.Linear(width, 8))

    def forward(self, z, start, end, digits):
        condition = self.times(4 * torch.stack([end, end - start], 1)) + self.digits(digits)
        return self.body(self.rows(z) + self.positions + condition[:, None])


def mean_flow_loss(model, images, digits):
    start, end = torch.randn(2, len(images)).sigmoid().sort(0).values
    start = torch.where(torch.rand_like(end) < 0.5, end, start)  # these learn the plain velocity
    velocity = torch.randn_like(images) - images
    z = images + end[:, None, None] * velocity
    mean, change = torch.func.jvp(
        lambda z, end: model(z, start, end, digits), (z, end), (velocity, torch.ones_like(end))
    )
    target = velocity - (end - start)[:, None, None] * change
    errors = (mean - target.detach()).square().mean((1, 2))
    return (errors + 1e-3).sqrt().mean()  # the root keeps a few wild targets from taking over


def train(model, images, digits, steps, batch=128):
    optimizer = torch.optim.Adam(model.parameters(), betas=(0.9, 0.99))
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=steps)
    progress = trange(steps, desc="training")
    for _ in progress:
        chosen = torch.randint(len(images), (batch,))
        loss = mean_flow_loss(model, images[chosen], digits[chosen])
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
        progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)


@torch.no_grad()
def draw(model, path, count=6):
    digits = torch.arange(10).repeat(count)
    noise, end = torch.randn(len(digits), 8, 8), torch.ones(len(digits))
    images = noise - model(noise, 0 * end, end, digits)
    figure, panels = plt.subplots(count, 10, figsize=(8, 5.2), layout="constrained")
    for panel, image in zip(panels.flat, images, strict=True):
        panel.imshow(image, "gray_r", vmin=-1, vmax=1)
        panel.set_axis_off()
    figure.suptitle("Digits drawn in one step")
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--output", default="meanflow.png")
    options = parser.parse_args()

    torch.manual_seed(0)
    data = load_digits()
    images = torch.tensor(data.images, dtype=torch.float32) / 8 - 1
    model = torchnnx.accelerate(MeanVelocity())
    train(model, images, torch.tensor(data.target), options.steps)
    draw(model, options.output)
    print(f"saved {options.output}")


if __name__ == "__main__":
    main()
