"""The kinds of op. Each derives the rules that its algebra settles."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchnnx._core.op import Gradients, Op, Result


def total(terms: Sequence[Tensor]) -> Tensor:
    return functools.reduce(operator.add, terms)


class Linear(Op[Tensor]):
    """Linear in its only tensor."""

    is_linear = True

    def transpose(self, cotangent: Tensor) -> Tensor:
        raise NotImplementedError

    def backward(self, wanted: Any, cotangent: Tensor) -> Gradients:
        return (self.transpose(cotangent),)

    def jvp(self, tangent: Any) -> Tensor:
        return self.over(*tangent.tensors())


class Bilinear(Op[Tensor]):
    """Linear in each of two tensors. A third, if there is one, is an optional bias.

    Its `backward` is the pair of its transposes.
    """

    follows_autocast = True
    unsaved = ("bias",)

    def jvp(self, tangent: Any) -> Tensor:
        (a, b, *_), (a_tangent, b_tangent, *bias) = self.tensors(), tangent.tensors()
        terms = []
        for left, right in ((a_tangent, b), (a, b_tangent)):
            if left is not None and right is not None:
                terms.append(self.over(left, right, *bias))
                bias = [None] * len(bias)
        # Only the bias moves: zeros for both factors keep an infinite one out of the tangent.
        return total(terms) if terms else self.over(torch.zeros_like(a), torch.zeros_like(b), *bias)


class Symmetric(Op[Tensor]):
    """A derivative of any order at a point, along some directions, which are its last tensors.

    It is linear in each direction, and their order does not matter. So a cotangent or a tangent
    takes a direction's place, or, for the point, becomes one more direction of the next order.
    """

    def directions(self) -> Sequence[Any]:
        raise NotImplementedError

    def along(self, directions: Sequence[Tensor], further: int = 0) -> Tensor:
        raise NotImplementedError

    def point_gradients(self, wanted: Any, directions: Sequence[Tensor]) -> Gradients:
        """For each tensor before the directions. `directions` begin with the cotangent."""
        raise NotImplementedError

    def point_terms(self, tangent: Any, directions: Sequence[Tensor]) -> list[Tensor]:
        """What the tangents of the tensors before the directions contribute."""
        raise NotImplementedError

    def _replacing(self, slot: int, direction: Tensor) -> Tensor:
        others = [d for i, d in enumerate(self.directions()) if i != slot and d is not None]
        return self.along((direction, *others))

    def backward(self, wanted: Any, cotangent: Tensor) -> Gradients:
        present = [each for each in self.directions() if each is not None]
        gradients = self.point_gradients(wanted, (cotangent, *present))
        flags = enumerate(wanted.directions())
        return (*gradients, *[self._replacing(i, cotangent) if flag else None for i, flag in flags])

    def jvp(self, tangent: Any) -> Tensor:
        terms = self.point_terms(tangent, [each for each in self.directions() if each is not None])
        moved = enumerate(tangent.directions())
        return total(terms + [self._replacing(i, each) for i, each in moved if each is not None])


class Fused(Op[Result]):
    """One kernel in place of several ops, which stand in for it under transforms and tangents."""

    def fits(self, records: bool) -> bool:
        """Whether the kernel should take these plain tensors; `records` if autograd will."""
        raise NotImplementedError

    def decompose(self) -> Result:
        """The same from other ops. A residual is left empty."""
        raise NotImplementedError
