"""Records an op that writes to an argument as its twin, which returns the new value instead."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from torchnnx._base.internals_capture import schema_of
from torchnnx._compile.errors import Refusal
from torchnnx._compile.record.memory import leaves, mapped, order_of

if TYPE_CHECKING:
    from torchnnx._compile.record.recorder import Recorder

aten = torch.ops.aten
# A factory takes from these what its `out` form takes from the result.
_OPTIONS = ("dtype", "layout", "device", "pin_memory")


class Twin(NamedTuple):
    """It returns the op's own results, and then a new value for each of the `written`."""

    op: Any
    written: tuple[str, ...]
    own_results: int


def by_name(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    arguments = schema_of(op).arguments
    defaults = {each.name: each.default_value for each in arguments if each.has_default_value()}
    return defaults | {each.name: arg for each, arg in zip(arguments, args, strict=False)} | kwargs


@functools.cache
def _twin_of(op: Any) -> Twin | None:
    schema = schema_of(op)
    aliases = [each for each in schema.arguments if each.alias_info is not None]
    written = tuple(each.name for each in aliases if each.alias_info.is_write)
    own_results = sum(each.alias_info is None for each in schema.returns)
    wanted = {each.name: str(each.type) for each in schema.arguments if not each.is_out}
    name = op.overloadpacket.__name__
    name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    for each in (f"{name}_functional", name):
        packet: Any = getattr(getattr(torch.ops, op.namespace), each, None)
        for twin in (
            [getattr(packet, overload) for overload in packet.overloads()] if packet else ()
        ):
            other = schema_of(twin)
            arguments = [a for a in other.arguments if a.name in wanted or a.name not in _OPTIONS]
            is_alike = [(a.name, str(a.type)) for a in arguments] == list(wanted.items())
            has_results = len(other.returns) == own_results + len(written)
            if is_alike and has_results and not other.is_mutable:
                return Twin(twin, written, own_results)
    return None


def _new_values(recorder: "Recorder", op: Any, named: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """An op's own results, and what it would write to each argument."""
    target, twin, call = named.get("self"), _twin_of(op), recorder.call
    if op is aten.copy_.default:
        return (), {"self": call(aten.clone.default, named["src"])}
    if op in (aten.zero_.default, aten.fill_.Scalar):
        return (), {"self": call(aten.full_like.default, target, named.get("value", 0))}
    if op is aten.bernoulli_.float:  # its twin draws in the order of the axes, and not of memory
        order = order_of(recorder.real(target))[::-1]
        ordered = call(aten.permute.default, target, order)
        drawn = call(aten.bernoulli.p, ordered, named["p"], generator=named["generator"])
        return (), {"self": call(aten.permute.default, drawn, [*map(order.index, sorted(order))])}
    if twin is None:
        raise Refusal(f"it calls {op}, which has no form that leaves its arguments unchanged")
    first, arguments = named[twin.written[0]], schema_of(twin.op).arguments
    if "dtype" not in named and isinstance(first, Tensor):
        named = named | {"dtype": first.dtype, "device": first.device}
    keywords = [each.name for each in arguments if each.kwarg_only]
    kwargs = {name: named[name] for name in keywords if named.get(name) is not None}
    results = call(twin.op, *[named[a.name] for a in arguments if not a.kwarg_only], **kwargs)
    results = results if type(results) is tuple else (results,)
    own, new = results[: twin.own_results], results[twin.own_results :]
    return own, dict(zip(twin.written, new, strict=True))


def writing(recorder: "Recorder", op: Any, args: Any, kwargs: Any) -> Any:
    named, schema = by_name(op, args, kwargs), schema_of(op)
    own, written = _new_values(recorder, op, named)
    tensors, values = leaves([named[name] for name in written]), leaves(written)
    pairs = [pair for pair in zip(tensors, values, strict=True) if pair[0] is not None]
    for tensor, new in pairs if any(each.is_out for each in schema.arguments) else ():
        if tensor.shape != new.shape:
            reshaping(recorder, aten.resize_.default, (tensor, new.shape), {})
    targets = [recorder.prepare_write(tensor, leaves(args)) for tensor, _ in pairs]
    if torch.Tag.nondeterministic_seeded in op.tags:  # it must not draw twice
        for tensor, new in pairs:
            recorder.real(tensor).copy_(recorder.real(new))
    else:
        op(*mapped(recorder.real, args), **mapped(recorder.real, kwargs))  # for its checks too
    for target, (_, new) in zip(targets, pairs, strict=True):
        recorder.writer.write(target, recorder.value_of(new))
    for name in written:  # for a list, the kernel would count the writes, were autograd not off
        if isinstance(named[name], list):
            torch.autograd.graph.increment_version(named[name])
    outs = [each.name for each in schema.arguments if each.is_out]
    aliases, rest = iter(outs or written), iter(own)
    results = [named[next(aliases)] if each.alias_info else next(rest) for each in schema.returns]
    return tuple(results) if len(results) > 1 else (results or [None])[0]


def reshaping(recorder: "Recorder", op: Any, args: Any, kwargs: Any) -> Any:
    """An op such as `squeeze_`, after which the tensor is a view of what it was."""
    tensor, twin = args[0], _twin_of(op)
    if id(tensor) in recorder.table.by_id:
        raise Refusal(f"it reshapes a tensor that it did not make, with {op}", may_pass=True)
    if op is aten.resize_.default and tensor.numel() == 0:
        like = recorder.call(aten.new_empty.default, *args)
    elif twin is not None and twin.op.is_view:
        like = recorder.call(twin.op, *args, **kwargs)
    else:
        raise Refusal(f"it calls {op}")
    return recorder.become(tensor, like)
