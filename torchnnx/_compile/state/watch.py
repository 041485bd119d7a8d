"""Follows the Python code that a trial runs, as a profiler, so that its state is walked in time."""

import builtins
import contextlib
import functools
import gc
import importlib.util
import logging
import os
import random
import re
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from torchnnx._base import internals_capture
from torchnnx._compile.authors import STANDARD, TORCH, USER, author_of, author_of_frame, module_of
from torchnnx._compile.errors import Refusal
from torchnnx._compile.state import shadows
from torchnnx._compile.state.changes import items_of
from torchnnx._compile.state.code import names_in, nested_in
from torchnnx._compile.state.impure import cause_against
from torchnnx._compile.state.objects import guard_addresses
from torchnnx._compile.state.settings import Settings, may_be_question
from torchnnx._compile.state.walk import State
from torchnnx._kernels.backend import cpu

# Modules whose calls are skipped whole.
_SKIPPED = {"importlib._bootstrap", "_frozen_importlib", "warnings", "_py_warnings"}
# Those whose code reads no state.
_STATELESS = ("torchnnx._compile", "sympy", "mpmath", "torch.fx.experimental", "torch.utils._sympy")
# Those whose globals are state too.
_WITH_GLOBALS = ("torch.nn.modules.", "torch.nn.utils.", "torch.nn.functional", "torch.backends.")
# Those whose `getattr` may reach the user's objects.
_WITH_SHADOWS = ("torch.nn.", "torch.optim.", "torch.distributions")
_REFUSED = {
    "torch.nn.parallel.distributed": "it calls DistributedDataParallel, which belongs outside",
    "torch.serialization": "it reads or writes a file",
}
# The modules that wrap the C functions behind torch's settings.
_WITH_SETTINGS = re.compile(r"torch(\.backends.*|\.nn\.attention|\.utils\.deterministic)?")
_FIELD = re.compile(r"\.(\w+)(?=[^{}]*})")  # as in "{0.scale}"

# Python's own builtins. A value that a program has put among them is state.
_BUILTINS = {name for name, value in vars(builtins).items() if hasattr(value, "__qualname__")}
_ADDRESSES = {"data_ptr", "const_data_ptr", "untyped_storage", "storage_offset"}
_KERNELS = set(vars(cpu)) - {"signature", "isa", "caches", "has_matrix_units", "threading"}
_ALWAYS_SEEN = {"tolist", "numpy", *vars(torch.Generator), *_KERNELS}  # whoever calls them

_ENGINE = internals_capture.engine_entry.__code__
_ENVIRONMENT = type(os.environ).__getitem__.__code__
_LOG_LEVEL, _LOG = logging.Logger.isEnabledFor.__code__, logging.Logger.findCaller.__code__
_SEED = random.Random.seed.__code__
_AS_TEXT = (torch.SymInt.__repr__.__code__, torch.SymInt.__hash__.__code__)


class Observer(Protocol):
    """What the watch tells of, besides the state."""

    def refuse(self, refusal: Refusal) -> None: ...
    def unobserved(self) -> contextlib.AbstractContextManager[Any]: ...
    def enter_engine(self, frame: FrameType) -> None: ...
    def leave_engine(self) -> None: ...
    def enter_context(self, context: Any) -> None: ...
    def use_generator(self, method: str) -> None: ...
    def peek_unless_seen(self, tensor: Tensor) -> None: ...


def _is_for_user(frame: FrameType | None) -> bool:
    """Whether this is the user's code, or the standard library on its behalf."""
    while frame is not None and author_of_frame(frame) is STANDARD:
        frame = frame.f_back
    return frame is None or author_of_frame(frame) is USER


def _parameters_of(optimizer: Any) -> tuple[Any, ...]:
    return tuple(each for group in optimizer.param_groups for each in group["params"])


def _shadows_of(module: str) -> tuple[str, ...]:
    if author_of(module) is USER:
        return shadows.NAMES
    if author_of(module) is STANDARD:
        return (*shadows.BY_NAME, "vars")
    return (*shadows.BY_NAME, "len") if module.startswith((*_WITH_SHADOWS, "torchnnx")) else ()


