"""Products with a Jacobian, and the gradient penalty.

Each calls `f` once, and its results are differentiable with respect to `x`, `v` and whatever
`f` uses.
"""

import numbers

from torch import Tensor

from torchnnx._base.checks import describe
from torchnnx._base.dtypes import widened
from torchnnx.diff.checks import check_call, check_direction, checked_output
from torchnnx.diff.variable import Function, Variable, differentiating


def value_and_vjp(f: Function, x: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """`f(x)` and `v @ J`, where `v` has the shape of `f(x)` and the product that of `x`."""
    check_call("value_and_vjp", "f", f, x, batched=False)

    def body(variable: Variable) -> tuple[Tensor, ...]:
        y = checked_output("value_and_vjp", "f", variable.call(f))
        check_direction("value_and_vjp", v, "the output of f", y)
        return y, variable.pull(y, v)

    value, product = differentiating(x, body)
    return value, product


def value_and_jvp(f: Function, x: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """`f(x)` and `J @ v`, where `v` has the shape of `x` and the product that of `f(x)`."""
    check_call("value_and_jvp", "f", f, x, batched=False)
    check_direction("value_and_jvp", v, "x", x)

    def body(variable: Variable) -> tuple[Tensor, ...]:
        y = checked_output("value_and_jvp", "f", variable.call(f))
        return y, variable.push(y, v)

    value, product = differentiating(x, body)
    return value, product


def gradient_penalty(critic: Function, x: Tensor, *, target: float = 1.0) -> Tensor:
    """The mean over the batch of `(|d critic / d x| - target)**2`; `target=0` gives R1.

    The critic's outputs are summed, and the norm is each sample's L2 norm. `x` is used as it is:
    for WGAN-GP, interpolate first. A sample whose gradient is zero adds `target**2` to the
    mean's sum, and nothing to the penalty's gradient.
    """
    check_call("gradient_penalty", "critic", critic, x, batched=True)
    if not isinstance(target, numbers.Real) or isinstance(target, bool):
        raise TypeError(f"gradient_penalty: target must be a number, got {describe(target)}")
    if not 0 <= target < float("inf"):
        raise ValueError(f"gradient_penalty: target must be finite and at least 0, got {target}")

    def body(variable: Variable) -> tuple[Tensor, ...]:
        y = checked_output("gradient_penalty", "critic", variable.call(critic), x.shape[0])
        return (variable.pull(y),)

    gradient = widened(differentiating(x, body)[0])
    squares = gradient * gradient
    if x.ndim > 1:
        squares = squares.sum(tuple(range(1, x.ndim)))
    terms = (_root(squares) - target).square() if target else squares
    return (terms.sum() / max(x.shape[0], 1)).to(x.dtype)


def _root(squares: Tensor) -> Tensor:
    """The square root, with every derivative zero at 0, as befits a norm."""
    is_zero = squares == 0
    return squares.masked_fill(is_zero, 1).sqrt().masked_fill(is_zero, 0)
