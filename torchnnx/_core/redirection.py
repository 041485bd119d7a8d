"""The mode that sends calls of torch's functions to ours, and that our own ops look past."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from torchnnx._base import internals
from torchnnx._base.internals import (
    forward_grad_enabled,
    function_mode_at,
    function_mode_count,
    keep_dynamo_out,
    saved_tensor_hooks,
)
from torchnnx._core.checkpoints import let_checkpoints_be_skipped

T = TypeVar("T")


class Declined(NamedTuple):
    """Why a call stays with stock: a reason, or the complaint of an argument check."""

    cause: str | Exception


Ready: TypeAlias = Callable[[], T]  # a call whose arguments have passed their checks


class Route(Protocol):
    """Checks one of torch's calls. `algorithm` is that of the scope, for the convolutions."""

    def __call__(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], algorithm: str = "auto", /
    ) -> Ready[Any] | Declined: ...


# Inside a mode, a table of a lower precedence has no effect.
CORRECTING, ACCELERATING, OBSERVING = range(3)


class Table(NamedTuple):
    routes: Mapping[Any, Route]
    precedence: int
    algorithm: str = "auto"


class _Again(NamedTuple):
    """A checkpoint's recomputation, which must run the ops that it ran at first."""

    table: Table
    call: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with redirected(self.table):
            return self.call(*args, **kwargs)


def _repeats_under(table: Table, call: Any) -> bool:
    return type(call) is _Again and (call.table is table or _repeats_under(table, call.call))


class Redirection(TorchFunctionMode):
    """Runs each call that a route of the table takes. Enter it once."""

    def __init__(self, table: Table) -> None:
        super().__init__()
        self.table, self.routes = table, table.routes
        if is_dynamo_compiling():
            internals.announce_to_dynamo(self)
        else:
            let_checkpoints_be_skipped(is_redirected)
            self.outer_pack = (saved_tensor_hooks() or [None])[0]
            self.outside_functions = forward_grad_enabled()  # which `Function.apply` turns off

    @keep_dynamo_out
    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if is_dynamo_compiling():
            if internals.is_compiled_checkpoint(function):
                again = _Again(self.table, args[0])
                return function(lambda *a, **k: again(*a, **k), *args[1:], **(kwargs or {}))
            # Dynamo can neither find `Tensor.norm` in a dict, nor trace the code of `torch.norm`.
            if getattr(function, "__name__", "") == "norm":
                return function(*args, **(kwargs or {}))
        elif saved_tensor_hooks() is not None:
            self.follow_checkpoint()
        if function in self.routes:
            ready = self.plan(function, args, kwargs or {})
            if not isinstance(ready, Declined):
                return ready()
        return function(*args, **kwargs) if kwargs else function(*args)

    def plan(self, function: Any, args: Sequence[Any], kwargs: Any) -> Ready[Any] | Declined:
        if not is_dynamo_compiling() and not forward_grad_enabled() and self.outside_functions:
            self.follow_reentrant_checkpoints()
        return self.routes[function](args, kwargs, self.table.algorithm)

    def let_past(self, call: Callable[..., T]) -> Callable[..., T]:
        """A function of ours is about to run without this mode."""
        self.follow_checkpoint()
        return call

    def follow_checkpoint(self) -> None:
        """Replaces the saved-tensor hooks of a context that was entered inside this mode."""
        hooks = saved_tensor_hooks()
        if hooks and hooks[0] is not self.outer_pack and not _repeats_under(self.table, hooks[1]):
            internals.pop_saved_tensor_hooks()
            internals.push_saved_tensor_hooks(hooks[0], _Again(self.table, hooks[1]))

    def follow_reentrant_checkpoints(self) -> None:
        """These are Functions that keep `ctx.run_function`, and no mode sees them being applied."""
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:
            if frame.f_code.co_name == "forward" and "ctx" in frame.f_code.co_varnames:
                ctx: Any = frame.f_locals.get("ctx")
                call = getattr(ctx, "run_function", None)
                if call is not None and not _repeats_under(self.table, call):
                    ctx.run_function = _Again(self.table, call)


