"""The checks of a function to differentiate, of its input and of what it returns."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from torchnnx._base.checks import check_companion, check_tensor, describe
from torchnnx._base.dtypes import FLOATS
from torchnnx.diff.environment import dressed_like, undressed
from torchnnx.diff.packing import Packing, each_leaf, is_discrete, leaves

Points: TypeAlias = Tensor | Sequence[Tensor]
# A tensor, or tuples, lists and dicts of them.
Tensors: TypeAlias = Any

_OUTPUT_DTYPES = (*FLOATS, torch.complex64, torch.complex128)


def moving_parts(function: str, name: str, f: Any, x: Any) -> dict[str, Tensor]:
    """The tensors of `x` that have coordinates, by their paths. `name` is that of `f`."""
    if not callable(f):
        raise TypeError(f"{function}: {name} must be a function or a module, got {describe(f)}")
    parts = leaves(x, "x")
    if not parts:
        raise ValueError(f"{function}: x is an empty {type(x).__name__}; expected tensors")
    moving = {path: part for path, part in parts.items() if not is_discrete(part)} or parts
    for part in moving.values():
        check_tensor(function, "x", part)
    return moving


def as_one(function: str, f: Any, x: Any, *, batched: bool) -> tuple[Any, Tensor, Packing]:
    """`f` as a function of one tensor, and that tensor. A tuple `x` is passed as `f(*x)`."""
    packing = Packing(x, batched=batched)
    if isinstance(x, Tensor):
        return f, x, packing
    (lead_path, lead), *others = [(p, t) for p, t in leaves(x, "x").items() if not is_discrete(t)]
    for path, part in others:
        if part.device != lead.device:
            check_companion(function, path, part, lead_path, lead)

    def of_one(tensor: Tensor) -> Any:
        parts = packing.unpacked(tensor, lambda indices: undressed(indices).clone())
        return called(f, each_leaf(dressed_like, x, parts))

    return of_one, packing.packed(), packing


def called(f: Any, x: Any) -> Any:
    return f(*x) if isinstance(x, (tuple, list)) else f(x)


def joined(function: str, f: Any, x: Any, name: str = "f") -> tuple[Callable[..., Any], Tensor]:
    """`f` and a batch `x`, checked. A tuple becomes one matrix, and `f` a function of that."""
    if isinstance(x, dict):  # its coordinates would have no order
        check_tensor(function, "x", x)
    (lead_path, lead), *others = parts = [*moving_parts(function, name, f, x).items()]
    if any(undressed(part).ndim == 0 for _, part in parts):
        raise ValueError(f"{function}: x has no axes; expected (B, ...), with a batch axis first")
    for path, part in others:
        check_companion(function, path, part, lead_path, lead)
        if part.shape[0] != lead.shape[0]:
            raise ValueError(
                f"{function}: {path} has {part.shape[0]} rows, but {lead_path} has {lead.shape[0]}"
            )
    return as_one(function, f, x, batched=True)[:2]


def checked_output(function: str, name: str, y: Any, batch: int | None = None) -> Tensors:
    parts = leaves(y)
    if not parts:
        raise TypeError(f"{function}: {name} returned no tensor, but {describe(y)}")
    for path, part in parts.items():
        check_tensor(function, f"the output{path} of {name}", part, _OUTPUT_DTYPES)
        if batch is not None and (part.ndim == 0 or part.shape[0] != batch):
            raise ValueError(
                f"{function}: {name} returned shape {tuple(part.shape)}{path and ' as ' + path}, "
                f"which lacks the batch axis; expected ({batch}, ...), one row for each row of x"
            )
    return y


class Packed:
    """Calls `f`, checks its output and makes one real tensor of it. `packing` undoes that."""

    packing: Packing

    def __init__(self, function: str, f: Any, batch: int | None) -> None:
        self._function, self._f, self._batch = function, f, batch

    def __call__(self, x: Tensor) -> Tensor:
        y = checked_output(self._function, "f", self._f(x), self._batch)
        self.packing = Packing(y, batched=self._batch is not None)
        return self.packing.packed()


def checked_direction(function: str, v: Any, name: str, like: Any) -> dict[str, Tensor]:
    """The tensors of `v` by their paths in `like`. An integer tensor needs none, or takes None."""
    models, given = leaves(like), leaves(v)
    paths = [path for path, model in models.items() if not is_discrete(model)]
    if not isinstance(v, dict) and not isinstance(like, dict) and len(given) == len(paths):
        is_flat = all(path.count("[") <= 1 and "'" not in path for path in (*given, *paths))
        given = dict(zip(paths, given.values(), strict=True)) if is_flat else given
    for path in [path for path in models if path not in paths and path in given]:
        if (unused := given.pop(path)) is not None and not is_discrete(unused):
            raise TypeError(f"{function}: {name}{path} holds integers; expected None for v{path}")
    if sorted(given) != sorted(paths):
        raise ValueError(
            f"{function}: {name} has {len(paths)} tensors{_listed(paths)}, "
            f"but v has {len(given)}{_listed([*given])}"
        )
    for path in paths:
        _check_like(function, f"v{path}", given[path], name + path, models[path])
    return given


def _listed(paths: Sequence[str]) -> str:
    return f" ({', '.join(paths):.200})" if any(paths) else ""


def _check_like(function: str, path: str, v: Any, name: str, like: Tensor) -> None:
    if like.dtype.is_complex:
        check_tensor(function, path, v, [like.dtype])
        v, like = v.real, like.real
    check_companion(function, path, v, name, like, autocast=True)
    if v.shape != like.shape:
        raise ValueError(
            f"{function}: {path} has shape {tuple(v.shape)}; expected {tuple(like.shape)}, "
            f"the shape of {name}"
        )
