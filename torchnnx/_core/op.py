"""What the declaration of an op states."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Generic, TypeAlias, TypeVar

from torch import Tensor
from typing_extensions import dataclass_transform

from torchnnx._core.batching import fold, mapped_first, unfold
from torchnnx._core.schema import Schema

Result = TypeVar("Result")
Gradients: TypeAlias = tuple[Tensor | None, ...]  # one for each tensor argument


@dataclass_transform()
class Op(Generic[Result]):
    """A subclass is an op, and an instance is one call of it. `declare` derives all the rest.

    The fields are the arguments, tensors first. `wanted`, `tangent` and `dims` in the rules have
    the same fields, holding a flag, a tangent or None, and a mapped axis or None for each tensor.
    """

    name: ClassVar[str]  # in torch.ops.torchnnx
    schema: ClassVar[Schema]
    call: ClassVar[Callable[..., Any]]  # what `declare` returned
    follows_autocast: ClassVar[bool] = False
    is_linear: ClassVar[bool] = False  # in its first tensor, which then need not be saved
    unsaved: ClassVar[Sequence[str]] = ()  # the tensors that no derivative rule reads
    has_factors: ClassVar[bool] = False  # only the other's gradient reads each of the first two
    keeps: ClassVar[bool] = False  # the rules read the last result, as `kept`
    has_residual: ClassVar[bool] = False  # that is a second result, for the rules alone
    reads_shape: ClassVar[bool] = False  # they read the first tensor's shape, as `first_shape`

    # Set for the derivative rules.
    node: Any
    kept: Tensor
    edge: ClassVar[Any] = None  # see `goes_through_result`
    first_shape: Sequence[int]

    def __init_subclass__(cls, name: str = "") -> None:
        dataclasses.dataclass(cls, eq=False, repr=False)
        if name:
            cls.name = name
            cls.schema = Schema(cls)

    def allocate(self) -> Result:
        """The shape function: the results, left empty. It is the fake kernel too."""
        raise NotImplementedError

    def fill(self, result: Result) -> None:
        """The kernel."""
        raise NotImplementedError

    def compute(self) -> Result:
        """An op whose kernel may allocate for itself has this in place of `fill`."""
        result = self.allocate()
        self.fill(result)
        return result

    def compute_value(self) -> Tensor:
        """The first result of an op that `has_residual`, for a call that no rule will follow."""
        result: Any = self.compute()
        return result[0]

    def products(self) -> int:
        """The multiply-adds that `FlopCounterMode` counts: those of matrix products."""
        return 0

    def saved(self, args: tuple[Any, ...], result: Any) -> tuple[Tensor | None, ...]:
        """What the derivative rules find in place of each tensor, and then of `kept`."""
        tensors = [*args[self.schema.tensors]]
        for position in self.schema.unsaved:
            tensors[position] = None
        if self.keeps:
            tensors.append(result[-1] if type(result) is tuple else result)
        return tuple(tensors)

    def goes_through_result(self) -> bool:
        """Whether stock's derivatives are functions of the result, whose hooks see higher orders.

        `backward` then finds it as `edge`, as `jvp` always does. Unless the node's
        `edge_is_intact`, it may have been changed since, and only its place in the graph counts.
        """
        return False

    def spares_asking(self, flags: Sequence[bool], cotangent: Tensor) -> bool:
        """Whether a last pass does better to find all these gradients than to ask which count."""
        return False

    def backward(self, wanted: Any, cotangent: Tensor) -> Gradients:
        """Takes a cotangent per result. It is not called when all are absent."""
        raise NotImplementedError

    def jvp(self, tangent: Any) -> Any:
        """A tangent for each result but a residual."""
        raise NotImplementedError

    def batch(self, size: int, dims: Any) -> tuple[Any, int]:
        """The result of a single call, and its mapped axis. By default, more samples."""
        pairs = zip(self.tensors(), dims.tensors(), strict=True)
        tensors = [None if tensor is None else fold(tensor, dim, size, 0) for tensor, dim in pairs]
        return unfold(self.over(*tensors), size, 0)

    def batch_in_front(self, size: int, dims: Any) -> tuple[Any, int]:
        """`batch` for an op that takes any leading axes."""

        def moved(tensor: Any, dim: Any) -> Any:
            if isinstance(tensor, (list, tuple)):
                return [*map(moved, tensor, dim)]
            return None if tensor is None else mapped_first(tensor, dim, size)

        return self.over(*map(moved, self.tensors(), dims.tensors())), 0

    def tensors(self) -> tuple[Any, ...]:
        return tuple([getattr(self, name) for name in self.schema.tensor_names])

    def options(self) -> list[Any]:
        return [getattr(self, name) for name in self.schema.option_names]

    def over(self, *tensors: Any) -> Result:
        """The same op with the same options, on other tensors."""
        return type(self).call(*tensors, *self.options())
