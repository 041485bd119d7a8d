"""A jet's program, as csrc/core/jet.h defines it, in torch's ops."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchnnx._base.dtypes import widened
from torchnnx._kernels import jet_terms
from torchnnx._kernels.composed.activation import activation


def jet_program(
    results: Sequence[Tensor],
    operands: Sequence[Tensor],
    program: bytes,
    name: str,
    first: float,
    second: float,
) -> None:
    channels = [channel for operand in operands for channel in widened(operand).unbind()]
    x, rows = channels[0], dict(enumerate(channels, jet_terms.FIRST_OPERAND))
    rows[jet_terms.ONE] = torch.ones_like(x)

    def row(index: int) -> Tensor:
        if index not in rows:
            rows[index], order = torch.empty_like(x), index - jet_terms.FIRST_DERIVATIVE
            activation(rows[index], x, None, None, (), name, first, second, 0, order, 0)
        return rows[index]

    total: Any = 0
    for weight, *factors, target, absorbs in jet_terms.TERM.iter_unpack(program):
        left, right = map(row, factors)
        term = weight * left * right
        for side, factor in ((jet_terms.LEFT, left), (jet_terms.RIGHT, right)):
            term = term.masked_fill(factor == 0, 0) if absorbs & side else term
        total = total + term
        if target >= 0:
            rows[target], total = total, 0
    written = [channel for result in results for channel in result.unbind()]
    for index, channel in enumerate(written, jet_terms.FIRST_OPERAND + len(channels)):
        channel.copy_(rows[index])
