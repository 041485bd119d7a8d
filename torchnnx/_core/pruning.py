"""Work that a backward pass can leave out: gradients nobody asked for, and products with zeros.

A vanishing gradient travels as ordinary zeros, so that hooks, `.grad` and `grad` never meet a
special tensor. A receiving node of ours also gets a note that names the tensor. If that very
tensor arrives, unchanged, the node passes zeros on and runs no kernel. Nodes with hooks take no
part, because a hook can write to a gradient through `.data` without leaving a trace.

Zeros only make a gradient defined. So none are sent along an edge whose feeder, a node that has
promised that edge a gradient, takes part in the pass.
"""

import itertools
import math
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchnnx._base import internals
from torchnnx._base.internals import write_count
from torchnnx._kernels.backend import backend_for

Edge = tuple[Any, int]  # a graph node, and which of its outputs

_STREAMED_BYTES = 8 << 20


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
    """The graph edge of each argument that requires a gradient, by position.

    A view made under `no_grad` requires one and has no edge. The others cannot be told apart then,
    so there are none here, and nothing is pruned.
    """
    positions = [*itertools.compress(itertools.count(), ctx.needs_input_grad)]
    edges = [*filter(operator.itemgetter(0), ctx.next_functions)]
    return dict(zip(positions, edges, strict=True)) if len(positions) == len(edges) else {}


def _is_followed(edge: Edge) -> bool:
    try:
        return bool(internals.will_execute(edge[0]))
    except RuntimeError:  # torch's answer for a leaf that `grad` wants
        return True


def needed(ctx: Any) -> tuple[bool, ...]:
    """`ctx.needs_input_grad`, less the gradients that `grad(..., inputs=...)` would drop.

    An exception is slow, so once a parameter is wanted, this node's later ones are taken to be.
    """
    if internals.pass_runs_every_node():
        return ctx.needs_input_grad
    flags, edges = list(ctx.needs_input_grad), [*_edges(ctx).items()]
    found = wants_parameters = False
    for position, edge in edges[1:] + edges[:1]:
        # The node runs, so some edge is followed: if no other is, the first needs no asking.
        is_parameter = type(getattr(edge[0], "variable", None)) is torch.nn.Parameter
        if (found or position != edges[0][0]) and not (is_parameter and wants_parameters):
            flags[position] = _is_followed(edge)
        found |= flags[position]
        wants_parameters |= is_parameter and flags[position]
    return tuple(flags)


def zeros_can_be_skipped(like: Tensor) -> bool:
    """Whether this is a backward pass that nothing will differentiate or compile."""
    return not (
        is_dynamo_compiling()
        or type(like) not in internals.PLAIN_TYPES
        or internals.may_be_differentiated()
        or torch.is_inference_mode_enabled()  # its tensors do not count writes
        or internals.current_pass() < 0
        or internals.is_captured()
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


def keep_promise(ctx: Any) -> tuple[Tensor | None, ...]:
    """The gradients of a node that got no cotangent at all."""
    if ctx.promised_on is None:
        return ()
    like = torch.empty(0, device=ctx.promised_on)
    return (_send(ctx, ctx.next_functions[0], like),) if zeros_can_be_skipped(like) else ()


def _is_fed_by_another(sender: Any, edge: Edge) -> bool:
    reference = edge[0].feeders.get(edge[1])
    feeder = None if reference is None else reference()
    return feeder is not None and feeder is not sender and internals.will_execute(feeder)


def _zeros_like(x: Tensor) -> Tensor:
    """The kernel of relu'' writes zeros, past the caches if they are too many for those."""
    if not (x.is_cpu and x.nbytes >= _STREAMED_BYTES and x.nbytes % 4 == 0):
        return torch.zeros_like(x)
    zeros = torch.empty_like(x)
    flat = zeros.as_strided((x.numel(),), (1,)).view(torch.float32)
    backend_for(x).activation(flat, flat, None, None, (None,) * 4, "relu", 0.0, 0.0, 0, 2, 0)
    return zeros


def _send(sender: Any, edge: Edge, like: Tensor) -> Tensor | None:
    """Zeros for an edge, or None if it gets a gradient from elsewhere in this pass.

    The engine would add two tensors of zeros into a third, which the receiver would not recognize.
    """
    node, output = edge
    noted = _takes_notes(sender) and _takes_notes(node)
    key = (internals.current_pass(), output)
    if noted and (key in node.zero_notes or _is_fed_by_another(sender, edge)):
        return None
    shape, dtype = internals.expected_cotangent(node, output)
    if noted and internals.pass_runs_every_node():  # and so hands no cotangent to its caller
        zeros = like.new_zeros((), dtype=dtype).expand(shape)
    elif like.shape == shape and like.dtype == dtype:
        zeros = _zeros_like(like)
    else:
        zeros = like.new_zeros(shape, dtype=dtype)
    if noted:  # replaced, never changed: threads may share a graph, and a lost note is harmless
        live = {other: note for other, note in node.zero_notes.items() if note.zeros() is not None}
        node.zero_notes = {**live, key: _Note(weakref.ref(zeros), write_count(zeros))}
    return zeros


def send_zeros(ctx: Any, position: int, argument: Tensor) -> Tensor | None:
    """The vanishing gradient of the argument at `position`, where `zeros_can_be_skipped`."""
    edge = _edges(ctx).get(position)
    return _zeros_like(argument) if edge is None else _send(ctx, edge, argument)


def got_only_zeros(ctx: Any, cotangents: Sequence[Tensor | None]) -> bool:
    notes, this_pass = ctx.zero_notes, internals.current_pass()
    for output, cotangent in enumerate(cotangents):
        if cotangent is not None:
            note = notes.get((this_pass, output))
            if note is None or note.zeros() is not cotangent:
                return False
            if write_count(cotangent) != note.writes:  # the engine adds gradients in place
                return False
    return ctx.unhooked and bool(_edges(ctx))


def keeps_zeros(factors: Sequence[Tensor | None]) -> bool:
    """Whether no infinity or NaN would spoil them. A GPU is not asked: it would have to stall."""
    with internals.without_dispatch_modes():
        return all(
            math.isfinite(each.sum()) for each in factors if each is not None and each.is_cpu
        )


def pass_zeros_on(ctx: Any, zeros: Tensor) -> tuple[Tensor | None, ...]:
    """The gradients of a node that `got_only_zeros`."""
    edges, flags = _edges(ctx), enumerate(needed(ctx))
    return tuple([_send(ctx, edges[i], zeros) if wanted else None for i, wanted in flags])
