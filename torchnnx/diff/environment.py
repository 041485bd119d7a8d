"""What lets a user's function run while it is differentiated, as it would anywhere else."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchnnx._base.internals import PLAIN_TYPES, wraps_other_tensors
from torchnnx._core.redirection import Declined, Route


def tensors_in(values: Any) -> Iterator[Tensor]:
    if isinstance(values, Tensor):
        yield values
    elif isinstance(values, (tuple, list)):
        for value in values:
            yield from tensors_in(value)


def _is_dressed(tensor: Tensor) -> bool:
    """Whether it is an ordinary tensor with a class of its own, and perhaps attributes."""
    if type(tensor) in PLAIN_TYPES or isinstance(tensor, torch.nn.Parameter):
        return False
    return not wraps_other_tensors(type(tensor))


def undressed(tensor: Tensor) -> Tensor:
    """Our own calls would lose the attributes that its class's methods need."""
    return Tensor.as_subclass(tensor, Tensor) if _is_dressed(tensor) else tensor


def dressed_like(model: Tensor, tensor: Tensor) -> Tensor:
    if _is_dressed(model):
        tensor = tensor.as_subclass(type(model))
        vars(tensor).update(vars(model))
    return tensor


def _already_required(args: Sequence[Any], kwargs: Any, algorithm: str = "auto") -> Any:
    """`f` may take its argument for a leaf, since only a leaf's flag can be set."""
    given: list[Any] = [*args, *kwargs.values(), True]
    tensor, flag = given[:2]
    return (lambda: tensor) if flag and tensor.requires_grad else Declined("the flag changes")


LEAF_ROUTES: dict[Any, Route] = dict.fromkeys(
    [Tensor.requires_grad.__set__, Tensor.requires_grad_],  # type: ignore[attr-defined]
    _already_required,
)


class AfterInference(TorchFunctionMode):
    """Autograd needs `inference_mode` off. Then its tensors can be neither saved nor changed."""

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        def usable(value: Any) -> Any:
            if type(value) in (tuple, list):
                return type(value)(map(usable, value))
            return value.clone() if isinstance(value, Tensor) and value.is_inference() else value

        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        tensors = [*tensors_in([args, *kwargs.values()])]
        writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        if any(each.requires_grad and not each.is_inference() for each in tensors):
            args = [*args[:writes], *map(usable, args[writes:])]
            kwargs = {key: usable(value) for key, value in kwargs.items()}
        elif writes and tensors and tensors[0].is_inference():
            with torch.inference_mode():
                return function(*args, **kwargs)
        return function(*args, **kwargs)
