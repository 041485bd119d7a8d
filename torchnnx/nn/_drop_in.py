"""The base of the modules that replace a stock one."""

import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

from torchnnx import functional
from torchnnx.functional._stand_in import borrowed

# TorchScript must infer what `forward` returns: for max pooling, that depends on an option.
# mypy: allow-untyped-defs, allow-incomplete-defs


def as_stock_method(method: Any, name: str = "_stock") -> Any:
    """A copy of `method` under the name that TorchScript will look for."""
    return types.FunctionType(method.__code__, method.__globals__, name, method.__defaults__)


class DropIn(torch.nn.Module):
    """Listed before a stock class among the bases, it makes `forward` call `_run`.

    TorchScript cannot call into Python, so it gets the stock class's `forward`.
    """

    _stock: Callable[..., Any]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls._stock = as_stock_method(super().forward)

    def _run(self, input: Tensor) -> Any:
        raise NotImplementedError

    def forward(self, input: Tensor):
        if torch.jit.is_scripting():
            return self._stock(input)
        else:
            return self._run(input)


def as_one_node(module: torch.nn.Module, *args: Any) -> Any:
    """Under `torch.fx`, a call of a submodule whose `forward` cannot be traced, or else None."""
    if not isinstance(args[0], Proxy):
        return None
    tracer: Any = args[0].tracer
    path = tracer.path_of_module(module)
    return tracer.create_proxy("call_module", path, args, {}) if path else None


class Borrowing(DropIn):
    """Runs the stock class's own `forward`, with `torchnnx.functional` as its `F`."""

    _borrowed: Callable[..., Any]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls._borrowed = borrowed(cls._stock, F=functional)

    def _run(self, input: Tensor) -> Any:
        node = as_one_node(self, input)
        return self._borrowed(input) if node is None else node
