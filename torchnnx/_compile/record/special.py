"""How the recorder takes each kind of op."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torchnnx._base import internals_capture
from torchnnx._base.internals_capture import schema_of
from torchnnx._compile.errors import Refusal
from torchnnx._compile.extents import extent
from torchnnx._compile.record import writes
from torchnnx._compile.record.memory import Layout, leaves, mapped, new_value
from torchnnx._compile.schemas import ALLOCATIONS
from torchnnx._ops.normalization.running import blend_by_parts

if TYPE_CHECKING:
    from torchnnx._compile.record.recorder import Recorder

aten = torch.ops.aten
Handler = Callable[["Recorder", Any, Any, Any], Any]

# What they answer is fixed by the guards on sizes, dtypes and devices.
_QUESTIONS = {
    *("size", "stride", "numel", "dim", "is_contiguous", "sym_is_contiguous"),
    *("is_strides_like_format", "is_non_overlapping_and_dense"),
    *("_fused_sdp_choice", "_has_compatible_shallow_copy_type", "_use_cudnn_ctc_loss", "is_pinned"),
}
_SIZED_BY_VALUES = {"_pack_padded_sequence"}  # though they have no tag that says so


def _plain(recorder: "Recorder", op: Any, args: Any, kwargs: Any) -> Any:
    return recorder.run(op, args, kwargs)


def _unrecorded(recorder: "Recorder", op: Any, args: Any, kwargs: Any) -> Any:
    return op(*args, **kwargs)


def _refused(recorder: "Recorder", op: Any, args: Any, kwargs: Any) -> Any:
    raise Refusal(f"it calls {op}")


def _question(recorder: "Recorder", op: Any, args: Any, kwargs: Any) -> Any:
    for each in leaves(args):
        for number in (*each.shape, *each.stride()) if isinstance(each, Tensor) else ():
            int(number)  # which leaves a check on a size that varies
    return op(*mapped(recorder.real, args), **kwargs)


def _in_parts(kernel: Callable[..., Any]) -> Handler:
    def handler(recorder: "Recorder", op: Any, args: Any, kwargs: Any) -> Any:
        with recorder:
            return kernel(*args, **kwargs)

    return handler


def _alias(recorder: "Recorder", op: Any, args: Any, kwargs: Any) -> Any:
    value, real = recorder.value_of(args[0]), recorder.real(args[0])
    return op(real) if real is args[0] else recorder.stand_in(value, real)


def _constant(recorder: "Recorder", op: Any, args: Any, kwargs: Any) -> Any:
    """A tensor that was made from Python's or NumPy's numbers."""
    (tensor,) = args
    if recorder.table.find(tensor) is not None:
        return tensor
    kept, layout = tensor.clone(), Layout.of(tensor)
    node = recorder.writer.placeholder(recorder.constant(kept), Layout.of(kept))
    node = recorder.writer.emit(aten.clone.default, (node,), {}, node.meta["val"])
    if node.meta["val"].key() != layout.key():  # as from a slice of an array
        node = recorder.writer.copy(node, layout)
    value = new_value(layout, node)
    if not tensor.untyped_storage().resizable():
        recorder.borrowed[value.memory] = tensor.data, kept
    return recorder.tensor_for(value, tensor)


def _blank(recorder: "Recorder", op: Any, args: Any, kwargs: Any) -> Any:
    tensor = recorder.run(op, args, kwargs)
    recorder.blanks.add(recorder.value_of(tensor).memory, recorder.real(tensor))
    return tensor


def _lazy_zeros(recorder: "Recorder", op: Any, args: Any, kwargs: Any) -> Any:
    """Forward mode's zeros have no memory."""
    zeros = recorder.run(aten.zeros.default, args, kwargs)
    value = recorder.value_of(zeros)
    if value.layout.is_symbolic():
        return zeros
    lazy = op(*mapped(recorder.real, args), **kwargs)
    return recorder.tensor_for(new_value(value.layout, value.node), lazy)


def _item(recorder: "Recorder", op: Any, args: Any, kwargs: Any) -> Any:
    return op(recorder.read(args[0]))


def _equal(recorder: "Recorder", op: Any, args: Any, kwargs: Any) -> bool:
    if op is aten.equal.default and args[0].shape != args[1].shape:
        return False
    comparison = aten.eq.Tensor if op is aten.equal.default else aten.isclose.default
    alike = recorder.call(comparison, *args, **kwargs)
    return bool(recorder.read(recorder.call(aten.all.default, alike)))


def _sized_by_values(recorder: "Recorder", op: Any, args: Any, kwargs: Any) -> Any:
    return recorder.run(op, args, kwargs, reads_values=kwargs.get("output_size") is None)


def _indexing(recorder: "Recorder", op: Any, args: Any, kwargs: Any) -> Any:
    """A mask becomes the positions that it selects."""
    tensor, indices = args[0], []
    for index in args[1]:
        if index is None or index.dtype not in (torch.bool, torch.uint8):
            indices.append(index)
            continue
        if index.shape != tensor.shape[len(indices) : len(indices) + index.ndim] or not index.ndim:
            raise IndexError("a mask does not have the shape of the tensor that it indexes")
        positions = recorder.call(aten.nonzero.default, index)
        indices += [recorder.call(aten.select.int, positions, 1, i) for i in range(index.ndim)]
    return recorder.run(op, (tensor, indices), kwargs)


