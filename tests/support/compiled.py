"""Runs a scenario twice, with a function compiled and under `accelerated()`, and compares."""

import dataclasses
import inspect
import warnings

import torch

import torchnnx
from torchnnx import CompileWarning
from torchnnx._routing.modules import MARK


def captures(compiled):
    """Those that a compiled function or module keeps."""
    if isinstance(compiled, torch.nn.Module):
        return vars(compiled)[MARK].function.variants.captures
    return inspect.getclosurevars(compiled).nonlocals["function"].variants.captures


def eager(f):
    return torchnnx.accelerate(f) if isinstance(f, torch.nn.Module) else torchnnx.accelerated()(f)


def snapshot(value):
    """What can be seen of a value now, whatever later happens to it."""
    if isinstance(value, torch.Tensor):
        flags = type(value), value.requires_grad, value.is_leaf
        return {"values": value.detach().clone(), "flags": repr(flags)}
    if isinstance(value, dict):
        return [repr(type(value)), *[[repr(k), snapshot(v)] for k, v in value.items()]]
    if isinstance(value, list | tuple):
        return [type(value).__name__, *map(snapshot, value)]
    if dataclasses.is_dataclass(value):
        return [type(value).__name__, snapshot(vars(value))]
    return value if isinstance(value, float) else repr(value)


def assert_alike(actual, expected, tolerance=1e-10):
    if isinstance(expected, list):
        assert isinstance(actual, list) and len(actual) == len(expected), (actual, expected)
        for pair in zip(actual, expected, strict=True):
            assert_alike(*pair, tolerance)
    elif isinstance(expected, dict):
        assert isinstance(actual, dict) and actual["flags"] == expected["flags"], (actual, expected)
        got, wanted = actual["values"], expected["values"]
        if wanted.dtype in (torch.float64, torch.complex128):
            torch.testing.assert_close(got, wanted, rtol=tolerance, atol=tolerance, equal_nan=True)
        else:
            torch.testing.assert_close(got, wanted, equal_nan=True)
    elif isinstance(expected, float):
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    else:
        assert actual == expected


def observed(scenario, wrap):
    torch.manual_seed(0)
    return [snapshot(each) for each in scenario(wrap)] + [snapshot(torch.rand(2))]


def compare(scenario, *, count=None, refusal=None):
    """`scenario(wrap)` yields what it sees. `count` is of captures, and `refusal` of the warning.

    Returns the warning's text.
    """
    made = []

    def wrap(f):
        made.append(torchnnx.compile(f, strict=refusal is None))
        return made[-1]

    expected = observed(scenario, eager)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", CompileWarning)
        actual = observed(scenario, wrap)
    assert_alike(actual, expected)
    texts = [str(each.message) for each in caught if each.category is CompileWarning]
    assert len(texts) == (refusal is not None), texts
    assert refusal is None or refusal in texts[0], texts[0]
    if count is not None:
        assert len(captures(made[0])) == count, [each.cause for each in captures(made[0])]
    assert refusal is not None or any(map(captures, made))
    return texts and texts[0]


def replays(count=None):
    """Makes a scenario a test."""

    def decorate(scenario):
        def test():
            compare(scenario, count=count)

        return test

    return decorate


def rand(*shape, **options):
    return torch.randn(shape, dtype=torch.float64, **options)


def grads(module):
    return [each.grad for each in module.parameters()]
