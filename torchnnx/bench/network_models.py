"""The benchmark's networks that no library offers, written as their users write them."""

import itertools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def conv4(channels: int, width: int, side: int, classes: int) -> nn.Module:
    """The usual network of few-shot learning."""
    layers: list[nn.Module] = []
    for inputs in (channels, width, width, width):
        norm = nn.BatchNorm2d(width, track_running_stats=False)
        layers += [nn.Conv2d(inputs, width, 3, padding=1), norm, nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(width * (side // 16) ** 2, classes))


class _CriticBlock(nn.Module):
    def __init__(self, width: int, side: int, halves: bool) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm([width, side, side]) for _ in range(2))
        self.convs = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for _ in range(2))
        self.skip = nn.Conv2d(width, width, 1) if halves else None

    def forward(self, x: Tensor) -> Tensor:
        h = x
        for norm, conv in zip(self.norms, self.convs, strict=True):
            h = conv(F.relu(norm(h)))
        return x + h if self.skip is None else self.skip(F.avg_pool2d(x, 2)) + F.avg_pool2d(h, 2)


def residual_critic(width: int, side: int) -> nn.Module:
    blocks = [_CriticBlock(width, side >> min(i, 2), i < 2) for i in range(4)]
    head = [nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 1)]
    return nn.Sequential(nn.Conv2d(3, width, 3, padding=1), *blocks, *head)


def _blurred(x: Tensor, low: int, high: int, gain: float = 1.0) -> Tensor:
    taps = x.new_tensor([1.0, 3.0, 3.0, 1.0]) / 8
    kernel = (gain * taps[:, None] * taps).repeat(x.shape[1], 1, 1, 1)
    return F.conv2d(F.pad(x, (low, high, low, high)), kernel, groups=x.shape[1])


def _activated(x: Tensor) -> Tensor:
    return F.leaky_relu(x, 0.2) * math.sqrt(2)


class _Equalized(nn.Module):
    """A dense layer or a convolution whose weight is scaled at each call."""

    def __init__(self, inputs: int, outputs: int, *kernel: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs, *kernel))
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.gain = 1 / math.sqrt(inputs * math.prod(kernel))

    def forward(self, x: Tensor, halves: bool = False) -> Tensor:
        weight, reach = self.weight * self.gain, self.weight.shape[-1] // 2
        if weight.ndim == 2:
            return torch.addmm(self.bias[None], x, weight.t())
        if halves:
            return F.conv2d(_blurred(x, reach + 1, reach + 1), weight, self.bias, stride=2)
        return F.conv2d(x, weight, self.bias, padding=reach)


class StyleCritic(nn.Module):
    """StyleGAN2's residual discriminator. Each width after the first halves the image, to 4 x 4."""

    def __init__(self, *widths: int) -> None:
        super().__init__()
        self.first, last = _Equalized(3, widths[0], 1, 1), widths[-1]
        self.blocks: Any = nn.ModuleList(
            nn.ModuleList([_Equalized(a, a, 3, 3), _Equalized(a, b, 3, 3), _Equalized(a, b, 1, 1)])
            for a, b in itertools.pairwise(widths)
        )
        self.last = _Equalized(last + 1, last, 3, 3)
        self.hidden, self.score = _Equalized(16 * last, last), _Equalized(last, 1)

    def forward(self, x: Tensor) -> Tensor:
        x = _activated(self.first(x))
        for keep, halve, skip in self.blocks:
            h = _activated(halve(_activated(keep(x)), halves=True))
            x = (h + skip(x, halves=True)) / math.sqrt(2)
        spread = (x.var(0, correction=0) + 1e-8).sqrt().mean()
        x = _activated(self.last(torch.cat([x, spread.expand_as(x[:, :1])], 1)))
        return self.score(_activated(self.hidden(x.flatten(1))))


class _Modulated(_Equalized):
    """Each sample has a filter of its own, so the batch becomes the groups."""

    def __init__(self, styles: int, inputs: int, outputs: int, side: int, doubles: bool) -> None:
        super().__init__(inputs, outputs, side, side)
        self.style, self.doubles = _Equalized(styles, inputs), doubles

    def forward(self, x: Tensor, latent: Tensor) -> Tensor:  # type: ignore[override]
        batch, side = x.shape[0], self.weight.shape[-1]
        weight = self.gain * self.weight * (self.style(latent) + 1)[:, None, :, None, None]
        if side > 1:
            weight = weight * (weight.square().sum((2, 3, 4), keepdim=True) + 1e-8).rsqrt()
        x = x.reshape(1, -1, *x.shape[2:])
        if self.doubles:
            x = F.conv_transpose2d(x, weight.transpose(1, 2).flatten(0, 1), stride=2, groups=batch)
            x = _blurred(x, 1, 1, gain=4)
        else:
            x = F.conv2d(x, weight.flatten(0, 1), padding=side // 2, groups=batch)
        return x.view(batch, -1, *x.shape[2:]) + self.bias[:, None, None]


class StyleGenerator(nn.Module):
    """StyleGAN2's synthesis network, less its noise. Each further width doubles the image."""

    def __init__(self, styles: int, *widths: int) -> None:
        super().__init__()
        self.start = nn.Parameter(torch.randn(1, widths[0], 4, 4))
        self.blocks: Any = nn.ModuleList(
            nn.ModuleList(
                _Modulated(styles, *layer)
                for layer in ((a, b, 3, True), (b, b, 3, False), (b, 3, 1, False))
            )
            for a, b in itertools.pairwise(widths)
        )

    def forward(self, latent: Tensor) -> Tensor:
        x, image = self.start.repeat(len(latent), 1, 1, 1), latent.new_zeros(1, 3, 4, 4)
        for double, keep, paint in self.blocks:
            x = _activated(keep(_activated(double(x, latent)), latent))
            image = F.interpolate(image, scale_factor=2, mode="bilinear") + paint(x, latent)
        return image
