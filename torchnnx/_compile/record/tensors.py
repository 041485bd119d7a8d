"""Which value a tensor is.

Tensors are known by their storage and geometry, since autograd and `.data` make new tensor objects
without running an op.
"""

from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from torchnnx._base import internals
from torchnnx._base.internals_capture import address_of
from torchnnx._compile.record.memory import Memory, Value


def is_ordinary(tensor: Tensor) -> bool:
    """Whether a graph can take it."""
    if type(tensor) not in internals.PLAIN_TYPES and internals.redefines_ops(type(tensor)):
        return False
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        return False
    return internals.has_storage(tensor)


def carried(tensor: Tensor) -> dict[str, Any]:
    """The `value` and the `real` tensor of a stand-in for one with sizes that vary."""
    return vars(tensor.untyped_storage())


def is_stand_in(tensor: Tensor) -> bool:
    return internals.has_storage(tensor) and "real" in carried(tensor)


def storage_of(tensor: Tensor) -> int:
    return address_of(tensor.untyped_storage())


def _geometry(tensor: Tensor, storage: Any) -> tuple[Any, ...]:
    where = address_of(storage), tensor.storage_offset(), tensor.shape, tensor.stride()
    return where, tensor.dtype, tensor.is_conj(), tensor.is_neg()


class Table:
    def __init__(self) -> None:
        self.by_id: dict[int, tuple[Tensor, Value]] = {}  # the inputs
        self.storages: dict[int, Any] = {}  # weak references, so that no address is used again
        self.memories: dict[Memory, None] = {}
        self.ties: set[tuple[Memory, Memory]] = set()  # inputs that cannot be told apart
        self._by_geometry: dict[tuple[Any, ...], Value] = {}

    def add(self, value: Value, real: Tensor, is_symbolic: bool) -> None:
        storage = real.untyped_storage()
        if value.view is None:
            if address_of(storage) not in self.storages:
                self.storages[address_of(storage)] = StorageWeakRef(storage)
            value.memory.storage = self.storages[address_of(storage)]
            self.memories[value.memory] = None
        if not is_symbolic:
            known = self._by_geometry.setdefault(_geometry(real, storage), value)
            if known.memory is not value.memory:
                self.ties.add((known.memory, value.memory))

    def find(self, tensor: Tensor) -> Value | None:
        if id(tensor) in self.by_id:
            return self.by_id[id(tensor)][1]
        storage = tensor.untyped_storage()
        value = vars(storage).get("value") or self._by_geometry.get(_geometry(tensor, storage))
        return value if value is not None and value.memory in self.memories else None

    def forget_nodes(self) -> None:
        """A template keeps the table, which would keep the graph."""
        for value in (*self._by_geometry.values(), *(each.base for each in self.memories)):
            value.node = None
