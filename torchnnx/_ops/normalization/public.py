"""The norms and softmax."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchnnx._base.checks import (
    check_tensor,
    describe,
    flag,
    integer,
    is_integer,
    number,
    sequence_length,
)
from torchnnx._base.dtypes import HALVES, accumulator, in_float32_under_autocast, widened
from torchnnx._base.internals import WIDENS_RMS_NORM, autocast_enabled
from torchnnx._base.layout import as_channels_last, is_dense, prefers_channels_last
from torchnnx._core.remembered import remembered
from torchnnx._core.stock import leaves_to_stock, mended
from torchnnx._ops.normalization import running
from torchnnx._ops.normalization.grouping import Grouping
from torchnnx._ops.normalization.normalize import normalize, normalized, softmax_sparing_input


def _check_parameters(function: str, x: Tensor, shape: Sequence[int], **parameters: Any) -> None:
    for name, value in parameters.items():
        if value is None:
            continue
        check_tensor(function, name, value)
        if value.device != x.device:
            raise ValueError(
                f"{function}: {name} is on {value.device} but x is on {x.device}; "
                "expected one device"
            )
        if value.dtype != x.dtype and not (x.dtype in HALVES and value.dtype is torch.float32):
            raise TypeError(
                f"{function}: {name} has dtype {value.dtype} but x has {x.dtype}; "
                "expected one dtype, or torch.float32 beside a half type"
            )
        if value.shape != shape:
            raise ValueError(
                f"{function}: {name} has shape {tuple(value.shape)}; expected {tuple(shape)}"
            )


def _eps(function: str, eps: Any) -> float:
    value = number(function, "eps", eps)
    if not value >= 0:
        raise ValueError(f"{function}: eps must be at least 0, got {eps}")
    return value


def _check_channels(function: str, x: Tensor, **parameters: Any) -> None:
    check_tensor(function, "x", x)
    if x.ndim < 2:
        raise ValueError(f"{function}: x has shape {tuple(x.shape)}; expected (N, C, ...)")
    _check_parameters(function, x, x.shape[1:2], **parameters)


def _as_under_autocast(*tensors: Any) -> Sequence[Any]:
    if not autocast_enabled():
        return tensors
    return [in_float32_under_autocast(each, "cuda") for each in tensors]


def _wide(parameter: Tensor | None) -> Any:
    return parameter.float() if parameter is not None and parameter.dtype in HALVES else parameter


def _on_stock(function: Any, x: Tensor, **arguments: Any) -> Tensor:
    """Only some of stock's kernels take float32 parameters beside a half type."""
    tensors = {name: each for name, each in arguments.items() if isinstance(each, Tensor)}
    if all(each.dtype is x.dtype for each in tensors.values()):
        return mended(function)(x, **arguments)
    wide = {name: widened(each) for name, each in tensors.items()}
    return mended(function)(widened(x), **{**arguments, **wide}).to(x.dtype)


@remembered(tensors=3)
def by_last_axes(
    x: Tensor, weight: Any, bias: Any, function: str, shape: Any, eps: Any
) -> Grouping:
    check_tensor(function, "x", x)
    if is_integer(shape):
        shape = (shape,)
    if not sequence_length(shape):
        raise TypeError(
            f"{function}: normalized_shape must be an int or a sequence of one or more, "
            f"got {describe(shape)}"
        )
    shape = tuple([integer(function, "normalized_shape", size) for size in shape])
    start = x.ndim - len(shape)
    if start < 0 or x.shape[start:] != shape:
        raise ValueError(
            f"{function}: x has shape {tuple(x.shape)}; expected it to end in normalized_shape, "
            f"{shape}"
        )
    _check_parameters(function, x, shape, weight=weight, bias=bias)
    form = "rms" if function == "rms_norm" else "standardize"
    if form == "rms" and eps is None:
        eps = torch.finfo(accumulator(x.dtype)).eps
    return Grouping(form, start, x.ndim, 1, False, False, _eps(function, eps))


