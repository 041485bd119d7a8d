"""The product rule, the chain rule and their gradients, as the programs of csrc/core/jet.h.

With d a jet less its value, f(jet) is the sum of f⁽ʳ⁾ dʳ / r!, which ends at the plan's order. Its
derivative multiplies by f'(jet), so its gradient is the transpose of that product.

A derivative that is exactly zero absorbs an infinite slope: what does not move cannot move anything
else. A zero slope does not absorb an infinite derivative, since their limit could be any number.
"""

import collections
import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from torchnnx._kernels.jet_terms import (
    BOTH,
    DERIVATIVES,
    FIRST_DERIVATIVE,
    FIRST_OPERAND,
    LEFT,
    ONE,
    RIGHT,
    TERM,
)
from torchnnx._ops.jet.plan import Plan, plan_of

Rows: TypeAlias = Sequence[int]
Powers: TypeAlias = list[dict[int, int]]  # from the first on: the row of each channel that it has


class Term(NamedTuple):
    weight: float
    left: int
    right: int
    absorbs: int = BOTH


Sum: TypeAlias = list[Term]


class _Writer:
    def __init__(self, plan: Plan, operands: Sequence[int], results: int) -> None:
        """The numbers are those of channels: in each operand, and in all results."""
        self.plan, self.operands, self.sums = plan, list[Rows](), dict[int, Sum]()
        first = FIRST_OPERAND
        for count in operands:
            self.operands.append(range(first, first + count))
            first += count
        self.results = range(first, first + results)

    def temporary(self, terms: Sum) -> int:
        row = self.results.stop + len(self.sums)
        self.sums[row] = terms
        return row

    def packed(self, results: Iterable[Sum]) -> bytes:
        """Without the temporaries that no result needs."""
        sums = {**self.sums, **dict(zip(self.results, results, strict=True))}
        needed = set(self.results)
        for row in reversed(sums):
            if row in needed:
                needed.update(each for term in sums[row] for each in (term.left, term.right))
        packed = []
        for row in filter(needed.__contains__, sums):
            terms = sums[row] or [Term(0, ONE, ONE)]
            targets = [*[-1] * (len(terms) - 1), row]
            packed += [
                TERM.pack(*t[:3], at, t.absorbs) for t, at in zip(terms, targets, strict=True)
            ]
        return b"".join(packed)

    def powers(self, jet: Rows) -> Powers:
        powers = [dict(enumerate(jet[1:], 1))]
        for r in range(2, self.plan.order + 1):
            last, power = powers[-1], {}
            for k, terms in enumerate(self.plan.leibniz):
                weights: dict[tuple[int, int], float] = collections.defaultdict(float)
                for i, j, weight in terms:
                    if i > 0 and j in last:
                        weights[min(jet[i], last[j]), max(jet[i], last[j])] += weight
                if weights:
                    power[k] = self.temporary([Term(w / r, *rows) for rows, w in weights.items()])
            powers.append(power)
        return powers

    def series(self, derivatives: Rows, powers: Powers, first_absorbs: int = RIGHT) -> list[Sum]:
        """A higher power may only have overflowed, so there a zero derivative absorbs too."""
        sums = [[Term(1, derivatives[0], ONE)], *[[] for _ in self.plan.channels[1:]]]
        for r, (derivative, power) in enumerate(zip(derivatives[1:], powers, strict=False)):
            for k, row in power.items():
                sums[k].append(Term(1, derivative, row, BOTH if r else first_absorbs))
        return sums

    def transposed(self, factor: Rows, cotangent: Rows) -> list[Sum]:
        sums: list[Sum] = [[] for _ in cotangent]
        for row, terms in zip(cotangent, self.plan.leibniz, strict=True):
            for i, j, weight in terms:
                sums[i].append(Term(weight, factor[j], row))
        return sums

    def through_series(self, derivatives: Rows, powers: Powers, cotangent: Rows) -> list[Sum]:
        if len(derivatives) < 2:
            return [[]]
        slopes = [*map(self.temporary, self.series(derivatives[1:], powers, BOTH))]
        return self.transposed(slopes, cotangent)


def _activation_rows(first_order: int, count: int) -> Rows:
    if not 0 <= first_order <= DERIVATIVES - count:
        raise ValueError(f"torchnnx: a jet's kernel takes orders 0 to {DERIVATIVES - 1} alone")
    return range(FIRST_DERIVATIVE + first_order, FIRST_DERIVATIVE + first_order + count)


_cached = functools.lru_cache(128)


@_cached
def product(text: str, transposed: bool) -> bytes:
    """(a, b) to their product. Transposed, (a, the product's cotangent) to b's."""
    plan = plan_of(text)
    writer = _Writer(plan, [len(plan)] * 2, len(plan))
    a, b = writer.operands
    if transposed:
        return writer.packed(writer.transposed(a, b))
    return writer.packed(
        [Term(w, a[i], b[j], LEFT * (i > 0) + RIGHT * (j > 0)) for i, j, w in terms]
        for terms in plan.leibniz
    )


@_cached
def product_gradient(text: str) -> bytes:
    """(a, b, the product's cotangent) to those of a and b."""
    plan = plan_of(text)
    writer = _Writer(plan, [len(plan)] * 3, 2 * len(plan))
    a, b, cotangent = writer.operands
    return writer.packed(writer.transposed(b, cotangent) + writer.transposed(a, cotangent))


@_cached
def activation(text: str, order: int = 0) -> bytes:
    """A jet to that of the activation's derivative of this order."""
    plan = plan_of(text)
    writer, rows = _Writer(plan, [len(plan)], len(plan)), _activation_rows(order, plan.order + 1)
    return writer.packed(writer.series(rows, writer.powers(writer.operands[0])))


@_cached
def activation_gradient(text: str, order: int = 0, with_value: bool = False) -> bytes:
    """(a jet, its activation's cotangent) to the jet's, which may come after the activation."""
    plan = plan_of(text)
    writer = _Writer(plan, [len(plan)] * 2, len(plan) * (1 + with_value))
    (jet, cotangent), rows = writer.operands, _activation_rows(order, plan.order + 2)
    powers = writer.powers(jet)
    value = writer.series(rows[:-1], powers) if with_value else []
    return writer.packed(value + writer.through_series(rows, powers, cotangent))


@_cached
def function(text: str) -> bytes:
    """(a jet, a function's derivatives at its value) to the function's jet."""
    plan = plan_of(text)
    writer = _Writer(plan, [len(plan), plan.order + 1], len(plan))
    jet, derivatives = writer.operands
    return writer.packed(writer.series(derivatives, writer.powers(jet)))


@_cached
def function_gradient(text: str) -> bytes:
    """(the same two, the cotangent) to theirs. The jet's value is not read, so it gets zero."""
    plan = plan_of(text)
    writer = _Writer(plan, [len(plan), plan.order + 1, len(plan)], len(plan) + plan.order + 1)
    jet, derivatives, cotangent = writer.operands
    powers = writer.powers(jet)
    by_derivatives = [
        [Term(1, row, cotangent[k]) for k, row in power.items()]
        for power in [{0: ONE}, *powers][: plan.order + 1]
    ]
    by_jet = writer.through_series(derivatives, powers, cotangent)
    return writer.packed([[], *by_jet[1:], *by_derivatives])
