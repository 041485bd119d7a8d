"""leaky_relu on a large, plain CPU tensor: its derivatives read a bit for each element, not x.

x is still saved, to keep the zero derivative on the graph and for any pass that is not plain.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torchnnx._autograd.activation import derivative
from torchnnx._autograd.internals import is_plain_eager, profiler_enabled
from torchnnx._autograd.primitive import Primitive, eager_apply, needed, records_gradient
from torchnnx._autograd.pruning import send_zeros, zeros_can_be_skipped
from torchnnx._kernels import activation as kernels


def _derivative(x: Tensor, factors: Sequence[Tensor], slope: float, order: int) -> Tensor:
    return derivative((x, None, None), factors, ("leaky_relu", slope, 0.0, 1, 0, 0), order)


def _pullback(ctx: Any, x: Tensor, cotangent: Tensor, signs: Tensor) -> Tensor:
    tensors = (x, cotangent, signs)
    if not is_plain_eager(tensors) or profiler_enabled() or cotangent.stride() != ctx.strides:
        return _derivative(x, (cotangent,), ctx.slope, 1)
    apply = _record_pullback if records_gradient(tensors) else LeakyPullback.kernel
    return apply(*tensors, ctx.slope)


class Leaky(Primitive):
    kernel = staticmethod(kernels.leaky_relu_with_signs)

    @staticmethod
    def save(ctx: Any, result: Sequence[Tensor], *args: Any) -> Sequence[Tensor]:
        x, ctx.slope = args
        ctx.strides = x.stride()
        return x, result[1]

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        x, signs = ctx.saved_tensors
        return (_pullback(ctx, x, cotangents[0], signs),)


class LeakyPullback(Primitive):
    kernel = staticmethod(lambda x, *args: kernels.scale_by_signs(*args))

    @staticmethod
    def save(ctx: Any, result: Tensor, *args: Any) -> Sequence[Tensor]:
        ctx.slope, ctx.strides = args[3], args[1].stride()
        return args[:3]

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        (along,), (x, cotangent, signs), wanted = cotangents, ctx.saved_tensors, needed(ctx)
        if not wanted[0]:
            by_x = None
        elif zeros_can_be_skipped(x):
            by_x = send_zeros(ctx, 0, x)
        else:
            by_x = _derivative(x, (along, cotangent), ctx.slope, 2)
        return by_x, _pullback(ctx, x, along, signs) if wanted[1] else None


record_leaky = eager_apply(Leaky, first_result=True)
_record_pullback = eager_apply(LeakyPullback)
