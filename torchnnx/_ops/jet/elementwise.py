"""The product of two jets, and a function of one. Each is one kernel, and so is its gradient.

A function's derivative is a product with another function, and a product's is a transposed product,
so these ops have every order.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchnnx._base.activation_table import Formula
from torchnnx._core.batching import mapped_first
from torchnnx._core.declare import declare
from torchnnx._core.kinds import Bilinear, Fused, total
from torchnnx._core.op import Gradients, Op
from torchnnx._kernels.backend import backend_for
from torchnnx._kernels.jet_terms import DERIVATIVES
from torchnnx._ops.activation.pointwise import at
from torchnnx._ops.jet import programs
from torchnnx._ops.jet.plan import plan_of

NO_FORMULA = Formula("")


def after_channels(jet: Tensor, dim: int | None, size: int) -> Tensor:
    """The jet with its mapped axis second."""
    return mapped_first(jet, dim, size).transpose(0, 1)


def without_value(jet: Tensor) -> Tensor:
    return torch.cat([torch.zeros_like(jet[:1]), jet[1:]])


def check_channels(plan: str, *jets: Tensor) -> None:
    count = len(plan_of(plan))
    for jet in jets:
        if jet.shape[:1] != (count,):
            raise ValueError(
                f"torchnnx: a jet has shape {tuple(jet.shape)}; expected ({count}, ...)"
            )


def _like(jet: Tensor) -> Tensor:
    return torch.empty_like(jet, memory_format=torch.contiguous_format)


def _run(
    results: Sequence[Tensor], operands: Sequence[Tensor], program: bytes, formula: Formula
) -> None:
    dense = [each.contiguous() for each in operands]
    backend_for(dense[0]).jet_program(results, dense, program, *formula)


def _batched(op: Any, size: int, dims: Any) -> tuple[Any, int]:
    pairs = zip(op.tensors(), dims.tensors(), strict=True)
    return op.over(*[t if t is None else after_channels(t, dim, size) for t, dim in pairs]), 1


class JetProduct(Bilinear, name="jet_product"):
    """If `transposed`, `b` is a product's cotangent, and the result that of a's fellow factor."""

    a: Tensor
    b: Tensor
    plan: str
    transposed: bool

    follows_autocast = False
    batch = _batched

    def allocate(self) -> Tensor:
        return _like(self.a)

    def fill(self, result: Tensor) -> None:
        check_channels(self.plan, self.a, self.b)
        _run([result], [self.a, self.b], programs.product(self.plan, self.transposed), NO_FORMULA)

    def backward(self, wanted: Any, cotangent: Tensor) -> Gradients:
        a, b, plan = self.a, self.b, self.plan
        if self.transposed:
            by_a = jet_product(cotangent, b, plan, True) if wanted.a else None
            return by_a, jet_product(a, cotangent, plan, False) if wanted.b else None
        if wanted.a and wanted.b:
            return tuple(jet_product_grad(a, b, cotangent, plan))
        by_a = jet_product(b, cotangent, plan, True) if wanted.a else None
        return by_a, jet_product(a, cotangent, plan, True) if wanted.b else None


class JetProductGrad(Fused[list[Tensor]], name="jet_product_grad"):
    a: Tensor
    b: Tensor
    cotangent: Tensor
    plan: str

    def fits(self, records: bool) -> bool:
        return not records

    def decompose(self) -> list[Tensor]:
        return [jet_product(each, self.cotangent, self.plan, True) for each in (self.b, self.a)]

    def allocate(self) -> list[Tensor]:
        return [_like(self.a), _like(self.b)]

    def fill(self, result: list[Tensor]) -> None:
        check_channels(self.plan, *self.tensors())
        _run(result, self.tensors(), programs.product_gradient(self.plan), NO_FORMULA)


class JetFunction(Op[Tensor], name="jet_function"):
    """The jet of f, which is the formula's derivative of this `order`.

    Or else `derivatives` stacks f, f' and so on at the jet's value, which is then not read.
    """

    jet: Tensor
    derivatives: Tensor | None
    formula: Formula
    order: int
    plan: str

    batch = _batched

    def allocate(self) -> Tensor:
        return _like(self.jet)

    def fill(self, result: Tensor) -> None:
        check_channels(self.plan, self.jet)
        if self.derivatives is None:
            _run([result], [self.jet], programs.activation(self.plan, self.order), self.formula)
        else:
            _check_derivatives(self.plan, self.derivatives)
            _run([result], self.tensors(), programs.function(self.plan), NO_FORMULA)

    def slopes(self) -> Tensor:
        """The jet of f'."""
        if self.derivatives is None:
            return activated(self.jet, self.formula, self.plan, self.order + 1)
        return self.over(self.jet, without_value(self.derivatives).roll(-1, 0))

    def backward(self, wanted: Any, cotangent: Tensor) -> Gradients:
        found = jet_function_grad(self.jet, self.derivatives, cotangent, *self.options())
        return found[0], None if self.derivatives is None else found[1]

    def jvp(self, tangent: Any) -> Tensor:
        if self.derivatives is None:
            return jet_product(self.slopes(), tangent.jet, self.plan, False)
        terms = [] if tangent.derivatives is None else [self.over(self.jet, tangent.derivatives)]
        if tangent.jet is not None:
            moved = jet_product(self.slopes(), without_value(tangent.jet), self.plan, False)
            terms.append(without_value(moved))
        return total(terms)


