"""The parts of a `Derivative` that no kernel gives, from the function's formula.

This runs where a kernel would, on a graph of its own that nothing outside sees.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from torchnnx._base import internals

Row = Sequence[Tensor | None]


def _own(tensor: Any) -> Any:
    if tensor is None:
        return None
    return tensor.clone() if tensor.is_inference() else tensor.detach()


def _pulled(outputs: Row, cotangents: Row, inputs: Row, again: bool) -> list[Tensor | None]:
    pairs = zip(outputs, cotangents, strict=True)
    live = [(y, c) for y, c in pairs if y is not None and c is not None and y.requires_grad]
    wanted = [each for each in inputs if each is not None]
    if not live:
        return [None] * len(inputs)
    ys, cs = zip(*live, strict=True)
    found = iter(torch.autograd.grad(ys, wanted, cs, create_graph=again, allow_unused=True))
    return [None if each is None else next(found) for each in inputs]


def parts_by_autograd(
    formula: Callable[..., Tensor],
    point: Row,
    constant: Tensor | None,
    cotangent: Tensor | None,
    directions: Sequence[Row],
    parts: Sequence[bool],
) -> list[Tensor | None]:
    """Each wanted part of `formula(*point, constant)`, or None where it vanishes."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(internals.without_autocast())
        if cotangent is None and not directions:
            with torch.no_grad():
                return [formula(*point, constant), *[None] * len(point)]
        stack.enter_context(torch.inference_mode(False))  # which also undoes "below autograd"
        stack.enter_context(torch.enable_grad())
        if internals.hooks_saved_tensors():
            stack.enter_context(saved_tensors_hooks(Tensor.detach, lambda tensor: tensor))

        leaves = [_own(each) for each in point]
        for leaf, wanted, *moves in zip(leaves, parts[1:], *directions, strict=True):
            if wanted or any(move is not None for move in moves):
                leaf.requires_grad_()
        value = formula(*leaves, _own(constant))
        seed = torch.zeros_like(value) if cotangent is None else _own(cotangent)
        outputs: Row = [value]
        cotangents: Row = [seed.requires_grad_(parts[0])]
        for direction in directions:
            moving = [None if d is None else x for x, d in zip(leaves, direction, strict=True)]
            outputs = _pulled(outputs, cotangents, moving, True)
            cotangents = [_own(each) for each in direction]
        inputs = [x if wanted else None for x, wanted in zip([seed, *leaves], parts, strict=True)]
        return _pulled(outputs, cotangents, inputs, False)


def fill_by_autograd(
    results: Row,
    formula: Callable[..., Tensor],
    point: Row,
    constant: Tensor | None,
    cotangent: Tensor | None,
    directions: Sequence[Row],
) -> None:
    """Writes the part for each result that is present."""
    parts = [each is not None for each in results]
    found = parts_by_autograd(formula, point, constant, cotangent, directions, parts)
    for result, part in zip(results, found, strict=True):
        if result is not None:
            result.zero_() if part is None else result.copy_(part)
