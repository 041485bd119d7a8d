"""The graph that a loop runs on one tile.

Where a row is short, the values inside a tile are *turned*: the rows become their innermost axis.
A broadcast, a slice or a sum within the row then works on whole vectors of rows.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torchnnx._compile.extents import Size, extent, product, size_of, typical
from torchnnx._compile.graph import Graph, Node, Value, View
from torchnnx._compile.passes.fusion import kernel_of
from torchnnx._compile.passes.order import order
from torchnnx._compile.passes.overwriting import overwrite
from torchnnx._compile.passes.pieces import LEAST_RUN
from torchnnx._compile.passes.rows import Cut, Split


class Group(NamedTuple):
    """The nodes of one loop."""

    rows: Size
    splits: Mapping[Node, Split]
    kept: set[Value]  # what is read outside the loop
    totals: Mapping[Value, Value]  # for each sum: the result that it adds to


def _run_length(view: View, model: View) -> int:
    """How far the view keeps one stride, in the order in which the model lies in memory."""
    axes = [axis for axis, size in enumerate(view.sizes) if size != 1]
    run, first = 1, None
    for axis in sorted(axes, key=lambda axis: typical(model.strides[axis])):
        first = view.strides[axis] if first is None else first
        if view.strides[axis] != first * run or first not in (0, 1):
            break
        run *= typical(view.sizes[axis])
    return run


def _elements(cuts: Sequence[Cut]) -> int:
    return sum(typical(product(cut.sizes(1))) for cut in cuts if cut.pitch != 0)


def _has_long_lines(node: Node, split: Split) -> bool:
    """Whether it gathers or scatters whole vectors, for which its list must not be turned."""
    if node.op not in ("gather", "scatter"):
        return False
    table = (split.reads[0] if node.op == "gather" else split.writes[1]).view
    return table.strides[-1] == 1 and typical(table.sizes[-1]) >= LEAST_RUN


def is_better_turned(group: Group) -> bool:
    """Weighs a row's elements that move in short runs against those that turning transposes."""
    made = {value for node in group.splits for value in node.results}
    short = transposed = 0
    crossing: dict[Value, Cut] = {}  # into the loop or out of it
    for node, split in group.splits.items():
        if split.turned is None:
            return False
        cuts, first = [*split.reads, *split.writes], split.writes[0].view
        crossing |= {
            x.view.base: x for x in cuts if x.view.base not in made or x.view.base in group.kept
        }
        if node.op == "elementwise":
            short += _elements([x for x in cuts if _run_length(x.view, first) < LEAST_RUN])
        elif node.op == "assemble":
            short += _elements([x for x in cuts if _run_length(x.view, x.view) < LEAST_RUN])
        elif node.op == "reduce":
            _, count, inner = node.args[2]
            short += 2 * _elements(cuts) * (typical(count if inner == 1 else inner) < LEAST_RUN)
        elif node.op == "product":
            transposed += _elements(cuts) * split.sums
        else:
            transposed += _elements(cuts) * _has_long_lines(node, split)
    return 2 * short > transposed + _elements([*crossing.values()])  # transposing goes in vectors


