"""One op for every mode of resampling, and for its transpose."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from torchnnx._base.layout import empty
from torchnnx._core.batching import fold, mapped_first, unfold
from torchnnx._core.declare import declare
from torchnnx._core.schema import Size
from torchnnx._core.zeros import Anchored
from torchnnx._kernels.backend import backend_for

PADDINGS = ("constant", "reflect", "replicate", "circular")
NEAREST = ("nearest", "nearest-exact")
IN_FLOAT32 = "float32 "  # before one of those: positions are float32 whatever the dtype
# In these, stock's gradient depends on the input, with a zero derivative.
_ANCHORED = ("reflect", "replicate", "mean")


class Plan(NamedTuple):
    """The lists have an entry for each of up to three last axes."""

    mode: str
    inputs: Sequence[Size]
    outputs: Sequence[Size]
    lows: Sequence[Size]  # the padding before the inputs
    factors: Sequence[float]  # the scale factors, or 0 to take one from the sizes
    align_corners: bool
    value: float  # of constant padding
    transposed: bool
    channels_last: bool

    def linear_part(self, transposed: bool) -> "Plan":
        lists = self.inputs, self.outputs, self.lows, self.factors
        return Plan(self.mode, *lists, self.align_corners, 0.0, transposed, self.channels_last)


def _as_stock_picks(plan: Plan, x: Tensor) -> tuple[str, Sequence[float]]:
    """The mode and factors that pick the inputs of stock's `nearest`, whose kernels disagree.

    This asks about sizes, so it is no part of the plan, whose sizes may be symbolic.
    """
    mode, is_image = plan.mode, len(plan.inputs) == 2
    if mode in NEAREST and (not x.is_cpu or (is_image and sum(plan.outputs) <= 128)):
        mode = IN_FLOAT32 + mode
    # Stock's kernel ignores the factor of an axis whose size grows by one of these ratios.
    exact = (1, 2) * (mode == IN_FLOAT32 + "nearest") if x.is_cpu else (1,) * is_image
    axes = zip(plan.inputs, plan.outputs, plan.factors, strict=True)
    return mode, [0.0 if after / before in exact else factor for before, after, factor in axes]


class Resample(Anchored, name="resample"):
    x: Tensor
    anchor: Tensor | None
    plan: Plan

    def allocate(self) -> Tensor:
        plan = self.plan
        sizes = plan.inputs if plan.transposed else plan.outputs
        return empty(self.x, (*self.x.shape[: -len(sizes)], *sizes), plan.channels_last)

    def fill(self, result: Tensor) -> None:
        x, plan = self.x, self.plan
        first = x.ndim - len(plan.inputs)
        if x.shape[first:] != tuple(plan.outputs if plan.transposed else plan.inputs):
            raise ValueError(f"torchnnx: x has shape {tuple(x.shape)}, which does not fit {plan}")
        if x.numel() == 0 or result.numel() == 0:
            result.fill_(plan.value)
            return
        mode, factors = (
            _as_stock_picks(plan, x) if "nearest" in plan.mode else (plan.mode, plan.factors)
        )
        options = mode, plan.lows, factors, plan.align_corners, plan.transposed
        if plan.channels_last:
            x, result, first = x.movedim(1, -1), result.movedim(1, -1), first - 1
        backend_for(x).resample(result, x.contiguous(), *options, first, plan.value)

    def saved(self, args: tuple[Any, ...], result: Any) -> tuple[Tensor | None, ...]:
        is_first = self.anchor is None and self.plan.mode in _ANCHORED
        return None, self.x if is_first else self.anchor

    def transpose(self, cotangent: Tensor) -> Tensor:
        return resample(cotangent, self.anchor, self.plan.linear_part(not self.plan.transposed))

    def jvp(self, tangent: Any) -> Tensor:
        anchor: Any = self.anchor
        x = anchor.new_zeros(self.first_shape) if tangent.x is None else tangent.x
        return resample(x, anchor, self.plan.linear_part(self.plan.transposed))

    def batch(self, size: int, dims: Any) -> tuple[Any, int]:
        if self.plan.channels_last:
            return unfold(self.over(fold(self.x, dims.x, size, 0), self.anchor), size, 0)
        return self.over(mapped_first(self.x, dims.x, size), self.anchor), 0


resample = declare(Resample)
