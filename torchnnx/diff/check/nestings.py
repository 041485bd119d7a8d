"""A mixed derivative of a function of some numbers, in one nesting of reverse and forward mode."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.graph import get_gradient_edge

Scalar = Callable[[Tensor], Tensor]


class Nesting(NamedTuple):
    modes: tuple[str, ...]  # the outermost first
    by_transforms: bool = False  # torch.func, and not autograd.grad and dual tensors

    def __str__(self) -> str:
        return " over ".join(self.modes) + " (torch.func)" * self.by_transforms

    def derivative(self, f: Callable[[list[Tensor]], Tensor], steps: list[Tensor]) -> Tensor:
        """At 0, by one number for each mode. `steps` are those that are already bound."""
        if len(steps) == len(self.modes):
            return f(steps)
        zero = torch.zeros((), dtype=torch.float64, device="cpu")

        def inner(step: Tensor) -> Tensor:
            return self.derivative(f, [*steps, step])

        if self.modes[len(steps)] == "forward":
            if self.by_transforms:
                return torch.func.jvp(inner, (zero,), (zero + 1,))[1]
            with forward_ad.dual_level():
                slope = forward_ad.unpack_dual(inner(forward_ad.make_dual(zero, zero + 1))).tangent
        elif self.by_transforms:
            return torch.func.grad(inner)(zero)
        elif (y := inner(zero.requires_grad_())).requires_grad:
            # Given edges and not tensors, `grad` leaves the modes on for the backward pass.
            edges, again = map(get_gradient_edge, (y, zero)), "reverse" in self.modes[: len(steps)]
            (slope,) = torch.autograd.grad(
                *[[e] for e in edges], [torch.ones_like(y)], True, again, allow_unused=True
            )  # type: ignore[call-overload]
        else:
            slope = None
        return zero.detach() if slope is None else slope


def nestings(order: int, forward: bool) -> list[Nesting]:
    """Only torch.func nests forward mode in itself. Elsewhere both front ends count."""
    words = [*itertools.product(("reverse", "forward")[: 1 + forward], repeat=order)]
    by_autograd = [Nesting(word) for word in words if word.count("forward") < 2]
    return by_autograd + [Nesting(word, True) for word in words if "forward" in word and order > 1]
