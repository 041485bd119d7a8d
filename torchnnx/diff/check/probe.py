"""A function as one number along random directions, and that number's derivatives both ways."""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchnnx.diff.check.nestings import Nesting
from torchnnx.diff.check.subject import Subject, contents, copied, is_inexact

_SEED = 0
_STEPS = (1e-5, 1e-7, 1e-9, 1e-3)  # small ones pass between kinks, and a large one above noise
_TOLERANCE = 1e-6
_ROUNDING = 1e-14  # of a float64 result after a long computation
_SIZE_OF_ZEROS = 1e-3  # what results that are all 0 are taken to be rounded from
_NEARBY = 1e-3
_JITTER = 1e-9  # moves a point enough to round differently, and too little to change a derivative
_MOST_NOISE = 1e-3
_MASKED = 1e8  # an argument's element beyond this stands for infinity, and stays


class Estimate(NamedTuple):
    """A derivative from finite differences."""

    value: float
    doubt: float  # how far they disagree, as they do at a kink
    rounding: float

    @property
    def is_sharp(self) -> bool:
        return self.doubt <= _TOLERANCE * abs(self.value) + self.rounding

    @property
    def margin(self) -> float:
        return _TOLERANCE * abs(self.value) + 10 * (self.doubt + self.rounding)

    def refutes(self, found: float | Exception) -> bool:
        if isinstance(found, Exception):
            return True
        return math.isfinite(self.doubt) and not abs(found - self.value) <= self.margin


class Probe:
    """A random weighted sum of the results, where the variables move along random directions.

    `nearby` leaves the given point, which may be on a kink. `in_proportion` moves each element in
    proportion to itself, for points at the edge of a domain. `watch` makes the call, and may give
    other tensors in place of its results.
    """

    def __init__(
        self,
        subject: Subject,
        nearby: bool = False,
        in_proportion: bool = False,
        widens: bool = True,
        watch: Callable[[Callable[[], Any]], Any] = lambda call: call(),
    ) -> None:
        self.subject, self.widens, self.watch = subject, widens, watch
        self.options, self._in_proportion = (nearby, in_proportion, widens), in_proportion
        self._weights, self.size = list[Tensor](), 0.0
        self.has_nan = False
        self._coarseness = 0.0  # the largest ratio of an element to the size of its direction
        self._point = [copied(x, widens) for x in subject.variables]
        self._directions: list[list[Tensor]] = []
        if nearby:
            self._point = [
                x + _NEARBY * v for x, v in zip(self._point, self._drawn(0), strict=True)
            ]
        for x, original in zip(self._point, subject.variables, strict=True):
            x.requires_grad_(original.requires_grad)

    def _random(self, like: Tensor, *key: int) -> Tensor:
        generator = torch.Generator().manual_seed(hash((_SEED, *key)))
        dtype = torch.complex128 if like.is_complex() else torch.float32
        return torch.randn(like.shape, generator=generator, dtype=dtype, device="cpu").to(like)

    def _sizes(self, x: Tensor) -> Tensor:
        """How fast each element moves."""
        magnitudes = x.detach().abs()
        is_ordinary = magnitudes < _MASKED
        magnitudes = magnitudes.where(is_ordinary, 0)
        sizes = magnitudes.clamp(max=1)
        if not self._in_proportion:
            sizes = torch.where(sizes.mean() > 0, sizes.mean(), 1)
        sizes = sizes * is_ordinary
        if x.numel() > 0:
            self._coarseness = max(
                self._coarseness, (magnitudes / sizes).nan_to_num(0).max().item()
            )
        return sizes

    def _drawn(self, number: int) -> list[Tensor]:
        return [self._random(x, number, i) * self._sizes(x) for i, x in enumerate(self._point)]

    def _sum(self, steps: Sequence[Tensor]) -> Tensor:
        point = self._point
        for step, direction in zip(steps, self._directions, strict=False):
            point = [x + step.to(v) * v for x, v in zip(point, direction, strict=True)]
        results = filter(is_inexact, contents(self.watch(self.subject.at(point, self.widens))))
        total = torch.zeros((), dtype=torch.float64, device="cpu")
        for i, y in enumerate(results):
            if y.is_nested or y.layout is not torch.strided:  # torch 2.14's `to_dense` has no jvp
                y = y.to_padded_tensor(0) if y.is_nested else y.to_dense()
            y = torch.view_as_real(y.resolve_conj()) if y.is_complex() else y
            if i == len(self._weights):  # huge entries, as masks have, must not drown the others
                weights = self._random(y, -2, i) / y.detach().abs().clamp(min=1)
                self._weights.append(torch.func.debug_unwrap(weights.nan_to_num(0)))
                self.has_nan |= bool(y.isnan().any())
                self.size += (weights * y.detach()).nan_to_num(0).double().norm().item()
            terms = self._weights[i] * y.where(self._weights[i] != 0, 0)
            total = total + terms.sum().to(total)
        return total

    def derivative(self, nesting: Nesting, shift: float | None = None) -> float:
        """With a `shift` along the first direction, the nesting takes those that follow."""
        fixed = [] if shift is None else [torch.tensor(shift, dtype=torch.float64, device="cpu")]
        while len(self._directions) < len(fixed) + len(nesting.modes):
            self._directions.append(self._drawn(len(self._directions) + 1))
        with self.subject.isolated(self.widens):
            return nesting.derivative(lambda steps: self._sum(fixed + steps), []).item()

    def value(self) -> float:
        """The first call also fixes the weights."""
        return self.derivative(Nesting(()), 0.0)

    def has_results(self) -> bool:
        return any(each.any() for each in self._weights)

    def outcome(self, nesting: Nesting) -> float | Exception:
        try:
            return self.derivative(nesting)
        except Exception as error:
            return error

    def allowing_for_noise(
        self, nesting: Nesting, found: float | Exception, expected: Estimate
    ) -> Estimate:
        """An ill-conditioned rule can round worse than the differences. A fault is steady."""
        if isinstance(found, Exception) or not expected.refutes(found):
            return expected
        if not abs(found - expected.value) <= _MOST_NOISE * abs(expected.value):
            return expected
        point, noise = self._point, 0.0
        for k in (1, 2, 3):
            self._point = [x * (1 + k * _JITTER) for x in point]
            if isinstance(again := self.outcome(nesting), float):
                noise = max(noise, abs(again - found))
        self._point = point
        return expected._replace(rounding=expected.rounding + noise)

    def estimate(self, lower: Nesting) -> Estimate:
        """The next order after `lower`: the first estimate that is sharp, or else the best."""
        centre, estimates = self.derivative(lower, 0.0), []
        for h in _STEPS:
            try:
                a, b, c, d = [self.derivative(lower, k * h) - centre for k in (-2, -1, 1, 2)]
            except Exception:  # a step has left the function's domain
                a = b = c = d = math.nan
            near, far = (c - b) / (2 * h), (d - a) / (4 * h)
            bend = (4 * (b + c) - (a + d)) / (2 * h)  # the difference of the slopes on both sides
            doubt = abs(near - far) + abs(bend)
            relative = _ROUNDING + sys.float_info.epsilon * self._coarseness
            rounding = relative * ((self.size or _SIZE_OF_ZEROS) + abs(centre) + abs(near)) / h
            found = Estimate((4 * near - far) / 3, doubt if doubt >= 0 else math.inf, rounding)
            if found.is_sharp:
                return found
            estimates.append(found)
        return min(estimates, key=lambda each: each.doubt)
