"""Whether each row of a result depends on its own row of the input alone.

The rules of the jets prove that as they go. Where they cannot, backward passes test it. Every pair
of rows is told apart by one of these passes, so none is missed by chance.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from torchnnx._ops.jet.refusal import refuse
from torchnnx.diff.graph import Dependents

_FACTORS = [sign * 2.0**power for power in range(-3, 5) for sign in (1, -1)]  # which never round
_FACTOR_BITS = 4


def uneven_like(tensor: Tensor) -> Tensor:
    """Numbers near 1, along which no symmetry of a function cancels its derivatives."""
    steps = torch.arange(tensor.numel(), device=tensor.device)
    turn = steps.cos() * 1j if tensor.is_complex() else 0
    return (steps.sin() / 4 + (turn + 1)).to(tensor.dtype).view(tensor.shape)


def scales_apart(
    linear: Callable[..., Tensor], inputs: Sequence[Tensor], owners: Sequence[Tensor], count: int
) -> bool:
    """Whether scaling each of `count` owners' share of the inputs scales its share of the result.

    `owners` has each element's number, for each input and then for the result. Each pass takes the
    factors from one digit of these numbers.
    """
    result = linear(*inputs)
    factors, underflow = result.new_tensor(_FACTORS), 64 * torch.finfo(result.dtype).tiny
    for shift in range(0, (count - 1).bit_length(), _FACTOR_BITS):
        *scaled, expected = [
            tensor * factors[(numbers >> shift) % len(factors)].to(tensor)
            for tensor, numbers in zip([*inputs, result], owners, strict=True)
        ]
        if not torch.allclose(linear(*scaled), expected, 0, underflow, equal_nan=True):
            return False
    return True


def _subsets(size: int, device: torch.device) -> Tensor:
    """Flags, (subsets, size). Whichever two rows are named, a subset has the first alone.

    The flags of a row are the bits of its number, and those of its count of zero bits.
    """

    def bits(numbers: Tensor, count: int) -> Tensor:
        return torch.stack([(numbers >> i) & 1 for i in range(count)])

    count = next(n for n in range(64) if size <= 1 << n)
    digits = bits(torch.arange(size, device=device), count)
    return torch.cat([digits, bits(count - digits.sum(0), count.bit_length())]) == 1


def _along(axis: int, values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.ndim - 1 - axis))


def _balanced(y: Tensor) -> Tensor:
    """A cotangent under which an output in large units does not drown the others."""
    sizes = y.detach().abs().nan_to_num(0, 0).amax(0)
    return uneven_like(y) / sizes.clamp(1, torch.finfo(y.dtype).max ** 0.5)


def _responses(y: Tensor, offset: Tensor, order: int, cotangent: Tensor) -> Tensor:
    """(orders, B, coordinates): a row may read another where only a higher derivative shows it."""
    found = []
    for n in range(1, order + 1):
        if y.requires_grad:
            (y,) = torch.autograd.grad(
                y, offset, cotangent, True, n < order, materialize_grads=True
            )
        else:
            y = torch.zeros_like(offset)
        found.append(y.detach().reshape(offset.shape[0], -1))
        cotangent = uneven_like(offset)
    return torch.stack(found)


def _reaches_others(gradient: Tensor | None, chosen: Tensor) -> Tensor:
    """Whether a gradient has strayed from the chosen rows, on whichever axis these may lie."""
    size, shape = chosen.shape[0], () if gradient is None else gradient.shape
    axes = [axis for axis, count in enumerate(shape) if count % size == 0]
    if gradient is None or not axes:
        return chosen.new_zeros(())
    is_reached = gradient.detach().abs() > 0
    each = [is_reached.movedim(axis, 0).reshape(size, is_reached.numel() // size) for axis in axes]
    return torch.stack([(rows.any(1) & ~chosen).any() for rows in each]).all()


def _blamed(
    graph: Dependents, y: Tensor, chosen: Tensor, run: Callable[[], Any]
) -> dict[str, Tensor]:
    """For each op's name, whether it is where the gradient of the chosen rows strays."""
    flags: dict[str, Tensor] = {}

    def watch(node: Any, made: Sequence[Any], received: Sequence[Any]) -> None:
        edges, name = zip(made, node.next_functions, strict=False), graph.name_of(node)
        after, before = (
            torch.stack([_reaches_others(each, chosen) for each in side]).any()
            for side in ([g if graph.include(edge[0]) else None for g, edge in edges], received)
        )
        flags[name] = flags.get(name, False) | (after & ~before)

    with contextlib.ExitStack() as hooks:
        for node in graph.upstream_of(y):
            hooks.enter_context(node.register_hook(functools.partial(watch, node)))
        run()
    return flags


