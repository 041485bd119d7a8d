"""The rules of gathers and scatters."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from torchnnx._compile.extents import Sizes
from torchnnx._compile.graph import Layout, View
from torchnnx._compile.lowering.builder import Builder, Rule, broadcast, require, wide
from torchnnx._compile.lowering.terms import Scope

_MOST_INDICES = 4  # as in csrc/core/runner.h


class _Addressing(NamedTuple):
    """For each point of a list of these sizes, its element in a table."""

    sizes: Sizes
    strides: Sizes  # in the table, before the indices count
    indices: tuple[tuple[View, Any, Any], ...]
    wraps: bool = False


def _as_index(builder: Builder, index: View) -> View:
    require(index.dtype in (torch.int64, torch.int32))
    return builder.cast(index, torch.int64)


def _advanced(builder: Builder, table: Layout, given: Sequence[Any], wraps: bool) -> _Addressing:
    """As in `table[given]`, where None stands for a whole axis."""
    indexed = {axis: _as_index(builder, x) for axis, x in enumerate(given) if x is not None}
    require(0 < len(indexed) <= _MOST_INDICES and len(given) <= len(table.sizes))
    rank = max(len(index.sizes) for index in indexed.values())
    padded = [(1,) * (rank - len(index.sizes)) + index.sizes for index in indexed.values()]
    choices = [set(sizes) - {1} or {1} for sizes in zip(*padded, strict=True)]
    require(all(len(each) == 1 for each in choices))  # of two that vary, either may be 1
    common = tuple([each.pop() for each in choices])
    others = [axis for axis in range(len(table.sizes)) if axis not in indexed]
    at = min(indexed) if max(indexed) - min(indexed) < len(indexed) else 0

    def around(middle: Sizes, outer: Sequence[Any]) -> Sizes:
        rest = [outer[axis] for axis in others]
        return (*rest[:at], *middle, *rest[at:])

    sizes, zeros = around(common, table.sizes), [0] * len(table.sizes)
    indices = [
        (
            x.strided(sizes, around(broadcast(x, common).steps, zeros)),
            table.sizes[i],
            table.strides[i],
        )
        for i, x in indexed.items()
    ]
    return _Addressing(sizes, around((0,) * rank, table.strides), tuple(indices), wraps)


def _lines(builder: Builder, table: Layout, dim: int, index: View) -> _Addressing:
    """As in `index_select`."""
    require(table.sizes and len(index.sizes) == 1)
    return _advanced(builder, table, [*[None] * (dim % len(table.sizes)), index], False)


def _elements(builder: Builder, table: Layout, dim: int, index: View) -> _Addressing:
    """As in `gather`."""
    require(table.sizes and len(index.sizes) == len(table.sizes))
    dim %= len(table.sizes)
    strides = tuple([0 if axis == dim else stride for axis, stride in enumerate(table.strides)])
    entry = _as_index(builder, index), table.sizes[dim], table.strides[dim]
    return _Addressing(index.sizes, strides, (entry,))


def _gather(builder: Builder, layout: Layout, x: View, where: _Addressing) -> View:
    require(where.sizes == layout.sizes and x.dtype is layout.dtype)
    table = x.strided(where.sizes, where.strides)
    return builder.add("gather", (table, where.wraps, where.indices), layout)


def _scatter(
    builder: Builder, layout: Layout, start: Any, where: _Addressing, values: View, adds: bool
) -> View:
    require(values.dtype is layout.dtype and not (adds and layout.dtype is torch.bool))
    layout = layout._replace(dtype=wide(layout.dtype)) if adds else layout
    listed = broadcast(builder.cast(values, layout.dtype), where.sizes)
    transfer, start = "scatter_add" if adds else "scatter", builder.operand(start, layout.sizes)
    args = transfer, start, where.strides, listed, where.wraps, where.indices
    return builder.add("scatter", args, layout)


def _index_add(
    builder: Builder, layout: Layout, x: View, dim: int, index: View, values: View, alpha: Any
) -> View:
    require(alpha == 1 and len(values.sizes) == len(x.sizes))
    return _scatter(builder, layout, x, _lines(builder, layout, dim, index), values, True)


def _index_put(
    builder: Builder, layout: Layout, x: View, given: Any, values: View, adds: bool, *_: Any
) -> Any:
    (mask, *others), is_one_value = given, all(size == 1 for size in values.sizes)
    if mask and mask.dtype is torch.bool and not others and is_one_value and not adds:
        padding = (0,) * (len(x.sizes) - len(mask.sizes))
        condition = Scope(builder, layout).term(mask.strided(x.sizes, mask.steps + padding))
        return condition.choose(values.strided((), ()), x).operand
    return _scatter(builder, layout, x, _advanced(builder, layout, given, True), values, adds)


def _scatter_elements(adds: bool) -> Rule:
    def rule(
        b: Builder, layout: Layout, x: View, dim: int, index: View, values: Any, *how: Any
    ) -> View:
        require(not how)
        if type(values) is not View:
            values = broadcast(b.copy(values, layout._replace(sizes=(), strides=())), index.sizes)
        require(len(values.sizes) == len(index.sizes))
        where = _elements(b, layout, dim, index)
        return _scatter(b, layout, x, where, values.strided(index.sizes, values.strides), adds)

    return rule


def _embedding_backward(
    builder: Builder, layout: Layout, g: View, index: View, _: Any, padding: Any, scales: bool
) -> View:
    require(padding == -1 and not scales)
    return _scatter(builder, layout, 0, _advanced(builder, layout, [index], False), g, True)


RULES: dict[str, Rule] = {
    "index": lambda b, out, x, given: _gather(b, out, x, _advanced(b, x.layout, given, True)),
    "embedding": lambda b, out, x, i, *_: _gather(b, out, x, _advanced(b, x.layout, [i], False)),
    "index_select": lambda b, out, x, dim, i: _gather(b, out, x, _lines(b, x.layout, dim, i)),
    "gather": lambda b, out, x, dim, i, _: _gather(b, out, x, _elements(b, x.layout, dim, i)),
    "index_add": _index_add,
    **dict.fromkeys(("index_put", "_index_put_impl"), _index_put),
    "scatter": _scatter_elements(False),
    "scatter_add": _scatter_elements(True),
    "embedding_dense_backward": _embedding_backward,
}
