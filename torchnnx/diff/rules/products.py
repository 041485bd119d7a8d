"""Linear layers, matrix products and einsum."""

import functools
import string
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchnnx._ops.jet.elementwise import NO_FORMULA
from torchnnx.diff.jet import Jet, Layer, Operand, is_complex, leader, require
from torchnnx.diff.rules.arithmetic import add, either, multiply, scaled, subtract
from torchnnx.diff.rules.leibniz import matrix_product, product_rule
from torchnnx.diff.rules.table import Operands, along_dim, holomorphic


def changed(operand: Any, change: Any, axis: int | None = None) -> Any:
    """`change` must count axes from the end."""
    is_jet = isinstance(operand, Jet)
    return operand.holding(change(operand.channels), axis) if is_jet else change(operand)


def unsqueezed(operand: Any, axis: int) -> Any:
    """`axis` counts from the end."""
    rows = operand.rows.axis - (operand.rows.axis <= axis) if isinstance(operand, Jet) else None
    return changed(operand, lambda tensor: tensor.unsqueeze(axis), rows)


def transposed(operand: Any) -> Any:
    axis = operand.rows.axis if isinstance(operand, Jet) else 0
    return changed(operand, lambda matrix: matrix.mT, {-1: -2, -2: -1}.get(axis))


def _linear_reach(given: Any) -> Sequence[int] | None:
    is_plain_bias = given.bias is None or (isinstance(given.bias, Tensor) and given.bias.ndim < 2)
    return [-1] if isinstance(given.weight, Tensor) and is_plain_bias else None


@holomorphic(torch.nn.functional.linear, reach=_linear_reach)
def linear(input: Operand, weight: Operand, bias: Operand | None = None) -> Jet:
    matrix: Any = weight
    if isinstance(input, Jet) and isinstance(weight, Tensor) and weight.ndim == 2:
        input.other_axis(-1)
        if is_complex(input):
            rows = input.holding(input.channels @ weight.mT)
            return rows if bias is None else add(rows, bias)
        if bias is None or (isinstance(bias, Tensor) and bias.shape == weight.shape[:1]):
            return input.then(Layer(weight, bias, NO_FORMULA))
        return add(linear(input, weight), bias)
    product = either(matmul, torch.matmul, input, transposed(matrix) if matrix.ndim > 1 else matrix)
    return leader([product]) if bias is None else add(product, bias)


def _as_matrices(channel: str, terms: list[str], result: str, a: Jet, b: Jet) -> Tensor | None:
    """The channels of an einsum that is a stack of matrix products, each with three letters."""
    left, right = terms
    batch = "".join(c for c in result if c in left and c in right)
    i, j = ([c for c in term if c not in other] for term, other in (terms, terms[::-1]))
    k = [c for c in left if c in right and c not in result]
    counts = (len(i), len(j), len(k), len(left) - len(batch), len(right) - len(batch))
    if counts != (1, 1, 1, 2, 2) or len(result) != len(batch) + 2:
        return None
    x = torch.einsum(f"{channel}{left}->{channel}{batch}{i[0]}{k[0]}", a.channels)
    y = torch.einsum(f"{channel}{right}->{channel}{batch}{k[0]}{j[0]}", b.channels)
    if x.shape[:-2] != y.shape[:-2] or x.shape[-1] != y.shape[-2] or 0 in (*x.shape, *y.shape):
        return None
    product = matrix_product(x, y, a.plan, bool(y.stride(-2) < y.stride(-1)))
    return torch.einsum(f"{channel}{batch}{i[0]}{j[0]}->{channel}{result}", product)


