"""The tensors that a trial finds in the state, and their part in autograd's graph."""

import collections
import dataclasses
import operator
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchnnx._base import internals
from torchnnx._base.internals_capture import ACCUMULATION_HOOKS, GRADIENT_HOOKS, LeafNode
from torchnnx._compile.errors import Refusal
from torchnnx._compile.record.memory import Value
from torchnnx._compile.record.recorder import Recorder
from torchnnx._compile.record.tensors import is_ordinary, is_stand_in
from torchnnx._compile.replayed import new_anchor
from torchnnx._compile.script import Script
from torchnnx._compile.state import guards
from torchnnx._compile.state.guards import ANY_NUMBER
from torchnnx._compile.state.walk import State
from torchnnx.diff.graph import nodes

Shapes = dict[tuple[str, int], list[int]]  # sizes and strides so far, by a tensor's path
_ARGUMENTS = ("args[", "kwargs[")


@dataclasses.dataclass(eq=False)
class Input:
    """The function is `given` the tensor that was `found`, or a stand-in."""

    place: int
    found: Tensor
    given: Tensor
    value: Value
    node: Any  # the `grad_fn` of `given` at first
    writes: int


class _NonLeaf(torch.autograd.Function):
    """Gives a stand-in a history that leads nowhere."""

    @staticmethod
    def forward(ctx: Any, tensors: list[Tensor], anchor: Tensor) -> Tensor:
        return tensors[0]

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[None, None]:
        return None, None


