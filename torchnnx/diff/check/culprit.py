"""Finds the first call after which a derivative is wrong, by stopping the function ever earlier."""

import bisect
import functools
import inspect
import itertools
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, resolve_name

from torchnnx._base.internals import forward_grad_enabled
from torchnnx.diff.check.nestings import Nesting
from torchnnx.diff.check.probe import Probe
from torchnnx.diff.check.subject import Subject, contents, is_inexact

_LIBRARIES = tuple(f"{path}/" for path in (Path(torch.__file__).parent, Path(__file__).parents[2]))


class Place(NamedTuple):
    op: str
    module: str | None = None
    line: str | None = None
    error: Exception | None = None  # which may differ from that of the whole function


WHOLE = Place("f")


def _functions(base: Any = torch.autograd.Function) -> dict[Any, str]:
    """The users' Functions, by the code of their `forward`. From torch 2.14, `apply` has none."""
    found = {}
    for kind in base.__subclasses__():
        forward = inspect.unwrap(kind.forward) if "forward" in vars(kind) else None
        if inspect.isfunction(forward) and not forward.__code__.co_filename.startswith(_LIBRARIES):
            found[forward.__code__] = kind.__name__
        found |= _functions(kind)
    return found


def _function_of(code: CodeType) -> str | None:
    """Asked while the code runs, since `f` may define a Function that does not outlive the call."""
    return None if code.co_filename.startswith(_LIBRARIES) else _functions().get(code)


def _here(op: str, subject: Subject, function_of: Callable[[CodeType], str | None]) -> Place:
    """The place of the running call. One inside an autograd.Function counts as that."""
    # Without this frame, which would then refer to itself and keep the others alive.
    frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())][1:]
    for i, frame in reversed([*enumerate(frames)]):
        if function := function_of(frame.f_code):
            op, frames = f"the autograd.Function {function}", frames[i + 1 :]
            break
    owners = (frame.f_locals.get("self") for frame in frames)
    owner = next((each for each in owners if isinstance(each, nn.Module)), None)
    module = None if owner is None else type(owner).__name__
    if name := subject.names.get(id(owner)):
        module = f"{name} ({module})"
    lines = (f"{frame.f_code.co_filename}:{frame.f_lineno}" for frame in frames)
    line = next((each for each in lines if not each.startswith(_LIBRARIES)), None)
    return Place(op, module, line)


class _Stop(BaseException):
    """No `except Exception` of the function's catches it."""


class _Prefix(TorchFunctionMode):
    """Makes a call only until it has made `count` tensors, and gives copies of all of those."""

    def __init__(self, count: int, here: Callable[[str], Place]) -> None:
        super().__init__()
        self.count, self._here = count, here

    def run(self, call: Callable[[], Any]) -> list[Tensor]:
        self.made: list[Tensor] = []
        self.known: dict[int, Tensor] = {}
        self.functions: list[Place] = []  # no mode sees these being applied, only what they call
        self.latest = WHOLE
        try:
            with self:
                results = call()
            self._note_unseen(results)
        except _Stop:
            pass
        return self.made

    def _note(self, tensor: Tensor, place: Place) -> None:
        self.known[id(tensor)], self.latest = tensor, place
        self.made.append(tensor.clone())
        if len(self.made) == self.count:
            raise _Stop

    def _note_unseen(self, values: Any) -> None:
        for tensor in filter(is_inexact, contents(values)):
            if id(tensor) not in self.known:
                name = type(tensor.grad_fn).__name__.removesuffix("Backward")
                named = [each for each in self.functions if each.op.endswith(f" {name}")]
                if named:
                    self.functions.remove(named[0])
                other = self._here("code that no mode can see, such as TorchScript, before a call")
                self._note(tensor, (named or self.functions[-1:] or [other])[0])

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name = resolve_name(function) or getattr(function, "__name__", str(function))
        place = self._here(
            name.removesuffix(".__get__") + " under no_grad" * (not torch.is_grad_enabled())
        )
        if place.op.startswith("the autograd.Function") and not isinstance(args[0], type):
            if not forward_grad_enabled() and place not in self.functions[-1:]:
                self.functions.append(place)
            self.latest = place
            return function(*args, **(kwargs or {}))
        self._note_unseen((args, kwargs))
        self.latest = place
        result = function(*args, **(kwargs or {}))
        for tensor in contents(args[0] if function is Tensor.__setitem__ else result):
            if is_inexact(tensor):
                self._note(tensor, place)
        return result


def culprit(probe: Probe, nesting: Nesting, raises: bool, minds_kinks: bool) -> Place | None:
    """Where the derivative first `raises` or is wrong. If it `minds_kinks`, None at a kink."""
    lower = Nesting(nesting.modes[1:], nesting.by_transforms)
    verdicts: dict[int, Place | None] = {}
    function_of = functools.cache(_function_of)
    here = functools.partial(_here, subject=probe.subject, function_of=function_of)

    def fails(count: int) -> bool:
        prefix = _Prefix(count, here)
        part = Probe(probe.subject, *probe.options, watch=prefix.run)
        found = part.outcome(nesting)
        place = prefix.latest
        if raises:
            if isinstance(found, Exception):
                verdicts[count] = place._replace(error=found)
        elif not isinstance(found, Exception):
            estimate = part.estimate(lower)
            if estimate.is_sharp and estimate.refutes(found):
                verdicts[count] = place
            elif minds_kinks and not estimate.is_sharp:
                verdicts[count] = None
        if count not in verdicts and len(prefix.made) < count:  # only the results as a whole fail
            verdicts[count] = WHOLE
        return count in verdicts

    end = next(2**k for k in itertools.count() if fails(2**k))
    return verdicts[bisect.bisect_left(range(end), True, end // 2 + 1, key=fails)]
