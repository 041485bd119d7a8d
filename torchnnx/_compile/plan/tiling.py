"""The kernel call of a loop over tiles. Each of its bodies is a plan of its own."""

from typing import Any

from torchnnx._compile.extents import product
from torchnnx._compile.graph import Graph, Node
from torchnnx._compile.plan.calls import Call, calls_of, dtype_name, runner
from torchnnx._compile.plan.planner import Section, planner_of

MOST_SLABS = 64
SLAB_SHARE = 64  # the slabs' own sums take at most this part of the bytes that the loop moves
_BYTES_IN_A_CYCLE = 16


def tiling(node: Node) -> Call:
    loop, *reads = node.args
    views = [*reads, *[value.whole() for value in node.results]]
    operands = [views[place] for place, _ in loop.operands]
    moving = len(operands) - len(loop.accumulates)
    steps = tuple([step for _, step in loop.operands[:moving]])
    sums = [
        (dtype_name(x.dtype), product(x.sizes), accumulates)
        for x, accumulates in zip(operands[moving:], loop.accumulates, strict=True)
    ]
    sum_bytes = sum(product(x.sizes) * x.dtype.itemsize for x in operands[moving:])

    def planned(body: Graph | None) -> tuple[Any, tuple[Any, ...]]:
        if body is None:
            return None, ()
        calls = [call for each in body.nodes for call in calls_of(each)]
        make, symbols = planner_of([Section(body.inputs, calls)], {})
        return make, tuple([loop.rows % loop.count if x == loop.rest else x for x in symbols])

    (whole, whole_sizes), (last, last_sizes) = planned(loop.whole), planned(loop.last)
    count, row_bytes = loop.count, loop.row_bytes

    def bind(rows: int, sizes: Any, steps: Any, sums: Any, sum_bytes: int) -> Any:
        # A power of two, which most numbers of threads share evenly.
        slabs = min(MOST_SLABS, max(2, rows * row_bytes // (SLAB_SHARE * sum_bytes + 1)))
        return runner.tiling(
            whole(*sizes[0]).as_kernel(None) if rows >= count else None,
            last(*sizes[1]).as_kernel(None) if rows % count else None,
            rows // count,
            1 << slabs.bit_length() - 1,
            steps,
            sums,
            rows * row_bytes / _BYTES_IN_A_CYCLE,
        )

    return Call(
        bind, (loop.rows, (whole_sizes, last_sizes), steps, tuple(sums), sum_bytes), operands
    )
