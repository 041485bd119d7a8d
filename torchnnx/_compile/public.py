"""`compile`, for functions and for modules."""

import functools
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, overload

from torch import nn
from torch.compiler import is_dynamo_compiling

from torchnnx._base import internals, internals_capture
from torchnnx._base.checks import choice, describe
from torchnnx._core.redirection import redirected
from torchnnx._routing.modules import Mark, set_mark
from torchnnx._routing.nested_tensors import keep_nested_paths
from torchnnx._routing.table import ACCELERATED

if TYPE_CHECKING:
    from torchnnx._compile.function import CompiledFunction

Function = TypeVar("Function", bound=Callable[..., Any])

_BACKENDS = ("auto", "native", "inductor")


def _new_function(name: str, strict: bool, backend: str, algorithm: str) -> "CompiledFunction":
    internals_capture.require_all()
    from torchnnx._compile.function import CompiledFunction  # only programs that compile load it

    return CompiledFunction(name, strict, backend, algorithm)


class CompiledMark(Mark):
    """Pickles name this class. A deep copy has the options, and none of the captures."""

    def __init__(self, kind: type, algorithm: str, strict: bool, backend: str) -> None:
        super().__init__(kind, algorithm)
        self.function = _new_function(kind.__name__, strict, backend, algorithm)

    def __reduce__(self) -> tuple[Any, ...]:
        options = self.function.owner
        return type(self), (self.kind, self.algorithm, options.strict, options.backend)

    @internals.start_no_graph_at
    def run(self, method: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return super().run(method, module, args, kwargs)
        return self.function.call(types.MethodType(method, module), args, kwargs)


@overload
def compile(
    f: Function, /, *, strict: bool = False, backend: str = "auto", algorithm: str = "auto"
) -> Function: ...
@overload
def compile(
    f: None = None, /, *, strict: bool = False, backend: str = "auto", algorithm: str = "auto"
) -> Callable[[Function], Function]: ...
def compile(
    f: Any = None, /, *, strict: bool = False, backend: str = "auto", algorithm: str = "auto"
) -> Any:
    """Captures what `f` does under `accelerated()`, derivatives included, and replays it.

    `f` is a function, a method or a module, which is compiled in place. Without `f`, this is a
    decorator. What cannot be replayed runs as it is, with a `CompileWarning`, or raises a
    `CompileError` if `strict`. `backend` is "native", "inductor" or "auto", which is Inductor on
    CUDA. `algorithm` is that of `torchnnx.conv`.
    """
    if type(strict) is not bool:
        raise TypeError(f"compile: strict must be a bool, got {describe(strict)}")
    backend = choice("compile", "backend", backend, _BACKENDS)
    algorithm = choice("compile", "algorithm", algorithm, ACCELERATED)
    if f is None:
        return functools.partial(compile, strict=strict, backend=backend, algorithm=algorithm)
    if not callable(f) or isinstance(f, type):
        raise TypeError(f"compile: f must be a function, a method or a module, got {describe(f)}")
    if isinstance(f, nn.Module):
        # The wrapper's own work is Python's and the other ranks', and cannot be replayed.
        module = f.module if isinstance(f, nn.parallel.DistributedDataParallel) else f
        set_mark(module, CompiledMark(type(module), algorithm, strict, backend))
        return f
    keep_nested_paths()
    name = getattr(f, "__qualname__", type(f).__name__)
    function = _new_function(name, strict, backend, algorithm)

    @internals.start_no_graph_at
    def compiled(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            with redirected(ACCELERATED[algorithm]):
                return f(*args, **kwargs)
        return function.call(f, args, kwargs)

    return functools.wraps(f, updated=())(compiled)
