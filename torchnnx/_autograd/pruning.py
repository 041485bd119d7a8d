"""Work that a backward pass can leave out: gradients nobody asked for, and products with zeros.

A vanishing gradient travels as ordinary zeros, so that hooks, `.grad` and `grad` never meet a
special tensor. A receiving node of ours also gets a note that names the tensor. If that very
tensor arrives, unchanged, the node passes zeros on and runs no kernel. Nodes with hooks take no
part, because a hook can write to a gradient through `.data` without leaving a trace.

Zeros only make a gradient defined. So none are sent along an edge whose feeder, a node that has
promised that edge a gradient, takes part in the pass.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchnnx._autograd import internals
from torchnnx._autograd.internals import write_count
from torchnnx._kernels.activation import zeros_like

Edge = tuple[Any, int]  # a graph node, and which of its outputs


class _Note(NamedTuple):
    zeros: "weakref.ref[Tensor]"
    writes: int


def prepare_for_notes(node_class: Any) -> None:
    """Gives graph nodes the attributes used here; a first hook makes `unhooked` false."""

    def noticing(register: Callable[..., Any]) -> Callable[..., Any]:
        def register_and_notice(node: Any, *args: Any) -> Any:
            node.unhooked = False
            return register(node, *args)

        return register_and_notice

    node_class.unhooked, node_class.promised_on = True, None
    node_class.zero_notes, node_class.feeders = {}, {}
    for name in internals.HOOK_METHODS:
        setattr(node_class, name, noticing(getattr(node_class, name)))


def _edges(ctx: Any) -> dict[int, Edge]:
    """The graph edge of each argument that requires a gradient, by position."""
    positions = [i for i, required in enumerate(ctx.needs_input_grad) if required]
    edges = [edge for edge in ctx.next_functions if edge[0] is not None]
    return dict(zip(positions, edges, strict=True))


def _needs_all(required: Sequence[bool]) -> bool:
    return required.count(True) < 2 or is_dynamo_compiling() or internals.pass_runs_every_node()


def _is_followed(edge: Edge) -> bool:
    try:
        return internals.will_execute(edge[0])
    except RuntimeError:  # torch's answer for a leaf that `grad` was asked about
        return True


def needed(ctx: Any) -> Sequence[bool]:
    """`ctx.needs_input_grad`, less the gradients that `grad(..., inputs=...)` would drop."""
    required = ctx.needs_input_grad
    if _needs_all(required):
        return required
    refined = list(required)
    for position, edge in _edges(ctx).items():
        refined[position] = _is_followed(edge)
    return refined


def needed_as_one(ctx: Any, first: int) -> Sequence[bool]:
    """`needed`, with fewer questions: the arguments from `first` on are dropped only together."""
    required = ctx.needs_input_grad
    if _needs_all(required):
        return required
    edges = _edges(ctx)
    keeps = any(_is_followed(edge) for position, edge in edges.items() if position >= first)
    leading = [position in edges and _is_followed(edges[position]) for position in range(first)]
    return [*leading, *[keeps and each for each in required[first:]]]


def zeros_can_be_skipped(like: Tensor) -> bool:
    """Whether this is a backward pass that nothing will differentiate or compile."""
    return not (
        is_dynamo_compiling()
        or type(like) not in internals.PLAIN_TYPES
        or internals.may_be_differentiated()
        or torch.is_inference_mode_enabled()  # its tensors do not count writes
        or internals.current_pass() < 0
    )


def _takes_notes(node: Any) -> bool:
    return getattr(node, "unhooked", False)


def become_feeder(ctx: Any, gradient: Tensor | None) -> None:
    """Under `create_graph`: promises the first argument a gradient in every later pass."""
    if gradient is not None and ctx.needs_input_grad[0]:
        node, output = ctx.next_functions[0]
        if _takes_notes(node):
            ctx.promised_on = gradient.device
            node.feeders = {**node.feeders, output: weakref.ref(ctx)}


def keep_promise(ctx: Any) -> Sequence[Tensor | None]:
    """The gradients of a node that got no cotangent at all."""
    if is_dynamo_compiling() or ctx.promised_on is None:
        return ()
    like = torch.empty(0, device=ctx.promised_on)
    return (send_zeros(ctx, 0, like),) if zeros_can_be_skipped(like) else ()


def _is_fed_by_another(sender: Any, edge: Edge) -> bool:
    reference = edge[0].feeders.get(edge[1])
    feeder = None if reference is None else reference()
    return feeder is not None and feeder is not sender and internals.will_execute(feeder)


def _send(sender: Any, edge: Edge, like: Tensor) -> Tensor | None:
    """An edge gets zeros once per pass: the sum of two would be a tensor that no note names."""
    node, output = edge
    noted = _takes_notes(sender) and _takes_notes(node)
    key = (internals.current_pass(), output)
    if noted and (key in node.zero_notes or _is_fed_by_another(sender, edge)):
        return None
    shape, dtype = internals.expected_cotangent(node, output)
    if noted and internals.pass_runs_every_node():  # and so hands no cotangent to its caller
        zeros = like.new_zeros((), dtype=dtype).expand(shape)
    elif like.shape == shape and like.dtype == dtype:
        zeros = zeros_like(like)
    else:
        zeros = like.new_zeros(shape, dtype=dtype)
    if noted:  # replaced, never changed: threads may share a graph, and a lost note is harmless
        live = {other: note for other, note in node.zero_notes.items() if note.zeros() is not None}
        node.zero_notes = {**live, key: _Note(weakref.ref(zeros), write_count(zeros))}
    return zeros


def send_zeros(ctx: Any, position: int, like: Tensor) -> Tensor | None:
    """The vanishing gradient of the argument at `position`, where `zeros_can_be_skipped`."""
    edge = _edges(ctx).get(position)
    return None if edge is None else _send(ctx, edge, like)


def got_only_zeros(ctx: Any, cotangents: Sequence[Tensor | None]) -> bool:
    notes, this_pass = ctx.zero_notes, internals.current_pass()
    for output, cotangent in enumerate(cotangents):
        if cotangent is not None:
            note = notes.get((this_pass, output))
            if note is None or note.zeros() is not cotangent:
                return False
            if write_count(cotangent) != note.writes:  # the engine adds gradients in place
                return False
    return ctx.unhooked


def pass_zeros_on(ctx: Any, cotangents: Sequence[Tensor | None]) -> list[Tensor | None]:
    """The gradients of a node that `got_only_zeros`."""
    zeros = next(cotangent for cotangent in cotangents if cotangent is not None)
    return [send_zeros(ctx, i, zeros) if wanted else None for i, wanted in enumerate(needed(ctx))]
