"""Makes a plan from sections of kernel calls, for each set of sizes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from torchnnx._compile.extents import Size, extent, size_of, steps
from torchnnx._compile.graph import Value
from torchnnx._compile.plan.calls import Call, runner
from torchnnx._compile.source import Source

ABSOLUTE = -1  # as in csrc/cpu/plan.h
MOST_PLANS = 64  # for each stage


class Section(NamedTuple):
    """Calls with no Python between them, and those of their values that lie outside the arena."""

    tensors: list[Value]
    calls: list[Call]


def _bytes(value: Value) -> Size:
    whole = value.whole()
    return size_of(extent(whole.sizes, steps(whole.sizes, whole.strides)) * whole.dtype.itemsize)


def numbered(
    sections: Sequence[Section], kernel_of: Callable[[Call], int], constants: dict[Value, Any]
) -> tuple[Any, Any]:
    """The last two arguments of `make_plan`, which may still hold expressions."""
    buffers: dict[Value, int] = {}

    def buffer(value: Value) -> int:
        return buffers.setdefault(value, len(buffers))

    def numbers(call: Call) -> tuple[Size, ...]:
        found = [kernel_of(call)]
        for view in call.operands:
            offset = size_of(view.offset * view.dtype.itemsize)
            if view.base in constants:
                found += ABSOLUTE, constants[view.base].data_ptr() + offset
            else:
                found += buffer(view.base), offset
        return tuple(found)

    listed = [
        (tuple(map(buffer, tensors)), tuple(map(numbers, calls))) for tensors, calls in sections
    ]
    return tuple(map(_bytes, buffers)), tuple(listed)


def planner_of(sections: list[Section], constants: dict[Value, Tensor]) -> tuple[Any, list[Any]]:
    """A function that gives a stage's plan, and the symbols that it takes."""
    source = Source()
    kernels: dict[str, int] = {}
    texts: list[str] = []
    symbols: set[Any] = set()

    def kernel_of(call: Call) -> int:
        source.symbols = set()
        text = source.name(call.bind) + source.text(call.options)
        if text not in kernels:
            kernels[text] = len(texts)
            texts.append(text if source.symbols else source.name(call.bind(*call.options)))
            symbols.update(source.symbols)
        return kernels[text]

    sizes, listed = map(source.text, numbered(sections, kernel_of, constants))
    taken = sorted(symbols | source.symbols, key=str)
    make = f"{source.name(runner.make_plan)}([{', '.join(texts)}], {sizes}, {listed})"
    planner = source.evaluate(f"lambda {', '.join(map(str, taken))}: {make}")
    return functools.lru_cache(MOST_PLANS)(planner), taken
