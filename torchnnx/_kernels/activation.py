"""The activation kernel, and the sums and copies that carry the derivatives of a bias."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchnnx._activation_table import ROWS
from torchnnx._kernels import composed
from torchnnx._kernels.backend import backend_for
from torchnnx._layout import along, is_dense

# As in csrc/core/activation.h.
MULTIPLIERS = 4
_MAX_ORDER = 16
_MAX_RANK = 6
_SIGN_BLOCK = 512

_LARGE_BYTES = 8 << 20
_NO_MULTIPLIERS = (None,) * MULTIPLIERS


def allocate_activation(x: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(x) if x.ndim <= _MAX_RANK else x.new_empty(x.shape)


def activation(x: Tensor, bias: Tensor | None, parameter: Tensor | None, *rest: Any) -> Tensor:
    """`rest` is the multipliers, then name, first, second, dim, order and parameter_order."""
    result, backend = allocate_activation(x), backend_for(x)
    multipliers, options = rest[:MULTIPLIERS], rest[MULTIPLIERS:]
    order = options[-2]
    if order > 1 and options[0] in ROWS and order > ROWS[options[0]].degree:
        multipliers, options = _NO_MULTIPLIERS, (*options[:4], 3, 0)  # only zeros to write
    elif order > _MAX_ORDER or options[-1] > _MAX_ORDER:
        backend = composed
    if x.ndim > _MAX_RANK:
        x = x.contiguous()
        multipliers = tuple(None if each is None else each.contiguous() for each in multipliers)
    backend.activation(result, x, bias, parameter, multipliers, *options)
    return result


def activate(x: Tensor, spec: Any, cotangent: Tensor | None = None) -> Tensor:
    """f(x), or cotangent * f'(x), for a `spec` of None, name, first and second."""
    _, name, first, second = spec
    multipliers, order = (cotangent, None, None, None), 0 if cotangent is None else 1
    if x.ndim > _MAX_RANK:
        return activation(x, None, None, *multipliers, name, first, second, 1, order, 0)
    result = torch.empty_like(x)
    backend_for(x).activation(result, x, None, None, multipliers, name, first, second, 1, order, 0)
    return result


def activate_into(result: Tensor, x: Tensor, parameter: Tensor | None, *named: Any) -> None:
    """`result` is dense and may be `x`; `named` is name, first and second."""
    backend_for(x).activation(result, x, None, parameter, _NO_MULTIPLIERS, *named, 1, 0, 0)


def signs_pay(x: Tensor) -> bool:
    """Whether x will have left the near caches by the backward pass, and has a kernel for signs."""
    return x.nbytes > 2 << 20 and hasattr(backend_for(x), "signed_scale") and is_dense(x)


def leaky_relu_with_signs(x: Tensor, slope: float) -> tuple[Tensor, Tensor]:
    blocks = -(-x.numel() // _SIGN_BLOCK)
    y, signs = torch.empty_like(x), x.new_empty(blocks * _SIGN_BLOCK // 8, dtype=torch.uint8)
    backend_for(x).signed_scale(y, signs, x, slope, True)
    return y, signs


def scale_by_signs(values: Tensor, signs: Tensor, slope: float) -> Tensor:
    """`values` has the strides of the tensor that the signs are of."""
    result = torch.empty_like(values)
    backend_for(values).signed_scale(result, signs.contiguous(), values, slope, False)
    return result


def zeros_like(x: Tensor) -> Tensor:
    """The CPU kernel writes a large tensor past the caches, in a third of torch's time."""
    if x.is_cpu and x.nbytes >= _LARGE_BYTES and x.dtype in (torch.float32, torch.float64):
        return activation(x, None, None, *_NO_MULTIPLIERS, "relu", 0.0, 0.0, 1, 2, 0)
    return torch.zeros_like(x)


def allocate_channels(x: Tensor, dim: int) -> Tensor:
    return x.new_empty(x.shape[dim])


def channel_sum(x: Tensor, dim: int) -> Tensor:
    result = allocate_channels(x, dim)
    backend_for(x).channel_sum(result, x if is_dense(x) else x.clone(), dim)
    return result


def allocate_broadcast(values: Tensor, shape: Sequence[int], dim: int) -> Tensor:
    return values.new_empty(shape)


def channel_broadcast(values: Tensor, shape: Sequence[int], dim: int) -> Tensor:
    return allocate_broadcast(values, shape, dim).copy_(along(values, dim, len(shape)))


def channel_add(x: Tensor, values: Tensor, dim: int) -> Tensor:
    return torch.add(x, along(values, dim, x.ndim), out=allocate_activation(x))
