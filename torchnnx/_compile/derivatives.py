"""Makes a replay's results differentiable, to any order.

The graph that autograd built in the trial is kept, as a template. A backward pass through a replay
is one more trial: it runs the template, with the replay's tensors in place of the saved ones. That
trial's own graph is the template of the next order. So rules, hooks and `detach` mean what they do
eagerly, and the function is not run again, whatever has become of its state.
"""

import contextlib
import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from torchnnx._base import internals, internals_capture
from torchnnx._base.internals import write_count
from torchnnx._compile.errors import Refusal
from torchnnx._compile.extents import extent
from torchnnx._compile.packs import Pack
from torchnnx._compile.record.memory import Layout, Memory, Value, mapped, new_value
from torchnnx._compile.record.tensors import Table, is_ordinary
from torchnnx._compile.replayed import Saved
from torchnnx._compile.script import DATA
from torchnnx._compile.trial import Hook, Trial
from torchnnx.diff.graph import is_foreign_function

Edge = tuple[Any, int]
_MOST_PASSES = 64


class Source(NamedTuple):
    """A tensor of the template at which a backward pass ends, and a script's name for its like."""

    edge: Edge
    tensor: Tensor
    name: str


class Place(NamedTuple):
    """Where a replay's `Saved` has a tensor: at a position, and perhaps as a member of a pack."""

    position: int
    pack: Pack | None = None
    member: Any = None


class Template:
    """A replay adds the symbols, `saved` and `packs` to what the earlier orders have saved."""

    def __init__(self, trial: Trial, saved: list[Memory], packs: list[Pack]) -> None:
        earlier: Template | None = trial.heir and trial.heir.template
        recorder, start = trial.recorder, len(trial.heir.given) if earlier else 0
        self.sizes, self.draws = recorder.sizes, trial.draws.kept
        self.symbols = list(enumerate(self.sizes.symbols.values() if self.sizes else (), start))
        self.places = {x: Place(i) for i, x in enumerate(saved, start + len(self.symbols))}
        for i, pack in enumerate(packs, start + len(self.symbols) + len(saved)):
            self.places |= {each: Place(i, pack, each) for each in pack.offsets}
        self.obstacle = ""  # to any backward pass
        self.unversioned: set[Memory] = set()  # held by a hook or as an attribute of a context
        self.tables: list[Table] = [recorder.table]
        self.hooks: list[Hook] = list(trial.hooks)
        self.functions = [f for each in trial.state.functions.values() for f in each]
        given = [each.given for each in trial.inputs.all()]
        self.inputs = [(x, write_count(x), x.requires_grad, x.grad_fn) for x in given]
        if earlier is not None:
            self.inputs += [(x, write_count(x), False, None) for x in trial.heir.written()]
            self.places |= earlier.places | trial.heir.unwritten()
            self.unversioned |= earlier.unversioned
            for name in ("tables", "hooks", "functions", "inputs"):
                setattr(self, name, getattr(earlier, name) + getattr(self, name))

    def find(self, tensor: Tensor) -> Value | None:
        found = (table.find(tensor) for table in self.tables)
        return next((each for each in found if each and each.memory in self.places), None)


class Level:
    """Results whose graphs do not pass through each other. They share one node in a replay."""

    def __init__(
        self,
        template: Template,
        roots: list[Source],
        layouts: list[Layout],
        sources: list[Source],
        owner: Any,
    ) -> None:
        self.template, self.roots, self.layouts, self.sources = template, roots, layouts, sources
        self.are_views: list[bool] = []
        self.has_views = False
        self.with_followers: Level | None = None
        self.first_root = 0  # of its own, among those of its leader's `with_followers`
        self.is_shared: list[bool] = []  # for each source, whether the leader has it too
        self._owner = owner
        self._passes: dict[Any, Any] = {}

    def follow(self, leader: "Level") -> None:
        """Their graphs meet. In a pass through both, the leader goes through what they share."""
        joint = leader.with_followers or leader
        self.first_root = len(joint.roots)
        roots, layouts = joint.roots + self.roots, joint.layouts + self.layouts
        leader.with_followers = Level(self.template, roots, layouts, leader.sources, self._owner)
        edges = {each.edge for each in leader.sources}
        self.is_shared = [each.edge in edges for each in self.sources]

    def backward(self, given: Saved, flags: tuple[Any, ...], wanted: tuple[bool, ...]) -> Any:
        """`flags` say of each cotangent if it requires a gradient, or are None if it is absent."""
        if (variants := self._passes.get((flags, wanted))) is None:
            with self._owner.lock:
                if len(self._passes) >= _MOST_PASSES:
                    del self._passes[next(iter(self._passes))]
                parts = self.template, self.roots, self.layouts, self.sources
                variants = self._owner.backward(functools.partial(Heir, *parts, flags, wanted))
                variants = self._passes.setdefault((flags, wanted), variants)
        return variants((), given)


