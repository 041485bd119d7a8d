"""Reads autograd's graph of a trial, and writes the script that gives a replay's results theirs."""

import collections
import gc
import types
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from torchnnx._base import internals_capture
from torchnnx._compile.derivatives import Edge, Level, Source, Template
from torchnnx._compile.errors import Refusal
from torchnnx._compile.record.memory import SYMBOLIC, Memory
from torchnnx._compile.replayed import Saved, with_history
from torchnnx._compile.results import Made, Results
from torchnnx._compile.script import HISTORY, as_tuple
from torchnnx._compile.trial import Trial
from torchnnx.diff.graph import is_foreign_function, nodes

_ENDS = (Tensor, type, types.ModuleType, types.CodeType, BackwardCFunction, *SYMBOLIC)


def _as_source(made: Made) -> Source:
    return Source((made.tensor.grad_fn, made.tensor.output_nr), made.tensor, made.name)


class _Sources:
    """The ends of a trial's graph."""

    def __init__(self, trial: Trial, results: Results) -> None:
        heir = trial.heir
        self.edges: dict[Edge, Source] = {each.edge: each for each in heir.sources} if heir else {}
        self.leaves: dict[int, tuple[Tensor, str]] = dict(heir.cotangents) if heir else {}
        self.contexts: list[Any] = []  # of the user's Functions on the way
        for each in heir.sources if heir else ():
            if type(each.edge[0]) is internals_capture.LeafNode:
                self.leaves[id(each.tensor)] = each.tensor, each.name
        copied = {each for each, _ in results.copies}
        for each in trial.inputs.all():
            name = trial.script.held(each.place)
            if each.node is not None:  # a later order needs the history that it has now
                name += ".clone()" * (each in copied)
                self.edges[each.node, 0] = Source((each.node, 0), each.given, name)
            elif each.given.requires_grad and each not in copied:
                self.leaves.setdefault(id(each.given), (each.given, name))

    def name_of(self, made: Made) -> str | None:
        """If it is a source itself, as a gradient that is passed on may be."""
        if (source := self.edges.get(_as_source(made).edge)) is not None:
            return source.name
        return self.leaves.get(id(made.tensor), (None, None))[1]

    def behind(self, root: Any) -> dict[Edge, Source]:
        found, seen, pending = {}, {root}, [root]
        while pending:
            node = pending.pop()
            if hasattr(node, "run_function"):
                raise Refusal("its results pass through a checkpoint with use_reentrant=True")
            self.contexts += [node] * is_foreign_function(node)
            for edge in node.next_functions:
                if edge in self.edges:
                    found[edge] = self.edges[edge]
                elif (
                    type(edge[0]) is internals_capture.LeafNode
                    and id(edge[0].variable) in self.leaves
                ):
                    found[edge] = Source(edge, *self.leaves[id(edge[0].variable)])
                elif edge[0] is not None and edge[0] not in seen:
                    seen.add(edge[0])
                    pending.append(edge[0])
        return found


def _has_hooks(tensor: Tensor) -> bool:
    names = internals_capture.GRADIENT_HOOKS, internals_capture.ACCUMULATION_HOOKS
    return any(getattr(tensor, name) for name in names)


def _levels(made: list[Made], sources: _Sources) -> Iterator[tuple[list[Made], list[Source]]]:
    """A result is a source of those that depend on it, so that its caller can use it as one."""
    own = {source.edge: source for source in map(_as_source, made)}
    sources.edges |= own
    behind = {each: sources.behind(each.tensor.grad_fn) for each in made}
    while behind:
        waiting = {_as_source(each).edge for each in behind}
        level = [each for each in behind if waiting.isdisjoint(behind[each])]
        merged = {edge: source for each in level for edge, source in behind.pop(each).items()}
        cut = [own[edge] for edge in merged if edge in own]
        if any(_has_hooks(each.tensor) for each in cut):
            raise Refusal("one of its results depends on another that has a hook")
        if any("BackwardHook" in node.name() for node in nodes(each.edge[0] for each in cut)):
            raise Refusal("one of its results depends on another that a backward hook precedes")
        yield level, list(merged.values())


