"""The ops that carry a jet forward, and the one that turns a jet into an ordinary tensor.

The activation and its gradient are single kernels. Their further derivatives are written with
the activation op and arithmetic, which have every order.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchnnx._autograd.activation import NAMED, derivative, total
from torchnnx._autograd.batching import fold, mapped_first, unfold
from torchnnx._autograd.channels import channel_add, channel_broadcast, channel_sum
from torchnnx._autograd.convolution import conv, conv_data_grad, conv_filter_grad
from torchnnx._autograd.primitive import Primitive, needed, needs_no_derivative, primals, register
from torchnnx._kernels import laplacian as kernels
from torchnnx._kernels.composed.laplacian import (
    chain,
    chain_grad,
    only_summed,
    parts,
    summed_product,
)
from torchnnx._kernels.laplacian import as_rows
from torchnnx._window import DENSE


def _derivatives(jet: Tensor, options: Sequence[Any], orders: range) -> list[Tensor]:
    point = (jet[:1], None, None)
    return [derivative(point, (), (*options[:3], 0, 0, 0), order) for order in orders]


def _activation_tangent(jet: Tensor, tangent: Tensor, options: Sequence[Any]) -> Tensor:
    """The change of `jet_activation` along `tangent`."""
    summed, (t, t_jacobian, t_laplacian) = options[3], parts(tangent)
    f1, f2, f3 = _derivatives(jet, options, range(1, 4))
    cross = 2 * f2 * summed_product(parts(jet)[1], t_jacobian, summed)
    rest = torch.cat([torch.zeros_like(t), f1 * t_jacobian, f1 * t_laplacian + cross])
    return t * chain(jet, (f1, f2, f3), summed) + rest


def _gradient_tangent(
    jet: Tensor, cotangent: Tensor, tangent: Tensor, options: Sequence[Any]
) -> Tensor:
    """The change of `jet_activation_grad` along the jet's `tangent`: a Hessian, so symmetric."""
    summed, (t, t_jacobian, _), g_laplacian = options[3], parts(tangent), cotangent[-1:]
    f2, f3, f4 = _derivatives(jet, options, range(2, 5))
    rest = [
        f2 * (cotangent[1:] * tangent[1:]).sum(0, keepdim=True)
        + 2 * f3 * g_laplacian * summed_product(parts(jet)[1], t_jacobian, summed),
        2 * f2 * g_laplacian * only_summed(t_jacobian, summed),
        torch.zeros_like(t),
    ]
    return t * chain_grad(jet, cotangent, (f2, f3, f4), summed) + torch.cat(rest)


def _after_channels(jet: Tensor, dim: int | None, size: int) -> Tensor:
    return mapped_first(jet, dim, size).transpose(0, 1)


def _batch_elementwise(
    op: Callable[..., Tensor], size: int, dims: Sequence[int | None], *args: Any
) -> tuple[Tensor, int]:
    jets = [_after_channels(jet, dim, size) for jet, dim in zip(args, dims, strict=False)]
    return op(*jets, *args[len(dims) :]), 1


class JetActivation(Primitive):
    schema = f"jet_activation(Tensor jet, {NAMED}, int summed) -> Tensor"
    kernel = staticmethod(kernels.jet_activation)
    allocate = staticmethod(kernels.allocate_like)

    @staticmethod
    def save(ctx: Any, result: Tensor, *args: Any) -> Sequence[Tensor]:
        ctx.options = args[1:]
        return args[:1]

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        return (jet_activation_grad(*ctx.saved_tensors, *cotangents, *ctx.options),)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        return _activation_tangent(primals(ctx)[0], tangents[0], ctx.options)

    @staticmethod
    def batch(size: int, dims: Sequence[int | None], *args: Any) -> tuple[Tensor, int]:
        return _batch_elementwise(jet_activation, size, dims, *args)


class JetActivationGrad(Primitive):
    schema = f"jet_activation_grad(Tensor jet, Tensor cotangent, {NAMED}, int summed) -> Tensor"
    kernel = staticmethod(kernels.jet_activation_grad)
    allocate = staticmethod(kernels.allocate_like)

    @staticmethod
    def save(ctx: Any, result: Tensor, *args: Any) -> Sequence[Tensor]:
        ctx.options = args[2:]
        return args[:2]

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        (along,), (jet, cotangent), wanted = cotangents, ctx.saved_tensors, needed(ctx)
        return (
            _gradient_tangent(jet, cotangent, along, ctx.options) if wanted[0] else None,
            _activation_tangent(jet, along, ctx.options) if wanted[1] else None,
        )

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        (jet, cotangent), terms = primals(ctx), []
        if tangents[0] is not None:
            terms.append(_gradient_tangent(jet, cotangent, tangents[0], ctx.options))
        if tangents[1] is not None:
            terms.append(jet_activation_grad(jet, tangents[1], *ctx.options))
        return total(terms)

    @staticmethod
    def batch(size: int, dims: Sequence[int | None], *args: Any) -> tuple[Tensor, int]:
        return _batch_elementwise(jet_activation_grad, size, dims, *args)


