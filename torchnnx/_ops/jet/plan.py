"""Which derivatives a jet carries, and Leibniz's rule on them.

A differential operator is a polynomial in the partials. Applied to a product, it needs that
polynomial's own derivatives applied to each factor, and nothing else. So the fewest channels for
some operators are a basis of the span of all their derivatives. For the Laplacian that is the
value, the gradient and the Laplacian itself; for its square in two dimensions, nine channels.

Each channel has a pivot: a partial with the weight 1 there, and 0 in every other channel. An
operator in the span is then the sum of the channels, each times the operator's weight at its pivot.
"""

import collections
import functools
import itertools
import json
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import TypeAlias

Partial: TypeAlias = tuple[int, ...]  # a coordinate for each differentiation, sorted
Operator: TypeAlias = tuple[tuple[Partial, float], ...]  # a weighted sum
_Exact: TypeAlias = dict[Partial, Fraction]

# Within these, a plan and its programs are made in seconds.
MOST_CHANNELS, MOST_PRODUCTS = 4096, 1 << 20
_MOST_WORK = 800_000


def single(partial: Partial) -> Operator:
    return ((partial, 1.0),)


VALUE = single(())


def order_of(operators: Sequence[Operator]) -> int:
    return max([0, *[len(partial) for operator in operators for partial, _ in operator]])


def _splits(partial: Partial) -> Iterator[tuple[Partial, Partial, int]]:
    """Each way to share the differentiations between two factors, and how often it occurs."""
    counts = collections.Counter(partial).items()
    for taken in itertools.product(*[range(count + 1) for _, count in counts]):
        left, right, ways = list[int](), list[int](), 1
        for (coordinate, count), n in zip(counts, taken, strict=True):
            left += [coordinate] * n
            right += [coordinate] * (count - n)
            ways *= math.comb(count, n)
        yield tuple(left), tuple(right), ways


class Plan:
    """The first channel is the value, and each channel lists its pivot first."""

    def __init__(self, channels: Sequence[Operator]) -> None:
        self.channels = channels
        self.text = json.dumps(channels, separators=(",", ":"))  # how an op's schema takes it
        self.order = order_of(channels)
        self._by_pivot = {channel[0][0]: i for i, channel in enumerate(channels)}

    def __len__(self) -> int:
        return len(self.channels)

    def channel_of(self, pivot: Partial) -> int:
        return self._by_pivot[pivot]

    def weights(self, operator: Operator) -> list[tuple[int, float]]:
        """An operator in the span, as a weighted sum of channels."""
        return [(self._by_pivot[each], w) for each, w in operator if each in self._by_pivot]

    @functools.cached_property
    def leibniz(self) -> list[list[tuple[int, int, float]]]:
        """Channel k of a product is the sum of `w * a[i] * b[j]` over the k-th list's (i, j, w)."""
        index = self._by_pivot
        return [
            [
                (index[left], index[right], weight * ways)
                for partial, weight in channel
                for left, right, ways in _splits(partial)
                if left in index and right in index
            ]
            for channel in self.channels
        ]

    @functools.cached_property
    def faa_di_bruno(self) -> list[dict[tuple[int, ...], float]]:
        """Channel k of f(u) weighs f's derivatives along the channels of u in each k-th key."""
        power: list[dict[tuple[int, ...], float]] = [
            {(k,): 1.0} if k else {} for k in range(len(self))
        ]
        sums = [dict(terms) for terms in power]
        for r in range(2, self.order + 1):
            last, power = power, [collections.defaultdict(float) for _ in power]
            for k, terms in enumerate(self.leibniz):
                for i, j, weight in terms:
                    for path, known in last[j].items() if i else ():
                        power[k][tuple(sorted((i, *path)))] += weight * known / r
                sums[k] |= power[k]
        return sums

    @functools.cached_property
    def first_order(self) -> list[tuple[int, int, float]]:
        """The channels of the coordinates themselves: a channel, a coordinate and its weight."""
        terms = [(k, *term) for k, channel in enumerate(self.channels) for term in channel]
        return [(k, partial[0], weight) for k, partial, weight in terms if len(partial) == 1]


VALUE_ALONE = Plan([VALUE])