def _shared(trial: Trial, results: Results, pending: list[Any]) -> Iterator[Any]:
    """The objects that these hold, and that the function's caller has too."""
    seen = set()
    while pending:
        if id(each := pending.pop()) in seen or isinstance(each, _ENDS):
            continue
        seen.add(id(each))
        if id(each) in trial.state.places or (results.has_made(each) and type(each) is not tuple):
            yield each
        elif type(each) is types.FunctionType:
            pending += [*(each.__closure__ or ()), each.__defaults__, each.__kwdefaults__]
        else:
            pending += gc.get_referents(each)


def _saved_name(trial: Trial, derived: set[Memory], memory: Memory) -> str:
    if memory.source is None or memory in trial.recorder.written:
        return trial.script.output(trial.recorder.writer.node_of(memory.base))
    if memory.source.startswith("given"):
        return memory.source.replace("unchanged", "present")
    # With its history, a tensor that each call rebinds would keep those of all earlier calls.
    return memory.source + ".detach()" * (memory in derived)


def attach(trial: Trial, results: Results, owner: Any) -> None:
    """Adds to the script the tensors that the function made, and their histories."""
    recorder, script, sources = trial.recorder, trial.script, _Sources(trial, results)
    made = []
    for each in results.made:
        if each.tensor.requires_grad and (name := sources.name_of(each)):
            script.add(HISTORY, f"{each.name} = {name}")
        elif each.tensor.grad_fn is not None:
            made.append(each)
        elif each.tensor.requires_grad:
            if _has_hooks(each.tensor):
                raise Refusal("it returns a new leaf that has a hook")
            sources.leaves[id(each.tensor)] = each.tensor, each.name
    # What is still alive is what autograd has saved, or a result.
    memories = recorder.table.memories if made else ()
    saved = [each for each in memories if each.source or not each.storage.expired()]
    results.write_data(set(saved))
    if not made:
        return
    levels = list(_levels(made, sources))
    derived = {each.value.memory for each in trial.inputs.all() if each.node is not None}
    names = as_tuple(_saved_name(trial, derived, each) for each in saved)
    numbers = as_tuple(map(results.of, recorder.sizes.symbols.values() if recorder.sizes else ()))
    kept = script.name(HISTORY, script.call(Saved.of, "given", names, numbers))
    template = Template(trial, saved)
    # The template's hooks and contexts serve every replay, so what they hold must be every call's.
    held = [each.hook for each in trial.hooks] + [vars(each) for each in sources.contexts]
    for each in _shared(trial, results, held):
        cause = f"its backward pass refers to a {type(each).__name__} that is one call's own"
        if trial.inputs.has_freed_a_graph:  # so another pass through the results is unlikely
            template.obstacle = cause
        elif results.has_made(each):
            raise Refusal(cause)
        else:
            trial.state.pin(each)
    users = collections.Counter(each.value.memory for each in made)
    for members, ends in levels:
        layouts = [each.value.layout for each in members]
        level = Level(template, [*map(_as_source, members)], layouts, ends, owner)
        # Autograd then refuses a change in place, which the others' histories would not show.
        level.are_views = [
            (users[memory] > 1 or memory.source is not None)
            and memory not in recorder.written
            and trial.heir is None
            for memory in (each.value.memory for each in members)
        ]
        tensors, names = (as_tuple(each.name for each in part) for part in (members, ends))
        call = script.call(with_history, script.constant(level), kept, tensors, names)
        script.add(HISTORY, f"{tensors} = {call}")
        for each in members:
            if each.tensor.retains_grad:
                if _has_hooks(each.tensor):
                    raise Refusal("it returns a tensor that has a hook and retains its grad")
                script.add(HISTORY, f"{each.name}.retain_grad()")