def _tangent_zeros(recorder: "Recorder", op: Any, args: Any, kwargs: Any) -> Any:
    """Forward mode's zeros with the strides, the offset and the size of storage of a primal."""
    (tangent, primal), real = args, recorder.real(args[1])
    options = {"dtype": primal.dtype, "device": primal.device}
    if recorder.value_of(primal).layout.is_contiguous() and _storage_count(real) == real.numel():
        batch = tangent.shape[: kwargs.get("self_num_batch_dims", 0)]
        return recorder.call(aten.zeros.default, [*batch, *primal.shape], **options)
    like = _question(recorder, op, args, kwargs)
    flat = recorder.call(aten.zeros.default, [_storage_count(like)], **options)
    where = like.shape, like.stride(), like.storage_offset()
    return recorder.call(aten.as_strided.default, flat, *where)


def _storage_count(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.itemsize


def _same_storage_count(recorder: "Recorder", op: Any, args: Any, kwargs: Any) -> bool:
    a, b = (recorder.value_of(each).memory.base.layout for each in args)
    if a.key() == b.key():
        return op(*mapped(recorder.real, args))
    return _question(recorder, op, args, kwargs)


def _random(recorder: "Recorder", op: Any, args: Any, kwargs: Any) -> Any:
    def copy(result: Any) -> Any:
        return result if result is None else recorder.call(aten.clone.default, recorder.own(result))

    return recorder.draws.draw(op, args, kwargs, lambda: recorder.run(op, args, kwargs), copy)


def _strided(recorder: "Recorder", op: Any, args: Any, kwargs: Any) -> Any:
    """Its offset counts from the start of the storage, where the graph's counts from the input."""
    memory = recorder.value_of(args[0]).memory
    result = recorder.run(op, args, kwargs)
    has_offset = writes.by_name(op, args, kwargs)["storage_offset"] is not None
    original = recorder.originals.get(memory)
    is_beyond = original is not None and _end(recorder.real(result)) > _end(original)
    if is_beyond or (has_offset and memory.origin):
        raise Refusal("it reads outside a tensor with as_strided")
    if has_offset and original is not None:
        recorder.at_origin.add(memory)
    return result


def _end(tensor: Tensor) -> Any:
    """In bytes from the start of its storage."""
    count = tensor.storage_offset() + extent(tuple(tensor.shape), tensor.stride())
    return count * tensor.itemsize if tensor.numel() else 0


def _batch_norm(recorder: "Recorder", op: Any, args: Any, kwargs: Any) -> Any:
    """These update their running statistics, though their schemas do not say so."""
    if args[3] is None or not args[5]:
        return recorder.run(op, args, kwargs)
    if op is not aten.native_batch_norm.default:
        raise Refusal(f"it calls {op}")
    return recorder.call(internals_capture.declared_batch_norm, *args, **kwargs)


_BY_NAME: dict[str, Handler] = {
    **dict.fromkeys(_QUESTIONS, _question),
    **dict.fromkeys(_SIZED_BY_VALUES, _sized_by_values),
    **dict.fromkeys(ALLOCATIONS, _blank),
    **dict.fromkeys(("detach", "alias"), _alias),
    **dict.fromkeys(("equal", "allclose"), _equal),
    **dict.fromkeys(("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"), _batch_norm),
    **dict.fromkeys(("set_", "record_stream", "_print", "batch_norm_update_stats"), _refused),
    "is_same_size": lambda recorder, op, args, kwargs: args[0].shape == args[1].shape,
    "_has_same_storage_numel": _same_storage_count,
    "_new_zeros_with_same_feature_meta": _tangent_zeros,
    "lift_fresh": _constant,
    "_efficientzerotensor": _lazy_zeros,
    "_local_scalar_dense": _item,
    "as_strided": _strided,
    "detach_": _unrecorded,
}


@functools.cache
def handler_of(op: Any) -> Handler:
    if op.namespace == "profiler":
        return _unrecorded
    if "c10d" in op.namespace:
        return _refused
    if op is torch.ops.torchnnx.blend.default:
        return _in_parts(blend_by_parts)
    is_named = op.namespace in ("aten", "prim") and op.overloadpacket.__name__ in _BY_NAME
    if is_named and not any(each.is_out for each in schema_of(op).arguments):
        return _BY_NAME[op.overloadpacket.__name__]
    if (kernel := internals_capture.composite_kernel(op)) is not None:  # as met in inference mode
        return _in_parts(kernel)
    if torch.Tag.inplace_view in op.tags:
        return writes.reshaping
    if schema_of(op).is_mutable:
        return writes.writing
    if op is aten.index.Tensor:
        return _indexing
    if torch.Tag.dynamic_output_shape in op.tags:
        return _sized_by_values
    return _random if torch.Tag.nondeterministic_seeded in op.tags else _plain
