"""The scopes in which torch's own functions run on our ops."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import nn

from torchnnx._base.checks import choice, describe
from torchnnx._base.internals import scoped_generator
from torchnnx._core.redirection import redirected
from torchnnx._routing.modules import MARK, Mark, set_mark
from torchnnx._routing.nested_tensors import keep_nested_paths
from torchnnx._routing.table import ACCELERATED

Function = TypeVar("Function", bound=Callable[..., Any])
Model = TypeVar("Model", bound=nn.Module)


class accelerated:
    """Runs each torch call that we have an op for on ours. A context manager, and a decorator.

    It holds for this thread alone. A call that we cannot take runs on stock, and `coverage` says
    why. `algorithm` is that of `torchnnx.conv`.
    """

    def __init__(self, *, algorithm: str = "auto") -> None:
        self._algorithm = choice("accelerated", "algorithm", algorithm, ACCELERATED)
        self._open: list[contextlib.AbstractContextManager[Any]] = []
        keep_nested_paths()

    def _scope(self) -> contextlib.AbstractContextManager[Any]:
        return redirected(ACCELERATED[self._algorithm])

    def __enter__(self) -> None:
        self._open.append(self._scope())
        self._open[-1].__enter__()

    def __exit__(self, *error: Any) -> None:
        self._open.pop().__exit__(*error)

    def __call__(self, function: Function) -> Function:
        def scoped(*args: Any, **kwargs: Any) -> Any:
            with self._scope():
                return function(*args, **kwargs)

        if not torch.compiler.is_dynamo_compiling() and inspect.isgeneratorfunction(function):
            return scoped_generator(self._scope, function)
        return cast(Function, functools.wraps(function)(scoped))


def modules_of(function: str, model: nn.Module) -> list[nn.Module]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{function}: model must be a torch.nn.Module, got {describe(model)}")
    return list(model.modules())


def accelerate(model: Model, *, algorithm: str = "auto") -> Model:
    """Makes each call of `model`, or of any module in it, run under `accelerated()`.

    It works in place, and returns `model`. Every module keeps its class, its hooks and its
    `state_dict`. `algorithm` is that of `torchnnx.conv`.
    """
    algorithm = choice("accelerate", "algorithm", algorithm, ACCELERATED)
    for module in modules_of("accelerate", model):
        is_compiled = type(vars(module).get(MARK)) not in (Mark, type(None))
        if not (is_compiled or isinstance(module, torch.jit.ScriptModule)):  # which runs no Python
            set_mark(module, Mark(type(module), algorithm))
    return model
