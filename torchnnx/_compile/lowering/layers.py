"""The rules of those of our ops that are elementwise or a product, and so should fuse.

Any other op of ours runs its own kernel, through `plan/recording.py`.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchnnx._base.activation_table import ROWS
from torchnnx._base.window import pointwise_window
from torchnnx._compile.extents import dense_strides, is_symbolic, product, steps
from torchnnx._compile.graph import Layout, Value, View
from torchnnx._compile.lowering.builder import Builder, Operand, Rule, broadcast, require
from torchnnx._compile.lowering.products import multiply
from torchnnx._compile.lowering.reductions import reduce
from torchnnx._compile.lowering.terms import Scope, Term
from torchnnx._compile.schemas import declared_call

_FUSED_ORDER = 4  # as in csrc/core/activation.h
_FEWEST_POINTS = 24  # with fewer, a jet's own kernel is faster: it has one product for all channels

RULES: dict[str, Rule] = {}


def declared_rule(name: str, rules: dict[str, Rule] = RULES) -> Callable[[Rule], Rule]:
    """The rule takes an instance of the op's declaration, with views for its tensors."""

    def register(rule: Rule) -> Rule:
        rules[f"torchnnx::{name}"] = functools.partial(_declared, rule, name)
        return rule

    return register


def _declared(rule: Rule, name: str, builder: Builder, layout: Layout, *args: Any) -> Any:
    require(layout.dtype.is_floating_point and not any(type(arg) is Value for arg in args))
    return rule(builder, layout, declared_call(getattr(torch.ops.torchnnx, name).default, args))


def _along(values: View, dim: int, layout: Layout) -> View:
    """A vector of one element, or of one per channel, in the result's shape."""
    sizes = [values.sizes[0] if axis == dim else 1 for axis in range(len(layout.sizes))]
    return broadcast(values.strided(tuple(sizes), values.strides * len(sizes)), layout.sizes)


def _derivative(z: Term, formula: Any, order: int, multipliers: Sequence[Any] = ()) -> Operand:
    require(order <= _FUSED_ORDER)
    name, *numbers = formula
    factors = [z.scope.term(each) for each in multipliers if each is not None]
    if factors and name in ROWS and ROWS[name].degree < math.inf:  # cheap, and perhaps a mask
        return z.activation(name, order, numbers, functools.reduce(operator.mul, factors)).operand
    # A node of its own, so that the terms which have this derivative in common share it.
    return functools.reduce(operator.mul, factors, z.activation(name, order, numbers)).operand


@declared_rule("activation")
def _activation(builder: Builder, layout: Layout, op: Any) -> Operand:
    require(op.parameter is None and op.parameter_order == 0)
    z = Scope(builder, layout).term(op.x)
    z = z if op.bias is None else z + _along(op.bias, op.dim, layout)
    return _derivative(z, op.formula, op.order, op.directions())


@declared_rule("slope_of_result")
def _slope_of_result(builder: Builder, layout: Layout, op: Any) -> Operand:
    return _activation(builder, layout, op.as_activation())


@declared_rule("channel_add")
def _channel_add(builder: Builder, layout: Layout, op: Any) -> Operand:
    return (Scope(builder, layout).term(op.x) + _along(op.values, op.dim, layout)).operand


@declared_rule("channel_broadcast")
def _channel_broadcast(builder: Builder, layout: Layout, op: Any) -> Operand:
    return builder.operand(_along(op.values, op.dim, layout), layout.sizes)


@declared_rule("channel_sum")
def _channel_sum(builder: Builder, layout: Layout, op: Any) -> View:
    require(len(op.x.sizes) == 2)  # with more axes, the op's own kernel saves a pass
    return reduce(builder, "sum", op.x, [1 - op.dim], layout)


def _groups(layer: Any, layout: Layout) -> int:
    require(layout.dtype is not torch.bfloat16)  # the op's own kernel may have native products
    require(layer.algorithm != "vendor" and type(layer.groups) is int)
    if layer.window.kernel:
        require(layer.groups == 1 and layer.window == pointwise_window(layer.window.input))
    return layer.groups


