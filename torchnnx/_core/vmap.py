"""Runs an op's batching rule under `torch.func.vmap`, and under the older vmap of `vectorize=True`.

`torch.library.register_vmap` serves only the first, and goes through pytrees, which is slow.
"""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torchnnx._base import internals
from torchnnx._core.batching import for_each
from torchnnx._core.schema import Schema

_MOST_LEVELS = 64  # of the older vmap


def _batched(
    schema: Schema, size: int, tensors: Sequence[Any], dims: Sequence[Any], options: Sequence[Any]
) -> tuple[Any, int]:
    if size > 0:
        return schema.make(*tensors, *options).batch(size, schema.make(*dims, *options))
    # Rules divide by the size. A sum over nothing gives them one sample that is on the graph.
    tensors = [
        tensor if dim is None else tensor.sum(dim, keepdim=True, dtype=tensor.dtype)
        for tensor, dim in zip(tensors, dims, strict=True)
    ]
    result, dim = _batched(schema, 1, tensors, dims, options)
    return for_each(lambda part: part.narrow(dim, 0, 0), result), dim


def kernel(schema: Schema, overload: Any, *flat: Any) -> Any:
    args, (level, size) = schema.parse(flat), internals.innermost_vmap()
    pairs = [
        (None, None) if tensor is None else internals.unwrap_batched(tensor, level)
        for tensor in args[schema.tensors]
    ]
    tensors, dims = zip(*pairs, strict=True)
    with internals.below_vmap():
        if dims.count(None) == len(dims):
            return overload(*flat)
        result, dim = _batched(schema, size, tensors, dims, args[schema.options])
    return for_each(lambda part: internals.wrap_batched(part, dim, level), result)


def older_levels(tensor: Tensor | None) -> tuple[Any, dict[int, int]]:
    """The tensor with an axis in front for each of its levels, and the sizes of those levels."""
    sizes: dict[int, int] = {}
    for level in range(1, _MOST_LEVELS):
        if tensor is None or not internals.is_older_batched(tensor):
            return tensor, sizes
        # torch cannot be asked for the levels, but expands an absent one to the size it is given.
        probe = internals.unwrap_older_batched(tensor, level, 0, len(sizes))
        if probe.shape[len(sizes)] > 0 or not internals.is_older_batched(probe):
            tensor, sizes[level] = probe, probe.shape[len(sizes)]
    raise ValueError("torchnnx: nested vectorize=True or is_grads_batched over an empty axis")


def older_kernel(schema: Schema, *flat: Any) -> Any:
    """All levels become one mapped axis: the older vmap cannot run a rule's own view ops."""
    args = schema.parse(flat)
    unwrapped = [older_levels(tensor) for tensor in args[schema.tensors]]
    levels = dict(sorted(item for _, sizes in unwrapped for item in sizes.items()))

    def merged(tensor: Any, sizes: dict[int, int]) -> Any:
        if not sizes or len(levels) == 1:
            return tensor
        shape = tensor.shape[len(sizes) :]
        tensor = tensor.reshape(*[sizes.get(level, 1) for level in levels], *shape)
        return tensor.expand(*levels.values(), *shape).flatten(0, len(levels) - 1)

    def wrapped(part: Tensor) -> Tensor:
        part = part if dim == 0 else part.movedim(dim, 0)
        if part.stride(0) < max(part.stride()):  # its own rules expect the mapped axis outermost
            part = part.contiguous()
        if len(levels) > 1:
            part = part.unflatten(0, tuple(levels.values()))
        for level in levels:
            part = internals.wrap_older_batched(part, 0, level)
        return part

    tensors = [merged(*pair) for pair in unwrapped]
    dims = [0 if sizes else None for _, sizes in unwrapped]
    result, dim = _batched(schema, math.prod(levels.values()), tensors, dims, args[schema.options])
    return for_each(wrapped, result)
