"""Differential operators by nested reverse passes over a whole function."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchnnx._ops.jet.plan import Operator, Partial, order_of
from torchnnx.diff.variable import Variable, as_matrix


def second_and_higher(
    gradient: Tensor, variable: Variable, operators: Sequence[Operator], order: int
) -> list[Tensor]:
    """Each operator less its term in the value, (B, outputs), from (B, outputs, coordinates)."""
    columns: list[list[Tensor]] = []
    for slopes in gradient.unbind(1):
        pulled: dict[Partial, Tensor] = {(): slopes}
        sums = []
        for operator in operators:
            total = torch.zeros_like(slopes[:, 0])
            for partial, weight in operator:
                for n in range(1, len(partial)):
                    if partial[:n] not in pulled:
                        column = pulled[partial[: n - 1]][:, partial[n - 1]]
                        pulled[partial[:n]] = as_matrix(variable.pull(column, again=n + 1 < order))
                if partial:
                    total = total + weight * pulled[partial[:-1]][:, partial[-1]]
            sums.append(total)
        columns.append(sums)
    if not columns:
        return [gradient.sum(2) for _ in operators]
    return [torch.stack([sums[i] for sums in columns], 1) for i in range(len(operators))]


def applied(
    y: Tensor, variable: Variable, operators: Sequence[Operator]
) -> tuple[Tensor, list[Tensor]]:
    """The gradient, (B, outputs, coordinates), and each operator's result, shaped like `y`."""
    order = order_of(operators)
    shape = (y.shape[0], as_matrix(y).shape[1], as_matrix(variable.offset).shape[1])
    gradient = variable.jacobian(y, again=order > 1).reshape(shape)
    results = []
    for operator, rest in zip(operators, second_and_higher(gradient, variable, operators, order)):  # noqa: B905
        total = rest.reshape(y.shape).to(y.dtype)
        for partial, weight in operator:
            total = total if partial else total + weight * y
        results.append(total)
    return gradient.to(y.dtype), results


def along_line(y: Tensor, variable: Variable, order: int) -> tuple[Tensor, ...]:
    """`y` and its derivatives by a variable of one element, in passes that do not grow with `y`."""
    results, one = [y], torch.ones_like(variable.offset)
    for _ in range(order):
        results.append(variable.push(results[-1], one, again=True))
    return tuple(results)
