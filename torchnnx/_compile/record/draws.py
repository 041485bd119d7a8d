"""Keeps account of torch's generators, so that a replay draws what the function would."""

import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint
from torch import Tensor

from torchnnx._base.internals_capture import address_of
from torchnnx._compile.errors import Refusal
from torchnnx._compile.record.memory import leaves, mapped

# Their draws do not depend on the values of their first argument.
_ONLY_LIKE = ("_like", "_functional", "uniform", "exponential", "random", "cauchy", "geometric")
_SETS_STATE = "it sets the state of one of torch's generators"


class Draw(NamedTuple):
    call: Any
    results: Any


def _state(generator: torch.Generator) -> bytes:
    return generator.get_state().numpy().tobytes()


def _default_generator(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    if device.type != "cuda":
        raise Refusal(f"it draws random numbers on {device.type}")
    torch.cuda.init()
    return torch.cuda.default_generators[device.index or torch.cuda.current_device()]


class Draws:
    """A checkpoint rewinds its generator and draws again. A replay reuses the earlier numbers."""

    real: Callable[[Any], Any]  # the true value of an argument

    def __init__(self, earlier: dict[bytes, Draw]) -> None:
        self.kept = dict(earlier)  # by the state before, for as long as a rewind may come
        self.used: dict[int, torch.Generator] = {}
        self._first: dict[int, tuple[torch.Generator, Tensor]] = {}
        self._latest: dict[int, bytes] = {}
        self._may_rewind = bool(earlier)
        on_gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
        for generator in (torch.default_generator, *on_gpus):
            self.meet(generator)

    def meet(self, generator: torch.Generator) -> None:
        if address_of(generator) not in self._first:
            self._first[address_of(generator)] = generator, generator.get_state()
            self._latest[address_of(generator)] = _state(generator)

    def note_method(self, name: str) -> None:
        self._may_rewind |= name == "get_state"
        if name in ("manual_seed", "seed", "set_offset", "initial_seed", "clone_state"):
            raise Refusal("it seeds one of torch's generators, or reads its seed")
        if name == "set_state" and not self._may_rewind:
            raise Refusal(_SETS_STATE)

    def draw(
        self, op: Any, args: Any, kwargs: Any, run: Callable[[], Any], copy: Callable[[Any], Any]
    ) -> Any:
        """`run` records the op, and `copy` a copy of one of its results."""
        flat = leaves((args, kwargs))
        tensors = [each for each in flat if isinstance(each, Tensor)]
        device = kwargs.get("device") or (tensors[0].device if tensors else torch.device("cpu"))
        if device.type == "meta":
            return run()
        given = next((each for each in flat if isinstance(each, torch.Generator)), None)
        address = address_of(given or _default_generator(device))
        if address not in self._first:
            raise Refusal("it draws from a generator that it has made itself")
        generator = self._first[address][0]
        before, call = _state(generator), (op, [*map(_described, flat)])
        if before == self._latest[address] and before not in self.kept:
            results = run()
            if (after := _state(generator)) != before:
                self._latest[address], self.used[address] = after, generator
                if self._may_rewind:
                    self.kept[before] = Draw(call, mapped(copy, results))
            return results
        op(*mapped(self.real, args), **mapped(self.real, kwargs))
        if _state(generator) == before:  # as attention without dropout
            return run()
        earlier = self.kept.get(before)
        is_repeat = earlier is not None and earlier.call == call
        if earlier is None or not (is_repeat and (_ignores_values(op, tensors) or _recomputes())):
            raise Refusal(_SETS_STATE)
        return mapped(copy, earlier.results)

    def check_end(self) -> None:
        for address, (generator, _) in self._first.items():
            if _state(generator) != self._latest[address]:
                raise Refusal(_SETS_STATE)

    def undo(self) -> None:
        for generator, state in self._first.values():
            if not torch.equal(generator.get_state(), state):
                generator.set_state(state)


def _described(argument: Any) -> Any:
    """Comparing two of these leaves a check on sizes that vary."""
    if isinstance(argument, Tensor):
        return argument.dtype, [*argument.shape, *argument.stride()]
    return address_of(argument) if isinstance(argument, torch.Generator) else argument


def _recomputes() -> bool:
    """Whether a checkpoint runs its function, which it does on the same values each time."""
    frames = traceback.walk_stack(None)
    return any(frame.f_globals is vars(torch.utils.checkpoint) for frame, _ in frames)


def _ignores_values(op: Any, tensors: list[Tensor]) -> bool:
    name = op.overloadpacket.__name__
    is_like = name.endswith(_ONLY_LIKE) or op is torch.ops.aten.bernoulli.p
    return not tensors or (len(tensors) == 1 and is_like)