def _as_matrix(x: View) -> View:
    """The pixels of an image become more rows, if their channels lie together."""
    if len(x.sizes) == 2:
        return x
    (samples, channels, *pixels), rank = x.sizes, len(x.sizes)
    require(x.matches(x.layout.dense((0, *range(2, rank), 1))))
    return x.strided((product((samples, *pixels)), channels), (channels, 1))


def _split(matrix: View, axis: int, groups: int) -> View:
    """A batch of matrices, each with a part of this axis."""
    matrix = _as_matrix(matrix)
    sizes = list(matrix.sizes)
    require(groups == 1 or type(sizes[axis]) is int)
    sizes[axis] = sizes[axis] if groups == 1 else sizes[axis] // groups
    step = 0 if groups == 1 else sizes[axis] * matrix.steps[axis]
    return matrix.strided((groups, *sizes), (step, *matrix.steps))


def _transposed(matrices: View) -> View:
    (b, i, j), (batch, row, column) = matrices.sizes, matrices.strides
    return matrices.strided((b, j, i), (batch, column, row))


def _dense(builder: Builder, layout: Layout, x: View, op: Any, transposes: bool) -> View:
    groups = _groups(op.layer, layout)
    weight, result = _split(op.weight, 0, groups), _split(Value(layout).whole(), 1, groups)
    rows = layout._replace(sizes=(result.sizes[1], layout.sizes[1]))
    bias = None if op.bias is None else _split(_along(op.bias, 1, rows), 1, groups)
    right = _transposed(weight) if transposes else weight
    return multiply(builder, layout, _split(x, 1, groups), right, result.strides, bias, True)


@declared_rule("conv")
def _conv(builder: Builder, layout: Layout, op: Any) -> View:
    return _dense(builder, layout, op.x, op, True)


@declared_rule("conv_data_grad")
def _conv_data_grad(builder: Builder, layout: Layout, op: Any) -> View:
    return _dense(builder, layout, op.y, op, False)


@declared_rule("conv_filter_grad")
def _conv_filter_grad(builder: Builder, layout: Layout, op: Any) -> View:
    groups = _groups(op.layer, layout)
    left, right = _transposed(_split(op.y, 1, groups)), _split(op.x, 1, groups)
    strides = _split(Value(layout).whole(), 0, groups).strides
    return multiply(builder, layout, left, right, strides, None)


@declared_rule("jet_dense")
def _jet_dense(builder: Builder, layout: Layout, op: Any) -> View:
    """A product for each channel, so that the points keep an axis of their own."""
    jet, (channels, *points, outputs) = op.jet, layout.sizes
    rows = product(points)
    require(layout.dtype.itemsize >= 4 and (is_symbolic(rows) or rows >= _FEWEST_POINTS))
    step = next(
        each for size, each in zip(points[::-1], jet.steps[-2::-1], strict=False) if size != 1
    )
    require(jet.steps[1:-1] == steps(tuple(points), dense_strides((*points, step))[:-1]))
    left = jet.strided((channels, rows, jet.sizes[-1]), (jet.steps[0], step, jet.steps[-1]))
    right = op.weight.strided((channels, *op.weight.sizes[::-1]), (0, *op.weight.steps[::-1]))
    bias = None
    if op.bias is not None:
        table = layout._replace(sizes=(channels, outputs), strides=(outputs, 1))
        pieces = (0, table.sizes, table.strides, 0), (op.bias, (outputs,), (1,), 0)
        bias = builder.add("assemble", pieces, table)
        bias = bias.strided((channels, rows, outputs), (outputs, 0, 1))
    return multiply(builder, layout, left, right, (layout.strides[0], outputs, 1), bias, True)


@declared_rule("conv_act")
def _conv_act(builder: Builder, layout: Layout, op: Any) -> tuple[Operand, View]:
    require(op.parameter is None and layout.dtype.itemsize >= 4)  # or z would be rounded first
    z = _conv(builder, layout, op)
    return _derivative(Scope(builder, layout).term(z), op.formula, 0), z


@declared_rule("conv_act_output")
def _conv_act_output(builder: Builder, layout: Layout, op: Any) -> Operand:
    return _conv_act(builder, layout, op)[0]
