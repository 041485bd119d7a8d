"""Reads autograd's graph of a trial, and writes the script that gives a replay's results theirs."""

import collections
import dataclasses
import gc
import inspect
import types
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from torchnnx._base import internals, internals_capture
from torchnnx._base.internals_capture import LeafNode
from torchnnx._compile.derivatives import Edge, Level, Source, Template
from torchnnx._compile.errors import Refusal
from torchnnx._compile.packs import packed
from torchnnx._compile.record.memory import SYMBOLIC, Memory
from torchnnx._compile.record.tensors import is_ordinary
from torchnnx._compile.replayed import Saved, new_anchor, recorded, with_history
from torchnnx._compile.results import Made, Results
from torchnnx._compile.script import HISTORY, as_tuple
from torchnnx._compile.trial import Trial
from torchnnx.diff.graph import is_foreign_function, nodes

_CODE = (type, types.ModuleType, types.CodeType, BackwardCFunction)
_VALUES = (Tensor, *SYMBOLIC)


def _as_source(made: Made) -> Source:
    return Source((made.tensor.grad_fn, made.tensor.output_nr), made.tensor, made.name)


@dataclasses.dataclass(eq=False)
class _Part:
    """Results, the sources that their graph ends at, and its nodes."""

    made: list[Made]
    ends: dict[Edge, Source]
    nodes: set[Any]
    leader: "_Part | None" = None  # see `Level.follow`


class _Sources:
    """The ends of a trial's graph."""

    def __init__(self, trial: Trial, results: Results) -> None:
        heir = trial.heir
        self.edges: dict[Edge, Source] = {each.edge: each for each in heir.sources} if heir else {}
        self.leaves: dict[int, tuple[Tensor, str]] = dict(heir.cotangents) if heir else {}
        self.contexts: list[Any] = []  # of the user's Functions on the way
        for each in heir.sources if heir else ():
            if type(each.edge[0]) is LeafNode:
                self.leaves[id(each.tensor)] = each.tensor, each.name
        self._frozen = {
            id(each.given) for each in trial.inputs.all() if not each.given.requires_grad
        }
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

    def behind(self, made: Made) -> _Part:
        root = made.tensor.grad_fn
        part, pending = _Part([made], {}, {root}), [root]
        while pending:
            node: Any = pending.pop()
            if hasattr(node, "run_function"):
                raise Refusal("its results pass through a checkpoint with use_reentrant=True")
            if _may_give_sparse_gradient(node):
                raise Refusal(f"its results pass through {node.name()}, whose gradient is sparse")
            self.contexts += [node] * is_foreign_function(node)
            for edge in node.next_functions:
                leaf = id(edge[0].variable) if type(edge[0]) is LeafNode else None
                if edge in self.edges:
                    part.ends[edge] = self.edges[edge]
                elif leaf in self.leaves:
                    part.ends[edge] = Source(edge, *self.leaves[leaf])
                elif leaf in self._frozen:
                    raise Refusal("it freezes a tensor that its results depend on")
                elif leaf is None and edge[0] is not None and edge[0] not in part.nodes:
                    part.nodes.add(edge[0])
                    pending.append(edge[0])
        return part


def _may_give_sparse_gradient(node: Any) -> bool:
    """No program has sparse tensors, and a recorded backward pass has no way but a program."""
    if not is_foreign_function(node):
        return internals_capture.gives_sparse_gradient(node)
    rule = inspect.unwrap(internals.function_of_node(node).backward)
    names = rule.__code__.co_names if isinstance(rule, types.FunctionType) else ()
    return any(name.startswith(("sparse", "to_sparse")) for name in names)


def _check_shared_nodes(trial: Trial, levels: list[_Part]) -> None:
    """Each level's pass goes through them apart, and a user's rule need not be linear."""
    counts = collections.Counter(node for part in levels for node in part.nodes)
    for node in [node for node, count in counts.items() if count > 1]:
        is_hook = node in trial.hooked or "BackwardHook" in node.name()
        if is_hook or is_foreign_function(node):
            kind = "a hook" if is_hook else node.name()
            raise Refusal(f"it has {kind} that would see the gradient of each of two results apart")


def _has_hooks(tensor: Tensor) -> bool:
    names = internals_capture.GRADIENT_HOOKS, internals_capture.ACCUMULATION_HOOKS
    return any(getattr(tensor, name) for name in names)


