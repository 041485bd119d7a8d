"""The kind for a smooth function f of several tensors, its point. One more op closes the family.

That op has a cotangent g and k directions, each a row of tensors shaped like the point. Its parts
are the derivatives of the scalar <g, f⁽ᵏ⁾[directions]>: first by g, which is f⁽ᵏ⁾[directions]
itself, and then by each tensor of the point. Directions commute, so every derivative of a part is
a part again. A plain backward has k = 0; a jvp and a second backward have k = 1.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from torchnnx._core.kinds import total
from torchnnx._core.op import Gradients, Op, Result

Row: TypeAlias = Sequence[Tensor | None]


def scattered(values: Sequence[Any], flags: Sequence[bool]) -> list[Any]:
    """The values where the flags are set, and None elsewhere."""
    rest = list(values)
    return [rest.pop(0) if flag else None for flag in flags]


def _present(row: Row) -> list[Tensor]:
    return [each for each in row if each is not None]


def _summed(terms: Sequence[Row], width: int) -> list[Any]:
    columns = [_present([term[i] for term in terms]) for i in range(width)]
    return [total(column) if column else None for column in columns]


class _Differentiable(Op[Result]):
    def derivative_at(self) -> tuple[Any, Row, Any]:
        """The derivative's declaration, the point followed by the constant, and the options."""
        raise NotImplementedError

    def derivative(
        self, cotangent: Tensor | None, directions: Sequence[Row], parts: Sequence[bool]
    ) -> list[Any]:
        """An entry for each part, which is None unless it is asked for."""
        declared, tensors, options = self.derivative_at()
        flat = [each for row in directions for each in row]
        present = [each is not None for each in flat]
        cotangent = cotangent if True in parts[1:] else None
        found = declared.call(*tensors, cotangent, _present(flat), options, present, [*parts])
        return scattered(found, parts)


class Smooth(_Differentiable[Result]):
    """The function. Its fields are the point, an optional constant, and one group of options."""

    def backward(self, wanted: Any, cotangent: Tensor) -> Gradients:
        *by_point, _ = wanted.tensors()
        _, *gradients = self.derivative(cotangent, [], [False, *by_point])
        return *gradients, None

    def jvp(self, tangent: Any) -> Tensor:
        *moved, _ = tangent.tensors()
        value, *_ = self.derivative(None, [moved], [True, *[False] * len(moved)])
        return value


class Derivative(_Differentiable[tuple[Tensor, ...]]):
    """Its fields are the point, a constant, the cotangent and the directions' tensors; then the
    function's options, which tensors of the directions are `present`, and the wanted `parts`.
    """

    def derivative_at(self) -> tuple[Any, Row, Any]:
        *tensors, _, _ = self.tensors()
        options, _, _ = self.options()
        return type(self), tensors, options

    def rows(self, values: Sequence[Any]) -> list[list[Any]]:
        """A row for each direction, from a value for each of their tensors."""
        _, present, parts = self.options()
        flat, width = scattered(values, present), len(parts) - 1
        return [flat[i : i + width] for i in range(0, len(flat), width)]

    def backward(self, wanted: Any, *cotangents: Tensor | None) -> Gradients:
        *_, cotangent, tensors = self.tensors()
        *by_point, _, by_cotangent, by_directions = wanted.tensors()
        _, present, parts = self.options()
        of_value, *step = scattered(cotangents, parts)

        def pulled(along: list[list[Any]], by_value: bool, flags: list[bool]) -> list[Any]:
            terms = []
            if of_value is not None and True in flags:
                terms.append(self.derivative(of_value, along, [False, *flags]))
            if _present(step) and (by_value or True in flags):
                terms.append(self.derivative(cotangent, [*along, step], [by_value, *flags]))
            return _summed(terms, len(parts))

        directions, others = self.rows(tensors), []
        value, *gradients = pulled(directions, by_cotangent, by_point)
        for i, flags in enumerate(self.rows(by_directions)):
            rest = directions[:i] + directions[i + 1 :]
            others += pulled(rest, False, [flag is True for flag in flags])[1:]
        others = [each for each, flag in zip(others, present, strict=True) if flag]
        return *gradients, None, value, *others

    def jvp(self, tangent: Any) -> tuple[Tensor, ...]:
        *_, cotangent, tensors = self.tensors()
        *moved, _, moved_cotangent, moved_tensors = tangent.tensors()
        directions, (_, _, parts) = self.rows(tensors), self.options()
        changes = [(directions, moved)]
        for i, row in enumerate(self.rows(moved_tensors)):
            changes.append((directions[:i] + directions[i + 1 :], row))
        terms = [
            self.derivative(cotangent, [*kept, row], parts)
            for kept, row in changes
            if _present(row)
        ]
        if moved_cotangent is not None:
            terms.append(self.derivative(moved_cotangent, directions, [False, *parts[1:]]))
        value, *gradients = _summed(terms, len(parts))
        if parts[0] and value is None:
            value = torch.zeros_like(cotangent)
        return tuple(_present([value, *gradients]))
