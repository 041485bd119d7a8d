"""Writes the function that runs a lowered graph.

It alternates between calls back to torch and sections of a plan. A plan holds the kernel calls of a
stage, for one set of sizes. A stage ends where a size depends on values. What torch or another
stage touches is a tensor, and so is what the caller gets; all else lies in the arena.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchnnx._compile.checks import check
from torchnnx._compile.graph import Graph, Layout, Node, Value, View, values_in
from torchnnx._compile.plan import recording
from torchnnx._compile.plan.calls import calls_of
from torchnnx._compile.plan.planner import Section, planner_of
from torchnnx._compile.plan.tiling import tiling
from torchnnx._compile.schemas import is_op
from torchnnx._compile.source import Function, label_of, last_uses

MOST_RECORDINGS = 1024


class Arena:
    """The memory of one call at a time."""

    def __init__(self) -> None:
        self._memory: Tensor | None = None
        self.bytes = -1

    def __call__(self, needed: int) -> Tensor | None:
        if needed > self.bytes:
            size = needed + needed // 8 * (self.bytes > 0)  # having grown once, it will again
            self._memory, self.bytes = None, -1  # the old memory goes first
            self._memory, self.bytes = torch.empty(size, dtype=torch.uint8, device="cpu"), size
        return self._memory


def _conformed(result: Any, dtype: torch.dtype, sizes: Any, strides: Any) -> Tensor:
    """Torch's kernels do not always choose the strides that its shape functions do."""
    if result is None and 0 in sizes:
        return torch.empty(sizes, dtype=dtype, device="cpu")
    if result is None or (
        result.stride() == strides and result.shape == sizes and result.dtype is dtype
    ):
        return result
    if result.shape != sizes or result.dtype is not dtype:
        raise RuntimeError(
            f"torchnnx.compile: an op gave {result.dtype} {tuple(result.shape)}, where its shape "
            f"function gave {dtype} {sizes}"
        )
    return torch.empty_strided(sizes, strides, dtype=dtype, device="cpu").copy_(result)


@dataclasses.dataclass(eq=False)
class _Part:
    """A call back to torch, or else a section."""

    stage: int
    nodes: list[Node]
    section: Section | None = None
    labels: list[str] = dataclasses.field(default_factory=list)  # of the section's calls

    def values(self) -> list[Value]:
        return [value for node in self.nodes for value in (*node.reads(), *node.results)]


class Planned:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.constants = {n.results[0]: n.args[0] for n in graph.nodes if n.op == "constant"}
        self.parts = self._split()
        self.tensors = self._find_tensors()
        sections: dict[int, list[Section]] = {}
        for part in self.parts:
            if part.section:
                part.section.tensors.extend({x: 0 for x in part.values() if x in self.tensors})
                sections.setdefault(part.stage, []).append(part.section)
        self.planners = {
            stage: planner_of(each, self.constants) for stage, each in sections.items()
        }
        self.calls_torch = any(is_op(part.nodes[0].op) for part in self.parts if not part.section)

    def _split(self) -> list[_Part]:
        parts: list[_Part] = []
        stage, bind = 0, functools.lru_cache(MOST_RECORDINGS)(recording.bind)
        for node in self.graph.nodes:
            if node.op == "constant":
                continue
            is_left_fill = node.op in ("full", "zero")  # of a dtype that the runner lacks
            if node.op == "tiles":
                calls = [tiling(node)]
            elif type(node.op) is str and not is_left_fill:
                calls = calls_of(node)
            elif recording.is_recorded(node):
                calls = [recording.call_of(node, bind)]
            else:
                parts.append(_Part(stage, [node]))
                # The sizes after a check on them may make sense only once it has passed.
                checks_size = node.op is check and type(node.args[1]) is not View
                stage += bool(node.bindings or checks_size)
                continue
            if not (parts and parts[-1].section):
                parts.append(_Part(stage, [], Section([], [])))
            last = parts[-1]
            assert last.section is not None
            last.nodes.append(node)
            last.section.calls.extend(calls)
            last.labels += [label_of(node)] * len(calls)
        return parts

    def _find_tensors(self) -> set[Value]:
        tensors = {*self.graph.inputs, *values_in(self.graph.outputs)}
        stages: dict[Value, int] = {}
        for part in self.parts:
            for value in part.values():
                if not part.section or stages.setdefault(value, part.stage) != part.stage:
                    tensors.add(value)
        return tensors - self.constants.keys()

    def function(self, is_timed: bool = False) -> Callable[..., list[Any]]:
        """It takes the inputs and an arena; and if it is timed, a list for the costs."""
        return _Writer(self, is_timed).write()


