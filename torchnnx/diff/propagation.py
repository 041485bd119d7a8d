"""Carries jets through one call of a function.

The function handles ordinary tensors, and each one's jet is kept beside it. Such a tensor has the
right value, and a graph that gives the right gradient and Laplacian (`taylor`). So an op without a
rule simply runs, as does whatever never passes through here, such as an autograd.Function or
TorchScript. What it returns has no jet but still leads to the input, which is how it is recognized.
"""

import contextlib
import functools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, resolve_name

from torchnnx._core.internals import autograd_context, write_count
from torchnnx._core.redirection import OBSERVING, Declined, Redirection, Table
from torchnnx._ops.laplacian.taylor import taylor
from torchnnx._spellings import CORRECTED
from torchnnx.diff import graph
from torchnnx.diff.jet import DECLINED, Jet, is_ordinary, require
from torchnnx.diff.rules import COMPUTED, FOLLOWING, IN_PLACE
from torchnnx.diff.variable import Function, Variable, as_matrix

_BACKWARD_PASSES = {torch.autograd.grad, torch.autograd.backward, Tensor.backward}
# After these, a value or a gradient may change without a trace.
_UNTRACEABLE = {Tensor.data.__get__, Tensor.data.__set__}  # type: ignore[attr-defined]
_NEED_STRIDES = {Tensor.view, Tensor.view_as}
_UNSEEN = "an op in TorchScript, in a torch.func transform or on a view of a buffer"


class NeedsRestart(BaseException):
    """The function has to run again without jets: it takes derivatives itself, for one.

    It passes through the function's own `except Exception`.
    """

    def __init__(self, propagation: "Propagation", op: str) -> None:
        self.propagation, self.op = propagation, op


class _Entry(NamedTuple):
    jet: Jet
    writes: int
    node: Any
    watcher: Any  # a weak reference that removes the entry, and so frees the jet, with its tensor


def _tensors(values: Any) -> Iterator[Tensor]:
    if isinstance(values, Tensor):
        yield values
    elif isinstance(values, (tuple, list)):
        for value in values:
            yield from _tensors(value)


def _name(function: Any) -> str:
    name = resolve_name(function) or f"{function.__module__}.{function.__name__}"
    return name.removesuffix(".__get__").removesuffix(".default")


def _is_untraceable(function: Any, args: Sequence[Any]) -> bool:
    if function is Tensor.register_hook:  # FlopCounterMode's hooks cannot change a gradient
        return not getattr(args[-1], "__qualname__", "").startswith("register_multi_grad_hook.")
    return function in _UNTRACEABLE


