"""What the property tests draw, and the checks that they share.

Hypothesis chooses the geometry and the kind of each operand; the elements come from a drawn seed.
"""

import functools
import math
import random
from typing import NamedTuple

import torch
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from support.helpers import DEVICE, FLOATS, assert_same_bits, threads
from torchnnx._kernels import backend

CASES_PER_SEED = 500  # Hypothesis slows down as it remembers more


def for_all(**strategies):
    """Makes a test of `--cases` seeded cases, each on one of the machine's CPU variants."""

    def decorate(check):
        def case(isa, **drawn):
            backend.cpu.select_isa(isa)
            check(**drawn)

        def test(pytestconfig):
            cases, first_seed = map(pytestconfig.getoption, ("--cases", "--first-seed"))
            isas, before = st.sampled_from(backend.cpu.supported_isas()), backend.cpu.isa()
            try:
                for number, done in enumerate(range(0, cases, CASES_PER_SEED), first_seed):
                    limits = settings(
                        max_examples=min(CASES_PER_SEED, cases - done),
                        deadline=None,
                        database=None,
                        suppress_health_check=list(HealthCheck),
                    )
                    with threads(1):
                        seed(number)(limits(given(isa=isas, **strategies)(case)))()
            finally:
                backend.cpu.select_isa(before)

        test.__doc__ = check.__doc__
        return test

    return decorate


class Operand(NamedTuple):
    """How to fill a tensor and where to put its elements."""

    seed: int
    order: str = "contiguous"
    spacing: str = "dense"
    offset: int = 0

    def make(self, shape, dtype, elements="any", scale=1):
        """Elements up to `scale`: "any", "ties" (eighths), or "special" (also NaN and infinity)."""
        choices = random.Random(self.seed)
        stored = list(shape)
        if self.spacing == "repeated" and shape:
            axis = choices.randrange(len(shape))
            stored[axis] = min(shape[axis], 1)
        generator = torch.Generator("cpu").manual_seed(self.seed)
        values = torch.empty(math.prod(stored), dtype=torch.float64, device="cpu")
        values.uniform_(-scale, scale, generator=generator)
        if elements != "any":
            values.mul_(choices.choice([1, 8])).round_().div_(8)
        if elements == "special" and len(values):
            for _ in range(choices.randint(1, 4)):
                first = choices.randrange(len(values))
                special = choices.choice([math.nan, math.inf, -math.inf])
                values[first : first + choices.choice([1, 1, 1, 9])] = special
        if not dtype.is_floating_point:
            values = values > 0 if dtype is torch.bool else (values * 127).long()
        return self._place(values.view(stored), dtype, choices).expand(shape)

    def _place(self, values, dtype, choices):
        """Whatever lies around and between the elements is NaN, so that reading it shows."""
        axes = list(range(values.ndim))
        if self.order == "channels_last":
            axes = axes[:1] + axes[2:] + axes[1:2]
        elif self.order == "shuffled":
            choices.shuffle(axes)
        strides, span = [0] * len(axes), 1
        for axis in reversed(axes):
            strides[axis] = span + (choices.choice([0, 0, 1, 3]) if self.spacing == "gaps" else 0)
            span = strides[axis] * max(values.shape[axis], 1)
        filler = math.nan if dtype.is_floating_point else 1
        storage = torch.full((self.offset + span,), filler, dtype=dtype, device=DEVICE)
        return storage.as_strided(values.shape, strides, self.offset).copy_(values)


def some_operand(choices):
    order = choices.choice(["contiguous", "channels_last"] * 2 + ["shuffled"])
    spacing = choices.choice(["dense", "dense", "dense", "gaps", "repeated"])
    return Operand(choices.randrange(2**16), order, spacing, choices.choice([0, 0, 1, 3]))


# Four from a single draw, since a draw costs as much as a small kernel.
operands = st.integers(0, 2**32).map(random.Random).map(lambda c: [*map(some_operand, [c] * 4)])
floats = st.sampled_from([torch.float32, *FLOATS])
elements = st.sampled_from(["any", "any", "ties", "special"])
thread_counts = st.sampled_from([2, 3, 7])
batches = st.sampled_from([1, 2, 2, 3, 3, 5, 0])