def dense_gradients(
    jet: Tensor, weight: Tensor, y: Tensor, wanted: Sequence[bool]
) -> Sequence[Any]:
    """The `wanted` gradients of `jet_dense`, for the cotangent `y`."""
    if needs_no_derivative((y, jet, weight)):
        return kernels.jet_dense_grads(jet, weight, y, wanted)
    rows = as_rows(y)
    return (
        conv_data_grad(rows, weight, None, *DENSE).view(jet.shape) if wanted[0] else None,
        conv_filter_grad(as_rows(jet), rows, *DENSE) if wanted[1] else None,
        channel_sum(y[:1], y.ndim - 1) if wanted[2] else None,
    )


class JetDense(Primitive):
    """One matrix product for all channels. The bias belongs to the value alone."""

    schema = "jet_dense(Tensor jet, Tensor weight, Tensor? bias) -> Tensor"
    kernel = staticmethod(kernels.jet_dense)
    allocate = staticmethod(kernels.allocate_dense)
    follows_autocast = True

    @staticmethod
    def save(ctx: Any, result: Tensor, *args: Any) -> Sequence[Tensor]:
        return args[:2]

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        jet, weight = ctx.saved_tensors
        return dense_gradients(jet, weight, cotangents[0], needed(ctx))

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        jet, weight = primals(ctx)
        terms: list[Tensor] = []
        for a, b in ((tangents[0], weight), (jet, tangents[1])):
            if a is not None and b is not None:
                terms.append(jet_dense(a, b, None if terms else tangents[2]))
        if terms:
            return total(terms)
        value = channel_broadcast(tangents[2], (1, *jet.shape[1:-1], len(weight)), jet.ndim - 1)
        return torch.cat([value, *[torch.zeros_like(value)] * (len(jet) - 1)])

    @staticmethod
    def batch(size: int, dims: Sequence[int | None], *args: Any) -> tuple[Tensor, int]:
        jet, weight, bias = args
        if dims[1] is None and dims[2] is None:
            return jet_dense(_after_channels(jet, dims[0], size), weight, bias), 1
        jet = mapped_first(jet, dims[0], size).movedim(0, -2).flatten(-2)  # a group for each
        y = conv(as_rows(jet), fold(weight, dims[1], size, 0), None, (), size, *DENSE[2:])
        y, last = y.view(*jet.shape[:-1], y.shape[1]), jet.ndim - 1
        if bias is not None:
            y = torch.cat([channel_add(y[:1], fold(bias, dims[2], size, 0), last), y[1:]])
        return unfold(y, size, last)


class Taylor(Primitive):
    """value + jacobian . offset + laplacian |offset|^2 / (2 summed), at an `offset` of zeros.

    That is the jet's value, but as a function of the offset it also has the jet's gradient and
    Laplacian, and those two decide the gradient and Laplacian of anything computed from it.
    `offset` is (B, d), and the B rows lie along the value's `axis`, counted from the end.
    """

    schema = "taylor(Tensor jet, Tensor offset, int axis, int summed) -> Tensor"
    kernel = staticmethod(kernels.jet_value)
    allocate = staticmethod(kernels.jet_value)

    @staticmethod
    def save(ctx: Any, result: Tensor, *args: Any) -> Sequence[Tensor]:
        ctx.options = args[2:]
        return args[:2]

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        (jet, offset), (axis, summed), wanted = ctx.saved_tensors, ctx.options, needed(ctx)
        by_row = (math.prod(jet.shape[1:][:axis]), len(offset), -1)
        cotangent, offset = cotangents[0].reshape(by_row), offset.t().to(jet.dtype)
        gradients: list[Tensor | None] = [None, None]
        if wanted[0]:
            square = summed_product(offset, offset, summed) / (2 * summed)
            terms = torch.cat([torch.ones_like(square), offset, square])
            gradients[0] = (terms[:, None, :, None] * cotangent).reshape(jet.shape)
        if wanted[1]:
            weights = (jet[1:].reshape(len(jet) - 1, *by_row) * cotangent).sum((1, 3))
            gradients[1] = (weights[:-1] + weights[-1] * only_summed(offset, summed) / summed).t()
        return gradients

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        if tangents[0] is None:  # the offset is private to one reverse-mode level: it never moves
            return torch.zeros_like(primals(ctx)[0][0])
        return taylor(tangents[0], primals(ctx)[1], *ctx.options)

    @staticmethod
    def batch(size: int, dims: Sequence[int | None], *args: Any) -> tuple[Tensor, int]:
        return taylor(_after_channels(args[0], dims[0], size), *args[1:]), 0


jet_activation = register(JetActivation)
jet_activation_grad = register(JetActivationGrad)
jet_dense = register(JetDense)
taylor = register(Taylor)
