"""A plain CPU jet through several dense layers, as one kernel and one node of the graph.

A pass that is itself differentiated or transformed runs the layers again, one op each.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torchnnx._autograd.internals import (
    autocast_enabled,
    hooks_saved_tensors,
    is_plain_eager,
    profiler_enabled,
)
from torchnnx._autograd.laplacian import (
    dense_gradients,
    jet_activation,
    jet_activation_grad,
    jet_dense,
)
from torchnnx._autograd.primitive import Primitive, eager_apply, records_gradient
from torchnnx._autograd.pruning import needed_as_one
from torchnnx._kernels import jet_stack as kernels
from torchnnx._kernels.jet_stack import Activations


class JetStack(Primitive):
    """The arguments are the jet, the parameters, and one pair of the activations and `summed`."""

    @staticmethod
    def kernel(jet: Tensor, *rest: Any) -> Any:
        activations, summed = rest[-1]
        return kernels.jet_stack(jet, rest[:-1], activations, summed, True)

    @staticmethod
    def save(ctx: Any, result: Sequence[Tensor], *args: Any) -> Sequence[Tensor | None]:
        ctx.options = args[-1]
        return result[1], *args[:-1]

    @staticmethod
    def plain_backward(ctx: Any, cotangent: Tensor) -> Any:
        (saved, *tensors), (activations, summed) = ctx.saved_tensors, ctx.options
        wanted = needed_as_one(ctx, 1)
        gradients = kernels.jet_stack_grads(cotangent, saved, tensors, activations, summed, wanted)
        return *gradients, None

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        (gradient,), (_, jet, *parameters) = cotangents, ctx.saved_tensors
        (activations, summed), wanted = ctx.options, needed_as_one(ctx, 1)
        steps = []
        for weight, bias, named in zip(parameters[::2], parameters[1::2], activations, strict=True):
            z = jet_dense(jet, weight, bias)
            steps.append((jet, weight, z, named))
            jet = jet_activation(z, *named, summed) if named[0] else z
        gradients: list[Tensor | None] = []
        for i, (jet, weight, z, named) in reversed(list(enumerate(steps))):
            if named[0]:
                gradient = jet_activation_grad(z, gradient, *named, summed)
            own = (i > 0 or wanted[0], *wanted[1 + 2 * i : 3 + 2 * i])
            gradient, *gradients[:0] = dense_gradients(jet, weight, gradient, own)
        return gradient, *gradients


_record = eager_apply(JetStack, first_result=True)


def jet_stack(
    jet: Tensor, parameters: Sequence[Any], activations: Activations, summed: int
) -> Tensor | None:
    """The last layer's jet, or None if these tensors need the layers one by one."""
    tensors = (jet, *parameters)
    if not is_plain_eager(tensors) or autocast_enabled() or profiler_enabled():
        return None
    records = records_gradient(tensors)
    if not kernels.fits(jet, parameters) or (records and hooks_saved_tensors()):
        return None
    points = jet if jet.ndim == 3 else jet.flatten(1, -2)
    if records:
        result = _record(points, *parameters, (activations, summed))
    else:
        result = kernels.jet_stack(points, parameters, activations, summed, False)[0]
    return result if jet.ndim == 3 else result.unflatten(1, jet.shape[1:-1])
