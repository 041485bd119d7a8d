"""Global state that is held still while a function is differentiated."""

import contextlib
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchnnx._core.redirection import redirected
from torchnnx._routing.table import CORRECTED


class _Uncompiled:
    """Makes compiled models run eagerly: they hide their ops, and have no second derivative.

    All threads share this setting, so the first to enter sets it and the last resets it.
    """

    def __init__(self) -> None:
        self._lock, self._users, self._stance = threading.Lock(), 0, contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            # Without Dynamo nothing is compiled, and importing it takes seconds.
            if self._users == 0 and "torch._dynamo" in sys.modules:
                self._stance.enter_context(torch.compiler.set_stance("force_eager"))
            self._users += 1

    def __exit__(self, *_: Any) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0:
                self._stance.close()


uncompiled = _Uncompiled()


def called(f: Callable[[Tensor], Any], x: Tensor) -> Any:
    """`f(x)`, with our ops in place of those whose higher derivatives stock lacks or gets wrong."""
    with redirected(CORRECTED):
        return f(x)
