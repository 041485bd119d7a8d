"""Tiles and blocks follow the thread count and the batch, but the bits do not.

This holds for the CPU's GEMM but not for cuBLAS.
"""

import itertools
import math
import random

import pytest
import torch
from support.convolution_reference import LARGER_LAYERS, Layer
from support.helpers import LAYOUTS, assert_same_bits, threads

LAYERS = [
    Layer((7, 7), (3, 3), 3, 1, batch=10),
    Layer((16, 16), (3, 3), 4, 4, batch=8),
    Layer((7, 7), (3, 3), 5, 4, batch=3),
    Layer((30, 30), (3, 3), 48, 80, padding=1, batch=3),
    Layer((1, 1), (1, 1), 700, 40, batch=70),
    *[layer._replace(batch=5) for layer in LARGER_LAYERS],
    # Several groups to a task, and too few tasks for the threads.
    Layer((3, 36), (1, 4), 8, 9, 4, (1, 3), (4, 1), (2, 1), batch=9),
    Layer((308,), (1,), 14, 1, 8, stride=2, padding=2, batch=9),
    Layer((6, 6), (3, 3), 4, 60, 2, padding=1, batch=8),
    # Chains of one channel, and of two, of which several are staged at once.
    Layer((45, 130), (20, 15), 19, 2, stride=(20, 15), padding=(10, 7), batch=2),
    Layer((14, 40), (11, 11), 11, 1, 2, padding=5, batch=2),
]

CHANNELS = {
    "depthwise": lambda draw: (1, draw.choice([1, 1, 2]), draw.choice([3, 19, 32, 70, 144, 300])),
    "grouped": lambda draw: (draw.randint(1, 20), draw.randint(1, 20), draw.randint(2, 9)),
    "first layer": lambda draw: (draw.randint(1, 5), draw.randint(1, 70), 1),
    "wide": lambda draw: (draw.choice([16, 35, 64, 130]), draw.choice([16, 47, 64, 260]), 1),
}


def draw_layer(draw, kind):
    while True:
        rank = draw.choice([1, 2, 2, 2, 3])
        axes = [
            (
                draw.choice([1, 2, 3, 3, 3, 4, 5, 7]),
                draw.choice([1, 1, 2, 3]),
                draw.choice([1, 1, 2]),
            )
            for _ in range(rank)
        ]
        kernel, stride, dilation = zip(
            *(axes if draw.random() < 0.5 else axes[:1] * rank), strict=True
        )
        padding = tuple(draw.choice([0, k // 2, 3]) for k in kernel)
        longest = {1: 400, 2: draw.choice([10, 60]), 3: 12}[rank]
        size = tuple(max(draw.randint(1, longest), 2 * k) for k in kernel)
        channels, batch = CHANNELS[kind](draw), draw.choice([2, 3, 9])
        layer = Layer(size, kernel, *channels, stride, padding, dilation, batch)
        if 2e5 < math.prod(layer.shapes[3]) * math.prod(layer.shapes[1][1:]) < 5e7:
            return layer


def draw_case(kind, seed):
    draw = random.Random(f"{kind} {seed}")
    algorithm = draw.choice(["auto", "auto", "direct", "im2col"])
    return draw_layer(draw, kind), draw.choice(LAYOUTS[:2]), algorithm


CASES = [
    *itertools.product(LAYERS, LAYOUTS[:2], ["auto", "direct", "im2col"]),
    *[draw_case(kind, seed) for kind in CHANNELS for seed in range(25)],
]


@pytest.mark.parametrize(("layer", "layout", "algorithm"), CASES, ids=str)
def test_any_thread_count_and_any_batch(isa, layer, layout, algorithm):
    x, weight, bias, y = tensors = layer.tensors(dtype=torch.float32, layout=layout)
    with threads(1):
        whole = layer.ours(*tensors, algorithm)
    for count in (2, 3, 7):
        with threads(count):
            for actual, expected in zip(layer.ours(*tensors, algorithm), whole, strict=True):
                assert_same_bits(actual, expected)
    for count, part in [(3, slice(-1, None)), (1, slice(1, None))]:
        with threads(count):
            output, data_gradient, _ = layer.ours(x[part], weight, bias, y[part], algorithm)
        assert_same_bits(output, whole[0][part])
        assert_same_bits(data_gradient, whole[1][part])
    layer.assert_matches_naive(tensors, algorithm)
