"""Seeded draws of tensor shapes and windows, from the everyday to the extreme."""

import math
from collections.abc import Callable
from random import Random
from typing import NamedTuple

Sizes = tuple[int, ...]

# These keep stock's time for one case between about a millisecond and a tenth of a second.
FEWEST_ELEMENTS, MOST_ELEMENTS = 2**17, 2**23
MOST_TAPS_READ = 2**24
FEWEST_PRODUCTS, MOST_PRODUCTS = 2**22, 2**30

BATCHES = (1, 1, 1, 2, 3, 6, 8, 16, 50, 256)
CHANNELS = (1, 1, 2, 3, 3, 5, 8, 12, 16, 17, 24, 32, 33, 64, 72, 100, 128, 255, 512, 1000)


class Axis(NamedTuple):
    size: int
    kernel: int
    stride: int = 1
    padding: int = 0
    dilation: int = 1

    @property
    def outputs(self) -> int:
        extent = (self.kernel - 1) * self.dilation + 1
        return (self.size + 2 * self.padding - extent) // self.stride + 1


class Geometry(NamedTuple):
    """A window over an input. `filters` is 0 for all but convolutions."""

    batch: int
    channels: int
    axes: tuple[Axis, ...]
    channels_last: bool = False
    filters: int = 0
    groups: int = 1

    def per_axis(self, field: str) -> Sizes:
        return tuple(getattr(axis, field) for axis in self.axes)

    def options(self, *fields: str) -> list[Sizes]:
        return [self.per_axis(field) for field in fields]

    @property
    def input_shape(self) -> Sizes:
        return (self.batch, self.channels, *self.per_axis("size"))

    @property
    def output_shape(self) -> Sizes:
        return (self.batch, self.filters or self.channels, *self.per_axis("outputs"))

    @property
    def weight_shape(self) -> Sizes:
        return (self.filters, self.channels // self.groups, *self.per_axis("kernel"))

    @property
    def taps_read(self) -> int:
        """The number of elements that im2col would give."""
        return self.batch * self.channels * math.prod(a.outputs * a.kernel for a in self.axes)

    def __str__(self) -> str:
        parts = [f"x {spelled(self.input_shape)}"]
        if self.filters:
            parts.append(f"w {spelled(self.weight_shape)}")
        else:
            parts.append(f"window {spelled(self.per_axis('kernel'))}")
        for field, usual in Axis._field_defaults.items():
            if set(self.per_axis(field)) != {usual}:
                parts.append(f"{field} {spelled(self.per_axis(field))}")
        if self.groups > 1:
            parts.append(f"groups {self.groups}")
        return ", ".join([*parts, layout_name(self.channels_last)])


def spelled(sizes: Sizes) -> str:
    return "x".join(map(str, sizes))


def layout_name(channels_last: bool) -> str:
    return "channels-last" if channels_last else "contiguous"


def log_uniform(rng: Random, low: float, high: float) -> int:
    return round(math.exp(rng.uniform(math.log(low), math.log(max(low, high)))))


def draw_shape(rng: Random, rank: int) -> Sizes:
    batch, channels = rng.choice(BATCHES), rng.choice(CHANNELS)
    pixels = max(2, log_uniform(rng, FEWEST_ELEMENTS, MOST_ELEMENTS) / (batch * channels))
    lopsided = rng.random() < 0.25
    shares = [rng.uniform(0.05 if lopsided else 0.9, 1) for _ in range(rank)]
    return (batch, channels, *(round(pixels ** (share / sum(shares))) for share in shares))


def _small(rng: Random, size: int) -> Axis:
    kernel = min(size, rng.choice((1, 2, 2, 3, 3, 3, 4, 5, 7)))
    return Axis(size, kernel, rng.choice((1, 2, kernel)), rng.choice((0, kernel // 2)))


def _large(rng: Random, size: int) -> Axis:
    kernel = log_uniform(rng, min(size, 6), size)
    stride = rng.choice((1, kernel, log_uniform(rng, 1, kernel)))
    return Axis(size, kernel, stride, rng.choice((0, 0, kernel // 2)))


def _whole(rng: Random, size: int) -> Axis:
    return Axis(size, size)


def _nearly_whole(rng: Random, size: int) -> Axis:
    return Axis(size, max(1, size - rng.randint(1, 4)))


def _strided(rng: Random, size: int) -> Axis:
    return _small(rng, size)._replace(stride=log_uniform(rng, 3, min(size, 64)))


def _dilated(rng: Random, size: int) -> Axis:
    axis = _small(rng, size)
    most = max(1, (size - 1) // max(1, axis.kernel - 1))
    return axis._replace(dilation=rng.choice((log_uniform(rng, 1, most), rng.randint(1, most))))


_AXIS_KINDS = (_small, _small, _small, _large, _large, _whole, _nearly_whole, _strided, _dilated)


def _draw_window(rng: Random, rank: int) -> Geometry:
    batch, channels, *sizes = draw_shape(rng, rank)
    if rng.random() < 0.7:  # the same choices on every axis, as far as the sizes allow
        kind, seed = rng.choice(_AXIS_KINDS), rng.random()
        axes = tuple(kind(Random(seed), size) for size in sizes)
    else:
        axes = tuple(rng.choice(_AXIS_KINDS)(rng, size) for size in sizes)
    return Geometry(batch, channels, axes, channels_last=rng.random() < 0.5)


def _fits(*shapes: Sizes) -> bool:
    return all(math.prod(shape) <= MOST_ELEMENTS for shape in shapes)


def draw_pooling(rng: Random, accepts: Callable[[Geometry], bool]) -> Geometry:
    """`accepts` keeps to the windows that a stock function offers."""
    while True:
        drawn = _draw_window(rng, rng.randint(1, 3))
        small = _fits(drawn.input_shape, drawn.output_shape) and drawn.taps_read <= MOST_TAPS_READ
        if small and accepts(drawn):
            return drawn


def draw_convolution(rng: Random) -> Geometry:
    while True:
        drawn = _draw_window(rng, rng.randint(1, 3))
        divisors = [d for d in range(1, drawn.channels + 1) if drawn.channels % d == 0]
        groups = rng.choice((1, 1, 1, 1, drawn.channels, rng.choice(divisors)))
        filters_per_group = rng.choice((1, 1, 2) if groups == drawn.channels > 1 else CHANNELS)
        drawn = drawn._replace(filters=groups * filters_per_group, groups=groups)
        if (
            _fits(drawn.input_shape, drawn.output_shape, drawn.weight_shape)
            and drawn.taps_read <= 4 * MOST_TAPS_READ
            and FEWEST_PRODUCTS <= drawn.taps_read * filters_per_group <= MOST_PRODUCTS
        ):
            return drawn


def draw_dense(rng: Random) -> Sizes:
    """Rows, input features and output features."""
    while True:
        rows, inputs, outputs = (
            rng.choice((1, log_uniform(rng, 2, 4096), log_uniform(rng, 2, MOST_ELEMENTS)))
            for _ in range(3)
        )
        if (
            _fits((rows, inputs), (inputs, outputs), (rows, outputs))
            and FEWEST_PRODUCTS // 2 <= rows * inputs * outputs <= MOST_PRODUCTS
        ):
            return rows, inputs, outputs