def _joined(parts: list[_Part], needs_same_ends: bool) -> list[_Part]:
    """Results share a node only if their graphs meet, since a pass frees and follows all of it."""
    joined: list[_Part] = []
    for part in parts:
        for other in list(joined):
            fits = not needs_same_ends or other.ends.keys() == part.ends.keys()
            if fits and not other.nodes.isdisjoint(part.nodes):
                joined.remove(other)
                part = _Part(
                    other.made + part.made, other.ends | part.ends, other.nodes | part.nodes
                )
        joined.append(part)
    return joined


def _levels(made: list[Made], sources: _Sources, is_forward: bool) -> Iterator[_Part]:
    """A result is a source of those that depend on it, so that its caller can use it as one."""
    own = {source.edge: source for source in map(_as_source, made)}
    sources.edges |= own
    parts = [sources.behind(each) for each in made]
    cut = list({edge: own[edge] for part in parts for edge in part.ends if edge in own}.values())
    if any("BackwardHook" in node.name() for node in nodes(each.edge[0] for each in cut)):
        raise Refusal("one of its results depends on another that a backward hook precedes")
    while parts:
        waiting = {_as_source(part.made[0]).edge for part in parts}
        ready = _joined([part for part in parts if waiting.isdisjoint(part.ends)], is_forward)
        ready.sort(key=lambda part: -len(part.ends))
        for i, part in enumerate(ready):
            near = [x for x in ready[:i] if not x.leader and not x.nodes.isdisjoint(part.nodes)]
            if near and own.keys().isdisjoint(part.ends.keys() - near[0].ends.keys()):
                part.leader = near[0]
        yield from ready
        parts = [part for part in parts if not waiting.isdisjoint(part.ends)]


def _views(trial: Trial, results: Results) -> dict[Made, str]:
    """The results that share memory and are stock's views, as expressions in their bases.

    Made so, they can be changed in place as autograd's own views can.
    """
    made = [each for each in results.made if each.tensor.grad_fn is not None]
    users = collections.Counter(each.value.memory for each in made)
    shared = [each for each in made if users[each.value.memory] > 1 or each.value.memory.source]
    if not shared or trial.heir is not None or trial.hooks:
        return {}
    roots: list[Any] = [each.tensor.grad_fn for each in made]
    inner = set(nodes(edge[0] for root in roots for edge in root.next_functions))
    found = {}
    for each in shared:
        base, node = internals.base_of(each.tensor), each.tensor.grad_fn
        value = None if base is None else trial.recorder.table.find(base)
        if value is None or node in inner or value.memory in trial.recorder.written:
            continue
        steps, own = value.views(), each.value.views()
        while node is not None and node is not base.grad_fn and not is_foreign_function(node):
            if node in roots and node is not each.tensor.grad_fn:  # it is a view of that result
                break
            node = node.next_functions[0][0] if node.next_functions else None
        is_known = value.memory.source is None or id(base) in trial.state.places
        if is_known and node is base.grad_fn and own[: len(steps)] == steps:
            name = results.of(base)
            found[each] = (
                results.viewed(name, own[len(steps) :]) if own != steps else f"{name}[...]"
            )
    return found


def _shared(trial: Trial, results: Results, pending: list[Any]) -> Iterator[Any]:
    """The tensors and sizes that these hold, and the objects that the function's caller has too."""
    seen = set()
    while pending:
        if id(each := pending.pop()) in seen or isinstance(each, _CODE):
            continue
        seen.add(id(each))
        is_returned = results.has_made(each) and type(each) is not tuple
        if is_returned or id(each) in trial.state.places or isinstance(each, _VALUES):
            yield each
        elif type(each) is types.FunctionType:
            pending += [*(each.__closure__ or ()), each.__defaults__, each.__kwdefaults__]
        else:
            pending += gc.get_referents(each)


def _move_hooks(trial: Trial, results: Results, made: Made) -> None:
    """A result's own hooks go on the replay's, where `grad` by that result passes through them."""
    hooks = getattr(made.tensor, internals_capture.GRADIENT_HOOKS) or {}
    for hook in [getattr(each, "hook", each) for each in hooks.values()]:
        if any(isinstance(each, _VALUES) for each in _shared(trial, results, [hook])):
            raise Refusal("one of its results has a hook that holds one call's tensors or sizes")
        trial.script.add(HISTORY, f"{made.name}.register_hook({trial.script.constant(hook)})")
    hooks.clear()