class Body:
    """A group's nodes on `count` rows."""

    def __init__(self, group: Group, count: Size, is_turned: bool) -> None:
        self.group, self.count, self.is_turned = group, count, is_turned
        self.inner: dict[Value, Value] = {}  # the values that only a tile has
        self.outer: dict[tuple[Value, Size], Value] = {}  # the others, by their pitch
        self.turned: dict[tuple[Value, Size], Value] = {}  # copies of some of those
        self.sums: dict[Value, Value] = {}
        self.nodes: list[Node] = []
        for node, split in group.splits.items():
            self.add(node, split)
        given = [*self.outer.values(), *self.sums.values()]
        for value in given:
            value.is_returned = True
        self.graph = Graph([], [], self.nodes, tuple([value.whole() for value in given]))
        order(self.graph)
        overwrite(self.graph, given)
        self.graph.inputs, self.graph.outputs = given, ()

    def add(self, node: Node, split: Split) -> None:
        reads, writes, args = split.reads, split.writes, split.args
        if self.is_turned and split.turned:
            has_lines = node.op in ("gather", "scatter")
            reads, writes = [
                [x.by_single_rows(has_lines) for x in cuts] for cuts in (reads, writes)
            ]
            args = split.turned
            for cut in split.reads if node.op == "elementwise" else ():
                self.turn_operand(cut)
        results = list(zip(node.results, writes, strict=False))
        for value, cut in results:
            if split.sums:
                self.sums.setdefault(self.group.totals[value], Value(value.layout))
            elif value in self.group.kept and not self.is_turned:
                self.keep(cut)
            else:
                self.inner[value] = Value(self.in_tile(cut).layout)
        sources, targets = [*map(self.view, reads)], [*map(self.view, writes)]
        for place, cut in enumerate(reads if node.op == "elementwise" else ()):
            copy = self.turned.get((cut.view.base, cut.pitch))
            if copy and cut.keeps_to_rows(self.group.rows):
                sources[place] = dataclasses.replace(self.in_tile(cut), base=copy)
        own = tuple([view.base for view in targets[: len(results)]])
        has_long_lines = self.is_turned and _has_long_lines(node, split)
        if self.is_turned and node.op == "reduce" and reads[0].view.base not in self.inner:
            sources[0] = self.copied(sources[0], reads[0].axis)
        elif has_long_lines and node.op == "scatter":
            sources[0] = self.copied(sources[0], len(sources[0].sizes) - 1)
        self.nodes.append(made := Node(node.op, args(sources, targets), own))
        if has_long_lines and node.op == "gather":
            listed = Value(targets[0].layout.dense())
            made.results = (listed,)
            self.nodes.append(kernel_of("copy", [listed.whole()], own[0]))
        for value, cut in results:
            if value in self.group.kept and value in self.inner:
                self.nodes.append(kernel_of("copy", [self.inner[value].whole()], self.keep(cut)))

    def turn_operand(self, cut: Cut) -> None:
        """An operand from outside is turned once and whole, which goes in vectors."""
        value, rows, pitch = cut.view.base, self.group.rows, cut.pitch
        if (
            value in self.inner
            or (value, pitch) in self.turned
            or pitch == 1
            or not cut.keeps_to_rows(rows)
        ):
            return
        whole = View(value, (rows, pitch), (pitch, 1), 0)
        if whole.covers_base() and 8 * _elements([cut]) >= pitch:
            self.turned[value, pitch] = self.copied(self.view(Cut(whole, 0, 1)), 0).base

    def copied(self, view: View, axis: int) -> View:
        """With this axis innermost."""
        axes = [*[each for each in range(len(view.sizes)) if each != axis], axis]
        value = Value(view.layout.dense(axes))
        self.nodes.append(kernel_of("copy", [view], value))
        return value.whole()

    def keep(self, cut: Cut) -> Value:
        layout = cut.view.layout._replace(sizes=cut.sizes(self.count))
        return self.outer.setdefault((cut.view.base, cut.pitch), Value(layout))

    def in_tile(self, cut: Cut) -> View:
        return cut.in_tile(self.group.rows, self.count, self.is_turned)

    def view(self, cut: Cut) -> View:
        view, value = cut.view, cut.view.base
        if own := self.inner.get(value):
            view = self.in_tile(cut)
            return View(own, view.sizes, view.strides, view.offset)
        if value in self.group.totals:
            return View(self.sums[self.group.totals[value]], cut.sizes(self.count), view.strides, 0)
        if (value, cut.pitch) not in self.outer:
            whole, absent = value.whole(), self.group.rows - self.count
            size = size_of(extent(whole.sizes, whole.steps) - absent * cut.pitch)
            self.outer[value, cut.pitch] = Value(whole.layout._replace(sizes=(size,), strides=(1,)))
        return View(self.outer[value, cut.pitch], cut.sizes(self.count), view.strides, view.offset)
