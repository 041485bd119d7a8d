"""Which of a function's torch calls run on our ops, and why the others do not."""

import contextlib
import dataclasses
import re
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torchnnx._base.checks import describe
from torchnnx._base.eager import eager_on_this_thread
from torchnnx._base.internals import is_view, keep_dynamo_out
from torchnnx._core.redirection import (
    OBSERVING,
    Declined,
    Ready,
    Redirection,
    Table,
    beneath_other_modes,
)
from torchnnx._core.stock import leaves_to_stock
from torchnnx._routing.nested_tensors import keep_nested_paths
from torchnnx._routing.table import CORRECTED, ON_STOCK_KERNELS, ROUTES

_NO_OP = "torchnnx has no such op"
_FREE = _NO_OP + ", and it computes nothing"
_RESTATED = "torchnnx only mends its higher derivatives"
_HIDDEN = "it hides the calls that it makes"
_NEGLIGIBLE = 0.01  # of the time
_UNORDERED = "; its bits can depend on the thread count"

# These add many terms, in the forward or the backward pass.
_SUMMING = re.compile(
    r"(nan)?(sum|mean)|prod|(var|std)(_mean)?|(linalg_)?(vector_|matrix_)?norm|normalize|logsumexp"
    r"|matmul|b?mm|mv|v?dot|b?add(b?mm|mv)|einsum|tensordot|(bi)?linear|conv.*|cosine_similarity"
    r"|.*_loss|.*cross_entropy.*|kl_div|expand(_as)?|broadcast_to|repeat|lstm.*|gru.*|rnn.*|linalg_.*"
)
_BROADCASTING = re.compile(r"(add|r?sub|mul|(true)?div|addc(mul|div)|lerp|where)_?")


@dataclasses.dataclass
class Coverage:
    """Calls counted by name: `ours` and `stock`. `reasons` counts the latter by name and reason.

    `times` has their seconds by name and reason, which is empty for ours. A compiled function's
    calls are the parts of its replay. Under its own name, `captures` has the cause of each capture,
    and `refusals` any warning.
    """

    ours: Counter[str] = dataclasses.field(default_factory=Counter)
    reasons: Counter[tuple[str, str]] = dataclasses.field(default_factory=Counter)
    times: dict[tuple[str, str], float] = dataclasses.field(default_factory=dict)
    captures: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    refusals: dict[str, str] = dataclasses.field(default_factory=dict)

    @property
    def seconds(self) -> dict[str, float]:
        """The time by name."""
        return {
            name: sum(t for (n, _), t in self.times.items() if n == name) for name, _ in self.times
        }

    @property
    def stock(self) -> Counter[str]:
        """How often each op stayed stock."""
        return Counter(name for name, _ in self.reasons.elements())

    def add(self, name: str, why: str, seconds: float) -> None:
        if why:
            self.reasons[name, why] += 1
        else:
            self.ours[name] += 1
        self.times[name, why] = self.times.get((name, why), 0) + seconds

    def add_part(self, name: str, seconds: float, is_ours: bool) -> None:
        self.add(name, "" if is_ours else "the replay calls torch" + _UNORDERED, seconds)

    def __repr__(self) -> str:
        total, folded = sum(self.times.values()) or 1, list[tuple[str, str]]()
        rows = [("op", "calls", "ms   share", "runs on", "why")]

        def add_row(name: str, why: str, keys: list[tuple[str, str]]) -> None:
            calls = sum(self.reasons[key] if why else self.ours[name] for key in keys)
            seconds = sum(self.times[key] for key in keys)
            spent = f"{1e3 * seconds:.3f}  {seconds / total:6.0%}"
            rows.append((name, str(calls), spent, "stock" if why else "torchnnx", why))

        for key in sorted(self.times, key=lambda key: -self.times[key]):
            if key[1] == _FREE or (key[1] == _NO_OP and self.times[key] < _NEGLIGIBLE * total):
                folded.append(key)
            else:
                add_row(*key, [key])
        if folded:
            names = ", ".join(dict(folded))
            add_row("others", f"views, or under {_NEGLIGIBLE:.0%} each: {names}", folded)
        width = max(len(row[0]) for row in rows)
        lines = [f"{a:<{width}}  {b:>5}  {c:>16}  {d:<8}  {e}" for a, b, c, d, e in rows]
        for name, causes in self.captures.items():
            lines += [f"{name}, capture {i}: {cause}" for i, cause in enumerate(causes, 1)]
        return "\n".join([*map(str.rstrip, lines), *self.refusals.values()])