def layer_norm(
    x: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """(x - mean) / sqrt(variance + eps) * weight + bias, over the last axes of `x`.

    Those axes, `weight` and `bias` all have `normalized_shape`.
    """
    x, weight, bias = _as_under_autocast(x, weight, bias)
    grouping = by_last_axes(x, weight, bias, "layer_norm", normalized_shape, eps)
    if leaves_to_stock(x):
        shape = x.shape[grouping.start :]
        return _on_stock(F.layer_norm, x, normalized_shape=shape, weight=weight, bias=bias, eps=eps)
    return normalized(x.contiguous(), _wide(weight), _wide(bias), None, grouping)


def rms_norm(
    x: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    """x / sqrt(mean(x**2) + eps) * weight, over the last axes of `x`.

    `eps=None` means the machine epsilon of float64 for float64 data, and else that of float32.
    """
    if WIDENS_RMS_NORM:
        x, weight = _as_under_autocast(x, weight)
    grouping = by_last_axes(x, weight, None, "rms_norm", normalized_shape, eps)
    if leaves_to_stock(x):
        shape = x.shape[grouping.start :]
        return _on_stock(F.rms_norm, x, normalized_shape=shape, weight=weight, eps=grouping.eps)
    y = normalized(x.contiguous(), _wide(weight), None, None, grouping)
    return as_channels_last(y) if prefers_channels_last(x) else y


@remembered(tensors=3)
def by_groups(x: Tensor, weight: Any, bias: Any, num_groups: Any, eps: Any) -> Grouping:
    function = "group_norm"
    _check_channels(function, x, weight=weight, bias=bias)
    groups = integer(function, "num_groups", num_groups, 1)
    if x.shape[1] % groups:
        raise ValueError(
            f"{function}: x has {x.shape[1]} channels; expected a multiple of num_groups, {groups}"
        )
    channels_last = not x.is_cuda and prefers_channels_last(x)  # as in stock
    return Grouping("standardize", 1, 2, groups, False, channels_last, _eps(function, eps))


def group_norm(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Standardizes each sample of an (N, C, ...) tensor in `num_groups` groups of channels.

    `weight` and `bias` have an element for each channel.
    """
    x, weight, bias = _as_under_autocast(x, weight, bias)
    grouping = by_groups(x, weight, bias, num_groups, eps)
    # Stock refuses one value in a group, and cannot differentiate by a bias without a weight.
    if leaves_to_stock(x) and x.numel() > num_groups and (bias is None or weight is not None):
        return _on_stock(F.group_norm, x, num_groups=num_groups, weight=weight, bias=bias, eps=eps)
    if not (grouping.channels_last and is_dense(x)):
        x = x.clone() if grouping.channels_last else x.contiguous()
    return normalized(x, _wide(weight), _wide(bias), None, grouping)


@remembered(tensors=5)
def _by_channel(
    x: Tensor,
    mean: Any,
    var: Any,
    weight: Any,
    bias: Any,
    function: str,
    measures: Any,
    momentum: Any,
    eps: Any,
) -> tuple[Grouping, float, int]:
    """Also the momentum, and the number of elements in a group."""
    _check_channels(function, x, weight=weight, bias=bias, running_mean=mean, running_var=var)
    across = function == "batch_norm"
    switch = "training" if across else "use_input_stats"
    measures = flag(function, switch, measures)
    if (mean is None) != (var is None) or (mean is None and not measures):
        raise ValueError(
            f"{function}: expected both running_mean and running_var, or neither with {switch}=True"
        )
    count = math.prod(x.shape[2:]) * (x.shape[0] if across else 1)
    if measures and count == 1:
        raise ValueError(
            f"{function}: x has shape {tuple(x.shape)}; with {switch}=True, expected more than one "
            f"value for each channel{'' if across else ' of a sample'}"
        )
    form = "standardize" if measures else "fixed"
    channels_last = across and prefers_channels_last(x)
    grouping = Grouping(
        form, 1, 2, x.shape[1], across or not measures, channels_last, _eps(function, eps)
    )
    return grouping, number(function, "momentum", momentum) if measures else 0.0, count


def by_channel(x: Tensor, mean: Any, var: Any, *rest: Any) -> tuple[Grouping, float, int]:
    found = _by_channel(x, mean, var, *rest)
    if mean is not None and (mean.requires_grad or var.requires_grad) and torch.is_grad_enabled():
        raise ValueError(f"{rest[2]}: running_mean and running_var must not require a gradient")
    return found


def _tracked(x: Tensor, mean: Any, var: Any, weight: Any, bias: Any, *options: Any) -> Tensor:
    grouping, momentum, count = by_channel(x, mean, var, weight, bias, *options)
    stock_runs = leaves_to_stock(x) and x.numel() > 0 and grouping.eps > 0
    if stock_runs and len({t.dtype for t in (mean, var, weight, bias) if t is not None}) < 2:
        return mended(getattr(F, options[0]))(x, mean, var, weight, bias, *options[1:])
    x, weight, bias = x if grouping.channels_last else x.contiguous(), _wide(weight), _wide(bias)
    if mean is None:
        return normalized(x, weight, bias, None, grouping)
    if grouping.form == "fixed":
        return normalized(x, weight, bias, torch.stack((_wide(mean), _wide(var))), grouping)
    y, statistics = normalize(x, weight, bias, None, grouping)
    if x.numel() > 0:
        running.update(mean, var, statistics, momentum, count)
    return y


def batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Standardizes each channel of an (N, C, ...) tensor, by the running statistics.

    With `training`, it uses the batch's own statistics, and moves the running ones, if given,
    towards them by `momentum`, in place.
    """
    options = "batch_norm", training, momentum, eps
    return _tracked(x, running_mean, running_var, weight, bias, *options)


def instance_norm(
    x: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Standardizes each channel of each sample of an (N, C, ...) tensor.

    Running statistics, if given, move towards the samples' average by `momentum`, in place. Without
    `use_input_stats`, they are what it standardizes by.
    """
    options = "instance_norm", use_input_stats, momentum, eps
    return _tracked(x, running_mean, running_var, weight, bias, *options)


@remembered(tensors=1)
def by_axis(x: Tensor, function: str, dim: Any) -> Grouping:
    check_tensor(function, "x", x)
    axis, rank = integer(function, "dim", dim), max(x.ndim, 1)
    if not -rank <= axis < rank:
        raise ValueError(f"{function}: dim is {dim}; expected {-rank} to {rank - 1}")
    return Grouping(function, axis % rank, axis % rank + 1, 1, False, False, 0.0)


def along_axis(function: str, x: Tensor, dim: int, spares_input: bool = False) -> Tensor:
    (x,) = _as_under_autocast(x)
    grouping = by_axis(x, function, dim)
    if leaves_to_stock(x):
        return mended(getattr(F, function))(x, dim)
    if spares_input:
        return softmax_sparing_input(x.contiguous(), grouping)
    return normalized(x.contiguous(), None, None, None, grouping)


def softmax(x: Tensor, dim: int = -1) -> Tensor:
    """exp(x) over its sum along `dim`."""
    return along_axis("softmax", x, dim)


def log_softmax(x: Tensor, dim: int = -1) -> Tensor:
    """The logarithm of `softmax`, without its underflow."""
    return along_axis("log_softmax", x, dim)
