"""The scope in which torch's own functions run on our ops."""

import contextlib
import sys
import weakref
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from torchnnx._base.checks import choice
from torchnnx._base.internals import MODULE_CALL, start_no_graph_at
from torchnnx._core.redirection import redirected
from torchnnx._routing.table import ACCELERATED


@contextlib.contextmanager
def accelerated(*, algorithm: str = "auto") -> Iterator[None]:
    """Runs each torch call that we have an op for on ours. A context manager, and a decorator.

    It holds for this thread alone. A call that we cannot take runs on stock, and `coverage` says
    why. `algorithm` is that of `torchnnx.conv`.
    """
    with redirected(ACCELERATED[choice("accelerated", "algorithm", algorithm, ACCELERATED)]):
        yield


class AcceleratedCall:
    """What `accelerate` leaves on a module. Pickles name this class.

    A pair of hooks could not close the scope after a KeyboardInterrupt, and tools that see hooks
    or a replaced `forward` behave differently.
    """

    def __init__(self, module: nn.Module | None, algorithm: str) -> None:
        self.owner = None if module is None else weakref.ref(module)
        self.algorithm = algorithm

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.owner and self.owner(), self.algorithm)

    @start_no_graph_at
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module: Any = None if self.owner is None else self.owner()
        if not is_dynamo_compiling():
            # A shallow copy, as DataParallel and meta-learning libraries make, shares this object.
            caller = sys._getframe(1).f_locals.get("self")
            if getattr(caller, MODULE_CALL, None) is self:
                module = caller
        with redirected(ACCELERATED[self.algorithm]):
            return getattr(type(module), MODULE_CALL)(module, *args, **kwargs)