class Propagation(TorchFunctionMode):
    """`jet` is that of the input, with its coordinates in `order`."""

    def __init__(self, variable: Variable, jet: Jet, order: list[int] | None) -> None:
        super().__init__()
        self._input = variable.point()
        offset = as_matrix(variable.offset)
        self._offset = offset if order is None else offset[:, order]
        self._keeps_graph = variable.keeps_graph
        self._context = autograd_context()
        self._entries: dict[int, _Entry] = {}  # by the id of the tensor
        self._sources = {self._input.grad_fn, self._offset.grad_fn}
        self._dependent_nodes = set(self._sources)
        self._constant_nodes: set[Any] = set()
        self._causes: dict[Any, Any] = {}
        self._called: Any = None
        self._attach(self._input, jet)

    def run(self, f: Function) -> tuple[Any, Jet | None]:
        """What `f` returns, and its jet if it still has one."""
        # The rules know stock's spellings and run our kernels, so `accelerate` has nothing to add.
        routes = {stock: functools.partial(self._route, stock) for stock in CORRECTED.routes}
        try:
            with self, Redirection(Table(routes, OBSERVING)):
                y = f(self._input)
            return y, self._jet_of(y) if isinstance(y, Tensor) else None
        finally:
            self._entries.clear()

    def _route(self, function: Any, args: Sequence[Any], kwargs: Any) -> Any:
        ready = CORRECTED.routes[function](args, kwargs)
        return ready if isinstance(ready, Declined) else lambda: self._in_name_of(function, ready)

    def _in_name_of(self, function: Any, ready: Any) -> Any:
        """If our op has no rule for the call, the warning names what the function called."""
        self._called = function
        try:
            return ready()
        finally:
            self._called = None

    def _jet_of(self, tensor: Tensor) -> Jet | None:
        entry = self._entries.get(id(tensor))
        if entry is None:
            return None
        if entry.writes == write_count(tensor) and entry.node is tensor.grad_fn:
            return entry.jet
        del self._entries[id(tensor)]
        if entry.writes != write_count(tensor):
            self._causes.setdefault(tensor.grad_fn, "an in-place change to shared memory")
        return None

    def depends_on_input(self, tensor: Tensor) -> bool:
        return tensor.grad_fn is not None and self._leads_to_input(tensor.grad_fn)

    def ops_without_rule(self, y: Tensor) -> list[str]:
        """The names of the ops at which the jets on the way to `y` were lost."""
        names = set()
        for node in graph.nodes([y.grad_fn], self._sources | self._constant_nodes):
            cause = self._causes.get(node)
            if cause is None and graph.is_foreign_function(node):
                cause = node.name().removesuffix("Backward")
            if cause is not None and self._leads_to_input(node):
                names.add(cause if isinstance(cause, str) else _name(cause))
        return sorted(names) or [_UNSEEN]

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in COMPUTED or function in IN_PLACE:
            with contextlib.suppress(*DECLINED):
                return self._compute(function, args, kwargs)
        elif function in _BACKWARD_PASSES or _is_untraceable(function, args):
            self._lose_track(function, args)
        try:
            result = function(*args, **kwargs)
        except RuntimeError:
            # A rule may have laid its result out otherwise than the op would have.
            if function in _NEED_STRIDES and self.depends_on_input(args[0]):
                raise NeedsRestart(self, _name(function)) from None
            raise
        if function in FOLLOWING:
            with contextlib.suppress(*DECLINED):
                self._follow(function, result, args, kwargs)
        written = args[0] if function is Tensor.__setitem__ else result
        self._note_cause(self._called or function, written, (*args, *kwargs.values()))
        return result

    def _leads_to_input(self, node: Any) -> bool:
        visited = []
        for upstream in graph.nodes([node], self._constant_nodes):
            if upstream in self._dependent_nodes:
                self._dependent_nodes.add(node)
                return True
            visited.append(upstream)
        self._constant_nodes.update(visited)
        return False

    def _callers_grad_mode(self) -> Any:
        return contextlib.nullcontext() if self._keeps_graph else torch.no_grad()

    def _attach(self, tensor: Tensor, jet: Jet) -> None:
        watcher = weakref.ref(tensor, functools.partial(self._entries.pop, id(tensor)))
        self._entries[id(tensor)] = _Entry(jet, write_count(tensor), tensor.grad_fn, watcher)

    def _with_jets(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """The arguments as a rule takes them, if they are jets, at least one, and constants."""
        # A transform or a checkpoint that the function opens has to see the ops themselves.
        require(torch.is_grad_enabled() and autograd_context() == self._context)
        jets: list[Jet] = []
        operands = [self._operand(arg, jets) for arg in args]
        options = {name: self._operand(value, jets) for name, value in kwargs.items()}
        require(bool(jets))
        return operands, options

    def _operand(self, value: Any, jets: list[Jet]) -> Any:
        if not isinstance(value, Tensor):
            if next(_tensors(value), None) is None:
                return value
            return type(value)(self._operand(each, jets) for each in value)
        if (jet := self._jet_of(value)) is not None:
            jets.append(jet)
            return jet
        require(is_ordinary(value) and not self.depends_on_input(value))
        return value

    def _compute(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        operands, options = self._with_jets(args, kwargs)
        in_place = options.pop("inplace", False) or function in IN_PLACE
        for unset in ("out", "dtype"):  # torch's Python wrappers spell these out
            if options.get(unset, unset) is None:
                del options[unset]
        with self._callers_grad_mode():
            if in_place and isinstance(operands[0], Tensor):
                operands[0] = operands[0].clone()  # the rule may save it
            jet = (COMPUTED.get(function) or IN_PLACE[function])(*operands, **options)
        if not in_place:
            if isinstance(jet, Jet):
                return self._tensor(jet)
            return tuple([self._tensor(each) if isinstance(each, Jet) else each for each in jet])
        target = args[0]
        require(jet.shape == target.shape and target.is_floating_point())
        require(jet.channels.device == target.device)
        target.copy_(self._tensor(jet))
        self._attach(target, jet.holding(jet.channels.to(target.dtype)))
        return None if function is Tensor.__setitem__ else target

    def _tensor(self, jet: Jet) -> Tensor:
        require(jet.ndim > 0 and jet.channels.numel() > 0 and jet.channels.is_floating_point())
        tensor = taylor(jet.channels, self._offset, jet.axis, jet.summed)
        self._attach(tensor, jet)
        return tensor

    def _follow(
        self, function: Any, result: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        results = list(_tensors(result))
        require(all(tensor.requires_grad and tensor.ndim > 0 for tensor in results))
        operands, options = self._with_jets(args, kwargs)
        with self._callers_grad_mode():
            jets = FOLLOWING[function](function, result, *operands, **options)
        for tensor, jet in zip(results, jets, strict=True):
            require(jet.shape == tensor.shape)
            self._attach(tensor, jet)

    def _lose_track(self, function: Any, args: Sequence[Any]) -> None:
        if any(map(self.depends_on_input, _tensors(args))):
            if function in _BACKWARD_PASSES:
                raise NeedsRestart(self, _name(function))
            self._causes.update((entry.node, function) for entry in [*self._entries.values()])
            self._entries.clear()

    def _note_cause(self, function: Any, result: Any, args: Sequence[Any]) -> None:
        for tensor in _tensors(result):
            entry = self._entries.get(id(tensor))
            lost = tensor.grad_fn is not None and (
                entry is None or entry.node is not tensor.grad_fn
            )
            if lost and self._had_jets(args):
                self._causes.setdefault(tensor.grad_fn, function)

    def _had_jets(self, args: Sequence[Any]) -> bool:
        """Whether an op got jets and constants alone, so that no earlier op is to blame."""
        others = [tensor for tensor in _tensors(args) if id(tensor) not in self._entries]
        return len(others) < len([*_tensors(args)]) and not any(map(self.depends_on_input, others))
