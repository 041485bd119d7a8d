"""Interpolation, padding and adaptive mean pooling."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchnnx._base.checks import (
    check_tensor,
    choice,
    describe,
    flag,
    integer,
    number,
    sequence_length,
)
from torchnnx._base.dtypes import in_float32_under_autocast
from torchnnx._base.layout import as_channels_last, prefers_channels_last
from torchnnx._base.results import reshaped
from torchnnx._core.remembered import remembered
from torchnnx._core.stock import leaves_to_stock
from torchnnx._ops.pooling.public import meanpool
from torchnnx._ops.resampling.resample import IN_FLOAT32, NEAREST, PADDINGS, Plan, resample

_MOST_AXES = 3  # in one call of the op

# The op's name for each mode, and the numbers of spatial axes that it takes.
_MODES = {
    "nearest": ("nearest", (1, 2, 3)),
    "nearest-exact": ("nearest-exact", (1, 2, 3)),
    "area": ("mean", (1, 2, 3)),
    "linear": ("linear", (1,)),
    "bilinear": ("linear", (2,)),
    "trilinear": ("linear", (3,)),
    "bicubic": ("cubic", (2,)),
    "lanczos": ("lanczos", (2,)),
}


def _per_axis(function: str, name: str, value: Any, rank: int) -> list[Any]:
    length = sequence_length(value)
    if length is not None and length != rank:
        raise ValueError(
            f"{function}: {name} has {length} entries; expected one for each of {rank} spatial axes"
        )
    return [value] * rank if length is None else list(value)


def _scaled(size: int, factor: float) -> int:
    return size * int(factor) if factor == int(factor) else torch.sym_int(size * factor)


def _has_no_gaps(x: Tensor) -> bool:
    last = sum([(size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True)])
    return last + 1 == x.numel()


def _interpolation_mode(mode: Any, rank: int, align_corners: Any, antialias: Any) -> str:
    function = "interpolate"
    name, ranks = _MODES[choice(function, "mode", mode, _MODES)]
    if rank not in ranks:
        raise ValueError(
            f"{function}: x has {rank + 2} axes; mode {mode!r} expects (N, C) and "
            f"{' or '.join([str(each) for each in ranks])} more"
        )
    if align_corners is not None and name not in ("linear", "cubic", "lanczos"):
        raise ValueError(f"{function}: mode {mode!r} expects align_corners=None")
    antialias = flag(function, "antialias", antialias)
    if antialias and mode not in ("bilinear", "bicubic", "lanczos"):
        raise ValueError(f"{function}: antialias expects mode 'bilinear', 'bicubic' or 'lanczos'")
    if mode == "lanczos" and (align_corners or not antialias):
        raise ValueError(f"{function}: mode 'lanczos' expects antialias, and no align_corners")
    return "antialiased " + name if antialias else name


@remembered(tensors=1)
def interpolation_plan(
    x: Tensor, size: Any, scale: Any, mode: Any, align_corners: Any, recompute: Any, antialias: Any
) -> Plan:
    function = "interpolate"
    check_tensor(function, "x", x)
    rank, inputs = x.ndim - 2, tuple(x.shape[2:])
    name = _interpolation_mode(mode, rank, align_corners, antialias)
    aligns = align_corners is not None and flag(function, "align_corners", align_corners)
    recompute = recompute is not None and flag(function, "recompute_scale_factor", recompute)
    if (size is None) == (scale is None):
        raise ValueError(f"{function}: expected one of size and scale_factor")
    factors = [0.0] * rank
    if size is not None:
        if recompute:
            raise ValueError(f"{function}: recompute_scale_factor expects scale_factor, not size")
        outputs = [integer(function, "size", n) for n in _per_axis(function, "size", size, rank)]
    else:
        given = _per_axis(function, "scale_factor", scale, rank)
        given = [number(function, "scale_factor", each) for each in given]
        if not all(0 < each < math.inf for each in given):
            raise ValueError(f"{function}: scale_factor must be positive and finite, got {scale}")
        outputs = [_scaled(n, each) for n, each in zip(inputs, given, strict=True)]
        factors = factors if recompute else given
    if any(n <= 0 for n in (*inputs, *outputs)):
        raise ValueError(
            f"{function}: the spatial sizes go from {inputs} to {tuple(outputs)}; "
            "expected all to be positive"
        )
    lists = inputs, tuple(outputs), (0,) * rank, tuple(factors)
    channels_last = prefers_channels_last(x)
    if name in NEAREST and channels_last and x.shape[1] > 3 and _has_no_gaps(x):
        name = IN_FLOAT32 + name  # as in stock's kernel for such a tensor
    return Plan(name, *lists, aligns, 0.0, False, channels_last)


def stock_interpolates(x: Tensor, plan: Plan) -> bool:
    """Stock's nearest gradient ignores a fractional factor that keeps or doubles a size."""
    if not leaves_to_stock(x) or x.numel() == 0 or "lanczos" in plan.mode:  # few devices have that
        return False
    axes = zip(plan.inputs, plan.outputs, plan.factors, strict=True)
    return "nearest" not in plan.mode or not any(
        factor % 1 and after in (before, 2 * before) for before, after, factor in axes
    )


