"""Makes compiled models run eagerly: they hide their ops, and have no second derivative."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from torchnnx._base.internals import wrap_dynamo_stance


class _Thread(threading.local):
    is_eager = False


_thread = _Thread()


class _Stance:
    """All threads share Dynamo's stance. This one is the user's on every other thread."""

    def __init__(self, chosen: Any) -> None:
        self.chosen = chosen

    def __getattr__(self, name: str) -> Any:
        is_forced = name == "stance" and _thread.is_eager
        return "force_eager" if is_forced else getattr(self.chosen, name)


@contextlib.contextmanager
def eager_on_this_thread() -> Iterator[None]:
    wrap_dynamo_stance(_Stance)
    before, _thread.is_eager = _thread.is_eager, True
    try:
        yield
    finally:
        _thread.is_eager = before
