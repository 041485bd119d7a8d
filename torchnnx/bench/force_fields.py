"""Force fields, each with a step that fits energies and forces on batches of changing size."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchnnx.bench.step import Batch, Step, gradients, slope_of

CUTOFF, ELEMENTS = 5.0, 10  # in ångströms, and how many kinds of atom there are


def _summed(messages: Tensor, index: Tensor, count: int) -> Tensor:
    return messages.new_zeros(count, *messages.shape[1:]).index_add(0, index, messages)


def _envelope(distance: Tensor) -> Tensor:
    return 0.5 * (torch.cos(math.pi / CUTOFF * distance) + 1)


def _bessel(distance: Tensor, count: int) -> Tensor:
    orders = torch.arange(1, count + 1, dtype=distance.dtype, device=distance.device)
    return torch.sin(orders * (math.pi / CUTOFF) * distance) / distance


def _two_layers(inputs: int, hidden: int, outputs: int, activation: Any = nn.SiLU) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, hidden), activation(), nn.Linear(hidden, outputs))


class _ShiftedSoftplus(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.softplus(x) - math.log(2)


class SchNet(nn.Module):
    """Continuous-filter convolutions (Schütt et al., 2017). It gives each atom's energy."""

    centers: Tensor

    def __init__(self, width: int, depth: int = 3, gaussians: int = 50) -> None:
        super().__init__()
        self.register_buffer("centers", torch.linspace(0, CUTOFF, gaussians))
        self.sharpness = 0.5 * ((gaussians - 1) / CUTOFF) ** 2
        self.embedding = nn.Embedding(ELEMENTS, width)
        self.blocks: Any = nn.ModuleList(
            nn.ModuleList(
                [
                    _two_layers(gaussians, width, width, _ShiftedSoftplus),
                    nn.Linear(width, width, bias=False),
                    _two_layers(width, width, width, _ShiftedSoftplus),
                ]
            )
            for _ in range(depth)
        )
        self.head = _two_layers(width, width // 2, 1, _ShiftedSoftplus)

    def forward(self, elements: Tensor, offsets: Tensor, source: Tensor, target: Tensor) -> Tensor:
        distance = offsets.norm(dim=1, keepdim=True)
        radial = torch.exp(-self.sharpness * (distance - self.centers) ** 2)
        h, envelope = self.embedding(elements), _envelope(distance)
        for filters, before, after in self.blocks:
            messages = before(h)[source] * (filters(radial) * envelope)
            h = h + after(_summed(messages, target, h.shape[0]))
        return self.head(h)


class _PaiNNBlock(nn.Module):
    def __init__(self, width: int, bessels: int) -> None:
        super().__init__()
        self.message = _two_layers(width, width, 3 * width)
        self.filters = nn.Linear(bessels, 3 * width)
        self.mix = nn.Linear(width, 2 * width, bias=False)
        self.update = _two_layers(2 * width, width, 3 * width)

    def forward(self, s: Tensor, v: Tensor, *edges: Tensor) -> tuple[Tensor, Tensor]:
        source, target, radial, envelope, direction = edges
        messages = self.message(s)[source] * (self.filters(radial) * envelope)
        scalar, kept, along = messages[:, None].chunk(3, -1)
        s = s + _summed(scalar[:, 0], target, s.shape[0])
        v = v + _summed(v[source] * kept + along * direction[..., None], target, s.shape[0])
        left, right = self.mix(v).chunk(2, -1)
        length = (right.square().sum(1) + 1e-8).sqrt()
        by_v, by_product, alone = self.update(torch.cat([s, length], -1)).chunk(3, -1)
        return s + by_product * (left * right).sum(1) + alone, v + by_v[:, None] * left


class PaiNN(nn.Module):
    """Scalar and vector features that pass messages (Schütt, Unke and Gastegger, 2021)."""

    def __init__(self, width: int, depth: int = 3, bessels: int = 20) -> None:
        super().__init__()
        self.embedding, self.bessels = nn.Embedding(ELEMENTS, width), bessels
        self.blocks = nn.ModuleList(_PaiNNBlock(width, bessels) for _ in range(depth))
        self.head = _two_layers(width, width // 2, 1)

    def forward(self, elements: Tensor, offsets: Tensor, source: Tensor, target: Tensor) -> Tensor:
        distance = offsets.norm(dim=1, keepdim=True)
        geometry = _bessel(distance, self.bessels), _envelope(distance), offsets / distance
        s = self.embedding(elements)
        v = s.new_zeros(s.shape[0], 3, s.shape[1])
        for block in self.blocks:
            s, v = block(s, v, source, target, *geometry)
        return self.head(s)


class _MaceLayer(nn.Module):
    """Sums the neighbours' features times spherical harmonics, then multiplies those sums."""

    def __init__(self, inputs: Any, harmonics: Any, outputs: Any, bessels: int) -> None:
        from e3nn import nn as equivariant
        from e3nn import o3

        def product(left: Any, right: Any, wanted: Any, mode: str, **options: Any) -> Any:
            paths = [
                (i, j, kind)
                for i, (_, a) in enumerate(left)
                for j, (_, b) in enumerate(right)
                for kind in a * b
                if kind in wanted
            ]
            paths.sort(key=lambda path: path[2])
            results = o3.Irreps([(width, kind) for *_, kind in paths])
            listed = [(i, j, k, mode, True) for k, (i, j, _) in enumerate(paths)]
            return o3.TensorProduct(left, right, results, listed, **options)

        super().__init__()
        width = inputs[0].mul
        basis = o3.Irreps([(width, kind) for _, kind in harmonics])
        self.before, self.skip = o3.Linear(inputs, inputs), o3.Linear(inputs, outputs)
        self.convolution = product(inputs, harmonics, harmonics, "uvu", shared_weights=False)
        widths = [bessels, 64, 64, self.convolution.weight_numel]
        self.radial = equivariant.FullyConnectedNet(widths, F.silu)
        self.after = o3.Linear(self.convolution.irreps_out.simplify(), basis)
        self.pairs = product(basis, basis, outputs, "uuu")
        self.mix = o3.Linear((basis + self.pairs.irreps_out).simplify(), outputs)

    def forward(self, h: Tensor, *edges: Tensor) -> Tensor:
        source, target, harmonics, radial = edges
        messages = self.convolution(self.before(h)[source], harmonics, self.radial(radial))
        basis = self.after(_summed(messages, target, h.shape[0])) / 10
        return self.mix(torch.cat([basis, self.pairs(basis, basis)], 1)) + self.skip(h)


class Mace(nn.Module):
    """Two layers in the manner of MACE (Batatia et al., 2022), of e3nn's scripted modules."""

    def __init__(self, width: int, degree: int = 2, bessels: int = 8) -> None:
        from e3nn import o3

        super().__init__()
        scalars, hidden = o3.Irreps(f"{width}x0e"), o3.Irreps(f"{width}x0e + {width}x1o")
        harmonics = o3.Irreps.spherical_harmonics(degree)
        self.embedding, self.bessels = nn.Embedding(ELEMENTS, width), bessels
        self.harmonics = o3.SphericalHarmonics(harmonics, True, "component")
        self.layers = nn.ModuleList(
            _MaceLayer(inputs, harmonics, outputs, bessels)
            for inputs, outputs in ((scalars, hidden), (hidden, scalars))
        )
        self.head = _two_layers(width, 16, 1)

    def forward(self, elements: Tensor, offsets: Tensor, source: Tensor, target: Tensor) -> Tensor:
        distance = offsets.norm(dim=1, keepdim=True)
        geometry = self.harmonics(offsets), _bessel(distance, self.bessels) * _envelope(distance)
        h = self.embedding(elements)
        for layer in self.layers:
            h = layer(h, source, target, *geometry)
        return self.head(h)


def _molecules(atoms: int) -> Batch:
    """Of 27 atoms, or fewer for the last: those of a shaken lattice, with about 20 neighbours."""
    index = torch.arange(atoms)
    molecule, sites = index // 27, torch.stack([index % 3, index // 3 % 3, index // 9 % 3], 1)
    positions = 2 * sites + torch.rand(atoms, 3)
    are_near = (torch.cdist(positions, positions) < CUTOFF) & (molecule[:, None] == molecule)
    source, target = are_near.fill_diagonal_(False).nonzero().T.contiguous()
    labels = torch.randn(int(molecule[-1]) + 1), torch.randn(atoms, 3)
    return torch.randint(ELEMENTS, (atoms,)), positions, source, target, molecule, *labels


def _fit(model: nn.Module, elements: Tensor, positions: Tensor, *rest: Tensor) -> Any:
    source, target, molecule, energies, forces = rest
    positions = positions.detach().requires_grad_()
    by_atom = model(elements, positions[source] - positions[target], source, target)
    energy = _summed(by_atom[:, 0], molecule, energies.shape[0])
    loss = 0.01 * F.mse_loss(energy, energies) + F.mse_loss(-slope_of(energy, positions), forces)
    return gradients(loss, model)


def energy_and_forces(model: nn.Module, fewest: int = 150) -> Step:
    """The batches have from `fewest` atoms to twice as many."""
    timed = [_molecules(fewest * halves // 2) for halves in (2, 3, 4)]
    unseen = [_molecules(fewest * parts // 11) for parts in (16, 12, 21, 14, 19, 17)]
    return Step(model, _fit, timed, unseen=unseen)