class Heir:
    """The part of a backward pass's trial that takes the place of the function.

    `given` ends with the level's sources; its results, if the pass is recorded; and its cotangents.
    """

    def __init__(
        self,
        template: Template,
        roots: list[Source],
        layouts: list[Layout],
        sources: list[Source],
        flags: tuple[Any, ...],
        wanted: tuple[bool, ...],
        given: Saved,
    ) -> None:
        self.template, self.given, self._wanted, self._ends = template, given, wanted, sources
        triples = zip(roots, layouts, flags, strict=True)
        self._roots = [each for each in triples if each[2] is not None]
        self._first_cotangent = len(given) - len(self._roots)
        sources = sources + roots * torch.is_grad_enabled()
        self.sources = [  # those of the next order
            each._replace(name=f"given.{'present' if each.tensor.is_leaf else 'unchanged'}({i})")
            for i, each in enumerate(sources, self._first_cotangent - len(sources))
        ]
        self.cotangents: dict[int, tuple[Tensor, str]] = {}  # with their names, by id
        self._tensors: dict[Value, Tensor] = {}
        self._places: dict[Memory, Place] = {}  # of this trial's memories
        self._packs: dict[int, Any] = {}  # their nodes
        self._met: dict[int, tuple[Tensor, int, Any]] = {}  # with their counts and nodes at first
        self.checked: set[int] = set()  # the positions of those that must be as they were saved

    def unwritten(self) -> dict[Memory, Place]:
        """What the pass has read of the earlier orders', which need not be saved again."""
        return {x: place for x, place in self._places.items() if not x.writes}

    def written(self) -> list[Tensor]:
        """The template's tensors that the pass has changed in place."""
        met = self._met.values()
        return [x for x, count, node in met if write_count(x) != count and node is None]

    def is_internal(self, tensor: Tensor) -> bool:
        value = self.template.find(tensor)
        return value is not None and value.memory.source is None

    def run(self, trial: Trial) -> list[Tensor | None]:
        self._recorder = recorder = trial.recorder
        with trial.unobserved():
            for position, size in self.template.symbols:
                node = recorder.writer.placeholder(f"given.present({position})", size)
                recorder.need_sizes().bind(size, self.given.present(position), node)
            for position, (_, layout, flag) in enumerate(self._roots, self._first_cotangent):
                cotangent = self._input(Place(position), layout.contiguous()).requires_grad_(flag)
                self.cotangents[id(cotangent)] = cotangent, f"given.present({position})"
            for hook in self.template.hooks:
                trial.state.root(hook.hook, "a hook")
            self._isolate(trial.cleanup)
            trial.cleanup.callback(self._restore)
        recorder.inherit = self._inherit
        roots = tuple(GradientEdge(*root.edge) for root, _, _ in self._roots)
        cotangents = tuple(tensor for tensor, _ in self.cotangents.values())
        pairs = zip(self._ends, self._wanted, strict=True)
        ends = tuple(GradientEdge(*each.edge) for each, flag in pairs if flag)
        records = torch.is_grad_enabled()
        found = internals_capture.run_engine(roots, cotangents, True, records, ends, True, False)
        trial.script.checks.append(f"given.check({tuple(self.checked)})")
        with trial.unobserved():
            for value in filter(None, map(self.template.find, self.written())):
                if value.memory in self.template.unversioned:
                    position = self.template.places[value.memory].position
                    trial.script.add(DATA, f"given.recount({position})")
        gradients = iter(found)
        return [next(gradients) if flag else None for flag in self._wanted]

    def _isolate(self, stack: contextlib.ExitStack) -> None:
        """Ends the template at its sources, whose hooks belong to another pass."""
        if self.template.obstacle:
            raise Refusal(self.template.obstacle, is_fatal=True)
        for source in self._ends:
            node, output = source.edge
            if type(node) is not internals_capture.LeafNode:
                stack.callback(node.register_prehook(functools.partial(_cut, output)).remove)
            if hooks := getattr(source.tensor, internals_capture.GRADIENT_HOOKS):
                stack.callback(hooks.update, dict(hooks))
                hooks.clear()
        for hook in self.template.hooks:
            hook.skips_none = True
        # The template's weights may have been stepped or frozen since. Their values are not read.
        for tensor, count, requires_grad, node in self.template.inputs:
            if tensor.grad_fn is not node:
                raise Refusal("a tensor that it read has joined a graph since", is_fatal=True)
            if tensor.requires_grad != requires_grad:
                stack.callback(setattr, tensor, "requires_grad", not requires_grad)
                tensor.requires_grad = requires_grad
            if write_count(tensor) != count:
                stack.callback(internals_capture.set_write_counts, [tensor], [write_count(tensor)])
                internals_capture.set_write_counts([tensor], [count])

    def _inherit(self, tensor: Tensor) -> Tensor:
        value = self.template.find(tensor) if is_ordinary(tensor) else None
        if value is None:
            return tensor
        _, count, _ = self._met.setdefault(
            id(tensor), (tensor, write_count(tensor), tensor.grad_fn)
        )
        node = internals_capture.running_node()
        is_held = value.memory in self.template.unversioned and is_foreign_function(node)
        if node is not None and not is_held and write_count(tensor) == count:
            self.checked.add(self.template.places[value.memory].position)
        return self._tensor_for(value)

    def _restore(self) -> None:
        """Only the replay's tensors were meant, but autograd notes a write on the template's."""
        for tensor, count, node in reversed(self._met.values()):
            if write_count(tensor) != count:
                if node is None and not tensor.is_leaf and not internals.is_view(tensor):
                    tensor.detach_()
                value = self.template.find(tensor)
                is_held = value is not None and value.memory in self.template.unversioned
                if is_held and node is not None and tensor.grad_fn is not node:
                    self.template.obstacle = (
                        "a Function has changed the history of its ctx's tensor"
                    )
                internals_capture.set_write_counts([tensor], [count])

    def _tensor_for(self, value: Value) -> Tensor:
        if value not in self._tensors:
            if (view := value.view) is None:
                tensor = self._input(self.template.places[value.memory], value.layout)
            else:
                parent = self._tensor_for(view.parent)
                tensor = self._recorder.call(view.op, parent, *view.args, **view.kwargs)
                tensor = tensor if view.index is None else tensor[view.index]
            self._tensors[value] = tensor
        return self._tensors[value]

    def _input(self, place: Place, layout: Layout) -> Tensor:
        """On a copy, since the replay's tensor may have another part in the template."""
        (position, pack, member), recorder = place, self._recorder
        tensor, name = self.given.present(position).detach(), f"given.present({position})"
        shape, strides = mapped(recorder.real, (layout.shape, layout.strides))
        tensor = tensor[pack.offsets[member] :] if pack else tensor
        real = tensor.as_strided((extent(shape, strides),), (1,)).clone().as_strided(shape, strides)
        if pack is None:
            value = recorder.add_input(real, name, layout)
        else:
            if position not in self._packs:
                self._packs[position] = recorder.writer.placeholder(name, pack.layout)
            value = new_value(layout, pack.read(recorder.writer, self._packs[position], member))
        if position < self._first_cotangent:
            self._places[value.memory] = place
        return recorder.tensor_for(value, real)


def _cut(output: int, cotangents: tuple[Any, ...]) -> tuple[Any, ...]:
    return (*cotangents[:output], None, *cotangents[output + 1 :])
