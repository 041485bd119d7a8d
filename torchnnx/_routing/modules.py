"""How a call of an accelerated module comes to run in a scope.

The module only holds a mark. The methods of its class are wrapped, once, to look for that mark, so
unmarked modules run as before. A wrapper kept on the module itself would be shared by its shallow
copies, and would run them with the original's weights. A pair of hooks could not close the scope
after a KeyboardInterrupt, and tools behave differently where they see hooks.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from torchnnx._base import internals
from torchnnx._base.borrowing import in_place_of
from torchnnx._base.internals import MODULE_CALL
from torchnnx._core.redirection import redirected
from torchnnx._routing.nested_tensors import keep_nested_paths
from torchnnx._routing.table import ACCELERATED

MARK = "_torchnnx"  # the attribute of a module, and of a method that looks for it


class Mark:
    """Pickles name this class. A copy of it wraps the methods of `kind` in its own process."""

    def __init__(self, kind: type, algorithm: str) -> None:
        keep_nested_paths()
        # Lazy and parametrized modules change their class, but not the one that has `forward`.
        base = next(each for each in kind.__mro__ if "forward" in vars(each))
        if base is not nn.Module and inspect.isfunction(vars(base)["forward"]):
            _look_for_mark(base, "forward")
            kind = base if issubclass(base, nn.Module) else kind
        # A GraphModule has a class of its own, which no pickle can name.
        self.kind = torch.fx.GraphModule if issubclass(kind, torch.fx.GraphModule) else kind
        self.algorithm = algorithm
        _look_for_mark(self.kind, MODULE_CALL)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.kind, self.algorithm)

    @internals.start_no_graph_at
    def run(self, method: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        with redirected(ACCELERATED[self.algorithm]):
            return method(module, *args, **kwargs)


def _look_for_mark(kind: Any, name: str) -> None:
    found = getattr(kind, name)

    @internals.start_no_graph_at
    def inherited(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(super(kind, module), name)(*args, **kwargs)

    method = vars(kind).get(name, inherited)

    @internals.start_no_graph_at
    def call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        mark = args[0].__dict__.get(MARK) if args and isinstance(args[0], nn.Module) else None
        return (
            method(*args, **kwargs) if mark is None else mark.run(method, args[0], args[1:], kwargs)
        )

    if unwrapped(found) is found:
        wrapped = in_place_of(found, call)
        vars(wrapped)[MARK] = wrapped.__code__
        setattr(kind, name, wrapped if name == "forward" else internals.start_no_graph_at(wrapped))


def unwrapped(method: Any) -> Any:
    """A method as its class had it before any module of that class was accelerated."""
    # `functools.wraps` copies attributes, so another wrapper may have the mark too.
    is_ours = hasattr(method, MARK) and getattr(method, MARK) is getattr(method, "__code__", None)
    return method.__wrapped__ if is_ours else method


def set_mark(module: nn.Module, mark: Mark | None) -> None:
    holders = [vars(module)]
    if isinstance(module, torch.fx.GraphModule):
        holders.append(module.meta.setdefault(internals.KEPT_IN_COPIES, {}))
    for holder in holders:
        holder.pop(MARK, None)
        holder.update({} if mark is None else {MARK: mark})


def mark_of_format_2(owner: nn.Module | None, algorithm: str) -> Mark:
    """Release 0.2 stored a call of this under `_call_impl`. The mark moves as the module loads."""
    kind: Any = nn.Module if owner is None else type(owner)
    set_state = kind.__setstate__

    def __setstate__(module: nn.Module, state: dict[str, Any]) -> None:
        set_state(module, state)
        if isinstance(vars(module).get(MODULE_CALL), Mark):
            set_mark(module, Mark(type(module), vars(module).pop(MODULE_CALL).algorithm))

    if set_state.__module__ != __name__:
        kind.__setstate__ = __setstate__
    return Mark(kind, algorithm)
