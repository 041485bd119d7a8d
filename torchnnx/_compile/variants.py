"""Chooses among a function's captures, makes a new one, or runs the function and says why."""

import contextlib
import threading
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchnnx._base import internals
from torchnnx._compile.authors import user_line
from torchnnx._compile.blame import blaming
from torchnnx._compile.capture import Capture
from torchnnx._compile.checks import Diverged
from torchnnx._compile.errors import Changed, CompileError, CompileWarning, Failed, Refusal
from torchnnx._compile.inductor import start_dynamo
from torchnnx._compile.inputs import Shapes
from torchnnx._compile.record.memory import leaves
from torchnnx._compile.state.guards import MISSING
from torchnnx._compile.state.walk import Opaque
from torchnnx._compile.trial import Trial
from torchnnx._core.redirection import redirected
from torchnnx._routing.table import ACCELERATED

MOST_VARIANTS = 16
_MOST_CORRECTIONS = 12


class _Here(threading.local):
    is_running = False  # a call within another, as of a module's `forward`, just runs


class Owner(Opaque):
    """What a function and all its backward passes share."""

    def __init__(self, name: str, strict: bool, backend: str, algorithm: str) -> None:
        self.name, self.strict, self.backend, self.algorithm = name, strict, backend, algorithm
        self.lock, self.here = threading.RLock(), _Here()
        self.epoch = 0  # odd during a trial, when the state may hold stand-ins
        self.refusal = ""  # after which nothing more is captured
        self.arenas: list[Any] = []  # the idle ones, for any of the programs
        self.replays = True  # whether the captures so far may still be used

    def backward(self, heir: Callable[..., Any]) -> "Variants":
        return Variants(self, heir)

    def run(self, f: Any, args: Any, kwargs: Any, device: Any = None) -> Any:
        """Takes a call's roots, of which the default device is only there to be guarded."""
        was_running, self.here.is_running = self.here.is_running, True
        try:
            with redirected(ACCELERATED[self.algorithm]):
                return f(*args, **kwargs)
        finally:
            self.here.is_running = was_running

    def refuse(self, refusal: Refusal) -> None:
        message = f"{self.name} cannot be replayed: at {refusal.line}, {refusal.cause}"
        with self.lock:
            is_first, self.refusal = not self.refusal, self.refusal or message
        if self.strict:
            raise CompileError(message)
        if is_first:
            file, _, line = user_line().partition(" (in ")[0].rpartition(":")
            message += ". It runs as under accelerated()."
            warnings.warn_explicit(message, CompileWarning, file, int(line) if file else 0)


class _Call(NamedTuple):
    roots: tuple[Any, ...]
    given: Any
    costs: Any


Miss = tuple[Capture, int | Diverged | Refusal]


