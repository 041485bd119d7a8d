"""Keeps autograd from taking a norm or a distance for flat where it is zero.

Its first derivative there is 0 by convention. With the second one 0 too, `exp(-norm(x) ** 2)` would
have the Laplacian 0 at the origin. So a square is added there, of the differences times a factor
that overflows. It and its slope are 0, and so are its higher derivatives unless the zero moves.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from torchnnx._base import internals
from torchnnx._core.redirection import CORRECTING, Redirection, Table
from torchnnx.diff.packing import real_parts
from torchnnx.diff.rules.table import spellings

_NAMES = "norm vector_norm matrix_norm std std_mean abs absolute dist cdist pdist pairwise_distance"
LENGTHS = {function: name for name in _NAMES.split() for function in spellings(name)}


def _differences(name: str, tensors: Sequence[Tensor], dim: Any) -> tuple[Tensor, list[int]]:
    """What the call takes the length of, and along which axes."""
    x, other = tensors[0], tensors[-1]
    if name in ("abs", "absolute"):
        return x[..., None], [-1]
    if name == "cdist":
        return x.unsqueeze(-2) - other.unsqueeze(-3), [-1]
    if name == "pdist":
        pairs = torch.triu_indices(x.shape[0], x.shape[0], 1, device=x.device)
        return x[pairs[0]] - x[pairs[1]], [-1]
    x = torch.atleast_1d(x - other if name in ("dist", "pairwise_distance") else x)
    if dim is None or isinstance(dim, bool):
        dim = {"matrix_norm": [-2, -1], "pairwise_distance": [-1]}.get(name, [])
    axes = ([dim] if isinstance(dim, int) else [*dim]) or [*range(x.ndim)]
    if name in ("std", "std_mean"):
        return x - functools.reduce(lambda t, axis: t.narrow(axis, 0, 1), axes, x), axes
    return x, axes


def marked(
    name: str,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    result: Any,
    reads_numbers: bool,
) -> Any:
    """The `result` of a call of one of the `LENGTHS`, with the square."""
    y = result[0] if isinstance(result, tuple) else result
    tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
    is_kink = name in ("abs", "absolute") and not tensors[0].is_complex()
    if is_kink or not y.requires_grad or tensors[0].numel() == 0:
        return result
    if reads_numbers:
        with torch.no_grad():  # cdist's matrix product would round a zero to another number
            exact: Any = {"compute_mode": "donot_use_mm_for_euclid_dist"}
            if (torch.cdist(tensors[0], tensors[1], **exact) if name == "cdist" else y).all():
                return result
    place = 1 if name.startswith("std") else 2 if name.endswith("norm") else len(args)
    dim = args[place] if place < len(args) else kwargs.get("dim", kwargs.get("axis"))
    # A checkpoint counts what is saved, and it recomputes without this.
    is_counted = not torch.compiler.is_compiling() and internals.saved_tensor_hooks()
    with saved_tensors_hooks(_same, _same) if is_counted else contextlib.nullcontext():
        x, axes = _differences(name, tensors, dim)
        x, most = x.where((x != 0).sum(axes, True) == 0, 0), torch.finfo(x.dtype).max
        for part in real_parts(x):
            y = y + (part * most * most).square().sum(axes).reshape(y.shape).to(y.dtype)
    return (y, *result[1:]) if isinstance(result, tuple) else y


def _same(tensor: Tensor) -> Tensor:
    return tensor


class _Marking(Redirection):
    """It has no routes, but our ops take their plain ways under no other kind of mode."""

    @internals.keep_dynamo_out
    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if getattr(function, "__name__", "") == "norm":  # Dynamo cannot find it in a dict
            return marked("norm", args, kwargs or {}, result, False)
        if function in LENGTHS:
            return marked(LENGTHS[function], args, kwargs or {}, result, False)
        return result


def marking(f: Callable[[Tensor], Any], x: Tensor) -> Any:
    """`f(x)`, where no tape sees the calls."""
    with _Marking(Table({}, CORRECTING)):
        return f(x)
