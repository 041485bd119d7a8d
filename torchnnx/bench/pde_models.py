"""The networks of the PDE rows, as their fields write them."""

import itertools
import math

import torch
from torch import Tensor, nn


def mlp(*widths: int) -> nn.Sequential:
    layers = [each for pair in itertools.pairwise(widths) for each in (nn.Linear(*pair), nn.Tanh())]
    return nn.Sequential(*layers[:-1])


class Gated(nn.Module):
    """Fourier features, and layers that each blend two encodings of them."""

    frequencies: Tensor

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.register_buffer("frequencies", torch.randn(2, width // 2))
        self.u, self.v, self.head = nn.Linear(width, width), nn.Linear(width, width), mlp(width, 1)
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))

    def forward(self, x: Tensor) -> Tensor:
        phases = 2 * math.pi * x @ self.frequencies
        h = torch.cat([phases.sin(), phases.cos()], -1)
        u, v = torch.tanh(self.u(h)), torch.tanh(self.v(h))
        for layer in self.layers:
            gate = torch.tanh(layer(h))
            h = gate * u + (1 - gate) * v
        y: Tensor = self.head(h)
        return y


class LogWavefunction(nn.Module):
    """Streams of single electrons and of pairs, and a sum of determinants, as in FermiNet."""

    def __init__(self, electrons: int, width: int = 64, pair_width: int = 16, count: int = 4):
        super().__init__()
        self.electrons, self.count = electrons, count
        sizes = [(4, 4), (width, pair_width), (width, pair_width)]
        self.single = nn.ModuleList(nn.Linear(2 * one + two, width) for one, two in sizes)
        self.pair = nn.ModuleList(nn.Linear(two, pair_width) for _, two in sizes[:-1])
        self.orbitals = nn.Linear(width, count * electrons)
        self.decay = nn.Parameter(torch.rand(count * electrons) + 0.5)

    def forward(self, x: Tensor) -> Tensor:
        n = self.electrons
        r = x.view(-1, n, 3)
        eye = torch.eye(n, dtype=x.dtype, device=x.device)[..., None]
        between, radius = r[:, :, None] - r[:, None], r.norm(dim=-1, keepdim=True)
        one = torch.cat([r, radius], -1)
        two = torch.cat([between, (between + eye).norm(dim=-1, keepdim=True) * (1 - eye)], -1)
        for single, pair in itertools.zip_longest(self.single, self.pair):
            pooled = [one, one.mean(1, keepdim=True).expand_as(one), two.mean(2)]
            one = torch.tanh(single(torch.cat(pooled, -1)))
            two = two if pair is None else torch.tanh(pair(two))
        orbitals = self.orbitals(one) * torch.exp(-radius * self.decay)
        signs, logs = torch.linalg.slogdet(orbitals.view(-1, n, self.count, n).transpose(1, 2))
        largest = logs.detach().amax(1, keepdim=True)
        result: Tensor = (signs * (logs - largest).exp()).sum(1).abs().log() + largest[:, 0]
        return result