@functools.cache
def between(low, high):
    """Evenly spread, where `st.integers` would favour the ends."""
    return st.sampled_from(range(low, high + 1))


class Axis(NamedTuple):
    size: int
    kernel: int
    stride: int
    padding: tuple
    dilation: int


# By rank. The rare large values are those at which the kernels change their plans.
KERNELS = {
    1: st.sampled_from([1, 2, 2, 3, 3, 4, 5, 7, 9, 17]),
    2: st.sampled_from([1, 1, 2, 2, 3, 3, 3, 4, 5, 7]),
    3: st.sampled_from([1, 1, 2, 2, 3]),
}
SHARES = st.sampled_from([1 / 64] * 3 + [1 / 16] * 2 + [1 / 4, 1])
STRIDES = st.sampled_from([1] * 8 + [2] * 5 + [3, 3, 4, 7, 35])
DILATIONS = st.sampled_from([1] * 10 + [2, 2, 3, 6])
PADDINGS = st.sampled_from(
    [(0, 0)] * 8 + [(1, 1)] * 4 + [(a, b) for a in (0, 1, 2, 5) for b in (0, 1, 3, 8)]
)


def draw_window(draw, most_pixels):
    """1 to 3 axes, each with room for a window; a rare input has about `most_pixels`."""
    rank = draw(between(1, 3))
    longest = max(round((most_pixels * draw(SHARES)) ** (1 / rank)), 2)
    axes = []
    for _ in range(rank):
        kernel, stride, padding, dilation = map(draw, (KERNELS[rank], STRIDES, PADDINGS, DILATIONS))
        smallest = max((kernel - 1) * dilation + 1 - sum(padding), 1)
        size = smallest + draw(between(0, longest))
        axes.append(Axis(size, kernel, stride, padding, dilation))
    return Axis(*zip(*axes, strict=True))


def assert_rounded(actual, exact, terms):
    """Allows one rounding of the result, and the error of summing `terms` numbers up to 1."""
    assert actual.shape == exact.shape
    result = torch.finfo(actual.dtype)
    summing = torch.finfo(torch.promote_types(actual.dtype, torch.float32))
    absolute = 2 * summing.eps * terms + result.eps * result.tiny
    relative = result.eps / 2 + summing.eps * terms / 4  # equal terms all round the same way
    close = torch.isclose(actual.double(), exact, relative, absolute, equal_nan=True)
    assert close.all(), f"{actual[~close]} should be {exact[~close]} at {(~close).nonzero()}"


def assert_adjoint(*pairs, terms):
    """Each pair of a result and an operand has the same inner product, up to rounding."""
    dtype = pairs[0][0].dtype
    result = torch.finfo(dtype)
    summing = torch.finfo(torch.promote_types(dtype, torch.float32))
    products = [a.double() * b.double() for a, b in pairs]
    totals = [float(product.sum()) for product in products]
    allowed = sum(float(product.abs().sum()) for product in products) * result.eps
    allowed += sum(a.numel() for a, _ in pairs) * (summing.eps * terms + result.eps * result.tiny)
    assert max(totals) - min(totals) <= allowed


def assert_same_numbers(actual, expected):
    """The same bits, but for the sign of a NaN: that follows the compiler's order of operands."""
    if actual.sum().isnan():
        actual, expected = (t.masked_fill(t.isnan(), math.nan) for t in (actual, expected))
    assert_same_bits(actual, expected)


def assert_reproducible(run, results, thread_count, batch, cut, per_sample):
    """`run(samples)` gave `results` on one thread; the first `per_sample` have a batch axis."""
    with threads(thread_count):
        again = run(slice(None))
    for pair in zip(again, results, strict=True):
        assert_same_numbers(*pair)
    if batch > 1:
        middle = 1 + cut // 2 % (batch - 1)
        samples = slice(middle) if cut % 2 else slice(middle, None)
        for alone, together in zip(run(samples)[:per_sample], results, strict=False):
            assert_same_numbers(alone, together[samples])