def interpolate(
    x: Tensor,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resizes the one to three spatial axes of an (N, C, ...) tensor, to `size` or by a factor.

    The modes and options are those of `torch.nn.functional.interpolate`.
    """
    options = mode, align_corners, recompute_scale_factor, antialias
    plan = interpolation_plan(x, size, scale_factor, *options)
    if stock_interpolates(x, plan):
        return F.interpolate(x, size, scale_factor, *options)
    if plan.mode == "mean":
        return adaptive_meanpool(x, plan.outputs)
    return resample(in_float32_under_autocast(x, "cuda"), None, plan)


def _check_padded_axis(mode: str, size: int, low: int, high: int) -> None:
    kept, padded = size + min(low, 0) + min(high, 0), size + low + high
    most = {"reflect": size - 1, "circular": size}.get(mode)
    if mode == "constant":
        fault = "crops more than it has" if kept < 0 else ""
    elif mode == "circular":
        fault = "leaves nothing to wrap around" if kept <= 0 and padded != 0 else ""
    else:
        fault = "expects both it and the result to have elements" if size == 0 or padded < 1 else ""
    if not fault and most is not None and (low > most or high > most):
        fault = f"expects at most {most}"
    if fault:
        raise ValueError(f"pad: ({low}, {high}) on an axis of size {size}; mode {mode!r} {fault}")


@remembered(tensors=1)
def padding_plan(x: Tensor, pad: Any, mode: Any, value: Any) -> Plan:
    function = "pad"
    check_tensor(function, "x", x)
    mode, length = choice(function, "mode", mode, PADDINGS), sequence_length(pad)
    if length is None:
        raise TypeError(f"{function}: pad must be a sequence of ints, got {describe(pad)}")
    if length % 2 or length > 2 * x.ndim:
        raise ValueError(
            f"{function}: pad has {length} entries; expected a pair for each of up to {x.ndim} "
            "axes, the last axis first"
        )
    value = 0.0 if value is None else number(function, "value", value)
    if mode != "constant" and value != 0:
        raise ValueError(f"{function}: mode {mode!r} expects no value, got {value}")
    amounts, rank = [integer(function, "pad", each) for each in pad], length // 2
    inputs, lows, highs = tuple(x.shape[x.ndim - rank :]), amounts[::2][::-1], amounts[1::2][::-1]
    for axis in zip(inputs, lows, highs, strict=True):
        _check_padded_axis(mode, *axis)
    outputs = tuple([n + low + high for n, low, high in zip(inputs, lows, highs, strict=True)])
    keeps_format = mode == "constant" or (mode != "circular" and not x.is_cuda)  # as in stock
    channels_last = keeps_format and prefers_channels_last(x)
    return Plan(
        mode, inputs, outputs, tuple(lows), (0.0,) * rank, False, value, False, channels_last
    )


def _last_axes(plan: Plan, count: int) -> Plan:
    lists = plan.inputs[-count:], plan.outputs[-count:], plan.lows[-count:], plan.factors[-count:]
    return Plan(plan.mode, *lists, False, plan.value, False, False)


def pad(
    x: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Tensor:
    """Pads the last axes of `x`, by a (before, after) pair for each, the last axis first.

    A negative amount crops. `mode` is "constant", which fills with `value` or 0, "reflect",
    "replicate" or "circular".
    """
    plan = padding_plan(x, pad, mode, value)
    rank = len(plan.inputs)
    if rank == 0 or (mode == "constant" and max(pad) <= 0):  # keeps any order of axes, as stock
        for axis in range(-rank, 0):
            x = x.narrow(axis, -plan.lows[axis], plan.outputs[axis])
        return x.clone()
    stock_takes = min(pad) >= 0 and rank <= _MOST_AXES and x.ndim - rank in (1, 2)
    if leaves_to_stock(x) and x.numel() > 0 and (mode == "constant" or stock_takes):
        return F.pad(x, pad, mode, value)
    if mode == "replicate" or (mode == "reflect" and rank < 3):
        x = in_float32_under_autocast(x, "cpu")
    if rank <= (x.ndim - 2 if plan.channels_last else _MOST_AXES):
        return resample(x, None, plan)
    y = resample(x, None, _last_axes(plan, _MOST_AXES))
    for axis in range(-rank, -_MOST_AXES):  # each further axis, with all later ones as one
        before, after = y.shape[:axis], y.shape[axis + 1 :]
        run = math.prod(after)
        lists = (
            (plan.inputs[axis], run),
            (plan.outputs[axis], run),
            (plan.lows[axis], 0),
            (0.0, 0.0),
        )
        further = Plan(mode, *lists, False, plan.value, False, False)
        y = resample(y.reshape(*before, plan.inputs[axis], run), None, further)
        y = reshaped(y, (*before, plan.outputs[axis], *after))
    return as_channels_last(y) if plan.channels_last else y


@remembered(tensors=1)
def binning_plan(x: Tensor, output_size: Any) -> Plan:
    function = "adaptive_meanpool"
    check_tensor(function, "x", x)
    rank = sequence_length(output_size)
    rank = x.ndim - 2 if rank is None else rank
    if not 1 <= rank <= min(x.ndim, _MOST_AXES):
        raise ValueError(
            f"{function}: x has shape {tuple(x.shape)} and output_size is {output_size}; expected "
            "one to three axes to pool, after (N, C) or as many as output_size lists"
        )
    inputs, given = tuple(x.shape[-rank:]), _per_axis(function, "output_size", output_size, rank)
    if any(size == 0 for size in inputs):
        raise ValueError(f"{function}: x has shape {tuple(x.shape)}; expected no empty pooled axis")
    outputs = [
        size if each is None else integer(function, "output_size", each, 0)
        for size, each in zip(inputs, given, strict=True)
    ]
    channels_last = x.ndim == rank + 2 and prefers_channels_last(x)
    lists = inputs, tuple(outputs), (0,) * rank, (0.0,) * rank
    return Plan("mean", *lists, False, 0.0, False, channels_last)


def adaptive_meanpool(x: Tensor, output_size: int | Sequence[int | None]) -> Tensor:
    """The means of bins that cover each pooled axis evenly, `output_size` of them.

    An int pools every axis after the first two; a sequence pools that many trailing axes, and
    None in it keeps an axis's size.
    """
    plan = binning_plan(x, output_size)
    if leaves_to_stock(x) and x.ndim - len(plan.inputs) in (1, 2) and x.numel() > 0:
        return getattr(F, f"adaptive_avg_pool{len(plan.inputs)}d")(x, plan.outputs)
    if x.ndim == 3 and len(plan.inputs) == 1 and prefers_channels_last(x.unsqueeze(2)):
        y = adaptive_meanpool(x.unsqueeze(2), (1, *plan.outputs))  # as stock does
        return reshaped(y, (*x.shape[:2], *plan.outputs))
    is_volume = len(plan.inputs) == 3
    if is_volume:
        x = in_float32_under_autocast(x, "cpu")
    pairs = list(zip(plan.inputs, plan.outputs, strict=True))
    if all(bins > 0 and size % bins == 0 for size, bins in pairs):
        y = meanpool(x, tuple([size // bins for size, bins in pairs]))
    else:
        y = resample(x, None, plan)
    return y.contiguous() if is_volume else y  # as in stock