def function_modes() -> list[Any]:
    """The outermost first."""
    return [function_mode_at(i) for i in range(function_mode_count())]


def set_function_modes(modes: Sequence[Any]) -> None:
    for _ in range(function_mode_count()):
        internals.pop_function_mode()
    for mode in modes:
        internals.push_function_mode(mode)


def _place_among(modes: Sequence[Any]) -> tuple[Table | None, int]:
    """The innermost table in force, and the first of the user's modes that were entered since."""
    table, place = None, len(modes)
    for i, mode in enumerate(modes):
        if isinstance(mode, Redirection):
            table, place = mode.table, len(modes)
        elif not internals.sets_default_device(mode):
            place = min(place, i)
    return table, place


@contextlib.contextmanager
def beneath_other_modes(*own: TorchFunctionMode) -> Iterator[None]:
    """Enters modes of ours so that a user's get each call first, as if ours were not there."""
    modes = function_modes()
    _, place = _place_among(modes)
    try:
        set_function_modes([*modes[:place], *own, *modes[place:]])
        yield
    finally:
        set_function_modes(
            [mode for mode in function_modes() if not any(mode is each for each in own)]
        )


def has_other_modes() -> bool:
    """Whether a user's mode would get the next call before any of ours."""
    return _place_among(function_modes())[1] < function_mode_count()


@contextlib.contextmanager
def without_other_modes() -> Iterator[None]:
    modes = function_modes()
    try:
        set_function_modes(modes[: _place_among(modes)[1]])
        yield
    finally:
        set_function_modes(modes)


@keep_dynamo_out
def redirected(table: Table) -> contextlib.AbstractContextManager[Any]:
    """A scope in which the table, or one that includes it, is in force."""
    if function_mode_count() == 0:
        return Redirection(table)
    modes = function_modes()
    current, place = _place_among(modes)
    if current is not None and (current is table or current.precedence > table.precedence):
        return contextlib.nullcontext()
    return Redirection(table) if place == len(modes) else beneath_other_modes(Redirection(table))


def is_redirected() -> bool:
    if function_mode_count() == 0:
        return False
    return any(isinstance(mode, Redirection) for mode in function_modes())


@contextlib.contextmanager
def unredirected(function: Any = None) -> Iterator[None]:
    """A scope without our modes, or only without those that have a route for `function`."""

    def is_left(mode: Any) -> bool:
        return isinstance(mode, Redirection) and (function is None or function in mode.routes)

    modes = function_modes()
    try:
        set_function_modes([mode for mode in modes if not is_left(mode)])
        yield
    finally:
        set_function_modes(modes)


def call_unredirected(function: Any, call: Callable[..., T], *args: Any) -> T:
    """`call(*args)` under `unredirected(function)`, which is slow and which Dynamo cannot trace."""
    if is_dynamo_compiling() or not is_redirected():
        return call(*args)
    with unredirected(function):
        return call(*args)


def modes_leave_our_ops_alone() -> bool:
    return all(
        isinstance(m, Redirection) or internals.sets_default_device(m) for m in function_modes()
    )


def op_observer() -> Any:
    """The innermost mode, if it would have our `ops` sent to its `run_op`, past the dispatcher."""
    count = function_mode_count()
    return mode if count > 0 and hasattr(mode := function_mode_at(count - 1), "run_op") else None


def has_op_observer() -> bool:
    return any(hasattr(mode, "run_op") for mode in function_modes())


def has_redirection() -> bool:
    """Whether the innermost mode is one."""
    count = function_mode_count()
    return count > 0 and isinstance(function_mode_at(count - 1), Redirection)


def without_redirection(call: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """The mode would slow each torch call that our own code makes, and could send it back to us."""
    mode = internals.pop_function_mode()
    try:
        return mode.let_past(call)(*args, **kwargs)
    finally:
        internals.push_function_mode(mode)
