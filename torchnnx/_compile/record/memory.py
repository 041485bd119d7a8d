"""What the recorder knows of a tensor: its memory, its layout, and the views that lead to it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_CONTAINERS = (list, tuple, dict)


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """An op's arguments or results, with `function` of each that is no container."""
    if not isinstance(value, _CONTAINERS):
        return function(value)
    if isinstance(value, dict):
        return {key: mapped(function, each) for key, each in value.items()}
    items = [mapped(function, x) if isinstance(x, _CONTAINERS) else function(x) for x in value]
    return items if isinstance(value, list) else tuple(items)


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, value)
    return found


def expression_of(number: Any) -> Any:
    """By which sizes are compared without a check being recorded."""
    return number.node.expr if isinstance(number, SYMBOLIC) else number


def dense_strides(shape: Sequence[Any], order: Sequence[int] | None = None) -> tuple[Any, ...]:
    """`order` has the innermost axis first."""
    strides, step = [1] * len(shape), 1
    for axis in reversed(range(len(shape))) if order is None else order:
        strides[axis] = step
        step = step * (
            torch.sym_max(shape[axis], 1) if isinstance(shape[axis], int) else shape[axis]
        )
    return tuple(strides)


def order_of(tensor: Tensor) -> list[int]:
    return sorted(range(tensor.ndim), key=lambda axis: (tensor.stride(axis), -axis))


@dataclasses.dataclass(eq=False, slots=True)
class Layout:
    """What a node's `meta["val"]` tells of a tensor. The offset is from the start of its memory."""

    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    offset: Any
    dtype: torch.dtype
    device: torch.device
    bits: tuple[bool, bool] = (False, False)

    @classmethod
    def of(cls, tensor: Tensor, origin: int | None = None) -> "Layout":
        """A view is given its memory's `origin`."""
        offset = 0 if origin is None else tensor.storage_offset() - origin // tensor.itemsize
        bits = tensor.is_conj(), tensor.is_neg()
        return cls(tuple(tensor.shape), tensor.stride(), offset, tensor.dtype, tensor.device, bits)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def stride(self) -> tuple[Any, ...]:
        return self.strides

    def storage_offset(self) -> Any:
        return self.offset

    def is_conj(self) -> bool:
        return self.bits[0]

    def is_neg(self) -> bool:
        return self.bits[1]

    def is_symbolic(self) -> bool:
        numbers = (*self.shape, *self.strides, self.offset)
        return any(isinstance(each, SYMBOLIC) for each in numbers)

    def key(self) -> tuple[Any, ...]:
        """Equal for layouts that are alike for certain."""
        pairs = zip(map(expression_of, self.shape), map(expression_of, self.strides), strict=True)
        axes = [(size, 0 if size == 1 else stride) for size, stride in pairs]
        return axes, expression_of(self.offset), self.dtype, self.device, self.bits

    def contiguous(self) -> "Layout":
        return Layout(self.shape, dense_strides(self.shape), 0, self.dtype, self.device)

    def is_contiguous(self) -> bool:
        return self.key() == self.contiguous().key()


@dataclasses.dataclass(eq=False, slots=True)
class Memory:
    """A storage. That of an input has a `source`, from which each call takes it."""

    source: Any = None
    origin: int = 0  # the base's offset in its storage, in bytes
    storage: Any = None  # a weak reference
    writes: int = 0
    base: "Value" = dataclasses.field(init=False)


@dataclasses.dataclass(eq=False, slots=True)
class View:
    """`op(parent, *args, **kwargs)`, or its result at `index` if it has several."""

    parent: "Value"
    op: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    layouts: Any
    index: int | None


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    """A tensor. Its node is out of date once its memory has more writes."""

    memory: Memory
    layout: Layout
    view: View | None = None
    node: fx.Node | None = None
    writes: int = 0
    fake: Tensor | None = None

    def views(self) -> list[View]:
        """Those that lead here from the base."""
        return [] if self.view is None else [*self.view.parent.views(), self.view]


def new_value(layout: Layout, node: fx.Node | None, source: Any = None, origin: int = 0) -> Value:
    memory = Memory(source, origin)
    memory.base = Value(memory, layout, None, node)
    return memory.base
