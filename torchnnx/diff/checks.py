"""The checks of a function to differentiate, of its input and of what it returns."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from torchnnx._base.checks import check_companion, check_tensor, describe
from torchnnx.diff.environment import dressed_like, undressed

Points: TypeAlias = Tensor | Sequence[Tensor]


def check_call(function: str, name: str, f: Any, x: Any, *, batched: bool) -> None:
    if not callable(f):
        raise TypeError(f"{function}: {name} must be a function or a module, got {describe(f)}")
    check_tensor(function, "x", x)
    if batched and x.ndim == 0:
        raise ValueError(f"{function}: x has no axes; expected (B, ...), with a batch axis first")


def _parts(function: str, x: Any) -> Sequence[Any]:
    if not isinstance(x, (tuple, list)):
        return [x]
    if not x:
        raise ValueError(f"{function}: x is an empty {type(x).__name__}; expected tensors")
    return x


def joined(function: str, f: Any, x: Any) -> tuple[Callable[[Tensor], Tensor], Tensor]:
    """`f` and `x`, checked. A tuple becomes one matrix, and `f` a function of that."""
    parts = _parts(function, x)
    for part in parts:
        check_call(function, "f", f, part, batched=True)
    if isinstance(x, Tensor):
        return f, x
    for i, part in enumerate(parts[1:], 1):
        check_companion(function, f"x[{i}]", part, "x[0]", parts[0])
        if part.shape[0] != parts[0].shape[0]:
            raise ValueError(
                f"{function}: x[{i}] has {part.shape[0]} rows, but x[0] has {parts[0].shape[0]}"
            )
    sizes = [math.prod(part.shape[1:]) for part in parts]
    starts = [0, *itertools.accumulate(sizes)]

    def of_matrix(matrix: Tensor) -> Tensor:
        columns = [matrix[:, starts[i] : starts[i + 1]].clone() for i in range(len(parts))]
        y: Tensor = f(*[dressed_like(p, columns[i].view(p.shape)) for i, p in enumerate(parts)])
        return y

    flat = [undressed(part).reshape(part.shape[0], sizes[i]) for i, part in enumerate(parts)]
    return of_matrix, torch.cat(flat, 1)


def split_like(function: str, x: Any, v: Any) -> list[tuple[Any, Any]]:
    """Each tensor of `x` with its direction."""
    points, directions = _parts(function, x), v if isinstance(v, (tuple, list)) else [v]
    if len(points) != len(directions):
        raise ValueError(f"{function}: x has {len(points)} tensors, but v has {len(directions)}")
    return [(point, directions[i]) for i, point in enumerate(points)]


def checked_output(function: str, name: str, y: Any, batch: int | None = None) -> Tensor:
    if isinstance(y, (tuple, list)):
        raise TypeError(
            f"{function}: {name} returned a {type(y).__name__} of {len(y)}; expected one tensor "
            "(join several outputs with torch.cat or torch.stack)"
        )
    check_tensor(function, f"the output of {name}", y)
    if batch is not None and (y.ndim == 0 or y.shape[0] != batch):
        raise ValueError(
            f"{function}: {name} returned shape {tuple(y.shape)}, which lacks the batch axis; "
            f"expected ({batch}, ...), one row for each row of x"
        )
    return undressed(y)


def check_direction(function: str, v: Any, name: str, like: Tensor) -> None:
    check_companion(function, "v", v, name, like, autocast=True)
    if v.shape != like.shape:
        raise ValueError(
            f"{function}: v has shape {tuple(v.shape)}; expected {tuple(like.shape)}, "
            f"the shape of {name}"
        )
