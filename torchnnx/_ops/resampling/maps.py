"""An axis's taps, or their transpose, in the form of csrc/core/resampling.h.

No size depends on a tensor's values, so a GPU makes its maps without the host waiting.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchnnx._base.dtypes import accumulator
from torchnnx._ops.resampling.taps import PADDINGS, Line, copies, taps_of

# Maps are kept for reuse: many of the short axes, and a few of the long ones.
_SHORT, _LONG = 1 << 13, 1 << 21


class AxisMap(NamedTuple):
    starts: Tensor
    sources: Tensor
    weights: Tensor
    first_plain: int
    plain: int
    plain_source: int


def _plain_inputs(line: Line, transposed: bool) -> range:
    """Each goes to one output as it is. In a transpose, that must be its only one."""
    if copies(line):
        return range(line.inputs)
    if line.mode not in PADDINGS:
        return range(0)
    before, after = max(-line.low, 0), max(-line.high, 0)
    if transposed and line.mode != "constant" and max(line.low, line.high) > 0:
        reach = 1 if line.mode == "replicate" else max(line.low, line.high) + 1
        before = after = max(before, after) + reach
    return range(before, line.inputs - after) or range(0)


def _make(
    line: Line, transposed: bool, dtype: torch.dtype, device: torch.device, _: Any
) -> AxisMap:
    plain = _plain_inputs(line, transposed)
    count, first_input = len(plain), plain.start
    first_output = first_input + line.low if plain else 0
    listed = torch.arange(line.outputs - count, device=device)
    outputs = listed + count * (listed >= first_output)
    sources, weights, is_used = taps_of(line, outputs, dtype)
    if transposed:
        rows, row_count = sources - count * (sources >= first_input + count), line.inputs - count
        columns, ends = outputs[:, None].expand_as(sources), (first_input, count, first_output)
    else:
        rows, row_count = listed[:, None].expand_as(sources), line.outputs - count
        columns, ends = sources, (first_output, count, first_input)
    if is_used is not None:  # unused taps go after the last row
        rows = torch.where(is_used, rows, row_count)
    rows, columns, weights = rows.flatten(), columns.flatten(), weights.flatten()
    if transposed or is_used is not None:
        rows, order = rows.sort(stable=True)
        columns, weights = columns[order], weights[order]
    starts = torch.searchsorted(rows.contiguous(), torch.arange(row_count + 1, device=device))
    return AxisMap(starts, columns.contiguous(), weights.contiguous(), *ends)


_short, _long = functools.lru_cache(128)(_make), functools.lru_cache(4)(_make)


def map_of(line: Line, transposed: bool, x: Tensor) -> AxisMap:
    dtype, stream = accumulator(x.dtype), None
    size = max(line.inputs, line.outputs)
    make: Any = _short if size <= _SHORT else _long if size <= _LONG else _make
    if x.is_cuda:
        with torch.cuda.device(x.device):
            # Another stream could read a map before it is made, and a graph after it is freed.
            stream = torch.cuda.current_stream().cuda_stream
            make = _make if torch.cuda.is_current_stream_capturing() else make
    return make(line, transposed, dtype, x.device, stream)