@functools.lru_cache(128)
def plan_of(text: str) -> Plan:
    try:
        channels = [tuple((tuple(p), float(w)) for p, w in each) for each in json.loads(text)]
        plan = Plan(channels)
    except (IndexError, TypeError, ValueError):
        raise ValueError(f"torchnnx: {text!r:.60} is not the text of a plan") from None
    if channels[0] != VALUE or len(plan._by_pivot) < len(plan):
        raise ValueError("torchnnx: a plan needs the value first, and a pivot for each channel")
    return plan


def _derivatives(operator: _Exact) -> list[_Exact]:
    by_coordinate: dict[int, _Exact] = collections.defaultdict(dict)
    for partial, weight in operator.items():
        for coordinate, count in collections.Counter(partial).items():
            at = partial.index(coordinate)
            by_coordinate[coordinate][partial[:at] + partial[at + 1 :]] = weight * count
    return [*by_coordinate.values()]


def _eliminate(pivot: Partial, channel: _Exact, operator: _Exact) -> int:
    """Returns the work that it took, which grows with the digits of the fractions."""
    factor = operator[pivot]
    for partial, weight in channel.items():
        operator[partial] = operator.get(partial, 0) - factor * weight
        if not operator[partial]:
            del operator[partial]
    return len(channel) * (1 + factor.denominator.bit_length() // 32)


def _is_too_large(operators: Sequence[Operator]) -> bool:
    """A function of a jet takes Leibniz's rule once for each order."""
    counts = (collections.Counter(partial).values() for each in operators for partial, _ in each)
    terms = itertools.accumulate(math.prod(n + 1 for n in each) for each in counts)
    order = order_of(operators)
    return any(count * order > MOST_PRODUCTS for count in terms)


def _spanning(operators: Sequence[Operator], most_work: float) -> list[Operator] | None:
    """The fewest channels, or None if they are too many or too hard to find."""
    basis: dict[Partial, _Exact] = {}
    sums: list[_Exact] = []
    pending = [{partial: Fraction(w) for partial, w in each if w} for each in (*operators, VALUE)]
    while pending:
        operator = pending.pop()
        for partial in [each for each in operator if each in basis]:
            most_work -= _eliminate(partial, basis[partial], operator)
        if operator:
            # The largest weight, so that no channel cancels another when they are added up again.
            pivot = min(operator, key=lambda each: (-abs(operator[each]), -len(each), each))
            channel = {p: operator[p] / operator[pivot] for p in (pivot, *sorted(operator))}
            most_work -= sum(_eliminate(pivot, channel, other) for other in sums if pivot in other)
            basis[pivot] = channel
            sums += [channel] * (len(channel) > 1)
            pending += _derivatives(channel)
        if len(basis) > MOST_CHANNELS or most_work < 0:
            return None
    pivots = sorted(basis, key=lambda pivot: (max(map(len, basis[pivot])), pivot))
    return [tuple((each, float(w)) for each, w in basis[pivot].items()) for pivot in pivots]


@functools.lru_cache(128)
def plan_for(operators: tuple[Operator, ...]) -> Plan | None:
    """A plan that spans the operators, or None if it would exceed the limits."""
    if _is_too_large(operators):
        return None
    channels = _spanning(operators, _MOST_WORK)
    if channels is None:  # with a channel for each lower partial, there is little to eliminate
        lower = {p[:i] + p[i + 1 :] for each in operators for p, _ in each for i in range(len(p))}
        channels = _spanning([*operators, *map(single, sorted(lower))], _MOST_WORK)
    return None if channels is None or _is_too_large(channels) else Plan(channels)


@functools.lru_cache(32)
def nested_plan(outer: str, inner: str) -> str:
    """Of a jet whose elements are jets, with the two axes of channels merged."""
    shift = 1 + max(max(p, default=0) for each in plan_of(outer).channels for p, _ in each)
    channels = [
        tuple(((*p, *[shift + c for c in q]), v * w) for p, v in first for q, w in second)
        for first, second in itertools.product(plan_of(outer).channels, plan_of(inner).channels)
    ]
    return Plan(channels).text


@functools.lru_cache(32)
def laplacian_plan(coordinates: int, summed: tuple[int, ...], alone: bool = False) -> Plan:
    """The value, the gradient, and the Laplacian over the `summed` coordinates.

    If these are `alone`, the gradient has no others.
    """
    # With nothing summed, a coordinate that never moves holds the last channel's place.
    gradient = [single((i,)) for i in (*(summed if alone else range(coordinates)), coordinates)]
    laplacian = tuple(((i, i), 1.0) for i in summed)
    return Plan([VALUE, *gradient[:-1], laplacian or gradient[-1]])
