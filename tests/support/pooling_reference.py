"""Pooling and im2col by definition: a table of each window's input offsets, and plain indexing.

Nothing here shares code with the package. Every function takes (N, C, *spatial) and is
differentiable by autograd.
"""

import math

import torch


def _per_axis(value, rank):
    return list(value) if isinstance(value, (tuple, list)) else [value] * rank


def _axis(size, kernel, stride, padding, dilation, ceil_mode):
    """The position that each tap of each window reads, and the padded axis's end."""
    extent = (kernel - 1) * dilation + 1
    if padding == "same":
        count = math.ceil(size / stride)
        total = max((count - 1) * stride + extent - size, 0)
        low, high = total // 2, total - total // 2
    else:
        low, high = _per_axis(0 if padding == "valid" else padding, 2)
        count = (size + low + high - extent) // stride + 1
        leftover = (size + low + high - extent) % stride
        if ceil_mode and leftover and count * stride < size + low:
            count += 1
    return torch.arange(count)[:, None] * stride + torch.arange(
        kernel
    ) * dilation - low, size + high


def windows(size, kernel_size=2, stride=None, padding=0, dilation=1, ceil_mode=False):
    """Two (*output, taps) tables: the offset read, or -1; and whether the tap is no overhang."""
    rank = len(size)
    options = (kernel_size, kernel_size if stride is None else stride, padding, dilation)
    offsets, real, padded = 0, True, True
    for axis, entries in enumerate(zip(size, *[_per_axis(o, rank) for o in options], strict=True)):
        positions, end = _axis(*entries, ceil_mode)
        shape = [1] * (2 * rank)
        shape[axis], shape[rank + axis] = positions.shape
        positions = positions.reshape(shape)
        offsets = offsets * size[axis] + positions
        real = real & (positions >= 0) & (positions < size[axis])
        padded = padded & (positions < end)
    return torch.where(real, offsets, -1).flatten(rank), padded.flatten(rank)


def _read(x, offsets, fill):
    """(N, C, *offsets.shape), with `fill` for an offset of -1."""
    flat = x.flatten(2)
    return torch.cat([flat, flat.new_full((*flat.shape[:2], 1), fill)], 2)[:, :, offsets]


def _lowest(dtype):
    if dtype.is_floating_point:
        return -math.inf
    return False if dtype is torch.bool else torch.iinfo(dtype).min


def maxpool(x, *options, return_indices=False, **named):
    offsets, _ = windows(x.shape[2:], *options, **named)
    values = _read(x, offsets, _lowest(x.dtype))
    numbers = torch.arange(offsets.shape[-1])
    is_maximum = (values == values.amax(-1, keepdim=True)) & (offsets >= 0)
    first_maximum = torch.where(is_maximum, numbers, numbers[-1]).amin(-1, keepdim=True)
    last_nan = torch.where(values != values, numbers, -1).amax(-1, keepdim=True)
    winners = torch.where(last_nan >= 0, last_nan, first_maximum)
    y, indices = (t.gather(-1, winners)[..., 0] for t in (values, offsets.expand(values.shape)))
    return (y, indices) if return_indices else y


def meanpool(x, *options, count_include_pad=True, divisor_override=None, **named):
    offsets, padded = windows(x.shape[2:], *options, **named)
    counts = (padded if count_include_pad else offsets >= 0).sum(-1).clamp(min=1)
    return (_read(x.double(), offsets, 0).sum(-1) / (divisor_override or counts)).to(x.dtype)


def lpnormpool(x, p, *options, **named):
    """The formula as written, so for moderate p, and differentiable where no element is zero."""
    offsets, _ = windows(x.shape[2:], *options, **named)
    if p == math.inf:
        return maxpool(x.abs(), *options, **named).clamp(min=0)
    sums = _read(x.double().abs() ** p, offsets, 0).sum(-1)
    empty = (offsets < 0).all(-1)
    return ((sums + empty) ** (1 / p) * ~empty).to(x.dtype)


def im2col(x, kernel_size, stride=1, padding=0, dilation=1):
    offsets, _ = windows(x.shape[2:], kernel_size, stride, padding, dilation)
    return _read(x, offsets.flatten(0, -2).T, 0).flatten(1, 2)


def col2im(columns, output_size, kernel_size, stride=1, padding=0, dilation=1):
    offsets, _ = windows(output_size, kernel_size, stride, padding, dilation)
    taps, pixels = offsets.shape[-1], math.prod(output_size)
    values = columns.double().unflatten(1, (columns.shape[1] // taps, taps)).flatten(2)
    total = values.new_zeros((*values.shape[:2], pixels + 1))
    total = total.index_add(2, offsets.flatten(0, -2).T.flatten() + 1, values)
    return total[..., 1:].unflatten(2, tuple(output_size)).to(columns.dtype)
