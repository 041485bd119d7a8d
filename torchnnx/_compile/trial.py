"""Runs a function once, for real, and then takes back all that it did.

What is left is a `Capture`, whose replay does the same. So the first call has the bits of the later
ones, and a function that cannot be replayed starts afresh.
"""

import contextlib
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from torchnnx._base import internals, internals_capture
from torchnnx._base.eager import eager_on_this_thread
from torchnnx._compile.errors import Refusal
from torchnnx._compile.inputs import Inputs, Shapes
from torchnnx._compile.peeks import Peeks
from torchnnx._compile.record.draws import Draws
from torchnnx._compile.record.recorder import Recorder
from torchnnx._compile.script import Script
from torchnnx._compile.state import changes, generators, guards
from torchnnx._compile.state.walk import State
from torchnnx._compile.state.watch import Watch
from torchnnx._core.redirection import function_modes, set_function_modes

_ROOTS = ("f", "args", "kwargs", "the default device")


class Hook:
    """A tensor's hook. A captured backward pass sends None along the edges that it cuts."""

    def __init__(self, hook: Any) -> None:
        self.hook, self.skips_none = hook, False

    def __call__(self, gradient: Tensor | None) -> Any:
        return None if gradient is None and self.skips_none else self.hook(gradient)


class Trial:
    """A lenient one goes on past output and the like, for a backward pass that has no other way."""

    def __init__(self, shapes: Shapes, may_vary: bool, heir: Any, is_lenient: bool) -> None:
        earlier = heir and heir.template
        self.heir, self.is_lenient = heir, is_lenient
        self.script, self.cleanup = Script(), contextlib.ExitStack()
        self.draws = Draws(earlier.draws if earlier else {})
        self.recorder = recorder = Recorder(self.draws, may_vary, earlier and earlier.sizes)
        self.inputs = Inputs(recorder, self.script, shapes, heir)
        self.state = self.inputs.state = State(self.inputs.meet, self.draws.meet)
        self.state.keeps_draws = is_lenient
        recorder.adopt, recorder.constant = self.inputs.adopt, self.script.constant
        recorder.is_for_one_call, self.draws.real = is_lenient, recorder.real
        self.hooks: list[Hook] = []
        self.hooked: set[Any] = set()  # the nodes of the tensors that have them
        self._watch = Watch(self.state, self, earlier.functions if earlier else [])
        self._peeks = Peeks(self)

    def run(self, roots: tuple[Any, ...], call: Callable[..., Any]) -> Any:
        state, settings = self.state, self._watch.settings
        with self.unobserved():
            settings.start()
            state.wholes += map(generators.whole_of, (generators.PYTHONS, generators.NUMPYS))
            accesses = [guards.Access(guards.INDEX, guards.ROOTS, *p) for p in enumerate(_ROOTS)]
            given = list(map(state.visit, roots, accesses))
        with self._observed():
            result = call(*given) if self.heir is None else self.heir.run(self)
        if caught := self.recorder.refusal or (None if self.is_lenient else self.recorder.raised):
            raise caught
        with self.unobserved():
            self._watch.finish()
        has_variables = self.recorder.sizes is not None and self.recorder.may_vary
        if self._watch.needs_ints and has_variables and self.heir is None:
            raise self._watch.needs_ints
        return result

    @contextlib.contextmanager
    def _observed(self) -> Iterator[None]:
        modes = function_modes()
        optimizes, caches = internals_capture.script_optimizes(), torch.is_autocast_cache_enabled()
        try:
            internals_capture.set_script_optimizes(False)  # its fused kernels are no ops
            torch.set_autocast_cache_enabled(False)  # its casts would outlive the trial
            internals.push_function_mode(self._peeks)
            on_this_thread = torch.autograd.set_multithreading_enabled(False)
            with on_this_thread, eager_on_this_thread(), self.recorder, self._watch.following():
                yield
        finally:
            set_function_modes(modes)
            torch.set_autocast_cache_enabled(caches)
            internals_capture.set_script_optimizes(optimizes)

    @contextlib.contextmanager
    def unobserved(self) -> Iterator[None]:
        was_paused, self._watch.is_paused = self._watch.is_paused, True
        is_transformed = internals.transforms_active()
        plainly = internals_capture.without_transforms if is_transformed else contextlib.nullcontext
        try:
            with internals.without_function_modes(), internals.without_dispatch_modes(), plainly():
                yield
        except Refusal as refusal:
            self.recorder.refusal = self.recorder.refusal or (None if self.is_lenient else refusal)
            raise
        finally:
            self._watch.is_paused = was_paused

    def undo(self) -> None:
        with internals.without_function_modes(), self.cleanup:
            self.inputs.undo()
            if self.recorder.only_runs:  # its effects stand, and only its stand-ins must go
                kept = [part for part in self.state.parts if any(part.changes())]
                self.state.parts[:] = [p for p in self.state.parts if all(p is not k for k in kept)]
                self.state.wholes.clear()
            for part in reversed(self.state.parts):
                part.undo()
            for whole in reversed(self.state.wholes):
                if not (self.state.keeps_draws and whole.is_random):
                    whole.undo()
            self.recorder.undo()
            if not self.recorder.only_runs:
                self.draws.undo()
        if self.recorder.sizes is not None:
            self.recorder.sizes.close()

    def close(self) -> None:
        """Breaks the cycles, so that the trial's tensors are freed at once."""
        self.recorder.table.forget_nodes()
        parts = self._watch, self._peeks, self.state, self.inputs, self.draws, self.recorder
        for each in (*parts, self.recorder.writer, self):
            vars(each).clear()

    def note_hook(self, tensor: Tensor, hook: Any) -> Hook:
        self.hooked.add(tensor.grad_fn)
        self.hooks.append(Hook(hook))
        return self.hooks[-1]

    # What the watch tells of.

    def refuse(self, refusal: Refusal) -> None:
        if not self.is_lenient or refusal.is_fatal:
            self.recorder.refusal = self.recorder.refusal or refusal
            raise refusal

    def peek_unless_seen(self, tensor: Tensor) -> None:
        """Within one of torch's Python functions, the modes are off."""
        if self._peeks not in function_modes():
            with self.unobserved():
                self.recorder.read(tensor)

    def use_generator(self, method: str) -> None:
        self.draws.note_method(method)

    def enter_context(self, context: Any) -> None:
        """That of an `autograd.Function`, which may hold a module whose state it reads now."""
        if self.heir is None:
            return
        # The template's context must be whole for the next pass.
        internals_capture.unpack_afresh(context)
        self.cleanup.callback(changes.set_contents, vars(context), None, dict(vars(context)))
        for name, value in vars(context).items():
            if not isinstance(value, (Tensor, torch.SymInt, tuple)):
                self.state.root(value, f"ctx.{name}")

    def enter_engine(self, frame: FrameType) -> None:
        internals.push_function_mode(self._peeks)  # torch has taken it off, and hooks need it
        roots, args, kwargs = (frame.f_locals[name] for name in frame.f_code.co_varnames[:3])
        named = dict(
            zip(("grad_tensors", "keep_graph", "create_graph", "inputs"), args, strict=False)
        )
        named |= kwargs
        self.inputs.note_pass(roots, named["inputs"], named["accumulate_grad"], named["keep_graph"])

    def leave_engine(self) -> None:
        internals.pop_function_mode()
