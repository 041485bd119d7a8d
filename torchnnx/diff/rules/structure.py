"""Ops that are linear in one tensor or that only move elements: each channel gets the same op."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchnnx._core.internals import unsafe_view
from torchnnx._ops.pooling.mean import MeanPoolWithAnchor, meanpool
from torchnnx._ops.resampling.resample import Resample, resample
from torchnnx._ops.resampling.taps import PADDINGS
from torchnnx.diff.jet import Jet, channels_of, leader, require, with_rank
from torchnnx.diff.rules.table import FOLLOWING, IN_PLACE, computes, computes_ours, follows

Op = Callable[..., Any]


def _axis_after(jet: Jet, op: Op) -> list[int]:
    """Where the batch axis is in each result of `op`: the one axis that grows along with it."""
    if jet.rows == 1:
        return []
    shape = list(jet.shape)
    size = shape[jet.axis]
    shape[jet.axis] += 1
    zero = torch.zeros((), device=jet.channels.device)
    axes = []
    for before, after in zip(_each(op(zero.expand(jet.shape))), _each(op(zero.expand(shape)))):  # noqa: B905
        (axis,) = [i for i in range(-after.ndim, 0) if before.shape[i] != after.shape[i]]
        require((before.shape[axis], after.shape[axis]) == (size, size + 1))
        axes.append(axis)
    return axes


def _each(results: Any) -> Sequence[Tensor]:
    return (results,) if isinstance(results, Tensor) else results


@follows("__getitem__", "select", "narrow", "index_select", "diagonal", "repeat", "tile")
@follows("repeat_interleave", "split", "split_with_sizes", "tensor_split", "chunk", "unbind")
@follows("T", "mT", "t", "transpose", "swapaxes", "permute", "movedim", "moveaxis", "sum", "mean")
def _per_channel(function: Op, _: Any, input: Jet, *args: Any, **kwargs: Any) -> list[Jet]:
    require("out" not in kwargs)

    def op(tensor: Tensor) -> Any:
        return function(tensor, *args, **kwargs)

    axes = _axis_after(input, op)
    results = _each(torch.vmap(op)(input.channels))
    return [input.holding(*pair) for pair in zip(results, axes or [-1] * len(results), strict=True)]


@follows("reshape", "reshape_as", "view", "view_as", "flatten", "unflatten", "ravel")
@follows("squeeze", "unsqueeze")
def _reshape(_: Op, result: Tensor, input: Jet, *args: Any, **kwargs: Any) -> list[Jet]:
    shape, outer = result.shape, math.prod(input.shape[: input.axis])
    fitting = [
        axis
        for axis in range(-len(shape), 0)
        if math.prod(shape[:axis]) == outer and shape[axis] % input.rows == 0
    ]
    input.require_rows_apart(bool(fitting))
    channels = input.channels.reshape(len(input.channels), *shape)
    return [input.holding(channels, fitting[0] if fitting else -1)]


FOLLOWING[unsafe_view] = _reshape


@follows("expand", "expand_as", "broadcast_to", "contiguous", "clone", "positive")
@follows("to", "type", "type_as", "float", "double", "half", "bfloat16", "cpu", "cuda")
def _same_values(_: Op, result: Tensor, input: Jet, *args: Any, **kwargs: Any) -> list[Jet]:
    require(result.device == input.channels.device and result.is_floating_point())
    channels = with_rank(input.channels.to(result.dtype), result.ndim)
    return [input.holding(channels.expand(-1, *result.shape))]


@computes("fill")
def _fill(input: Jet, value: float) -> Jet:
    require(isinstance(value, (int, float)))
    channels = input.channels
    return input.holding(
        torch.cat([torch.full_like(channels[:1], value), torch.zeros_like(channels[1:])])
    )


@computes_ours(Resample)
def _resample(op: Any) -> Jet:
    jet, plan = op.x, op.plan._replace(channels_last=False)
    for i, (size, resized, low) in enumerate(
        zip(plan.inputs, plan.outputs, plan.lows, strict=True)
    ):
        if plan.mode not in PADDINGS or size != resized or low != 0:
            jet.other_axis(i - len(plan.inputs))
    channels = resample(jet.channels, None, plan.linear_part(plan.transposed))
    if plan.value != 0:  # which only the value gets
        channels = torch.cat([resample(jet.channels[:1], None, plan), channels[1:]])
    return jet.holding(channels)


@computes_ours(MeanPoolWithAnchor)
def _meanpool(op: Any) -> tuple[Jet, Tensor]:
    jet, geometry = op.x, op.geometry._replace(channels_last=False)
    jet.require_rows_apart(jet.axis + jet.ndim < 2)
    channels = meanpool(jet.channels.flatten(0, 1), geometry, op.count)
    anchor = channels.new_empty(*jet.shape[:2], 0)
    return jet.holding(channels.unflatten(0, jet.channels.shape[:2])), anchor


@computes("cumsum")
def _cumsum(input: Jet, dim: int) -> Jet:
    return input.holding(input.channels.cumsum(input.other_axis(dim)))


def _other_axes(jet: Jet, dims: Any) -> list[int]:
    return [jet.other_axis(dim) for dim in (dims if isinstance(dims, Sequence) else [dims])]


@computes("flip")
def _flip(input: Jet, dims: Any) -> Jet:
    return input.holding(input.channels.flip(_other_axes(input, dims)))


@computes("roll")
def _roll(input: Jet, shifts: Any, dims: Any) -> Jet:
    axes = _other_axes(input, dims)
    require(bool(axes))
    return input.holding(input.channels.roll(shifts, axes))


@computes("cat", "concat", "concatenate")
def _cat(tensors: Sequence[Any], dim: int = 0, *, axis: int | None = None) -> Jet:
    jet = leader(tensors)
    require(all(tensor.ndim == jet.ndim for tensor in tensors))
    along = jet.other_axis(dim if axis is None else axis)
    return jet.holding(torch.cat([channels_of(t, jet, jet.ndim) for t in tensors], along))


@computes("stack")
def _stack(tensors: Sequence[Any], dim: int = 0, *, axis: int | None = None) -> Jet:
    jet, dim = leader(tensors), dim if axis is None else axis
    require(all(tensor.ndim == jet.ndim for tensor in tensors) and -jet.ndim - 1 <= dim <= jet.ndim)
    along = dim % (jet.ndim + 1) - (jet.ndim + 1)
    channels = torch.stack([channels_of(tensor, jet, jet.ndim) for tensor in tensors], along)
    return jet.holding(channels, jet.axis - (along >= jet.axis))


@computes("hstack")
def _hstack(tensors: Sequence[Any]) -> Jet:
    return _cat(tensors, 1)


@computes("vstack")
def _vstack(tensors: Sequence[Any]) -> Jet:
    return _stack(tensors) if tensors[0].ndim == 1 else _cat(tensors)


@computes("column_stack")
def _column_stack(tensors: Sequence[Any]) -> Jet:
    return _stack(tensors, 1) if tensors[0].ndim == 1 else _cat(tensors, 1)


def _assign(input: Any, index: Any, value: Any) -> Jet:
    index = index if isinstance(index, tuple) else (index,)
    require(all(type(entry) in (int, slice, type(None), type(...)) for entry in index))
    like = input if isinstance(input, Jet) else value
    target = like.holding(channels_of(input, like, input.ndim).clone())
    if like is not input:  # a buffer being filled, whose first axis is taken for the batch
        target.axis = -input.ndim
    axes = _axis_after(target, lambda tensor: tensor[index])
    region = target.channels[(slice(None), *index)]
    target.require_rows_apart(not isinstance(value, Jet) or axes == [value.axis])
    region.copy_(channels_of(value, target, region.ndim - 1))
    return target


def _overwrite(input: Any, other: Jet) -> Jet:
    return other.holding(with_rank(other.channels, input.ndim).expand(-1, *input.shape))


IN_PLACE.update({Tensor.__setitem__: _assign, Tensor.copy_: _overwrite})
