"""The rules of sums and their kin."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from torchnnx._compile.extents import Size, dense_strides, memory_order, product
from torchnnx._compile.graph import Layout, View
from torchnnx._compile.lowering.builder import Builder, Operand, Rule, dense_like, require, wide
from torchnnx._compile.lowering.terms import Scope, Term


def _axes(x: View, dims: Any) -> list[int]:
    """No dims stand for all."""
    dims = (dims,) if type(dims) is int else dims
    require(all(type(dim) is int for dim in dims or ()))
    return [
        axis for axis in range(len(x.sizes)) if not dims or {axis, axis - len(x.sizes)} & {*dims}
    ]


def reduce(builder: Builder, fold: str, x: View, axes: Sequence[int], layout: Layout) -> View:
    """Has the layout's sizes, and a wide dtype. It folds one run of neighbouring axes at a time."""
    dtype = x.dtype if x.dtype.is_floating_point else wide(x.dtype)
    if dtype is not x.dtype or memory_order(x.sizes, x.strides) is None:
        x = builder.copy(x, dense_like(x, dtype))
    order = list(memory_order(x.sizes, x.strides) or ())
    while not set(axes).isdisjoint(order):
        first = next(place for place, axis in enumerate(order) if axis in axes)
        run = list(itertools.takewhile(axes.__contains__, order[first:]))
        parts = order[:first], run, order[first + len(run) :]
        shape = tuple([product([x.sizes[axis] for axis in part]) for part in parts])
        sizes = tuple([1 if axis in run else size for axis, size in enumerate(x.sizes)])
        order = parts[0] + parts[2]
        result = Layout(wide(dtype), layout.device, sizes, dense_strides(sizes, order))
        x = builder.add("reduce", (fold, x, shape), result)
    keeps_axes = len(layout.sizes) == len(x.sizes)
    strides = [stride for axis, stride in enumerate(x.strides) if keeps_axes or axis not in axes]
    return x.strided(layout.sizes, tuple(strides))


def _count(x: View, axes: Sequence[int]) -> Size:
    return product([x.sizes[axis] for axis in axes])


def _sum(builder: Builder, layout: Layout, x: View, *options: Any) -> View:
    require(layout.dtype is not torch.bool)
    dims = options[0] if len(options) > 1 else None
    return reduce(builder, "sum", builder.cast(x, layout.dtype), _axes(x, dims), layout)


def _mean(builder: Builder, layout: Layout, x: View, *options: Any) -> Operand:
    count = _count(x, _axes(x, options[0] if len(options) > 1 else None))
    return (Scope(builder, layout).term(_sum(builder, layout, x, *options)) / count).operand


def _extreme(fold: str, is_whole: bool) -> Rule:
    def rule(builder: Builder, layout: Layout, x: View, *options: Any) -> View:
        require(not (is_whole and options))
        return reduce(builder, fold, x, _axes(x, options[0] if options else None), layout)

    return rule


def _quantifier(fold: str) -> Rule:
    def rule(builder: Builder, layout: Layout, x: View, dims: Any = None, *_: Any) -> Operand:
        require(dims != ())
        found = reduce(builder, fold, builder.cast(x, torch.bool), _axes(x, dims), layout)
        return (Scope(builder, layout, torch.float32).term(found) > 0).operand

    return rule


def _term(builder: Builder, x: View, dtype: torch.dtype) -> Term:
    return Scope(builder, dense_like(x, dtype)).term(x)


def _total(term: Term, axes: Sequence[int], layout: Layout) -> Term:
    builder, x = term.scope.builder, term.operand
    require(type(x) is View)
    return Scope(builder, layout).term(reduce(builder, "sum", x, axes, layout))


def _norm(builder: Builder, layout: Layout, x: View, order: Any, dims: Any, *_: Any) -> Operand:
    require(type(order) in (int, float) and order in (1, 2))
    term, axes = _term(builder, x, layout.dtype), _axes(x, dims)
    if order == 1:
        return _total(term("abs"), axes, layout).operand
    return _total(term * term, axes, layout)("sqrt").operand


_NONE, _MEAN = 0, 1  # torch's numbers for a loss's reduction


def _squared_error(builder: Builder, layout: Layout, x: View, y: View, reduction: int) -> Operand:
    require(x.sizes == y.sizes)
    error, axes = _term(builder, x, layout.dtype) - y, _axes(x, None)
    if reduction == _NONE:
        return (error * error).operand
    total = _total(error * error, axes, layout)
    return (total / _count(x, axes) if reduction == _MEAN else total).operand


def _squared_error_backward(
    builder: Builder, layout: Layout, g: View, x: View, y: View, reduction: int
) -> Operand:
    scope = Scope(builder, layout)
    scale = scope.term(2) / (product(x.sizes) if reduction == _MEAN else 1)
    return (scale * (scope.term(x) - y) * g).operand


RULES: dict[str, Rule] = {
    "sum": _sum,
    "mean": _mean,
    "amax": _extreme("maximum", False),
    "amin": _extreme("minimum", False),
    "max": _extreme("maximum", True),
    "min": _extreme("minimum", True),
    "any": _quantifier("maximum"),
    "all": _quantifier("minimum"),
    "linalg_vector_norm": _norm,
    "mse_loss": _squared_error,
    "mse_loss_backward": _squared_error_backward,
}
