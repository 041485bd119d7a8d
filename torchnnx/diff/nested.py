"""Differential operators by nested reverse passes over a whole function."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchnnx._core.kinds import total
from torchnnx._ops.jet.plan import Operator, Partial, order_of
from torchnnx.diff.variable import Variable, as_matrix


def _without_values(
    gradient: Tensor, variable: Variable, operators: Sequence[Operator], order: int
) -> list[Tensor]:
    """Each operator less its term in the value, (B, outputs), from (B, outputs, coordinates)."""
    columns: list[list[Tensor]] = []
    for slopes in gradient.unbind(1):
        pulled: dict[Partial, Tensor] = {(): slopes}
        sums, first = [], slopes.unbind(1) if order == 1 else ()
        for operator in operators:
            parts = []
            for partial, weight in operator:
                for n in range(1, len(partial)):
                    if partial[:n] not in pulled:
                        column = pulled[partial[: n - 1]][:, partial[n - 1]]
                        pulled[partial[:n]] = as_matrix(variable.pull(column, again=n + 1 < order))
                if partial:
                    part = first[partial[0]] if first else pulled[partial[:-1]][:, partial[-1]]
                    parts.append(part if weight == 1 else weight * part)
            sums.append(total(parts) if parts else slopes.new_zeros(slopes.shape[0]))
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
    for operator, rest in zip(operators, _without_values(gradient, variable, operators, order)):  # noqa: B905
        result = rest.reshape(y.shape).to(y.dtype)
        for partial, weight in operator:
            result = result if partial else result + weight * y
        results.append(result)
    return gradient.to(y.dtype), results


def along_directions(y: Tensor, variable: Variable, directions: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient, (B, *out, *in), and the sum of vᵀHv over directions of (k, B or 1, *in)."""
    gradient, count = variable.jacobian(y, again=True), as_matrix(variable.offset).shape[1]
    # Autograd saves the directions, so it gets a copy: they may be an inference tensor.
    each = directions.to(gradient.dtype, copy=True).reshape(*directions.shape[:2], count).unbind()
    columns = [
        total([(as_matrix(variable.pull((slopes * v).sum(1))) * v).sum(1) for v in each])
        for slopes in gradient.reshape(*as_matrix(y).shape, count).unbind(1)
    ]
    sums = torch.stack(columns, 1).reshape(y.shape) if columns else torch.zeros_like(y)
    return gradient.to(y.dtype), sums.to(y.dtype)


def along_line(y: Tensor, variable: Variable, order: int) -> tuple[Tensor, ...]:
    """`y` and its derivatives by a variable of one element, in passes that do not grow with `y`."""
    results, one = [y], torch.ones_like(variable.offset)
    for _ in range(order):
        results.append(variable.push(results[-1], one, again=True))
    return tuple(results)
