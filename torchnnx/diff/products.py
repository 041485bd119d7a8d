"""Products with a Jacobian, and the gradient penalty.

Each calls `f` once, and its results are differentiable with respect to `x`, `v` and whatever
`f` uses.
"""

import numbers
from collections.abc import Callable
from typing import Any

from torch import Tensor

from torchnnx._base.checks import describe
from torchnnx._base.dtypes import widened
from torchnnx._core.kinds import total
from torchnnx.diff.arguments import (
    Packed,
    Points,
    Tensors,
    as_one,
    checked_direction,
    checked_output,
    joined,
    moving_parts,
)
from torchnnx.diff.environment import undressed
from torchnnx.diff.packing import each_leaf, leaves, real_parts
from torchnnx.diff.variable import Variable, differentiating


def value_and_vjp(f: Callable[..., Any], x: Tensors, v: Tensors) -> tuple[Tensors, Tensors]:
    """`f(x)` and `v @ J`, where `v` has the structure of `f(x)` and the product that of `x`.

    A tuple `x` is passed as `f(*x)`, and a dict as `f(x)`.
    """
    moving_parts("value_and_vjp", "f", f, x)
    f, point, inputs = as_one("value_and_vjp", f, x, batched=False)
    packed = Packed("value_and_vjp", f, None)

    def body(variable: Variable) -> tuple[Tensor, ...]:
        y = variable.call(packed)
        given = checked_direction("value_and_vjp", v, "the output of f", packed.packing.tree)
        return y, variable.pull(y, packed.packing.packed(given))

    value, product = differentiating(point, body)
    return packed.packing.unpacked(value), inputs.unpacked(product)


def value_and_jvp(f: Callable[..., Any], x: Tensors, v: Tensors) -> tuple[Tensors, Tensors]:
    """`f(x)` and `J @ v`, where `v` has the structure of `x` and the product that of `f(x)`.

    A tuple `x` is passed as `f(*x)`, and a dict as `f(x)`.
    """
    moving_parts("value_and_jvp", "f", f, x)
    f, point, inputs = as_one("value_and_jvp", f, x, batched=False)
    tangent = inputs.packed(checked_direction("value_and_jvp", v, "x", x))
    packed = Packed("value_and_jvp", f, None)

    def body(variable: Variable) -> tuple[Tensor, ...]:
        y = variable.call(packed)
        return y, variable.push(y, tangent)

    value, product = differentiating(point, body)
    return packed.packing.unpacked(value), packed.packing.unpacked(product)


def gradient_penalty(critic: Callable[..., Any], x: Points, *, target: float = 1.0) -> Tensors:
    """The mean over the batch of `(|d critic / d x| - target)**2`; `target=0` gives R1.

    Each tensor that the critic returns is summed and gets a penalty, and the norm is each sample's
    L2 norm. `x` is used as it is: for WGAN-GP, interpolate first. A sample whose gradient is zero
    adds `target**2` to the mean's sum, and nothing to the penalty's gradient.
    """
    critic, point = joined("gradient_penalty", critic, x, "critic")
    if not isinstance(target, numbers.Real) or isinstance(target, bool):
        raise TypeError(f"gradient_penalty: target must be a number, got {describe(target)}")
    if not 0 <= target < float("inf"):
        raise ValueError(f"gradient_penalty: target must be finite and at least 0, got {target}")
    outputs = []

    def body(variable: Variable) -> tuple[Tensor, ...]:
        y = checked_output("gradient_penalty", "critic", variable.call(critic), point.shape[0])
        outputs.append(each_leaf(undressed, y))
        parts = [part for each in leaves(outputs[0]).values() for part in real_parts(each)]
        return tuple([variable.pull(part) for part in parts])

    gradients = [widened(each) for each in differentiating(point, body)]

    def penalty(y: Tensor) -> Tensor:
        squares = total([part * part for part in gradients[: 1 + y.dtype.is_complex]])
        del gradients[: 1 + y.dtype.is_complex]
        if point.ndim > 1:
            squares = squares.sum(tuple(range(1, point.ndim)))
        terms = (_root(squares) - target).square() if target else squares
        return (terms.sum() / max(point.shape[0], 1)).to(point.dtype)

    return each_leaf(penalty, outputs[0])


def _root(squares: Tensor) -> Tensor:
    """The square root, with every derivative zero at 0, as befits a norm."""
    is_zero = squares == 0
    return squares.masked_fill(is_zero, 1).sqrt().masked_fill(is_zero, 0)