def _name(function: Any) -> str:
    name = getattr(function, "__name__", str(function))
    return name.strip("_") if name.startswith("_") else name


def _may_follow_threads(name: str, args: Sequence[Any], result: Tensor) -> bool:
    if _BROADCASTING.fullmatch(name):  # the gradient of a broadcast operand is a sum
        operands = [each for each in args if isinstance(each, Tensor) and each.requires_grad]
        return any(each.numel() < result.numel() for each in operands)
    return result.is_floating_point() and _SUMMING.fullmatch(name) is not None


def _is_free(name: str, args: Sequence[Any], result: Tensor) -> bool:
    """A view, or the argument itself, as from a cast or a dropout that has nothing to do."""
    is_argument = any(result is each for each in args[:1])
    return not name.endswith("_") and (is_argument or is_view(result))


def _timed(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> tuple[Any, float]:
    start, result = time.perf_counter(), call(*args, **kwargs)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return result, time.perf_counter() - start


class Counting(Redirection):
    def __init__(self) -> None:
        super().__init__(Table(ROUTES, OBSERVING))
        self.counts = Coverage()

    @keep_dynamo_out
    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        self.follow_checkpoint()
        kwargs, name = kwargs or {}, _name(function).removesuffix(".default")
        ready: Ready[Any] | Declined = Declined(_NO_OP)
        if function in self.routes:
            ready = self.plan(function, args, kwargs)
        is_declined = isinstance(ready, Declined)
        result, seconds = _timed(function, *args, **kwargs) if is_declined else _timed(ready)  # type: ignore[arg-type]
        first = result[0] if isinstance(result, (tuple, list)) and result else result
        keeps_stock = function in ON_STOCK_KERNELS or (
            function in CORRECTED.routes and isinstance(first, Tensor) and leaves_to_stock(first)
        )
        if getattr(function, "namespace", None) == "torchnnx" or not (is_declined or keeps_stock):
            self.counts.add(name, "", seconds)
        elif isinstance(first, Tensor) and name not in ("get", "grad"):  # attributes are no ops
            why = _RESTATED if keeps_stock else re.sub(r"^\w+(: |\(\) )", "", str(ready.cause))  # type: ignore[union-attr]
            if _may_follow_threads(name, args, first):
                why += _UNORDERED
            elif why == _NO_OP and _is_free(name, args, first):
                why = _FREE
            self.counts.add(name, why, seconds)
        return result

    def counted(self, call: Callable[..., Any], name: str, why: str) -> Callable[..., Any]:
        thread = threading.get_ident()

        def run(*args: Any, **kwargs: Any) -> Any:
            result, seconds = _timed(call, *args, **kwargs)
            if threading.get_ident() == thread:
                self.counts.add(name, why, seconds)
            return result

        return run

    def let_past(self, call: Callable[..., Any]) -> Callable[..., Any]:
        return self.counted(super().let_past(call), call.__name__, "")

    @contextlib.contextmanager
    def noting_scripts(self, kind: Any) -> Iterator[None]:
        """No mode sees a call of TorchScript, so its class is wrapped meanwhile."""
        own = vars(kind)["__call__"]
        kind.__call__ = self.counted(kind.__call__, "TorchScript", _HIDDEN)
        try:
            yield
        finally:
            kind.__call__ = own


def coverage(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Coverage:
    """Calls `f(*args, **kwargs)` once under `accelerated()`, and counts the torch calls it makes.

    The result prints as a table, by share of the time. Backward passes run where their calls ran,
    and are not counted.
    """
    if not callable(f):
        raise TypeError(f"coverage: f must be callable, got {describe(f)}")
    keep_nested_paths()
    with (
        eager_on_this_thread(),
        beneath_other_modes(mode := Counting()),
        mode.noting_scripts(torch.ScriptFunction),
        mode.noting_scripts(torch.ScriptMethod),
    ):
        f(*args, **kwargs)
    return mode.counts
