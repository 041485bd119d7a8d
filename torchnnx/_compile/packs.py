"""Small saved tensors share one tensor, since making each would take longer than copying it."""

import collections
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import fx

from torchnnx._compile.extents import extent
from torchnnx._compile.record.memory import Layout, Memory
from torchnnx._compile.record.writer import Writer

aten = torch.ops.aten
_MOST_BYTES = 1 << 12


class Pack(NamedTuple):
    layout: Layout
    offsets: dict[Memory, int]

    def written(self, writer: Writer) -> fx.Node:
        parts = []
        for memory in self.offsets:
            flat = _flat(_count(memory), self.layout)
            where = memory.base, flat.shape, flat.strides
            parts.append(writer.emit(aten.as_strided.default, where, {}, flat))
        return writer.emit(aten.cat.default, (parts,), {}, self.layout)

    def read(self, writer: Writer, node: fx.Node, memory: Memory) -> fx.Node:
        """`node` is the pack's."""
        own, offset = memory.base.layout, self.offsets[memory]
        part = Layout(own.shape, own.strides, offset, own.dtype, own.device)
        view = writer.emit(
            aten.as_strided.default, (node, own.shape, own.strides, offset), {}, part
        )
        return writer.emit(aten.clone.default, (view,), {}, own)


def _count(memory: Memory) -> int:
    return extent(memory.base.layout.shape, memory.base.layout.strides)


def _flat(count: int, like: Layout) -> Layout:
    return Layout((count,), (1,), 0, like.dtype, like.device)


def _fits(memory: Memory) -> bool:
    layout = memory.base.layout
    if layout.is_symbolic() or any(layout.bits) or layout.device.type != "cpu":
        return False
    is_dense = 0 < _count(memory) == torch.Size(layout.shape).numel()
    return is_dense and _count(memory) * layout.dtype.itemsize <= _MOST_BYTES


def packed(memories: Iterable[Memory]) -> list[Pack]:
    """Of those that the program makes, and that nothing but a backward pass will see."""
    by_dtype = collections.defaultdict(list)
    for memory in filter(_fits, memories):
        by_dtype[memory.base.layout.dtype].append(memory)
    packs = []
    for members in [each for each in by_dtype.values() if len(each) > 1]:
        offsets, end = {}, 0
        for memory in members:
            offsets[memory], end = end, end + _count(memory)
        packs.append(Pack(_flat(end, members[0].base.layout), offsets))
    return packs
