"""Runs a function again and again on copies, in float64 if asked, and leaves no trace."""

import contextlib
import copy
import random
import threading
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_WIDER = {
    **dict.fromkeys((torch.float16, torch.bfloat16, torch.float32), torch.float64),
    **dict.fromkeys((torch.complex32, torch.complex64), torch.complex128),
}
_CASTS = {
    **dict.fromkeys((Tensor.float, Tensor.half, Tensor.bfloat16), Tensor.double),
    **dict.fromkeys((Tensor.cfloat, Tensor.chalf), Tensor.cdouble),  # type: ignore[attr-defined]
}
_SET_REQUIRES_GRAD = Tensor.requires_grad.__set__  # type: ignore[attr-defined]


def contents(value: Any, seen: set[int] | None = None) -> Iterator[Any]:
    """The tensors and modules in any nest of containers and objects, each once."""
    seen = set() if seen is None else seen
    if id(value) in seen or isinstance(value, (type, types.ModuleType)):
        return
    seen.add(id(value))
    if isinstance(value, (Tensor, nn.Module)):
        yield value
    elif isinstance(value, (Mapping, tuple, list, set, deque)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from contents(item, seen)
    else:
        for name in (*getattr(value, "__dict__", ()), *getattr(type(value), "__slots__", ())):
            yield from contents(getattr(value, name, None), seen)


def is_inexact(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def copied(tensor: Tensor, widens: bool) -> Tensor:
    return tensor.detach().to(_WIDER.get(tensor.dtype) if widens else None, copy=True)


class _Isolated(TorchFunctionMode):
    """Gives each call copies of what the function closes over, and widens what it casts."""

    def __init__(self, outside: dict[int, Any], widens: bool, is_first: bool) -> None:
        super().__init__()
        self.outside, self.widens, self.is_first = outside, widens, is_first
        self.copies: dict[int, Any] = {}

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function is Tensor.__deepcopy__:
            return self.own(copied(args[0], self.widens))
        if not (function is Tensor.view and isinstance(args[-1], torch.dtype)):  # keeps the bits
            args = self._operand(tuple(args))
        if function == _SET_REQUIRES_GRAD and args[1] and args[0].requires_grad:
            return None  # the caller's tensor was a leaf, and the one that stands for it is not
        function = _CASTS.get(function, function) if self.widens else function
        result = function(*args, **{k: self._operand(v) for k, v in (kwargs or {}).items()})
        return self.own(self._widened(result))

    def own(self, made: Any) -> Any:
        """The first run tells what is closed over: the leaves that it uses but has not made."""
        if self.is_first:
            self.copies.update({id(each): each for each in contents(made)})
        return made

    def _operand(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(self._operand, value))
        if isinstance(value, torch.dtype):
            return _WIDER.get(value, value) if self.widens else value
        if isinstance(value, (Tensor, torch.Generator)) and id(value) not in self.copies:
            if self.is_first and getattr(value, "grad_fn", None) is None:
                self.outside[id(value)] = value
            if id(value) in self.outside:
                self.copies[id(value)] = self.own(self._copy_of(value))
        return (
            self.copies.get(id(value), value) if id(value) in self.outside else self._widened(value)
        )

    def _copy_of(self, value: Any) -> Any:
        if isinstance(value, torch.Generator):
            return value.clone_state()
        made = copied(value, self.widens)
        # A transform refuses the flag, and has no use for it.
        with contextlib.suppress(RuntimeError):
            made.requires_grad_(value.requires_grad)
        return made

    def _widened(self, value: Any) -> Any:
        is_narrow = self.widens and isinstance(value, Tensor) and value.dtype in _WIDER
        return value.to(_WIDER[value.dtype]) if is_narrow else value


@contextlib.contextmanager
def _state_put_back(devices: Sequence[torch.device]) -> Iterator[None]:
    """The random generators, and the attributes of any module that this thread calls."""
    python_state, numpy_state = random.getstate(), numpy.random.get_state()
    thread, before = threading.get_ident(), dict[int, tuple[dict[Any, Any], dict[Any, Any]]]()

    def remember(module: nn.Module, _: Any) -> None:
        for table in (vars(module), *vars(module).values()):
            if type(table) is dict and threading.get_ident() == thread:
                before.setdefault(id(table), (table, dict(table)))

    kind = devices[0].type if devices else "cpu"
    try:
        with (
            torch.random.fork_rng(devices, device_type=kind),
            nn.modules.module.register_module_forward_pre_hook(remember),
        ):
            yield
    finally:
        random.setstate(python_state)
        numpy.random.set_state(numpy_state)
        for table, entries in before.values():
            table.clear()
            table.update(entries)


class Subject:
    """A call, as a function of its `variables`: floating-point arguments and trainable weights."""

    def __init__(self, f: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self._call, self._outside = (f, args, kwargs), dict[int, Any]()
        owner, given = getattr(f, "__self__", f), [*contents((args, kwargs))]
        self._modules = [each for each in (owner, *given) if isinstance(each, nn.Module)]
        self._state = [t for each in self._modules for t in (*each.parameters(), *each.buffers())]
        self.variables = [
            each
            for each in contents((given, [each for each in self._state if each.requires_grad]))
            if is_inexact(each) and each.layout is torch.strided and not each.is_nested
        ]
        self._devices = [*{each.device for each in self.variables if not each.is_cpu}]
        self.names: dict[int, str] = {}  # of the modules in the latest copy
        with self.isolated(False, is_first=True) as mode:  # a wrong call raises here, as it is
            point = [copied(x, False).requires_grad_(x.requires_grad) for x in self.variables]
            self.at([mode.own(x).clone() for x in point], False)()

    @contextlib.contextmanager
    def isolated(self, widens: bool, is_first: bool = False) -> Iterator[_Isolated]:
        """The scope of one run and its backward passes. Each has the same random numbers."""
        with _state_put_back(self._devices), _Isolated(self._outside, widens, is_first) as mode:
            mode.own((self.variables, self._state))
            yield mode

    def at(self, point: Sequence[Tensor], widens: bool) -> Callable[[], Any]:
        """The call, on a fresh copy that has these in place of the variables."""
        memo: dict[int, Any] = {id(x): new for x, new in zip(self.variables, point, strict=True)}
        memo |= {id(each): copied(each, widens) for each in self._state if id(each) not in memo}
        (f, args, kwargs), modules = copy.deepcopy((self._call, self._modules), memo)
        for original, twin in zip(self._modules, modules, strict=True):
            for name, module in twin.named_modules():
                self.names[id(module)] = name
                if isinstance(module, torch.jit.ScriptModule):  # which is copied in C++
                    source = dict(original.named_modules())[name]
                    for key, x in (
                        *source.named_parameters("", False),
                        *source.named_buffers("", False),
                    ):
                        setattr(module, key, memo[id(x)])
        return lambda: f(*args, **kwargs)