def checked_rows(
    name: str,
    y: Tensor,
    offset: Tensor,
    order: int,
    variable: Any = None,
    suspects: Sequence[str] = (),
) -> Tensor:
    """A negative zero, which raises when it is computed if the rows of `y` are mixed.

    A cotangent that is zero in some rows must leave these rows of the gradient alone. That holds
    even where a hook or a Function makes the backward pass nonlinear. Under Dynamo there is no
    `variable`. `suspects` are the ops whose rules could not follow the rows.
    """
    size, zero = y.shape[0], y.new_full((), -0.0)
    if size < 2 or y.numel() == 0 or offset.numel() == 0:
        return zero
    reads_numbers = variable is not None and variable.can_read_numbers()
    weights, respond = _balanced(y), functools.partial(_responses, y, offset, max(order, 1))
    rows = torch.arange(size, device=y.device)
    if reads_numbers and scales_apart(
        respond, [weights], [_along(0, rows, y), rows[:, None]], size
    ):
        return zero
    at_rest = respond(torch.zeros_like(y))

    def moved(chosen: Tensor, axis: int = 0) -> Tensor:
        """(orders, B, coordinates). A row that an infinite slope makes NaN has not moved."""
        change = respond(weights * _along(axis, chosen, y)) - at_rest
        return change.abs().nan_to_num(0)

    subsets = _subsets(size, y.device)
    changes = torch.stack([moved(chosen) for chosen in subsets.unbind()])
    # What cancels but for rounding, as the batch's maximum does in a stable formula, is no mixing.
    # A half type's rounding would hide real mixing, and so would another coordinate's large scale.
    is_double = y.dtype is offset.dtype is torch.float64
    eps = torch.finfo(y.dtype if is_double else torch.float32).eps
    sizes = changes.amax(0).cummax(0)[0]
    scale = torch.minimum(sizes.amax(1, keepdim=True), sizes.amax(2, keepdim=True))
    rounding = scale * 8 * eps * (rows[-1] + 1).sqrt()
    strays = ((changes > rounding) & ~subsets[:, None, :, None]).flatten(1).any(1)
    is_mixed = strays.any()
    if reads_numbers and not is_mixed:
        return zero

    chosen = subsets.index_select(0, strays.byte().argmax()[None])[0]
    for axis in [axis for axis in range(1, y.ndim) if y.shape[axis] == size]:
        is_here = is_mixed & ~((moved(chosen, axis) > rounding) & ~chosen[:, None]).any()
        text = f"{name}: f returned the batch on axis {axis}; expected the batch axis first"
        zero, is_mixed = zero + refuse(is_here, is_here[None], text, [""]), is_mixed & ~is_here
    graph = variable.graph if variable else Dependents(get_gradient_edge(offset).node)
    blamed = _blamed(graph, y, chosen, lambda: moved(chosen)) | dict.fromkeys(suspects, is_mixed)
    text = (
        f"{name}: f mixes the rows of the batch in {{}}, so a row has no derivatives of its own. "
        "Put batch norm in eval mode, detach what other rows contribute, or pass all the rows "
        "that belong together as one"
    )
    return zero + refuse(is_mixed, torch.stack([*blamed.values(), is_mixed]), text, [*blamed])