def _check_derivatives(plan: str, derivatives: Tensor) -> None:
    count = plan_of(plan).order + 1
    if derivatives.shape[:1] != (count,):
        shape = tuple(derivatives.shape)
        raise ValueError(f"torchnnx: derivatives has shape {shape}; expected ({count}, ...)")


class JetFunctionGrad(Fused[list[Tensor]], name="jet_function_grad"):
    """The gradient of the jet, and of the derivatives if there are any."""

    jet: Tensor
    derivatives: Tensor | None
    cotangent: Tensor
    formula: Formula
    order: int
    plan: str

    def fits(self, records: bool) -> bool:
        return not records and (self.derivatives is not None or fuses(self.plan, self.order + 1))

    def decompose(self) -> list[Tensor]:
        function = JetFunction(self.jet, self.derivatives, *self.options())
        by_jet = jet_product(function.slopes(), self.cotangent, self.plan, True)
        if self.derivatives is None:
            return [by_jet]
        count, shape = len(self.derivatives), self.derivatives.shape
        units = torch.eye(count, dtype=by_jet.dtype, device=by_jet.device)
        units = units.view(count, count, *[1] * (len(shape) - 1))
        powers = [function.over(self.jet, unit.expand(shape)) for unit in units]
        by_derivatives = [jet_product(each, self.cotangent, self.plan, True)[0] for each in powers]
        return [without_value(by_jet), torch.stack(by_derivatives)]

    def allocate(self) -> list[Tensor]:
        return [_like(each) for each in (self.jet, self.derivatives) if each is not None]

    def fill(self, result: list[Tensor]) -> None:
        check_channels(self.plan, self.jet, self.cotangent)
        if self.derivatives is None:
            program = programs.activation_gradient(self.plan, self.order)
            _run(result, [self.jet, self.cotangent], program, self.formula)
        else:
            _check_derivatives(self.plan, self.derivatives)
            _run(result, self.tensors(), programs.function_gradient(self.plan), NO_FORMULA)


jet_product = declare(JetProduct)
jet_product_grad = declare(JetProductGrad)
jet_function = declare(JetFunction)
jet_function_grad = declare(JetFunctionGrad)


def fuses(plan: str, order: int) -> bool:
    """Whether the kernel has the derivatives for a jet of an activation's derivative."""
    return order + plan_of(plan).order < DERIVATIVES


def activated(jet: Tensor, formula: Formula, plan: str, order: int = 0) -> Tensor:
    if fuses(plan, order):
        return jet_function(jet, None, formula, order, plan)
    value, orders = at(jet[:1], formula, dim=0), range(order, order + plan_of(plan).order + 1)
    derivatives = torch.cat([value.along((), n) for n in orders])
    return jet_function(jet, derivatives, NO_FORMULA, 0, plan)
