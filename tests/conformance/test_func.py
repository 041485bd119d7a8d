"""torch.func's transforms."""

import itertools

import pytest
import torch
from support.helpers import RecordedOps
from support.op_cases import (
    assert_agrees,
    every_case,
    leaves,
    pattern,
    patterns,
    restricted,
    scalar,
)
from torch import func

pytestmark = every_case


def gradient(f, inputs):
    return func.grad(scalar(f), argnums=tuple(range(len(inputs))))


def test_grad(case):
    assert_agrees(case, lambda f, inputs: gradient(f, inputs)(*inputs))


def test_vjp(case):
    def front_end(f, inputs):
        result, pullback = func.vjp(f, *inputs)
        with torch.no_grad():
            unrecorded = pullback(pattern(result, 1))
        return result, pullback(pattern(result)), unrecorded

    assert_agrees(case, front_end)


def test_jvp(case):
    assert_agrees(case, lambda f, inputs: func.jvp(f, inputs, patterns(inputs)))


def test_hessian(case):
    def front_end(f, inputs):
        on_plane, origin = restricted(scalar(f), inputs)
        return func.hessian(on_plane)(origin)

    assert_agrees(case, front_end)


@pytest.mark.filterwarnings("ignore:Attempted to insert a get_attr Node")
def test_linearize(case):
    inputs = case.inputs()
    result, linear = func.linearize(case.ours, *inputs)
    expected = func.jvp(case.stock, inputs, patterns(inputs))
    torch.testing.assert_close((result, linear(*patterns(inputs))), expected)


def test_functionalize(case):
    inputs = case.inputs()
    torch.testing.assert_close(func.functionalize(case.ours)(*inputs), case.stock(*inputs))
    torch.testing.assert_close(
        func.functionalize(gradient(case.ours, inputs))(*inputs),
        gradient(case.stock, inputs)(*inputs),
    )


def test_all_eight_nestings_of_order_three(case):
    def third_derivative(f, transforms):
        f, origin = restricted(scalar(f), case.inputs())
        for transform in transforms:
            f = transform(f)
        return f(origin)

    expected = third_derivative(case.stock, [func.jacrev] * 3)
    for transforms in itertools.product([func.jacfwd, func.jacrev], repeat=3):
        torch.testing.assert_close(third_derivative(case.ours, transforms), expected)


def test_no_grad_inside_a_nested_grad(case):
    def front_end(f, inputs):
        on_plane, origin = restricted(scalar(f), inputs)

        def partly_frozen(t):
            with torch.no_grad():
                frozen = on_plane(t)
            return frozen * on_plane(t)

        with torch.no_grad():
            under_no_grad = func.jacrev(func.grad(on_plane))(origin)
        return func.jacrev(func.grad(partly_frozen))(origin), under_no_grad

    assert_agrees(case, front_end)


def test_backward_through_a_transform(case):
    def front_end(f, inputs):
        inputs = leaves(inputs)
        penalty = sum(part.square().sum() for part in gradient(f, inputs)(*inputs))
        tangent = func.jvp(scalar(f), inputs, patterns(inputs))[1]
        return torch.autograd.grad(penalty + tangent, inputs)

    assert_agrees(case, front_end)


def mappings(case, axis, size):
    """For each non-empty subset of the arguments: in_dims, the mapped inputs, and each sample."""
    drawn = [case.inputs(seed=seed) for seed in range(size)]
    for mapped in itertools.product([True, False], repeat=len(case.shapes)):
        if any(mapped):
            samples = [[(x if m else drawn[0])[i] for i, m in enumerate(mapped)] for x in drawn]
            dims = [
                min(axis, len(s)) if m else None for m, s in zip(mapped, case.shapes, strict=True)
            ]
            stacked = [
                column[0] if dim is None else torch.stack(column, dim)
                for dim, column in zip(dims, zip(*samples, strict=True), strict=True)
            ]
            yield tuple(dims), stacked, samples


@pytest.mark.parametrize("axis", [0, 1, 9], ids=["first", "second", "last"])
def test_vmap_over_any_arguments(case, axis):
    for dims, stacked, samples in mappings(case, axis, 3):
        expected = torch.stack([case.stock(*sample) for sample in samples])
        torch.testing.assert_close(func.vmap(case.ours, dims)(*stacked), expected)


def test_per_sample_gradients_and_ensembles(case):
    for dims, stacked, samples in mappings(case, 0, 3):
        each = [gradient(case.stock, sample)(*sample) for sample in samples]
        expected = tuple(map(torch.stack, zip(*each, strict=True)))
        actual = func.vmap(gradient(case.ours, stacked), dims)(*stacked)
        torch.testing.assert_close(actual, expected)


def test_vmap_is_not_a_loop(case):
    def calls(size):
        with RecordedOps() as recorded:
            for dims, stacked, _ in mappings(case, 0, size):
                func.vmap(gradient(case.ours, stacked), dims)(*stacked)
        return [name for name in recorded.names if name.startswith("torchnnx::")]

    assert calls(2) == calls(3) != []


def test_backward_through_nested_vmap(case):
    def stacked(x):
        return torch.stack([x, x + 0.25, x * 2])

    def nested(*inputs):
        inner = func.vmap(case.ours, (0, *[None] * (len(inputs) - 1)))
        return func.vmap(inner)(*map(stacked, (stacked(inputs[0]), *inputs[1:])))

    def looped(*inputs):
        rows = zip(*map(stacked, (stacked(inputs[0]), *inputs[1:])), strict=True)
        return torch.stack([torch.stack([case.stock(x, *rest) for x in xs]) for xs, *rest in rows])

    inputs = case.inputs(requires_grad=True)
    actual, expected = (torch.autograd.grad(scalar(f)(*inputs), inputs) for f in (nested, looped))
    torch.testing.assert_close(actual, expected)
