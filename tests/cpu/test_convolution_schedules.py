"""Layers large enough that their tiles and blocks follow the thread count and the batch."""

import math
import random

import pytest
import torch
from convolution_reference import Layer
from helpers import LAYOUTS, assert_same_bits, threads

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


def check(layer, layout, algorithm):
    x, weight, bias, y = tensors = layer.tensors(dtype=torch.float32, layout=layout)
    with threads(1):
        expected = layer.ours(*tensors, algorithm)
    for count in (2, 7):
        with threads(count):
            for actual, wanted in zip(layer.ours(*tensors, algorithm), expected, strict=True):
                assert_same_bits(actual, wanted)
    with threads(3):
        alone = layer.ours(x[-1:], weight, bias, y[-1:], algorithm)
        assert_same_bits(alone[0], expected[0][-1:])
        assert_same_bits(alone[1], expected[1][-1:])
    layer.assert_matches_naive(tensors, algorithm)


@pytest.mark.parametrize("kind", CHANNELS)
@pytest.mark.parametrize("seed", range(25))
def test_drawn_layers(isa, kind, seed):
    draw = random.Random(f"{kind} {seed}")
    algorithm = draw.choice(["auto", "auto", "direct", "im2col"])
    check(draw_layer(draw, kind), draw.choice(LAYOUTS[:2]), algorithm)


@pytest.mark.parametrize("algorithm", ["auto", "direct", "im2col"])
@pytest.mark.parametrize("layout", LAYOUTS[:2])
@pytest.mark.parametrize(
    "layer",
    [
        Layer((3, 36), (1, 4), 8, 9, 4, (1, 3), (4, 1), (2, 1), batch=9),
        Layer((308,), (1,), 14, 1, 8, stride=2, padding=2, batch=9),
        Layer((6, 6), (3, 3), 4, 60, 2, padding=1, batch=8),
    ],
    ids=str,
)
def test_several_groups_to_a_task_and_too_few_tasks_for_the_threads(isa, layer, layout, algorithm):
    check(layer, layout, algorithm)