def contract(terms: list[str], result: str, operands: list[Any]) -> Jet:
    """einsum with explicit letters."""
    places = [i for i, operand in enumerate(operands) if isinstance(operand, Jet)]
    if len(places) > 2:  # two jets at a time
        first, others = places[:2], [i for i in range(len(terms)) if i not in places[:2]]
        later = result + "".join(terms[i] for i in others)
        kept = "".join(c for c in dict.fromkeys(terms[first[0]] + terms[first[1]]) if c in later)
        pair = contract([terms[i] for i in first], kept, [operands[i] for i in first])
        rest = [pair, *[operands[i] for i in others]]
        return contract([kept, *[terms[i] for i in others]], result, rest)
    jet, axis = operands[places[0]], -1
    if jet.rows.size > 1:
        found = {(terms[i][operands[i].rows.axis], operands[i].rows.run) for i in places}
        batch, _ = found.pop()
        jet.require_rows_apart(not found and batch in result)
        axis = result.index(batch) - len(result)
    channel = next(letter for letter in string.ascii_letters if letter not in "".join(terms))
    equation = ",".join(channel + term if i in places else term for i, term in enumerate(terms))

    def product(*channels: Tensor) -> Tensor:
        given = dict(zip(places, channels, strict=True))
        tensors = [given.get(i, operand) for i, operand in enumerate(operands)]
        return torch.einsum(f"{equation}->{channel}{result}", *tensors)

    if len(places) == 1:
        return jet.holding(product(jet.channels), axis)
    other = operands[places[1]]
    both = _as_matrices(channel, terms, result, jet, other) if len(operands) == 2 else None
    if both is not None:
        return jet.holding(both, axis)
    return jet.holding(product_rule(product, jet.channels, other.channels, jet.plan), axis)


def _matmul_reach(given: Any) -> Sequence[int] | None:
    a, b = given.input, given.other
    if isinstance(b, Tensor):
        return [-1] if b.ndim <= a.ndim else None
    return [-2, -1] if min(a.ndim, b.ndim) > 1 else None


@holomorphic("matmul mm bmm mv dot", reach=_matmul_reach)
def matmul(input: Operand, other: Operand) -> Jet:
    a: Any = input
    b: Any = other
    if isinstance(b, Tensor) and b.ndim == 2:
        return linear(a, b.t())
    stacked = string.ascii_uppercase[: max(a.ndim, b.ndim, 2) - 2]
    row, column = "i" * (a.ndim > 1), "j" * (b.ndim > 1)
    terms = [(stacked + row + "k")[-a.ndim :], (stacked + "k" + column)[-b.ndim :]]
    return contract(terms, stacked + row + column, [a, b])


@holomorphic("__rmatmul__")
def _matmul_from(input: Operand, other: Operand) -> Jet:
    return matmul(other, input)


@holomorphic("addmm baddbmm")
def _addmm(input: Operand, a: Operand, b: Operand, *, beta: float = 1, alpha: float = 1) -> Jet:
    product = either(matmul, torch.matmul, a, b)
    product = product if alpha == 1 else either(scaled, torch.mul, product, alpha)
    require(beta != 0 or isinstance(product, Jet))
    return add(product, input, alpha=beta) if beta != 0 else leader([product])


def _spelled_out(equation: Any, given: Sequence[Any]) -> tuple[list[str], str, list[Any]]:
    """The arguments of `contract`."""
    require(isinstance(equation, str))
    operands: Any = list(given[0] if isinstance(given[0], (tuple, list)) else given)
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
    return terms, result.replace("...", spare[: max(hidden)][::-1]), operands


def _einsum_reach(given: Any) -> Sequence[int] | None:
    terms, result, operands = _spelled_out(given.equation, given.given)
    term, *others = [
        t for t, each in zip(terms, operands, strict=True) if not isinstance(each, Tensor)
    ]
    if any(other != term for other in others) or len(set(term)) < len(term):
        return None
    if result == "".join(letter for letter in term if letter in result):
        return [i for i in range(-len(term), 0) if term[i] not in result]
    moved = [i for i in range(-len(term), 0) if term[i] != result[i:][:1]]
    return moved if len(result) >= len(term) else None


@holomorphic(torch.einsum, reach=_einsum_reach)
def _einsum(equation: Any, *given: Operands) -> Jet:
    return contract(*_spelled_out(equation, given))


@holomorphic(torch.linalg.cross, reach=along_dim)
def _cross(input: Operand, other: Operand, *, dim: int = -1) -> Jet:
    axis = leader((input, other)).other_axis(dim)

    def term(a: int, b: int) -> Jet:
        turn = functools.partial(torch.roll, dims=axis)
        return multiply(changed(input, lambda t: turn(t, a)), changed(other, lambda t: turn(t, b)))

    return subtract(term(-1, 1), term(1, -1))


@holomorphic(torch.cross, Tensor.cross, reach=along_dim)
def _first_cross(input: Operand, other: Operand, dim: int | None = None) -> Jet:
    """Without `dim`, stock takes the first axis of size 3."""
    a: Any = input
    return _cross(a, other, dim=a.shape.index(3) if dim is None else dim)