class Variants(Opaque):
    """Those of a function, or of a backward pass if there is an `heir`."""

    def __init__(self, owner: Owner, heir: Callable[..., Any] | None = None) -> None:
        self.owner, self._heir = owner, heir
        self.captures: tuple[Capture, ...] = ()
        self._has_effects = False  # two calls that add to one `.grad` must then take turns
        self._shapes: Shapes = {}
        self._fixed_by = ""  # why sizes cannot be variables
        self._passed: set[Any] = set()  # the refusals that were let pass since the last replay

    def __call__(self, roots: tuple[Any, ...], given: Any = None, costs: Any = None) -> Any:
        """`roots` are the function, its `args` and `kwargs`, and the default device.

        A backward pass has none, and is `given` what was saved. `costs` is a list to be filled.
        """
        owner, epoch, failure = self.owner, self.owner.epoch, None
        misses: list[Miss] = []
        try:
            result, is_free = MISSING, not (self._has_effects or epoch % 2)
            if is_free:
                result = self._replay(roots, given, costs, misses, epoch)
            if result is not MISSING:
                return result
            with owner.lock:
                if not is_free or owner.epoch != epoch:
                    result = self._replay(roots, given, costs, misses := [], owner.epoch)
                if result is MISSING:
                    result = self._capture(_Call(roots, given, costs), misses)
            if result is not MISSING:
                return result
        except Failed as error:
            cause = f"it fails when it is captured or replayed, with {error}"
            failure = Refusal(cause, line=error.line)
        if self._heir is None:
            result = self.owner.run(*roots)
        else:
            result = self._run_backward(self._heir(given), given)
        if failure is not None:  # so the error was not the function's own
            self._refuse(failure, keeps_captures=False)
        return result

    def _run_backward(self, heir: Any, given: Any) -> Any:
        """Without a capture. Only a replay can give gradients a history, or repeat a draw."""
        if torch.is_grad_enabled() or heir.template.draws:
            capture = self._trial(_Call((), given, None), is_lenient=True)
            return capture.replay(capture.guards(()), given)
        with self.owner.lock, contextlib.closing(Trial({}, True, heir, True)) as trial:
            recorder, trial.recorder.only_runs = trial.recorder, True
            try:
                gradients = trial.run((), self.owner.run)
                with trial.unobserved():
                    gradients = [recorder.real(recorder.own(each)) for each in gradients]
            except Refusal as refusal:
                raise CompileError(f"{self.owner.name}: at {refusal.line}, {refusal}") from None
            finally:
                trial.undo()
        given.check(heir.checked)
        return gradients

    def _replay(self, roots: Any, given: Any, costs: Any, misses: list[Miss], epoch: int) -> Any:
        if internals.function_mode_enabled():
            with internals.without_function_modes():
                return self._replay(roots, given, costs, misses, epoch)
        has_diverged = False
        for capture in self.captures if self.owner.replays or self._heir else ():
            if type(held := capture.guards(roots)) is int:
                misses.append((capture, held))
            elif self.owner.epoch != epoch:
                break
            elif capture.conditions and (objection := capture.objection(held)):
                misses.append((capture, objection))
            else:
                try:
                    result = capture.replay(held, given, costs)
                except Diverged as diverged:
                    misses.append((capture, Diverged(diverged.ordinal, diverged.found)))
                    has_diverged = True
                    continue
                if has_diverged:  # the next call is likely to take the same way
                    with self.owner.lock:
                        self.captures = tuple(sorted(self.captures, key=lambda c: c is not capture))
                if self._passed:
                    self._passed = set()
                return result
        return MISSING

    def _capture(self, call: _Call, misses: list[Miss]) -> Any:
        owner, is_full = self.owner, len(self.captures) >= MOST_VARIANTS
        if owner.refusal and (self._heir is None or is_full):
            if owner.strict:
                raise CompileError(owner.refusal)
            return MISSING
        if owner.backend == "inductor" or (owner.backend == "auto" and torch.cuda.is_initialized()):
            start_dynamo()
        cause, line = _cause_of(misses)
        if is_full:
            cause = f"it needs more than {MOST_VARIANTS} variants: {cause}"
            cause += f"; sizes are not variables, since {self._fixed_by}" * bool(self._fixed_by)
            return self._refuse(Refusal(cause, line=line), keeps_captures=False)
        try:
            return self._first_replay(call, cause)
        except Refusal as found:
            refusal = found.detached()
        if refusal.is_silent or (refusal.may_pass and self._lets_pass(refusal.cause, call)):
            return MISSING
        if isinstance(refusal, Changed):
            refusal = self._blamed(refusal, call)
        return self._refuse(refusal, keeps_captures=self._heir is None)

    def _first_replay(self, call: _Call, cause: str) -> Any:
        # The program's rounding is not the trial's. Where Python has seen a number that the
        # program finds otherwise, the trial is repeated with the program's.
        corrections: dict[int, Any] = {}
        for _ in range(_MOST_CORRECTIONS):
            capture = self._trial_with_any_sizes(call, corrections)
            change = capture.lasting_change
            if change and not corrections and not self._lets_pass(change, call):
                raise Changed(change, may_pass=False)
            with internals.without_function_modes():
                if type(held := capture.guards(call.roots)) is int:
                    cause = "while it ran, " * (held >= 0) + capture.explain(held)
                    raise Refusal(cause, may_pass=held >= 0)
                if objection := capture.objection(held):
                    raise objection
                try:
                    result = capture.replay(held, call.given, call.costs)
                except Diverged as diverged:
                    line, read = capture.checks[diverged.ordinal]
                    if read is None or read < 0:
                        break
                    corrections[read] = diverged.found
                    continue
            if not change:
                capture.cause, capture.number = cause, len(self.captures)
                self._has_effects |= capture.has_effects
                self.captures += (capture,)
                self.owner.epoch += 2
            return result
        raise Refusal("it reads many values that depend on rounding", line=line, may_pass=True)

    def _trial_with_any_sizes(self, call: _Call, corrections: dict[int, Any]) -> Capture:
        try:
            return self._trial(call, corrections, may_vary=not self._fixed_by)
        except (Refusal, Failed) as error:
            if not error.had_variables or self._heir or self._fixed_by:
                raise
            reason = f"at {error.line}, {error}"
        capture = self._trial(call, corrections, may_vary=False)
        self._fixed_by = reason
        return capture

    def _trial(
        self,
        call: _Call,
        corrections: dict[int, Any] | None = None,
        *,
        may_vary: bool = True,
        is_lenient: bool = False,
        suspect: Changed | None = None,
    ) -> Capture:
        owner, heir = self.owner, self._heir and self._heir(call.given)
        with (
            owner.lock,
            contextlib.closing(Trial(self._shapes, may_vary, heir, is_lenient)) as trial,
        ):
            trial.recorder.corrections = corrections or {}
            try:
                try:
                    owner.epoch |= 1
                    with blaming(trial, suspect) if suspect else contextlib.nullcontext():
                        result = trial.run(call.roots, owner.run)
                    with trial.unobserved():
                        capture = Capture(trial, result, owner)
                finally:
                    trial.undo()
                    owner.epoch += owner.epoch % 2
                capture.build(owner.backend, owner.arenas)
                return capture
            except (Refusal, Exception) as error:
                found = trial.recorder.refusal or error
                if is_lenient and isinstance(found, Refusal):
                    raise CompileError(f"{owner.name}: at {found.line}, {found.cause}") from None
                if is_lenient:
                    raise
                problem = found if isinstance(found, Refusal) else Failed.of(error)
                problem.had_variables = trial.recorder.sizes is not None
                if problem is error:
                    raise
                raise problem from error

    def _lets_pass(self, cause: str, call: _Call) -> bool:
        """Once for each size, since a cache may have an entry for each."""
        shapes = tuple(each.shape for each in leaves(call.roots[1:3]) if type(each) is Tensor)
        is_new = (cause, shapes) not in self._passed and len(self._passed) < MOST_VARIANTS
        self._passed.add((cause, shapes))
        return is_new

    def _blamed(self, change: Changed, call: _Call) -> Refusal:
        try:
            self._trial(call, may_vary=self._heir is not None, suspect=change)
        except (Refusal, Failed) as found:
            if isinstance(found, Refusal) and found.cause == change.cause:
                return found.detached()
        return change

    def _refuse(self, refusal: Refusal, keeps_captures: bool) -> Any:
        if not keeps_captures:
            self.owner.replays = False
            self.captures = self.captures if self._heir else ()
        self.owner.refuse(refusal)
        return MISSING


def _cause_of(misses: list[Miss]) -> tuple[str, str]:
    """Why the capture that came nearest does not fit, and at which line if that is known."""
    if not misses:
        return "the first call", ""
    capture, reason = max(misses[::-1], key=lambda miss: miss[1] if type(miss[1]) is int else 1e9)
    if isinstance(reason, Diverged):
        line, read = capture.checks[reason.ordinal]
        return f"{'a size' if read is None else 'a value'} that is read at {line} changed", line
    return (reason.cause if isinstance(reason, Refusal) else capture.explain(reason)), ""
