"""Python's and NumPy's random generators. A replay draws from none of them.

A trial that leaves one changed is refused. One that saves, restores or seeds it can draw and yet
leave it as it was, so its state is guarded too once code names a method that does so.
"""

import functools
import random
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from torchnnx._compile.authors import USER
from torchnnx._compile.errors import Refusal
from torchnnx._compile.state.changes import Whole
from torchnnx._compile.state.guards import TYPE, Access

if TYPE_CHECKING:
    from torchnnx._compile.state.walk import State

KINDS = (random.Random, np.random.RandomState, np.random.Generator, np.random.BitGenerator)
_DRAWS: tuple[Any, ...] = (random.random, np.random.rand)
PYTHONS, NUMPYS = (each.__self__ for each in _DRAWS)  # behind the two modules' functions
_ACCESSORS = (
    *("seed", "getstate", "setstate", "get_state", "set_state"),
    *("bit_generator", "__getstate__", "__setstate__"),
)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return getattr(generator, "bit_generator", generator).state


def _restore(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        getattr(generator, "bit_generator", generator).state = state


def _flat(state: Any) -> Any:
    if isinstance(state, dict):
        return [_flat(each) for each in state.values()]
    return state.tobytes() if isinstance(state, np.ndarray) else state


def _comparable(generator: Any) -> str:
    return repr(_flat(_state_of(generator)))


def whole_of(generator: Any) -> Whole:
    kept, get = _state_of(generator), functools.partial(_comparable, generator)
    path = ("Python's" if isinstance(generator, random.Random) else "NumPy's") + " random numbers"
    return Whole(get, lambda _: _restore(generator, kept), get(), path, is_random=True)


def refuse_spawning() -> NoReturn:
    """Each child differs, and the parent's count of them cannot be set back."""
    raise Refusal("it draws NumPy's random numbers, from generators that it spawns")


def visit(state: "State", generator: Any, access: Access) -> None:
    state.note(generator, access, TYPE, type(generator))
    if isinstance(generator, random.SystemRandom):  # which has no state, and calls the system
        return
    state.wholes.append(whole := whole_of(generator))
    if state.keeps_draws:  # a guard would fail on them
        return
    guard = functools.partial(state.derive, generator, _comparable, f"the state of {whole.path}")
    for name in ("state",) if isinstance(generator, np.random.BitGenerator) else _ACCESSORS:
        state.when_named(name, guard)
    if hasattr(generator, "spawn"):
        state.when_named("spawn", refuse_spawning)


def note_routine(state: "State", routine: Any) -> None:
    """A generator's method may be held under any name. Two of NumPy's functions act as methods."""
    name = getattr(routine, "__name__", "")
    if name in ("seed", "get_bit_generator") and routine is getattr(np.random, name):
        state.root(NUMPYS, "numpy.random")
        state.name(["seed"], USER)
    elif isinstance(getattr(routine, "__self__", None), KINDS):
        state.name([name], USER)