def _saved_name(trial: Trial, derived: set[Memory], memory: Memory) -> str:
    if memory.source is None or memory in trial.recorder.written:
        return trial.script.output(trial.recorder.writer.node_of(memory.base))
    if memory.source.startswith("given"):
        return memory.source
    # With its history, a tensor that each call rebinds would keep those of all earlier calls.
    return memory.source + ".detach()" * (memory in derived)


def attach(trial: Trial, results: Results, owner: Any) -> None:
    """Adds to the script the tensors that the function made, and their histories."""
    recorder, script, sources = trial.recorder, trial.script, _Sources(trial, results)
    made, views = [], _views(trial, results)
    for each in [each for each in results.made if each not in views]:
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
    if made:
        _add_nodes(trial, results, owner, sources, made, saved)
    for each, expression in views.items():
        script.add(HISTORY, f"{each.name} = {script.call(recorded, f'lambda: {expression}')}")
        if each.tensor.retains_grad:
            script.add(HISTORY, f"{each.name}.retain_grad()")


def _add_nodes(
    trial: Trial,
    results: Results,
    owner: Any,
    sources: _Sources,
    made: list[Made],
    saved: list[Memory],
) -> None:
    recorder, script = trial.recorder, trial.script
    levels = list(_levels(made, sources, trial.heir is None))
    _check_shared_nodes(trial, levels)
    derived = {each.value.memory for each in trial.inputs.all() if each.node is not None}
    inherited = trial.heir.unwritten() if trial.heir else {}
    saved = [each for each in saved if each not in inherited]
    # The user's rules and hooks may write to what is saved, and Inductor has layouts of its own.
    may_pack = not (sources.contexts or trial.hooks) and owner.backend != "inductor"
    seen = {each.value.memory for each in results.made}
    packs = packed(x for x in saved if may_pack and x.source is None and x not in seen)
    saved = [each for each in saved if not any(each in pack.offsets for pack in packs)]
    names = [_saved_name(trial, derived, each) for each in saved]
    names += [script.output(pack.written(recorder.writer)) for pack in packs]
    kept = script.name(HISTORY, as_tuple(names))
    numbers = as_tuple(map(results.of, recorder.sizes.symbols.values() if recorder.sizes else ()))
    template = Template(trial, saved, packs)
    # The template's hooks and contexts serve every replay, so what they hold must be every call's.
    held = [each.hook for each in trial.hooks] + [vars(each) for each in sources.contexts]
    shared = list(_shared(trial, results, held))
    found = [template.find(x) for x in shared if isinstance(x, Tensor) and is_ordinary(x)]
    template.unversioned |= {each.memory for each in found if each}
    for each in [x for x in shared if not isinstance(x, _VALUES)]:
        cause = f"its backward pass refers to a {type(each).__name__} that is one call's own"
        if trial.inputs.has_freed_a_graph:  # so another pass through the results is unlikely
            template.obstacle = cause
        elif results.has_made(each):
            raise Refusal(cause)
        else:
            trial.state.pin(each)
    users = collections.Counter(each.value.memory for each in made)
    made_levels: dict[_Part, Level] = {}
    for part in levels:
        members, ends = part.made, list(part.ends.values())
        layouts = [each.value.layout for each in members]
        level = made_levels[part] = Level(
            template, [*map(_as_source, members)], layouts, ends, owner
        )
        # Autograd then refuses a change in place, which the others' histories would not show.
        level.are_views = [
            (users[memory] > 1 or memory.source is not None)
            and memory not in recorder.written
            and trial.heir is None
            for memory in (each.value.memory for each in members)
        ]
        level.has_views = any(level.are_views)
        tensors, listed = (as_tuple(each.name for each in some) for some in (members, ends))
        anchors = script.name(HISTORY, listed)
        call = script.call(Saved, "given", numbers, f"{kept} + {anchors}")
        call = f"({script.constant(level)}, {call}, {tensors})"
        call = script.call(with_history, call, f"*{anchors}" if ends else script.call(new_anchor))
        if not torch.is_grad_enabled():  # which the function has turned on for itself
            call = script.call(recorded, f"lambda: {call}")
        script.add(HISTORY, f"{tensors} = {call}")
        if part.leader:
            level.follow(made_levels[part.leader])
            leader = script.call(weakref.ref, f"{part.leader.made[0].name}.grad_fn")
            script.add(HISTORY, f"{members[0].name}.grad_fn.leader = {leader}")
        for each in members:
            if not template.obstacle:
                _move_hooks(trial, results, each)
            if each.tensor.retains_grad:
                script.add(HISTORY, f"{each.name}.retain_grad()")
