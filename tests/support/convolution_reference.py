"""Convolution from its definition, in float64, and the layers that the tests run."""

import itertools
import math
from typing import NamedTuple

import torch

import torchnnx
from support.helpers import random


def naive_conv(x, weight, bias, stride, padding, dilation, groups):
    """`padding` holds a (low, high) pair for each axis; the other options one int each."""
    x, weight = x.double(), weight.double()
    for axis, pair in enumerate(padding, 2):
        low, high = (x.new_zeros(*x.shape[:axis], count, *x.shape[axis + 1 :]) for count in pair)
        x = torch.cat([low, x, high], axis)
    geometry = list(zip(x.shape[2:], weight.shape[2:], stride, dilation, strict=True))
    output = [(size - d * (k - 1) - 1) // s + 1 for size, k, s, d in geometry]
    x = x.unflatten(1, (groups, weight.shape[1]))
    weight = weight.unflatten(0, (groups, len(weight) // groups))
    y = 0
    for tap in itertools.product(*map(range, weight.shape[3:])):
        spans = zip(tap, output, stride, dilation, strict=True)
        read = x[(..., *[slice(t * d, t * d + (o - 1) * s + 1, s) for t, o, s, d in spans])]
        y = y + weight[(..., *tap)] @ read.flatten(3)
    y = y.flatten(1, 2).unflatten(2, output)
    return y if bias is None else y + bias.double().reshape(-1, *[1] * len(output))


class Layer(NamedTuple):
    """`inputs` and `outputs` count the channels of one group."""

    size: tuple
    kernel: tuple
    inputs: int = 2
    outputs: int = 3
    groups: int = 1
    stride: object = 1
    padding: object = 0
    dilation: object = 1
    batch: int = 2

    @property
    def options(self):
        """Stride, padding, dilation and groups, spelled out for each axis."""
        stride, padding, dilation = (
            value if isinstance(value, tuple) else (value,) * len(self.size)
            for value in (self.stride, self.padding, self.dilation)
        )
        pairs = tuple(pad if isinstance(pad, tuple) else (pad, pad) for pad in padding)
        return stride, pairs, dilation, self.groups

    @property
    def shapes(self):
        """Of x, weight, bias and a cotangent."""
        stride, padding, dilation, groups = self.options
        spans = zip(self.size, self.kernel, stride, padding, dilation, strict=True)
        output = [(size + sum(p) - d * (k - 1) - 1) // s + 1 for size, k, s, p, d in spans]
        return (
            (self.batch, groups * self.inputs, *self.size),
            (groups * self.outputs, self.inputs, *self.kernel),
            (groups * self.outputs,),
            (self.batch, groups * self.outputs, *output),
        )

    def tensors(self, **options):
        plain = {**options, "layout": "contiguous"}
        return tuple(random(*s, **(options if len(s) > 1 else plain)) for s in self.shapes)

    def ours(self, x, weight, bias, cotangent, algorithm="auto"):
        """The output, the data gradient and the filter gradient."""
        options, algorithm = self.options, {"algorithm": algorithm}
        return (
            torchnnx.conv(x, weight, bias, *options, **algorithm),
            torchnnx.conv_data_grad(cotangent, weight, x.shape, *options, **algorithm),
            torchnnx.conv_filter_grad(x, cotangent, self.kernel, *options, **algorithm),
        )

    def naive(self, x, weight, bias, cotangent):
        inputs = [tensor.detach().double().requires_grad_() for tensor in (x, weight)]
        y = naive_conv(*inputs, bias, *self.options)
        return y.detach(), *torch.autograd.grad(y, inputs, cotangent.double())

    def assert_matches_naive(self, tensors, algorithm="auto"):
        """Allows one rounding of the result, and a few of the sum of the terms' magnitudes."""
        dtype = tensors[0].dtype
        rounding = torch.finfo(dtype)
        summing = torch.finfo(torch.promote_types(dtype, torch.float32)).eps
        magnitudes = self.naive(*[tensor.abs() for tensor in tensors])
        results = zip(self.ours(*tensors, algorithm), self.naive(*tensors), magnitudes, strict=True)
        for actual, expected, magnitude in results:
            assert (actual.dtype, actual.shape) == (dtype, expected.shape)
            largest = magnitude.max() if magnitude.numel() else 0
            allowed = rounding.eps / 2 * (expected.abs() + rounding.tiny) + 4 * summing * largest
            assert ((actual.double() - expected).abs() <= allowed).all()

    def __str__(self):
        return f"{math.prod(self.kernel)}taps-" + "-".join(map(str, self)).replace(" ", "")


SMALL_LAYERS = [
    Layer((7,), (3,)),
    Layer((9,), (3,), groups=2, stride=2, padding=((0, 3),), dilation=2),
    Layer((5, 6), (3, 2), padding=1),
    Layer((6, 5), (3, 3), 1, 1, groups=3, stride=(2, 1), padding=((2, 0), (1, 1))),
    Layer((4, 3), (1, 1), 3, 2),
    Layer((4, 3, 5), (2, 1, 3), 1, 2, groups=2, stride=(1, 2, 3), padding=1, dilation=(2, 1, 1)),
]

# Each reaches a different path: chunks of channels, tiles, ragged panels, phases, slabs.
LARGER_LAYERS = [
    Layer((9, 11), (3, 3), 40, 19, padding=1),
    Layer((12, 10), (3, 3), 32, 32, padding=1, batch=3),
    Layer((13, 37), (7, 7), 3, 16, stride=2, padding=3),
    Layer((10, 9), (4, 4), 8, 24, stride=2, padding=1),
    Layer((5, 7), (1, 1), 300, 136),
    Layer((9, 8), (1, 1), 16, 16, stride=2),
    Layer((4, 4), (4, 4), 20, 1, batch=5),
    Layer((23, 70), (3, 3), 1, 1, groups=19, padding=1),
    Layer((9, 45), (3, 3), 1, 1, groups=48, padding=((1, 0), (2, 5)), dilation=(1, 2)),
    Layer((11, 53), (3, 3), 1, 1, groups=272, stride=2, padding=1),
    Layer((3, 4, 41), (2, 2, 2), 1, 1, groups=16, stride=(1, 3, 3), padding=1),
    Layer((7, 7), (5, 5), 1, 1, groups=144, padding=2),
    Layer((12, 35), (5, 5), 1, 1, groups=32, stride=2, padding=2),
    Layer((6, 19), (3, 3), 4, 4, groups=6, padding=1),
    Layer((8, 16), (3, 3), 1, 2, groups=5),
    Layer((5000,), (5,), 2, 3, stride=3, padding=2),
    Layer((300,), (3,), 4, 8, padding=100, dilation=100),
    Layer((2500,), (2,), 2, 2, stride=1100),
    Layer((40, 70), (2, 3), 1, 2, stride=(35, 33), padding=1),
    Layer((5, 6, 9), (3, 3, 3), 12, 9, stride=(2, 1, 2), padding=1),
    Layer((1, 1), (3, 3), 3, 3, padding=4, dilation=2),
]
# On the CPU, "auto" runs these through Winograd's transforms.
WINOGRAD_LAYERS = [
    Layer((11, 13), (3, 3), 70, 41, padding=((1, 1), (0, 2))),
    Layer((22, 25), (4, 4), 36, 50, stride=2, padding=1),
    Layer((23, 17), (3, 3), 48, 40, padding=(3, 2), dilation=(3, 2)),
    Layer((2, 8, 8), (1, 3, 3), 32, 32, groups=2, padding=1, batch=1),
]
LARGER_LAYERS += WINOGRAD_LAYERS
