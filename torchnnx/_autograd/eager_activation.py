"""What plain eager tensors allow: short ways past the general op, and working in place."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchnnx._autograd.activation import Spec, apply, derivative
from torchnnx._autograd.internals import hooks_saved_tensors, is_plain_eager, profiler_enabled
from torchnnx._autograd.leaky_signs import record_leaky
from torchnnx._autograd.primitive import Primitive, eager_apply
from torchnnx._kernels import activation as kernels
from torchnnx._layout import is_dense


class Activate(Primitive):
    kernel: ClassVar[Any] = staticmethod(kernels.activate)

    @staticmethod
    def save(ctx: Any, result: Tensor, *args: Any) -> Sequence[Tensor]:
        x, ctx.spec = args
        return (result if ctx.spec[1] == "relu" else x,)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        (x,) = ctx.saved_tensors
        return (derivative((x, None, None), cotangents, (*ctx.spec[1:], 1, 0, 0), 1),)

    @staticmethod
    def plain_backward(ctx: Any, cotangent: Tensor) -> Any:
        return kernels.activate(ctx.saved_tensors[0], ctx.spec, cotangent), None


class ActivateInPlace(Activate):
    """Records that `x` is overwritten. `source` is a copy of it, unless the output suffices.

    The caller writes only afterwards, so that a tensor which autograd refuses is left unchanged.
    """

    kernel = staticmethod(lambda x, source, spec: x)

    @staticmethod
    def save(ctx: Any, result: Tensor, *args: Any) -> Sequence[Tensor]:
        _, source, ctx.spec = args
        ctx.mark_dirty(result)
        return (result if source is None else source,)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        (gradient,) = Activate.backward(ctx, *cotangents)
        if is_dynamo_compiling() and ctx.needs_input_grad[1]:  # compiled autograd cannot add None
            return gradient, torch.zeros_like(gradient)
        return (gradient,)

    @staticmethod
    def plain_backward(ctx: Any, cotangent: Tensor) -> Any:
        return *Activate.plain_backward(ctx, cotangent), None


_SIGMOID = Spec(None, "sigmoid", 0.0, 0.0)


def _halves(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    half = x.shape[dim] // 2
    return x.narrow(dim, 0, half), x.narrow(dim, half, half)


def _glu(x: Tensor, dim: int) -> Tensor:
    gain, gate = _halves(x, dim)
    return apply(_SIGMOID, gate, gain=gain)


class Glu(Primitive):
    """Joins the two halves of the gradient, where autograd would pad each with zeros and add."""

    kernel = staticmethod(_glu)

    @staticmethod
    def save(ctx: Any, result: Tensor, *args: Any) -> Sequence[Tensor]:
        ctx.dim = args[1]
        return args[:1]

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        gain, gate = _halves(ctx.saved_tensors[0], ctx.dim)
        point, options = (gate, None, None), (*_SIGMOID[1:], 1, 0, 0)
        by_gain = derivative(point, cotangents, options, 0)
        by_gate = derivative(point, (*cotangents, gain), options, 1)
        return (torch.cat((by_gain, by_gate), ctx.dim),)


_record_glu = eager_apply(Glu)
_record = eager_apply(Activate)
_record_in_place = eager_apply(ActivateInPlace)


def gated(x: Tensor, dim: int) -> Tensor:
    return _record_glu(x, dim) if is_plain_eager((x,)) else _glu(x, dim)


def activated(spec: Spec, x: Tensor) -> Tensor:
    if spec[0] is not None or not is_plain_eager((x,)) or profiler_enabled():
        return apply(spec, x)
    if not (x.requires_grad and torch.is_grad_enabled()):
        return kernels.activate(x, spec)
    if spec[1] == "leaky_relu" and kernels.signs_pay(x) and not hooks_saved_tensors():
        return record_leaky(x, spec.first)
    return _record(x, spec)


def activated_in_place(spec: Spec, x: Tensor) -> Tensor:
    if spec.parameter is not None or not is_plain_eager((x,)) or not _can_overwrite(x):
        return x.copy_(apply(spec, x.clone()))
    if x.requires_grad and torch.is_grad_enabled():
        _record_in_place(x, None if spec.output_suffices() else x.clone(), spec)
    else:
        torch.autograd.graph.increment_version(x)
    untracked = x.data  # a write through it is not counted a second time
    kernels.activate_into(untracked, untracked, *spec)
    return x


def _can_overwrite(x: Tensor) -> bool:
    return is_dense(x) and (not x.is_inference() or torch.is_inference_mode_enabled())
