"""The kernel calls that a lowered node stands for."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from torchnnx._compile.graph import Node, View
from torchnnx._kernels.backend import cpu

runner = cpu.runner


class Call(NamedTuple):
    """`bind(*options)` is the kernel, once the sizes in the options are numbers."""

    bind: Callable[..., Any]
    options: tuple[Any, ...]
    operands: Sequence[View]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _elementwise(instructions: Sequence[tuple[Any, ...]], results: Sequence[View]) -> Call:
    program, operands, stored = [], [], iter(results)
    for opcode, dtype, sources, *detail in instructions:
        if opcode in ("load", "store"):
            places = [*detail, next(stored)] if opcode == "store" else detail
            operands.append(places[0])  # a store may name a part of its result
            detail = [operands[-1].steps]
        program.append((opcode, dtype_name(dtype), sources, *detail))
    return Call(runner.elementwise, (operands[0].sizes, tuple(program)), operands)


def copying(source: Any, target: View) -> Call:
    """From a number, or a view of the target's sizes."""
    first = ("load", source.dtype) if type(source) is View else ("number", target.dtype)
    return _elementwise([(*first, (), source), ("store", target.dtype, (0,))], [target])


def _filling(source: Any, target: View) -> list[Call]:
    is_in_place = type(source) is View and source.base is target.base
    return [] if is_in_place else [copying(source, target)]


def _indexing(transfer: str, table: View, listed: View, wraps: bool, indices: Any) -> Call:
    described = tuple([(index.steps, limit, step) for index, limit, step in indices])
    options = transfer, dtype_name(table.dtype), (listed.sizes, table.steps, listed.steps)
    operands = [table, listed, *[index for index, _, _ in indices]]
    return Call(runner.indexing, (*options, described, wraps), operands)


def calls_of(node: Node) -> list[Call]:
    result = node.results[0].whole()
    if node.op == "elementwise":
        return [_elementwise(node.args, [value.whole() for value in node.results])]
    if node.op == "reduce":
        fold, x, shape = node.args
        return [Call(runner.reduction, (fold, dtype_name(x.dtype), *shape), [x, result])]
    if node.op == "product":
        left, right, strides, addend, splits_sums = node.args
        shape = (*left.sizes, right.sizes[2])
        result = result.strided((*shape[:2], shape[3]), strides)
        operands = [left, right, result] if addend is None else [left, right, result, addend]
        options = dtype_name(result.dtype), shape, tuple([view.steps for view in operands])
        return [Call(runner.product, (*options, splits_sums), operands)]
    if node.op == "gather":
        return [_indexing("gather", node.args[0], result, *node.args[1:])]
    if node.op == "scatter":
        transfer, start, strides, listed, *indices = node.args
        table = result.strided(listed.sizes, strides)
        return [*_filling(start, result), _indexing(transfer, table, listed, *indices)]
    assert node.op == "assemble"
    return [call for x, *place in node.args for call in _filling(x, View(result.base, *place))]
