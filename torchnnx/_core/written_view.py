"""Higher derivatives of an op that overwrites a view pass through that view, as in stock.

torch gives a Function's saved result the Function's own node, which lies below the view's and its
base's. A gradient by either would then lack a term.
"""

import contextvars
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

from torchnnx._base import internals

# For the Function's `forward`: nothing else can reach its node once that is wrapped for the base.
being_written: contextvars.ContextVar[Any] = contextvars.ContextVar("being_written", default=None)


def _still_holds(tensor: Tensor, saved: Tensor) -> bool:
    """Not after `.data =` or `detach_`. A capture's stand-ins have no memory to compare."""
    is_same = internals.is_captured() or internals.share_memory(tensor, saved)
    return is_same and tensor.dtype is saved.dtype and tensor.grad_fn is not None


class WrittenView:
    """The view's node holds this. Every other reference is weak, or the graph would never go."""

    def __init__(self, view: Tensor) -> None:
        self._view, self._whole = weakref.ref(view), weakref.ref(internals.base_of(view))

    def on_the_graph(self, saved: Tensor | None, node: Any) -> Tensor | None:
        if saved is None or saved.grad_fn is not node:
            return saved
        view, whole = self._view(), self._whole()
        if view is not None and _still_holds(view, saved):
            return view
        if whole is None or not _still_holds(whole, saved):
            return saved
        return self.held_by(whole.as_strided(saved.shape, saved.stride(), saved.storage_offset()))

    def held_by(self, view: Tensor) -> Tensor:
        if view.grad_fn is not None:
            view.grad_fn.metadata[WrittenView] = self  # type: ignore[index]
        return view


def record_write(record: Callable[..., Any], x: Tensor, *rest: Any) -> None:
    """`record(x, *rest)`, of a Function that changes x."""
    if not internals.is_view(x) or internals.hooks_saved_tensors():
        record(x, *rest)
        return
    written = WrittenView(x)
    token = being_written.set(weakref.ref(written))
    try:
        record(x, *rest)
    finally:
        being_written.reset(token)
    written.held_by(x)
