"""`check` and what it reports."""

import dataclasses
import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from torchnnx._base.checks import describe, flag, integer
from torchnnx._base.eager import eager_on_this_thread
from torchnnx._base.internals import in_dual_level, transforms_active
from torchnnx._routing.acceleration import accelerated
from torchnnx.diff.check.culprit import WHOLE, Place, culprit
from torchnnx.diff.check.nestings import Nesting, nestings
from torchnnx.diff.check.probe import Estimate, Probe
from torchnnx.diff.check.subject import Subject

# Whether each attempt leaves the given point, and whether it moves the elements in proportion.
_ATTEMPTS = ((False, False), (True, False), (True, True))


class Row(NamedTuple):
    nesting: Nesting
    found: float | Exception
    expected: Estimate

    @property
    def is_wrong(self) -> bool:
        return self.expected.refutes(self.found)

    def cells(self) -> tuple[str, ...]:
        found = "raises" if isinstance(self.found, Exception) else f"{self.found:.9g}"
        numbers = f"{self.expected.value:.9g}", f"{self.expected.margin:.0e}"
        return str(self.nesting), found, *numbers, "WRONG" if self.is_wrong else "ok"


@dataclasses.dataclass
class Checked:
    """A row for each nesting: its derivative along random directions, and the reference."""

    rows: list[Row]

    def __repr__(self) -> str:
        lines = [("nesting", "derivative", "finite differences", "within", "")]
        lines += [row.cells() for row in self.rows]  # type: ignore[misc]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


class DerivativeError(AssertionError):
    """A derivative that `check` found to be wrong, or to raise."""


def _compared(probe: Probe, ways: list[Nesting]) -> list[Row]:
    """The reference differentiates the order below, which has passed, in reverse mode."""
    probe.value()
    expected = probe.estimate(Nesting(ways[0].modes[1:]))
    outcomes = [(nesting, probe.outcome(nesting)) for nesting in ways]
    return [Row(*each, probe.allowing_for_noise(*each, expected)) for each in outcomes]


def _error(probe: Probe, row: Row, place: Place, table: Checked) -> DerivativeError:
    row = row._replace(found=place.error or row.found)
    what = f"is {row.cells()[1]}, but finite differences give {row.expected.value:.9g}"
    with accelerated():
        if isinstance(row.found, Exception):
            what = f"raises {type(row.found).__name__}: " + str(row.found).partition("\n")[0]
        is_mended = not isinstance(probe.outcome(row.nesting), Exception)
        if is_mended and probe.widens:
            again = Probe(probe.subject, *probe.options)
            ways = [Nesting(("reverse",) * len(row.nesting.modes)), row.nesting]
            is_mended = not _compared(again, ways)[1].is_wrong
    dtype = "" if probe.widens else ", in its own dtype,"
    lines = [
        f"check: the derivative of order {len(row.nesting.modes)} by {row.nesting}{dtype} {what}",
        *[
            f"  {name}: {value}"
            for name, value in zip(("op", "module", "line"), place, strict=False)
            if value
        ],
        f"  torchnnx.accelerate {'mends' if is_mended else 'does not mend'} this.",
    ]
    error = DerivativeError("\n".join([*lines, "", repr(table)]))
    error.__cause__ = row.found if isinstance(row.found, Exception) else None
    return error


def _at_one_order(subject: Subject, ways: list[Nesting], done: list[Row]) -> list[Row]:
    attempts = []
    for nearby, in_proportion in _ATTEMPTS:
        rows = _compared(probe := Probe(subject, nearby, in_proportion), ways)
        is_sharp, wrong = rows[0].expected.is_sharp, [row for row in rows if row.is_wrong]
        raising = [row for row in wrong if isinstance(row.found, Exception)]
        if is_sharp and not wrong:
            return rows
        if is_sharp or raising:
            row = (wrong if is_sharp else raising)[0]
            place = culprit(probe, row.nesting, row in raising, minds_kinks=not nearby)
            if place is not None:
                raise _error(probe, row, place, Checked(done + rows))
        else:
            attempts.append((probe, rows))
    probe, rows = min(attempts, key=lambda attempt: attempt[1][0].expected.doubt)
    expected = rows[0].expected
    if not math.isfinite(expected.doubt):
        raise ValueError("check: f or a derivative of it is not finite around these arguments")
    if row := next((row for row in rows if row.is_wrong), None):  # type: ignore[assignment]
        raise _error(probe, row, WHOLE, Checked(done + rows))
    if expected.margin > 1e-3 * abs(expected.value) + 1e-9:
        warnings.warn(
            f"check: f is too rough to resolve order {len(ways[0].modes)} better than "
            f"{expected.value:.3g} ± {expected.margin:.1g}",
            stacklevel=3,
        )
    return rows


def check(
    f: Callable[..., Any], /, *args: Any, order: int = 2, forward: bool = True, **kwargs: Any
) -> Checked:
    """Compares the derivatives of `f(*args, **kwargs)` with finite differences, on a float64 copy.

    They are taken by the floating-point arguments and a module's trainable parameters, along random
    directions, in every nesting of reverse and forward mode up to `order`. `forward=False` leaves
    forward mode out. One that is wrong or that raises gives a `DerivativeError`.
    """
    if not callable(f):
        raise TypeError(f"check: f must be a function or a module, got {describe(f)}")
    order, forward = integer("check", "order", order, 1), flag("check", "forward", forward)
    if transforms_active() or in_dual_level():
        raise RuntimeError("check: it cannot run inside torch.func or forward mode")
    rows: list[Row] = []
    with eager_on_this_thread(), torch.inference_mode(False), torch.enable_grad():
        subject = Subject(f, args, kwargs)
        if not any(x.numel() for x in subject.variables):
            raise ValueError("check: f has no floating-point argument and no trainable parameter")
        probe = Probe(subject)
        if abs(probe.value() - probe.value()) > 1e-10 * probe.size:
            raise ValueError("check: f gives other results each time, with the same random seeds")
        if probe.has_nan:
            raise ValueError("check: f returns NaN for these arguments")
        if not probe.has_results():
            raise ValueError("check: f returns no floating-point tensor with a finite element")
        for each in range(1, order + 1):
            rows += _at_one_order(subject, nestings(each, forward), rows)
        if any(torch.finfo(x.dtype).bits < 64 for x in subject.variables):
            (probe := Probe(subject, widens=False)).value()
            for row in rows:
                if isinstance(found := probe.outcome(row.nesting), Exception):
                    place = culprit(probe, row.nesting, True, False) or WHOLE
                    raise _error(probe, row._replace(found=found), place, Checked(rows))
    return Checked(rows)