class Watch:
    def __init__(self, state: State, observer: Observer, functions: list[Any]) -> None:
        """`functions` may run, though the state does not lead to them."""
        self._state, self._observer, self._functions = state, observer, functions
        self.settings, self.is_paused = Settings(state), False
        self.needs_ints: Refusal | None = None
        # By the ids of code and of its globals: the code, and what each call of it needs.
        self._entered: dict[tuple[int, int], tuple[CodeType, Any]] = {}
        self._torchs: set[int] = set()  # the ids of the code whose calls of C need no look
        self._nested: set[CodeType] = set()  # the code whose closures the trial may make itself
        self._shadowed: dict[tuple[int, str], dict[str, Any]] = {}
        self._asked: set[Any] = set()
        self._addressed: set[int] = set()  # the places of the objects whose `id` was taken
        self._imports: set[str] = set()  # the modules that code names and that are not loaded yet
        self._skipped: FrameType | None = None

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        profiler: Any = sys.getprofile()
        collects, outer = gc.isenabled(), shadows.here.watch
        try:
            gc.disable()  # a collection would run unrelated code, such as finalizers
            shadows.here.watch = self
            sys.setprofile(self._on_event)
            yield
        finally:
            sys.setprofile(None)
            shadows.here.watch, self._skipped = outer, None
            while self._shadowed:
                (_, name), scope = self._shadowed.popitem()
                shadows.count_user(scope, name, -1)
            if collects:
                gc.enable()
            if profiler is not None:  # cProfile gives itself, which is no function
                sys.setprofile(profiler) if callable(profiler) else profiler.enable()

    def finish(self) -> None:
        self.settings.finish()
        guard_addresses(self._state, self._addressed)
        for module in self._state.modules:  # code may have caught the lack of an attribute
            self._state.ask(functools.partial(len, vars(module)), f"module {module.__name__}")

    def id_of(self, value: Any) -> int:
        """A stand-in has that of the tensor that it stands for."""
        if (place := self._state.places.get(id(value))) is None:
            return id(value)
        self._addressed.add(place)
        return id(self._state.found[place])

    def read_attribute(self, owner: Any, name: str) -> None:
        is_new = id(owner) in self._state.places and (id(owner), name) not in self._asked
        if is_new and sys.getprofile() and not self.is_paused:
            self._asked.add((id(owner), name))
            with self._observer.unobserved():
                self._state.read_attribute(owner, name)

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "c_return" or self.is_paused:
            return
        try:
            if self._skipped is not None:
                if frame is self._skipped and event == "return":
                    self._skipped = None
                    with self._observer.unobserved():
                        self._walk_imports()
            elif event == "call":
                known = self._entered.get((id(frame.f_code), id(frame.f_globals)))
                if known is None or known[1] is not None:
                    self._on_call(frame, known)
            elif event == "c_call":
                if id(frame.f_code) not in self._torchs or argument.__name__ in _ALWAYS_SEEN:
                    self._on_builtin(frame, argument)
            elif frame.f_code is _ENGINE and event == "return":
                self._observer.leave_engine()
        except Refusal as refusal:
            self._observer.refuse(refusal)

    def _on_call(self, frame: FrameType, known: tuple[CodeType, Any] | None) -> None:
        with self._observer.unobserved():
            if known is None:
                code, module = frame.f_code, module_of(frame.f_code, frame.f_globals)
                known = code, self._for_each_call(code, module)
                self._entered[id(code), id(frame.f_globals)] = known
                self._enter(frame, module)
            if known[1] is not None:
                known[1](frame)

    def _enter(self, frame: FrameType, module: str) -> None:
        code, scope, state, author = frame.f_code, frame.f_globals, self._state, author_of(module)
        if author is TORCH and not _WITH_SETTINGS.fullmatch(module):
            self._torchs.add(id(code))
        if module in _REFUSED:
            raise Refusal(_REFUSED[module])
        if module == "ctypes" and _is_for_user(frame):
            raise Refusal("it uses ctypes, whose work cannot be seen")
        if author is USER and code.co_freevars and code not in self._nested:
            self._find_closures(code)
        state.enter(code)
        if module in _SKIPPED or module.startswith(_STATELESS):
            return
        names = names_in(code)
        if not _is_zero_grad(code, module):
            state.name(names.attributes, USER if author is USER else TORCH)
        shadowed = [name for name in _shadows_of(module) if name in names.globals]
        shadowed = [name for name in shadowed if shadows.is_builtin(scope, name)]
        if author is USER or module.startswith(_WITH_GLOBALS):
            state.read_globals([name for name in names.globals if name not in shadowed], scope)
        if author is USER:
            state.expose(names.bare)
            state.read_globals(
                set(names.globals) & vars(builtins).keys() - _BUILTINS, vars(builtins)
            )
            self._nested.update(nested_in(code))
            if names.tests_for_int:
                self.needs_ints = Refusal("it asks for the type of what may be a size")
            for name in names.imports:
                with contextlib.suppress(ImportError):  # which the code itself will meet
                    full = importlib.util.resolve_name(name, scope.get("__package__"))
                    self._imports |= {full, full.partition(".")[0]}
            self._walk_imports()
            # Python 3.10 copies its note of these back into the cells, which may have changed.
            _ = code.co_freevars and frame.f_locals
        for name in shadowed:
            if (id(scope), name) not in self._shadowed:
                self._shadowed[id(scope), name] = scope
                shadows.count_user(scope, name, 1)

    def _walk_imports(self) -> None:
        for name in [each for each in self._imports if each in sys.modules]:
            self._imports.remove(name)
            self._state.root(sys.modules[name], name)

    def _find_closures(self, code: CodeType) -> None:
        """Something that the walk cannot see through holds the function, such as a graph's node."""
        if code not in self._state.functions:
            known = [each for each in self._functions if each.__code__ is code]
            for each in known or gc.get_referrers(code):
                if type(each) is FunctionType:
                    self._state.root(each, each.__name__)

    def _for_each_call(self, code: CodeType, module: str) -> Callable[[FrameType], None] | None:
        is_users = author_of(module) is USER
        if module in _SKIPPED:
            return functools.partial(setattr, self, "_skipped")
        if code is _ENGINE:
            return self._observer.enter_engine
        if any(code is each for each in (_LOG, _LOG_LEVEL, _ENVIRONMENT, _SEED, *_AS_TEXT)):
            return self._on_library
        if _is_zero_grad(code, module):
            return self._on_zero_grad
        if is_users and code.co_name in ("backward", "jvp") and code.co_argcount:
            return self._on_rule
        if author_of(module) is not TORCH:
            return self._open_all if names_in(code).reaches_unnamed else None
        is_torchs = module.partition(".")[0] == "torch" and not module.startswith("torch.nn.")
        return self._on_question if is_torchs and may_be_question(code) else None

    def _on_question(self, frame: FrameType) -> None:
        caller = frame.f_back
        while caller is not None and caller.f_globals is vars(shadows):
            caller = caller.f_back
        if caller is not None and author_of_frame(caller) is USER:
            self.settings.note_call(frame)

    def _on_library(self, frame: FrameType) -> None:
        if not _is_for_user(frame.f_back):
            return
        if frame.f_code is _LOG_LEVEL:
            logger, level = frame.f_locals["self"], frame.f_locals["level"]
            self._ask(f"the level of logger {logger.name}", logger.isEnabledFor, level)
        elif frame.f_code is _ENVIRONMENT:
            name = frame.f_locals["key"]
            self._ask(f"os.environ[{name!r}]", os.environ.get, name)
        elif frame.f_code is _SEED:
            if frame.f_locals["a"] is None:  # C then asks the system, which no profiler sees
                raise Refusal("it draws the system's random numbers")
        elif frame.f_code is _LOG:
            raise Refusal("it writes to a log", may_pass=True)
        else:
            raise Refusal("it uses a size that varies as text or as a key")

    def _ask(self, path: str, question: Callable[..., Any], argument: Any) -> None:
        if (path, argument) not in self._asked:
            self._asked.add((path, argument))
            self._state.ask(functools.partial(question, argument), path)

    def _on_zero_grad(self, frame: FrameType) -> None:
        """It reads the parameters alone, and a schedule may change the rest of their groups."""
        if id(optimizer := frame.f_locals["self"]) in self._state.places:
            self._state.derive(optimizer, _parameters_of, "the optimizer's parameters")

    def _on_rule(self, frame: FrameType) -> None:
        context = frame.f_locals.get(frame.f_code.co_varnames[0])
        if isinstance(context, BackwardCFunction):
            self._observer.enter_context(context)

    def _open_all(self, frame: FrameType) -> None:
        names = names_in(frame.f_code)
        if frame.f_globals.get("__name__") != "copy" and not _is_for_user(frame):
            return
        for each in (*frame.f_locals.values(), *map(frame.f_globals.get, names.globals)):
            for owner in (each, *items_of(each)) if isinstance(each, list | tuple) else (each,):
                self._state.open(owner, names.attributes)

    def _on_builtin(self, frame: FrameType, function: Any) -> None:
        name, owner = function.__name__, function.__self__
        if type(owner) is torch.Generator:
            self._observer.use_generator(name)
        elif isinstance(owner, Tensor):
            if name in _ADDRESSES and author_of_frame(frame) is USER:
                raise Refusal(f"it reads a tensor's memory through {name}()", is_fatal=True)
            if name in ("tolist", "numpy"):
                self._observer.peek_unless_seen(owner)
        elif function.__module__ == vars(cpu)["__name__"] and name in _KERNELS:
            raise Refusal(f"torchnnx calls its kernel {name} past the dispatcher", is_fatal=True)
        elif type(owner) is str and name in ("format", "format_map"):
            with self._observer.unobserved():
                self._state.name_freely(_FIELD.findall(owner))
        elif owner is internals_capture.extension or function.__module__ == "torch._C":
            if id(frame.f_code) not in self._torchs:
                self.settings.note_builtin(function)
        elif (cause := cause_against(function)) and _is_for_user(frame):
            raise Refusal(cause)


def _is_zero_grad(code: CodeType, module: str) -> bool:
    return code.co_name == "zero_grad" and module.startswith("torch.optim.")
