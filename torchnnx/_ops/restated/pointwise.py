"""Sums of exponentials, and functions whose stock rules are patched at single points."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchnnx._base import internals
from torchnnx._core.restated import FORWARD, REVERSE, restates

_TERMS = 12  # of a series in x², which serves below 1


@restates(FORWARD, "logsumexp")
def log_sum(input: Tensor, dim: Any = 0, keepdim: bool = False) -> Tensor:
    """With finite derivatives where the terms are -inf."""
    terms = input if input.is_complex() else input.clamp(min=torch.finfo(input.dtype).min)
    largest = terms.detach().real.amax(dim, keepdim=True)
    logarithm = (terms - largest).exp().sum(dim).log()
    return logarithm + largest.reshape(logarithm.shape)


@restates(REVERSE, "logaddexp")
def log_add(input: Tensor, other: Tensor) -> Tensor:
    return log_sum(torch.stack(torch.broadcast_tensors(input, other)))


@restates(REVERSE, "logaddexp2")
def _logaddexp2(input: Tensor, other: Tensor) -> Tensor:
    return log_add(input * math.log(2), other * math.log(2)) / math.log(2)


@restates(FORWARD, "log_softmax", F.log_softmax)
def _log_softmax(input: Tensor, dim: Any = None, dtype: Any = None, _stacklevel: int = 3) -> Tensor:
    x = torch.atleast_1d(input.to(dtype))
    dim = int(x.ndim not in (1, 3)) if dim is None else dim  # stock's old default
    return x - log_sum(x, dim).unsqueeze(dim)


@restates(FORWARD, "softmax", F.softmax, internals.safe_softmax)
def _softmax(input: Tensor, dim: Any = None, dtype: Any = None, _stacklevel: int = 3) -> Tensor:
    return _log_softmax(input, dim, dtype).exp()


@restates(FORWARD, torch.ops.aten.native_dropout_backward.default)
def _dropout_backward(grad_output: Tensor, mask: Tensor, scale: float) -> Tensor:
    return grad_output * mask * scale


@restates(FORWARD, "logit")
def _logit(input: Tensor, eps: float | None = None) -> Tensor:
    x = input if eps is None else input.clamp(eps, 1 - eps)
    return x.log() - (-x).log1p()


def _by_series(x: Tensor, far: Callable[[Tensor], Tensor], term: Callable[[int], float]) -> Tensor:
    """An even function. `term(k)` is the coefficient of x²ᵏ."""
    is_near, total = x.abs() < 1, torch.zeros_like(x)
    square = x.where(is_near, 0).square()
    for k in reversed(range(_TERMS)):
        total = total * square + term(k)
    return total.where(is_near, far(x.where(~is_near, 1)))


@restates(REVERSE, "sinc")
def _sinc(input: Tensor) -> Tensor:
    return _by_series(
        input * math.pi, lambda x: x.sin() / x, lambda k: (-1) ** k / math.factorial(2 * k + 1)
    )


@restates(REVERSE, "i0")
def _i0(input: Tensor) -> Tensor:
    return _by_series(input, torch.i0, lambda k: 4**-k / math.factorial(k) ** 2)


@restates(REVERSE, "i1")
def _i1(input: Tensor) -> Tensor:
    def term(k: int) -> float:
        return 4**-k / (2 * math.factorial(k) * math.factorial(k + 1))

    return input * _by_series(input, lambda x: torch.special.i1(x) / x, term)