class _Writer(Function):
    def __init__(self, planned: Planned, is_timed: bool) -> None:
        super().__init__(planned.graph, is_timed, "arena")
        self.planned = planned
        self.made = set(self.graph.inputs)
        # A result that a kernel makes is allocated as the caller wants to see it.
        self.shapes: dict[Value, Layout] = {}
        by_kernels = {v for p in planned.parts if p.section for n in p.nodes for v in n.results}
        for view in reversed(self.graph.outputs):
            if type(view) is View and view.base in by_kernels and view.covers_base():
                self.shapes[view.base] = view.layout

    def base(self, value: Value) -> str:
        return self.name(self.planned.constants.get(value, value))

    def is_base(self, view: View) -> bool:
        return view.offset == 0 and view.layout == self.shapes.get(view.base, view.base.layout)

    def view(self, view: View) -> str:
        base = self.base(view.base)
        if self.is_base(view):
            return base
        offset = f"{base}.storage_offset() + {self.text(view.offset)}"
        return f"{base}.as_strided({self.text(view.sizes)}, {self.text(view.strides)}, {offset})"

    def add_callback(self, node: Node) -> None:
        self.add_call(node)
        for value in node.results:
            if value.layout:
                dtype, _, sizes, strides = value.layout
                args = self.text((value, dtype, sizes, strides))
                self.lines.append(f"{self.name(value)} = {self.name(_conformed)}{args}")
        self.made.update(node.results)

    def add_section(self, part: _Part, index: int) -> None:
        assert part.section is not None
        if index == 0:
            planner, symbols = self.planned.planners[part.stage]
            self.lines.append(f"plan = {self.name(planner)}{self.text(tuple(symbols))}")
            self.lines.append("memory = None; memory = arena(plan.arena_bytes)")
        for value in part.section.tensors:
            if value not in self.made:
                layout = self.shapes.get(value, value.whole().layout)
                self.lines.append(f"{self.name(value)} = {self.allocation(layout)}")
                self.made.add(value)
        args = f"{index}, (memory, {', '.join(map(self.name, part.section.tensors))})"
        if self.is_timed:
            labels = self.name(part.labels)
            self.lines.append(f"costs += [(*x, True) for x in zip({labels}, plan.time({args}))]")
        else:
            self.lines.append(f"plan.run({args})")

    def write(self) -> Callable[..., list[Any]]:
        parts, tensors = self.planned.parts, self.planned.tensors
        uses = [[value for value in part.values() if value in tensors] for part in parts]
        sections = dict.fromkeys(self.planned.planners, 0)
        for part, finished in zip(parts, last_uses(uses, self.graph.outputs), strict=True):
            if part.section:
                self.add_section(part, sections[part.stage])
                sections[part.stage] += 1
            else:
                self.add_callback(part.nodes[0])
            self.release(finished if part is not parts[-1] else [])
        fresh = set(self.shapes)
        outputs = []
        for output in self.graph.outputs:
            if type(output) is View and output.base in fresh and self.is_base(output):
                fresh.remove(output.base)
                outputs.append(self.text(output))
            else:
                outputs.append(self.detached(output))
        return self.finish(outputs)
