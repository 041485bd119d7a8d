"""Nonlinear reductions, put together from the other rules."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from torchnnx.diff.helpers import root
from torchnnx.diff.jet import Jet, require
from torchnnx.diff.rules.arithmetic import add, divide, multiply, pointwise, square, subtract
from torchnnx.diff.rules.table import computes


def _axes(jet: Jet, dim: Any) -> list[int]:
    axes = [jet.other_axis(entry) for entry in (dim if isinstance(dim, Sequence) else [dim])]
    require(bool(axes))
    return axes


def _sum(jet: Jet, axes: list[int]) -> Jet:
    return jet.holding(jet.channels.sum(axes, keepdim=True))


def _reduced(jet: Jet, axes: list[int], keepdim: bool) -> Jet:
    if keepdim:
        return jet
    return jet.holding(jet.channels.squeeze(axes), jet.axis + sum(a > jet.axis for a in axes))


@computes(torch.linalg.vector_norm, torch.linalg.norm)
def _norm(input: Jet, ord: Any = None, dim: Any = None, keepdim: bool = False) -> Jet:
    axes = _axes(input, dim)
    require(ord is None or (ord == 2 and len(axes) == 1))
    return _reduced(pointwise(root, _sum(square(input), axes)), axes, keepdim)


@computes("norm")
def _p_norm(input: Jet, p: Any = "fro", dim: Any = None, keepdim: bool = False) -> Jet:
    return _norm(input, None if p == "fro" else p, dim, keepdim)


@computes("prod")
def _prod(input: Jet, dim: int, keepdim: bool = False) -> Jet:
    axis = input.other_axis(dim)
    factors = [input.holding(factor) for factor in input.channels.split(1, axis)]
    return _reduced(functools.reduce(multiply, factors), [axis], keepdim)


@computes("logsumexp")
def logsumexp(input: Jet, dim: Any, keepdim: bool = False) -> Jet:
    axes = _axes(input, dim)
    largest = input.channels[0].detach().amax(axes, keepdim=True).nan_to_num(0, 0, 0)
    total = _sum(pointwise(torch.exp, subtract(input, largest)), axes)
    return _reduced(add(pointwise(torch.log, total), largest), axes, keepdim)


@computes(functional.normalize)
def _normalize(input: Jet, p: float = 2, dim: int = 1, eps: float = 1e-12) -> Jet:
    return divide(input, pointwise(torch.clamp_min, _norm(input, p, dim, keepdim=True), eps))