class Inputs:
    state: State

    def __init__(self, recorder: Recorder, script: Script, shapes: Shapes, heir: Any) -> None:
        self._recorder, self._script, self._shapes, self._heir = recorder, script, shapes, heir
        self._by_place: dict[int, Input] = {}
        self._by_node: dict[Any, Input] = {}
        self._paths: collections.Counter[str] = collections.Counter()
        self.crossed: set[int] = set()  # the places of those with a history that a pass reached
        self.targets: set[int] = set()  # and of those by which one differentiated
        self.has_freed_a_graph = False

    def all(self) -> list[Input]:
        return list(self._by_place.values())

    def place_of(self, tensor: Any) -> int | None:
        place = self.state.places.get(id(tensor))
        return place if place in self._by_place else None

    def adopt(self, tensor: Tensor) -> None:
        """One that is held where the walk cannot see, as a constant of TorchScript's is."""
        if not tensor.is_leaf or isinstance(tensor, torch.nn.Parameter):
            raise Refusal("it takes a trained tensor from a place that cannot be checked")
        # If its holder lets go of it, the capture ends with it.
        self.state.root(weakref.ref(tensor), "a tensor that a library holds")

    def meet(self, tensor: Tensor, place: int, path: str) -> tuple[int, Any, Tensor]:
        """Its row's check, and what the function gets for it."""
        recorder = self._recorder
        if not is_ordinary(tensor) or is_stand_in(tensor) or self._is_made(tensor):
            return guards.IS, tensor, tensor
        if path.startswith(_ARGUMENTS) and (
            tensor.is_meta or internals.is_tracer_class(type(tensor))
        ):
            raise Refusal("its argument has no values", is_silent=True)
        numbers = self._numbers(tensor, path)
        value = recorder.add_input(tensor, self._script.held(place))
        if ANY_NUMBER in numbers[: tensor.ndim]:
            recorder.need_sizes().vary(value, tensor, [each == ANY_NUMBER for each in numbers])
            numbers[tensor.ndim :] = [ANY_NUMBER] * tensor.ndim  # the graph checks them
        else:
            numbers = [*tensor.shape, *tensor.stride()]
        given = self._given(tensor, value, path)
        recorder.table.by_id[id(given)] = given, value
        met = Input(place, tensor, given, value, given.grad_fn, internals.write_count(given))
        self._by_place[place] = met
        if met.node is not None:
            self._by_node[met.node], recorder.replaced[id(tensor)] = met, path
        if tensor.is_meta:
            return guards.IS, tensor, given
        return guards.TENSOR, guards.tensor_check(tensor, numbers), given

    def _is_made(self, tensor: Tensor) -> bool:
        known = self._recorder.table.find(tensor)
        is_inherited = self._heir is not None and self._heir.is_internal(tensor)
        return is_inherited or (known is not None and known.memory.source is None)

    def _given(self, tensor: Tensor, value: Value, path: str) -> Tensor:
        """The trial's graph must not lead into the caller's, now or once an argument joins it."""
        with torch.inference_mode(tensor.is_inference()):
            given = self._recorder.tensor_for(value, tensor.detach())
            if not tensor.is_leaf:
                with torch.enable_grad():
                    return _NonLeaf.apply([given], new_anchor())
            is_argument = path.startswith(_ARGUMENTS) and type(tensor) is Tensor
            if is_stand_in(given) or (is_argument and not tensor.requires_grad):
                return given.requires_grad_(tensor.requires_grad)
        return tensor

    def _numbers(self, tensor: Tensor, path: str) -> list[int]:
        """Its sizes and strides, with `ANY_NUMBER` for those that have changed before."""
        now = [*tensor.shape, *tensor.stride()]
        self._paths[path] += 1
        key = path.removesuffix(".grad"), self._paths[path]
        before = self._shapes.get(key, now)
        pairs = zip(before if len(before) == len(now) else now, now, strict=True)
        self._shapes[key] = [a if a == b else ANY_NUMBER for a, b in pairs]
        can_vary = self._recorder.may_vary and type(tensor) is Tensor and self._heir is None
        if not can_vary or tensor.is_meta or tensor.numel() == 0:
            return now
        # torch treats a size of 1 unlike the others.
        return [a if b > 1 else b for a, b in zip(self._shapes[key], now, strict=True)]

    def follow(self, place: int, attribute: str) -> None:
        """The function is about to read or set it."""
        found = self._by_place[place].found
        if not found.is_leaf and found.retains_grad:
            raise Refusal(f"{self.state.guards.paths[place]} has a history, and retains its grad")
        self.state.attribute(place, attribute if found.is_leaf else "retains_grad")

    def read_flag(self, place: int, name: str) -> None:
        """One that the guards hold only where the function asks for it."""
        each, path = self._by_place[place], f"{self.state.guards.paths[place]}.{name}"
        is_method = callable(getattr(Tensor, name))
        read = operator.methodcaller(name) if is_method else operator.attrgetter(name)
        if read(each.given) != read(each.found):
            raise Refusal(f"it reads {path}")
        self.state.derive(each.found, read, path)

    def read_history(self, tensor: Tensor) -> None:
        """The function is about to look at its nodes, which end at the stand-ins'."""
        for node in nodes([tensor.grad_fn]):
            if node in self._by_node:
                path = self.state.guards.paths[self._by_node[node].place]
                raise Refusal(f"it can look at the graph behind {path}, through a grad_fn")

    def note_pass(
        self, roots: Sequence[Any], targets: Sequence[Any], accumulates: bool, keeps_graph: bool
    ) -> None:
        """A backward pass is about to run."""
        if not all(isinstance(each, Tensor) for each in (*roots, *targets)):
            raise Refusal("it differentiates by a GradientEdge")
        self.has_freed_a_graph |= not keeps_graph
        self.targets.update(place for place in map(self.place_of, targets) if place is not None)
        reached = [each for each in roots if each.is_leaf]
        for node in nodes(each.grad_fn for each in roots):
            if type(node) is LeafNode:
                reached.append(node.variable)
            elif node in self._by_node:
                self._cross(self._by_node[node].place, bool(targets), accumulates)
        names = (GRADIENT_HOOKS, "grad_dtype", *(ACCUMULATION_HOOKS, "grad") * accumulates)
        for place in [each for each in map(self.place_of, reached) if each is not None]:
            for name in names:
                self.state.attribute(place, name)

    def _cross(self, place: int, has_targets: bool, accumulates: bool) -> None:
        if not has_targets or (accumulates and place in self.targets):
            path = self.state.guards.paths[place]
            raise Refusal(f"its backward pass goes on into the graph behind {path}")
        self.crossed.add(place)
        if place in self.targets:
            self.follow(place, "grad")
            self.state.attribute(place, GRADIENT_HOOKS)

    def undo(self) -> None:
        for each in self._by_place.values():
            if each.node is None and each.given is each.found and not each.found.is_leaf:
                each.found.detach_()
