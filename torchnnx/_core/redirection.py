"""The mode that sends calls of torch's functions to ours, and that our own ops look past."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from torchnnx._core import internals
from torchnnx._core.internals import function_mode_at, function_mode_count, saved_tensor_hooks

T = TypeVar("T")
Table = Mapping[Any, Callable[..., Any]]


class _Unpack(NamedTuple):
    """A checkpoint recomputes when it unpacks, and must then run the ops that it ran at first."""

    table: Table
    unpack: Callable[[Any], Tensor]

    def __call__(self, packed: Any) -> Tensor:
        with Redirection(self.table):
            return self.unpack(packed)


class Redirection(TorchFunctionMode):
    """Calls `table[function]` in place of each function that the table has. Enter it once."""

    def __init__(self, table: Table) -> None:
        super().__init__()
        self.table = table
        self.outer_hooks = None if is_dynamo_compiling() else saved_tensor_hooks()

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if not is_dynamo_compiling() and saved_tensor_hooks() is not None:
            self.follow_checkpoint()
        return self.table.get(function, function)(*args, **(kwargs or {}))

    def follow_checkpoint(self) -> None:
        """Replaces the saved-tensor hooks of a context that was entered inside this mode."""
        hooks = saved_tensor_hooks()
        if hooks is not None and hooks != self.outer_hooks and type(hooks[1]) is not _Unpack:
            internals.pop_saved_tensor_hooks()
            internals.push_saved_tensor_hooks(hooks[0], _Unpack(self.table, hooks[1]))


def modes_leave_our_ops_alone() -> bool:
    modes = map(function_mode_at, range(function_mode_count()))
    return all(type(mode) in (Redirection, internals.DefaultDeviceMode) for mode in modes)


def has_redirection() -> bool:
    """Whether the innermost mode is one."""
    count = function_mode_count()
    return count > 0 and type(function_mode_at(count - 1)) is Redirection


def without_redirection(call: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """The mode would slow each torch call that our own code makes, and could send it back to us."""
    mode = internals.pop_function_mode()
    try:
        mode.follow_checkpoint()
        return call(*args, **kwargs)
    finally:
        internals.push_function_mode(mode)
