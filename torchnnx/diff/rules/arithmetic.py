"""Sums, products and choices, element by element."""

from typing import Any

import torch
from torch import Tensor

from torchnnx.diff import series
from torchnnx.diff.jet import (
    Jet,
    Layer,
    Operand,
    channels_of,
    is_complex,
    leader,
    rank_of,
    with_rank,
)
from torchnnx.diff.rules.leibniz import elementwise_product
from torchnnx.diff.rules.table import elementwise


def _layer_that_takes(jet: Jet, constant: Any) -> Layer | None:
    """A pending layer, if the constant is the same for every point and so joins its parameters."""
    layer = jet.open_layer() if jet.before.element_size() > 2 else None  # a half type may overflow
    if is_complex(constant):
        return None
    if layer is None or not isinstance(constant, Tensor):
        return layer
    is_vector = constant.shape[-1:] == (constant.numel(),) == (len(layer.weight),)
    fits = constant.ndim <= jet.ndim and constant.device == layer.weight.device
    return layer if fits and (is_vector or constant.numel() == 1) else None


def scaled(jet: Jet, factor: Any) -> Jet:
    rank = max(jet.ndim, rank_of(factor))
    if (layer := _layer_that_takes(jet, factor)) is None:
        return jet.holding(with_rank(jet.channels, rank) * factor)
    weight, bias, formula = layer
    if isinstance(factor, Tensor):
        weight, factor = weight * factor.reshape(-1, 1), factor.flatten()
    else:
        weight = weight * factor
    return jet.with_last(Layer(weight, None if bias is None else bias * factor, formula))


@elementwise("mul multiply __rmul__", promotes=False)
def multiply(input: Operand, other: Operand) -> Jet:
    jet, rank = leader((input, other)), max(rank_of(input), rank_of(other))
    if not (isinstance(input, Jet) and isinstance(other, Jet)):
        return scaled(jet, other if jet is input else input)
    a, b = with_rank(input.channels, rank), with_rank(other.channels, rank)
    a, b = (a, b) if a.shape == b.shape else torch.broadcast_tensors(a, b)
    return jet.holding(elementwise_product(a, b, jet.plan))


@elementwise("square")
def square(input: Jet) -> Jet:
    return multiply(input, input)


@elementwise("neg negative")
def negate(input: Jet) -> Jet:
    return scaled(input, -1)


@elementwise("add __radd__")
def add(input: Operand, other: Operand, *, alpha: float = 1) -> Jet:
    jet, rank = leader((input, other)), max(rank_of(input), rank_of(other))
    constant: Any = other if jet is input else input
    if not isinstance(constant, Jet) and (layer := _layer_that_takes(jet, constant)) is not None:
        if jet is other and alpha != 1:
            return add(scaled(jet, alpha), constant)
        bias = layer.weight.new_zeros(len(layer.weight)) if layer.bias is None else layer.bias
        constant = constant.flatten() if isinstance(constant, Tensor) else constant
        return jet.with_last(layer._replace(bias=torch.add(bias, constant, alpha=alpha)))
    if not isinstance(constant, Jet) and (jet is input or alpha == 1):  # only the value changes
        value, rest = with_rank(jet.channels, rank).split_with_sizes([1, len(jet.plan) - 1])
        value = torch.add(value, series.beside(value, constant), alpha=alpha)
        return jet.holding(torch.cat([value, rest.expand(-1, *value.shape[1:])]))
    a, b = channels_of(input, jet, rank), channels_of(other, jet, rank)
    return jet.holding(torch.add(a, b, alpha=alpha))


@elementwise("sub subtract")
def subtract(input: Operand, other: Operand, *, alpha: float = 1) -> Jet:
    return add(input, other, alpha=-alpha)


@elementwise("rsub __rsub__")
def _subtract_from(input: Operand, other: Operand, *, alpha: float = 1) -> Jet:
    return subtract(other, input, alpha=alpha)


def either(operation: Any, stock: Any, *operands: Any) -> Any:
    """For a step of a rule, which may have constants alone."""
    has_jet = any(isinstance(operand, Jet) for operand in operands)
    return (operation if has_jet else stock)(*operands)


@elementwise("addcmul")
def _addcmul(input: Operand, tensor1: Operand, tensor2: Operand, *, value: float = 1) -> Jet:
    return add(input, either(multiply, torch.mul, tensor1, tensor2), alpha=value)


@elementwise("lerp")
def _lerp(input: Operand, end: Operand, weight: Operand) -> Jet:
    return _addcmul(input, either(subtract, torch.sub, end, input), weight)


@elementwise(torch.where)
def where(condition: Tensor, input: Operand, other: Operand) -> Jet:
    jet, rank = leader((input, other)), max(map(rank_of, (condition, input, other)))
    chosen, otherwise = (channels_of(branch, jet, rank) for branch in (input, other))
    return jet.holding(torch.where(condition, chosen, otherwise))


@elementwise(Tensor.where)
def _where_method(input: Operand, condition: Tensor, other: Operand) -> Jet:
    return where(condition, input, other)


@elementwise("masked_fill")
def _masked_fill(input: Operand, mask: Tensor, value: Operand) -> Jet:
    return where(mask, value, input)
