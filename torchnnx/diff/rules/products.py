"""Linear layers, convolutions, matrix products and einsum."""

import functools
import string
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchnnx._activation_table import Spec
from torchnnx._ops.convolution.activated import ConvAct, ConvActOutput
from torchnnx._ops.convolution.bilinear import Conv, conv
from torchnnx._ops.laplacian.dense import jet_dense
from torchnnx.diff.jet import Jet, product_rule, require
from torchnnx.diff.rules.activations import activate, add_along
from torchnnx.diff.rules.arithmetic import add
from torchnnx.diff.rules.table import computes, computes_ours, register


@computes(torch.nn.functional.linear)
def linear(input: Any, weight: Any, bias: Any = None) -> Jet:
    if not isinstance(weight, Tensor) or weight.ndim != 2 or not isinstance(input, Jet):
        require(weight.ndim == 1 and bias is None)
        return matmul(input, weight)
    input.other_axis(-1)
    if bias is None or (isinstance(bias, Tensor) and bias.shape == weight.shape[:1]):
        return input.holding(jet_dense(input.channels, weight, bias))
    return add(linear(input, weight), bias)


def _filter(
    op: Callable[..., Tensor], input: Jet, weight: Tensor, bias: Any = None, *args: Any, **kw: Any
) -> Jet:
    """A convolution, for which the channels are more samples."""
    require(input.ndim == weight.ndim)
    input.require_rows_apart(input.axis == -input.ndim)
    channels = op(input.channels.flatten(0, 1), weight, None, *args, **kw)
    return add_along(input.holding(channels.unflatten(0, input.channels.shape[:2])), bias, 1)


for _op in (torch.conv1d, torch.conv2d, torch.conv3d):
    register(_op, functools.partial(_filter, _op))


@computes_ours(Conv)
def _conv(op: Any) -> Jet:
    if not op.layer.window.kernel and op.layer.groups == 1:
        return linear(op.x, op.weight, op.bias)
    return _filter(conv, op.x, op.weight, op.bias, op.layer)


@computes_ours(ConvAct)
def _conv_act(op: Any) -> tuple[Jet, Jet]:
    z = _conv(op)
    return activate(z, Spec(op.formula, op.parameter)), z


@computes_ours(ConvActOutput)
def _conv_act_output(op: Any) -> Jet:
    return activate(_conv(op), Spec(op.formula, op.parameter))


def _contract(terms: list[str], result: str, operands: list[Any]) -> Jet:
    """einsum with explicit letters, of constants and one or two jets."""
    places = [i for i, operand in enumerate(operands) if isinstance(operand, Jet)]
    require(len(places) <= 2)
    jet = operands[places[0]]
    axis = -1
    if jet.rows > 1:
        (batch, *others) = {terms[i][operands[i].axis] for i in places}
        require(not others and batch in result)
        axis = result.index(batch) - len(result)
    channel = next(letter for letter in string.ascii_letters if letter not in "".join(terms))
    equation = ",".join(channel + term if i in places else term for i, term in enumerate(terms))

    def multiply(*channels: Tensor) -> Tensor:
        given = dict(zip(places, channels, strict=True))
        tensors = [given.get(i, operand) for i, operand in enumerate(operands)]
        return torch.einsum(f"{equation}->{channel}{result}", *tensors)

    if len(places) == 1:
        return jet.holding(multiply(jet.channels), axis)
    other = operands[places[1]]
    return jet.holding(product_rule(multiply, jet.channels, other.channels, jet.summed), axis)


@computes("matmul", "mm", "bmm", "mv")
def matmul(input: Any, other: Any) -> Jet:
    require(input.ndim > 0 and other.ndim > 0)
    require(input.shape[-1] == other.shape[-min(other.ndim, 2)])  # einsum would broadcast a 1
    if isinstance(other, Tensor) and other.ndim == 2:
        return linear(input, other.t())
    stacked = string.ascii_uppercase[: max(input.ndim, other.ndim, 2) - 2]
    row, column = "i" * (input.ndim > 1), "j" * (other.ndim > 1)
    terms = [(stacked + row + "k")[-input.ndim :], (stacked + "k" + column)[-other.ndim :]]
    product = _contract(terms, stacked + row + column, [input, other])
    return product.holding(product.channels.contiguous())  # as the op's own result is


@computes("__rmatmul__")
def _matmul_from(input: Any, other: Any) -> Jet:
    return matmul(other, input)


@computes("addmm")
def _addmm(input: Any, mat1: Any, mat2: Any) -> Jet:
    return add(matmul(mat1, mat2), input)


@computes(torch.einsum)
def _einsum(equation: str, *given: Any) -> Jet:
    operands = list(given[0] if isinstance(given[0], (tuple, list)) else given)
    inputs, arrow, result = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    if not arrow:
        once = sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1)
        result = "..." + "".join(once)
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    hidden = [
        operand.ndim - len(term) + 3 if "..." in term else 0
        for term, operand in zip(terms, operands, strict=True)
    ]
    terms = [term.replace("...", spare[:n][::-1]) for term, n in zip(terms, hidden, strict=True)]
    return _contract(terms, result.replace("...", spare[: max(hidden)][::-1]), operands)
