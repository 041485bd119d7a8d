"""Direct calls of torch.ops.torchnnx.* with junk raise or return, and stay inside their tensors.

A stray access ends the process: at once under ci/sanitize, and otherwise if it is far enough out.
"""

import contextlib
import math
import random

import pytest
import torch
from support.direct_calls import CALLS, WEIGHT, WINDOW, X, Y, arguments, make
from support.helpers import FLOATS

from torchnnx._kernels import backend, composed

REFUSALS = (TypeError, ValueError, LookupError, RuntimeError, OverflowError, MemoryError)
SMALL = [0, 1, 1, 2, 3, 5, 9, 40]
LARGE = [2**31 - 1, 2**31, 2**32 + 1, 2**40, 2**45, 2**47]
JUNK_INTEGERS = [*SMALL, -1, -7, 2**48, 2**62, 2**63 - 1, -(2**63)]
JUNK = {
    int: JUNK_INTEGERS,
    bool: [False, True],
    float: [0.0, -1.0, 1.0, 2.0, 1e30, 1e300, math.inf, -math.inf, math.nan],
    str: ["", "auto", "im2col", "direct", "relu", "leaky_relu", "gelu", "softplus", "glu"],
}
JUNK[str] += ["fixed", "softmax", "constant", "circular", "mean", "cubic", "antialiased linear"]


def spoiled_list(numbers, choices, junk):
    numbers = list(numbers)
    change = choices.randrange(8)
    if change == 0:
        return numbers[: choices.choice([0, 1, 7, -1])]
    if change == 1 or not numbers:
        return numbers + choices.choice([[1], [1, 1, 1, 1, 1, 0, 0], WINDOW])
    numbers[choices.randrange(len(numbers))] = choices.choice(junk)
    return numbers


def spoiled(name, value, choices):
    if isinstance(value, list) and any(type(each) is not int for each in value):
        changed, at = list(value), choices.randrange(len(value))
        changed[at : at + 1] = [spoiled(name, value[at], choices)] * choices.choice([0, 1, 1, 2])
        return changed
    if isinstance(value, list):
        return spoiled_list(value, choices, JUNK_INTEGERS)
    if not isinstance(value, torch.Tensor):
        return choices.choice(JUNK[type(value)]) if value is not None else torch.ones(3)
    if choices.randrange(5) == 0:
        return value.to(choices.choice([*FLOATS, torch.uint8, torch.int32, torch.bool]))
    shape = spoiled_list(value.shape, choices, SMALL)[:6]
    return make(name, shape, value.dtype, choices)


def test_every_op_is_listed():
    registered = torch._C._dispatch_get_all_op_names()
    assert {f"torchnnx::{name}" for name in CALLS} == {n for n in registered if "torchnnx::" in n}


@pytest.mark.parametrize("name", CALLS)
def test_arguments_that_do_not_fit_each_other(name, isa, pytestconfig):
    op, choices = getattr(torch.ops.torchnnx, name), random.Random(name)
    op(**arguments(CALLS[name], choices))
    for _ in range(pytestconfig.getoption("--cases") // 2):
        call = arguments(CALLS[name], choices)
        for key in choices.choices(list(call), k=choices.randint(1, 2)):
            call[key] = spoiled(key, call[key], choices)
        tensors = [v for key, v in call.items() if isinstance(v, torch.Tensor) and key != "running"]
        before = [tensor.clone() for tensor in tensors]
        with contextlib.suppress(*REFUSALS):
            op(**call)
        assert all(map(torch.equal, tensors, before))


def odd_axis(choices):
    """Sizes and steps that no formula relates, but that are within the limits."""
    size, output, kernel = (choices.choice([1, 1, 2, 3, 4, 9, 19]) for _ in range(3))
    kernel = min(kernel, 5)
    steps = [choices.choice(SMALL[1:] * 3 + LARGE[:4]) for _ in range(2)]
    lows = [*SMALL * 2, *LARGE, *steps, steps[0] * (output - 1), steps[1] * (kernel - 1)]
    return size, output, kernel, *steps, choices.choice(lows), choices.choice(SMALL + LARGE)


@pytest.mark.parametrize("name", [name for name in CALLS if "window" in CALLS[name]])
def test_windows_that_fit_the_tensors_but_no_formula(name, isa, pytestconfig):
    """These pass the checks, and the backend made of torch's ops says what they must give."""
    op, choices = getattr(torch.ops.torchnnx, name), random.Random(name)
    for _ in range(pytestconfig.getoption("--cases") // 10):
        axes = [odd_axis(choices) for _ in range(choices.randint(1, 3))]
        size, output, kernel = list(zip(*axes, strict=True))[:3]
        batch, channels = choices.randint(1, 2), choices.choice([2, 4, 18])
        shapes = {
            X: (batch, channels, *size),
            Y: (batch, channels, *output),
            WEIGHT: (channels, channels // 2, *kernel),
            (4,): (channels,),
            (2, 24, 18): (batch, channels * math.prod(kernel), math.prod(output)),
        }
        call = {k: shapes[v] if isinstance(v, tuple) else v for k, v in CALLS[name].items()}
        call["window"] = [number for axis in axes for number in axis]
        if "channels_last" in call:
            call["channels_last"] = len(axes) > 1 and choices.choice(JUNK[bool])
        if "algorithm" in call:
            call["algorithm"] = choices.choice(["auto", "im2col", "direct"])
        call = arguments(call, choices)
        actual = op(**call)
        with composed_backend():
            expected = op(**call)
        torch.testing.assert_close(actual, expected, equal_nan=True, rtol=0.02, atol=0.02)


@contextlib.contextmanager
def composed_backend():
    with pytest.MonkeyPatch.context() as patch:
        like = torch.empty(0)
        patch.setitem(backend.by_device, "cpu" if like.is_cpu else like.device, composed)
        yield
