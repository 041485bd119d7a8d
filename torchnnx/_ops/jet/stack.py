"""A CPU jet, (channels, points, width), through several dense layers as one kernel and one node."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchnnx._base.activation_table import Formula
from torchnnx._base.internals import autocast_enabled
from torchnnx._core.declare import declare, without_residual
from torchnnx._core.kinds import Fused
from torchnnx._core.op import Gradients
from torchnnx._core.schema import TensorList
from torchnnx._core.smooth import scattered
from torchnnx._kernels import backend
from torchnnx._ops.jet import programs
from torchnnx._ops.jet.dense import JetDense, jet_dense
from torchnnx._ops.jet.elementwise import activated, check_channels, fuses, jet_function_grad

_POINT_GROUP, _FEW_INPUTS = 16, 16  # as in csrc/core/jet.h
_MOST_CHANNELS = 256  # a chunk has a whole group of points, in every channel
_WIDEST = 256  # beyond this, the weights would not stay in cache beside the points


class Formulas(NamedTuple):
    """The activation after each layer. An empty name means none."""

    names: Sequence[str]
    firsts: Sequence[float]
    seconds: Sequence[float]


def _layers(parameters: Sequence[Any], formulas: Formulas) -> Iterator[tuple[Any, Any, Formula]]:
    """`parameters` holds each layer's weight and bias in turn."""
    return zip(parameters[::2], parameters[1::2], map(Formula, *formulas), strict=True)


def _for_kernel(parameters: Sequence[Any], formulas: Formulas) -> list[Any]:
    dense = [None if each is None else each.contiguous() for each in parameters]
    return list(zip(dense[::2], dense[1::2], *formulas, strict=True))


class JetStack(Fused[tuple[Tensor, Tensor]], name="jet_stack"):
    """The last layer's jet, and the kernel's own record of the jets before each activation."""

    jet: Tensor
    parameters: TensorList
    formulas: Formulas
    plan: str

    has_residual = keeps = True

    def fits(self, records: bool) -> bool:
        jet, width = self.jet, self.jet.shape[-1]
        if jet.dtype not in (torch.float32, torch.float64) or autocast_enabled():
            return False
        if jet.numel() == 0 or len(jet) > _MOST_CHANNELS or not fuses(self.plan, 1):
            return False
        for weight, bias, _ in _layers(self.parameters, self.formulas):
            shape: Sequence[int] = () if weight is None else weight.shape
            if shape[1:] != (width,) or not 0 < min(shape) <= max(shape) <= _WIDEST:
                return False
            if bias is not None and bias.shape != shape[:1]:
                return False
            width = shape[0]
        present = [each for each in self.parameters if each is not None]
        alike = all(each.dtype is jet.dtype and each.is_cpu for each in present)
        return alike and backend.runs_cpu_kernels(jet)

    def decompose(self) -> tuple[Tensor, Tensor]:
        jet = self.jet
        for weight, bias, formula in _layers(self.parameters, self.formulas):
            jet = jet_dense(jet, weight, bias)
            jet = activated(jet, formula, self.plan) if formula.name else jet
        return jet, jet.new_empty(0)

    def _widths(self) -> list[int]:
        return [0 if weight is None else weight.shape[0] for weight in self.parameters[::2]]

    def allocate(self) -> tuple[Tensor, Tensor]:
        (channels, points, inputs), widths = self.jet.shape, self._widths()
        kept = widths[int(inputs <= _FEW_INPUTS) : None if self.formulas.names[-1] else -1]
        saved = self.jet.new_empty(channels, points + -points % _POINT_GROUP, sum(kept))
        return self.jet.new_empty(channels, points, widths[-1]), saved

    def fill(self, result: tuple[Tensor, Tensor | None]) -> None:
        layers = _for_kernel(self.parameters, self.formulas)
        check_channels(self.plan, self.jet)
        backend.cpu.jet_stack(
            *result, self.jet.contiguous(), layers, programs.activation(self.plan)
        )

    def compute_value(self) -> Tensor:
        result = self.jet.new_empty(*self.jet.shape[:-1], self._widths()[-1])
        self.fill((result, None))
        return result

    def products(self) -> int:
        weights = sum(weight.numel() for weight in self.parameters[::2] if weight is not None)
        return self.jet.shape[:-1].numel() * weights

    def spares_asking(self, flags: Sequence[bool], cotangent: Tensor) -> bool:
        return not flags[0]  # the others are many leaves

    def backward(self, wanted: Any, cotangent: Tensor) -> Gradients:
        flags, options = [wanted.jet, *wanted.parameters], (self.formulas, self.plan)
        operands = (cotangent, self.kept, self.jet, self.parameters)
        return tuple(scattered(jet_stack_grad(*operands, *options, flags), flags))


class JetStackGrad(Fused[list[Tensor]], name="jet_stack_grad"):
    """The `wanted` gradients of the jet and the parameters. It has no derivatives of its own."""

    cotangent: Tensor
    jets: Tensor
    jet: Tensor
    parameters: TensorList
    formulas: Formulas
    plan: str
    wanted: Sequence[bool]

    def fits(self, records: bool) -> bool:
        return not records and self.jets.ndim == self.jet.ndim

    def decompose(self) -> list[Tensor]:
        jet, steps = self.jet, []
        for weight, bias, formula in _layers(self.parameters, self.formulas):
            z = jet_dense(jet, weight, bias)
            steps.append((JetDense(jet, weight, bias), z, formula))
            jet = activated(z, formula, self.plan) if formula.name else z
        gradients: list[Any] = [self.cotangent]
        for i, (layer, z, formula) in reversed(list(enumerate(steps))):
            y = gradients[0]
            y = jet_function_grad(z, None, y, formula, 0, self.plan)[0] if formula.name else y
            flags = (i > 0 or self.wanted[0], *self.wanted[1 + 2 * i : 3 + 2 * i])
            gradients[:1] = layer.backward(JetDense.schema.make(*flags), y)
        return [each for each in gradients if each is not None]

    def allocate(self) -> list[Tensor]:
        pairs: Any = zip((self.jet, *self.parameters), self.wanted, strict=True)
        dense = torch.contiguous_format
        return [torch.empty_like(each, memory_format=dense) for each, flag in pairs if flag]

    def fill(self, result: list[Tensor]) -> None:
        by_jet, *others = scattered(result, self.wanted)
        by_layer = list(zip(others[::2], others[1::2], strict=True))
        jets = (self.cotangent.contiguous(), self.jets.contiguous(), self.jet.contiguous())
        layers = _for_kernel(self.parameters, self.formulas)
        check_channels(self.plan, self.jet)
        program = programs.activation_gradient(self.plan, 0, True)
        backend.cpu.jet_stack_grad(by_jet, by_layer, *jets, layers, program)

    def products(self) -> int:
        weights = [0 if weight is None else weight.numel() for weight in self.parameters[::2]]
        by_jets = sum(weights if self.wanted[0] else weights[1:])
        by_weights = sum(n for n, flag in zip(weights, self.wanted[1::2], strict=True) if flag)
        return self.jet.shape[:-1].numel() * (by_jets + by_weights)


declare(JetStack)
jet_stack = without_residual(JetStack)
jet_stack_grad = declare(JetStackGrad)
