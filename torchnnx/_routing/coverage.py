"""Which of a function's torch calls run on our ops, and why the others do not."""

import dataclasses
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from torchnnx._base.checks import describe
from torchnnx._base.eager import eager_on_this_thread
from torchnnx._base.internals import keep_dynamo_out
from torchnnx._core.redirection import (
    OBSERVING,
    Declined,
    Ready,
    Redirection,
    Table,
    beneath_other_modes,
)
from torchnnx._routing.modules import keep_nested_paths
from torchnnx._routing.table import ROUTES

_NO_OP = "torchnnx has no such op"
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

    A compiled function's calls are the parts of its replay, whose `seconds` are summed by name.
    Under its own name, `captures` has the cause of each capture, and `refusals` any warning.
    """

    ours: Counter[str] = dataclasses.field(default_factory=Counter)
    reasons: Counter[tuple[str, str]] = dataclasses.field(default_factory=Counter)
    seconds: dict[str, float] = dataclasses.field(default_factory=dict)
    captures: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    refusals: dict[str, str] = dataclasses.field(default_factory=dict)

    def add_part(self, name: str, seconds: float, is_ours: bool) -> None:
        self.seconds[name] = self.seconds.get(name, 0.0) + seconds
        if is_ours:
            self.ours[name] += 1
        else:
            self.reasons[name, "the replay calls torch" + _UNORDERED] += 1

    @property
    def stock(self) -> Counter[str]:
        """How often each op stayed stock."""
        return Counter(name for name, _ in self.reasons.elements())

    def __repr__(self) -> str:
        rows = [("op", "calls", "runs on", "why")]
        rows += [(name, str(n), "torchnnx", "") for name, n in self.ours.most_common()]
        rows += [(name, str(n), "stock", why) for (name, why), n in self.reasons.most_common()]
        width = max(len(row[0]) for row in rows)
        times = {name: f"{1e3 * seconds:9.3f}  " for name, seconds in self.seconds.items()}
        times |= {"op": f"{'ms':>9}  "} if times else {}
        blank = " " * 11 * bool(times)
        lines = [f"{a:<{width}}  {b:>5}  {times.get(a, blank)}{c:<8}  {d}" for a, b, c, d in rows]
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


class Counting(Redirection):
    def __init__(self) -> None:
        super().__init__(Table(ROUTES, OBSERVING))
        self.counts = Coverage()

    @keep_dynamo_out
    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        self.follow_checkpoint()
        kwargs, name = kwargs or {}, _name(function)
        ready: Ready[Any] | Declined = Declined(_NO_OP)
        if function in self.routes:
            ready = self.plan(function, args, kwargs)
        if not isinstance(ready, Declined):
            self.counts.ours[name] += 1
            return ready()
        result = function(*args, **kwargs)
        first = result[0] if isinstance(result, (tuple, list)) and result else result
        if getattr(function, "namespace", None) == "torchnnx":
            self.counts.ours[name.removesuffix(".default")] += 1
        elif isinstance(first, Tensor) and name not in ("get", "grad"):  # attributes are no ops
            why = re.sub(r"^\w+(: |\(\) )", "", str(ready.cause))
            self.counts.reasons[
                name, why + _UNORDERED * _may_follow_threads(name, args, first)
            ] += 1
        return result

    def let_past(self, call: Callable[..., Any]) -> None:
        super().let_past(call)
        self.counts.ours[call.__name__] += 1


def coverage(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Coverage:
    """Calls `f(*args, **kwargs)` once under `accelerated()`, and counts the torch calls it makes.

    The result prints as a table. Backward passes run where their calls ran, and are not counted.
    """
    if not callable(f):
        raise TypeError(f"coverage: f must be callable, got {describe(f)}")
    keep_nested_paths()
    with eager_on_this_thread(), beneath_other_modes(mode := Counting()):
        f(*args, **kwargs)
    return mode.counts
