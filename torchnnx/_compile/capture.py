"""What a trial leaves: guards, a program, and the script around it."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from torchnnx._base import internals_capture
from torchnnx._compile import backends, histories
from torchnnx._compile.checks import Diverged, expect
from torchnnx._compile.errors import Changed, Failed, Refusal
from torchnnx._compile.results import Results
from torchnnx._compile.state.objects import cached_objects, entries_of, still_holds
from torchnnx._compile.trial import Trial
from torchnnx.diff.graph import nodes


class _Condition(NamedTuple):
    """What the guards cannot check. `holds` takes a list of tensors for each group of positions."""

    holds: Callable[..., bool]
    groups: list[list[int]]
    cause: str
    may_pass: bool


class Capture:
    cause, number = "", 0  # why it was made, and after how many others

    def __init__(self, trial: Trial, result: Any, owner: Any) -> None:
        """The trial has ended, and is not undone yet."""
        state, recorder, script = trial.state, trial.recorder, trial.script
        for whole in state.wholes:
            if whole.has_changed() and not trial.is_lenient:
                raise Changed(whole.path, is_random=whole.is_random)
        trial.draws.check_end()
        results, inputs = Results(script, state, recorder), trial.inputs.all()
        returned = results.of(result)
        # The path of a change other than a new tensor in an old place, which must not recur.
        self.lasting_change = next(iter(_lasting_changes(trial, results)), "")
        results.write_back(inputs)
        histories.attach(trial, results, owner)
        results.write_histories()
        _check_arrays(trial, results)
        for cache, _, path in state.caches:
            state.ask(functools.partial(still_holds, cache, entries_of(cache)), path)

        self._before, self._after = script.before(recorder.writer.inputs), script.after(returned)
        self._generators = list(trial.draws.used.values())
        self._graph: fx.Graph | None = recorder.writer.finish(list(script.outputs))
        self._is_on_gpu = any(
            each.base.layout.device.type == "cuda" for each in recorder.table.memories
        )
        # For each check of the graph's: its line, and which of the trial's reads it stands for.
        checks = [node.meta for node in self._graph.nodes if node.target is expect]
        self.checks = [(each["line"], each["read"]) for each in checks]
        self.has_effects = bool(recorder.written) or any(
            p.endswith(".grad") for p in state.guards.paths
        )

        used = set(recorder.writer.used) | {made.value.memory for made in results.made}
        used.difference_update(recorder.written)
        written = [each.place for each in inputs if each.value.memory in recorder.written]
        read = [each.place for each in inputs if each.value.memory in used]
        self.guards = state.guards.compiled(list(script.places), written, read)
        self.conditions, self.explain = list(_conditions(trial)), state.guards.explain

    def build(self, backend: str, arenas: list[Any]) -> None:
        assert self._graph is not None
        backend = ("inductor" if self._is_on_gpu else "native") if backend == "auto" else backend
        self.program, self._graph = backends.build(self._graph, backend, arenas), None

    def objection(self, held: list[Any]) -> Refusal | None:
        for each in self.conditions:
            if not each.holds(*[[held[i] for i in group] for group in each.groups]):
                return Refusal(each.cause, may_pass=each.may_pass)
        return None

    def replay(self, held: list[Any], given: Any, costs: list[Any] | None = None) -> Any:
        """Raises `Diverged` or `Failed` with nothing changed."""
        inputs = self._before(held, given)
        states = self._generator_states() if self._generators else ()
        try:
            if costs is not None:
                costs[:] = self.program.costs(inputs)
                self._rewind(states)
            outputs = self.program(inputs)
        except BaseException as error:
            self._rewind(states)
            if isinstance(error, Exception) and not isinstance(error, Diverged):
                raise Failed.of(error) from error
            raise
        return self._after(held, given, outputs)

    def _generator_states(self) -> list[Tensor]:
        if self._is_on_gpu and torch.cuda.is_current_stream_capturing():
            return []  # the CUDA graph has them for now
        return [each.get_state() for each in self._generators]

    def _rewind(self, states: Sequence[Tensor]) -> None:
        for generator, state in zip(self._generators, states, strict=False):
            generator.set_state(state)


def _lasting_changes(trial: Trial, results: Results) -> list[str]:
    """Adds every change to the script."""
    caches = trial.state.caches
    paths = [path for cache, count, path in caches if len(cached_objects(cache)) > count]
    for change in [change for part in trial.state.parts for change in part.changes()]:
        count = results.tensor_count
        results.change(change)
        is_rebinding = results.tensor_count > count and change.key is not None
        if not (is_rebinding or change.path.endswith((".grad", ".requires_grad"))):
            paths.append(change.path)
    return paths


def _check_arrays(trial: Trial, results: Results) -> None:
    """A replay has a copy of each array that the function made a tensor of."""
    kept = {made.value.memory for made in results.made}
    for memory, (tensor, first) in trial.recorder.borrowed.items():
        is_changed = memory.writes or not tensor.isclose(first, 0, 0, equal_nan=True).all()
        if (is_changed or memory in kept) and not trial.is_lenient:
            cause = "it changes or keeps a tensor that shares a NumPy array's memory"
            raise Refusal(cause, may_pass=not is_changed)


def _conditions(trial: Trial) -> Iterator[_Condition]:
    recorder, inputs, paths = trial.recorder, trial.inputs, trial.state.guards.paths
    by_memory = {each.value.memory: each for each in inputs.all()}

    def positions(*groups: Iterable[int]) -> list[list[int]]:
        return [[trial.script.places[place] for place in group] for group in groups]

    for pair in recorder.table.ties:
        if not all(memory in by_memory for memory in pair):
            raise Refusal("two of its tensors share memory in a way that cannot be checked")
        a, b = (by_memory[memory] for memory in pair)
        apart = functools.partial(_are_apart, a.found.data_ptr() - b.found.data_ptr())
        cause = f"{paths[a.place]} no longer shares memory with {paths[b.place]}"
        yield _Condition(apart, positions([a.place, b.place]), cause, True)
    if places := [by_memory[each].place for each in recorder.at_origin if each in by_memory]:
        cause = "the storage offset of a tensor changed"
        yield _Condition(_are_at_origin, positions(places), cause, True)
    if inputs.crossed and inputs.targets and len(inputs.crossed | inputs.targets) > 1:
        names = ", ".join(paths[place] for place in sorted(inputs.crossed))
        cause = f"it differentiates through the graph behind {names}, which was made outside it"
        yield _Condition(_are_independent, positions(inputs.crossed, inputs.targets), cause, False)


def _are_apart(distance: int, pair: list[Tensor]) -> bool:
    return pair[0].data_ptr() - pair[1].data_ptr() == distance


def _are_at_origin(tensors: list[Tensor]) -> bool:
    return not any(each.storage_offset() for each in tensors)


def _are_independent(tensors: list[Tensor], targets: list[Tensor]) -> bool:
    """Whether none of the `tensors` was computed from one of the `targets`."""
    edges = {(each.grad_fn, each.output_nr) for each in targets if not each.is_leaf}
    ids = set(map(id, targets))
    # The graph behind a solver's state grows with each step, and cannot lead to that state itself.
    for node in nodes(each.grad_fn for each in tensors if ids != {id(each)}):
        if type(node) is internals_capture.LeafNode and id(node.variable) in ids:
            return False
        if not edges.isdisjoint(node.next_functions):
            return False
    return True
