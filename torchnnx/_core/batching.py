"""Moving a mapped axis into an axis that a kernel already loops over, and out again."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


def mapped_first(tensor: Tensor, dim: int | None, size: int) -> Tensor:
    """The mapped axis in front; a tensor that has none is repeated without a copy."""
    if dim is None:
        return tensor.expand(size, *tensor.shape)
    return tensor if dim == 0 else tensor.movedim(dim, 0)


def fold(tensor: Tensor, dim: int | None, size: int, axis: int, groups: int = 1) -> Tensor:
    """Merges the mapped axis into `axis`, which becomes (groups, mapped, rest)."""
    if groups == 1 and dim == axis:
        return tensor.flatten(axis, axis + 1)
    tensor = mapped_first(tensor, dim, size)
    if groups == 1:
        return tensor.movedim(0, axis).flatten(axis, axis + 1)
    tensor = tensor.unflatten(axis + 1, (groups, tensor.shape[axis + 1] // groups))
    return tensor.movedim(0, axis + 1).flatten(axis, axis + 2)


def unfold(result: Any, size: int, axis: int, groups: int = 1) -> tuple[Any, int]:
    """Undoes `fold` for an op's results; returns them and their mapped axis."""

    def split(tensor: Tensor) -> Tensor:
        if groups == 1:
            return tensor.unflatten(axis, (size, tensor.shape[axis] // size))
        tensor = tensor.unflatten(axis, (groups, size, tensor.shape[axis] // (groups * size)))
        return tensor.movedim(axis + 1, axis).flatten(axis + 1, axis + 2)

    return for_each(split, result), axis


def for_each(change: Callable[[Tensor], Tensor], result: Any) -> Any:
    return change(result) if isinstance(result, Tensor) else tuple(map(change, result))
