"""Which axes of a tensor a window slides over, for the ops that have no weight to tell them."""

from typing import Any

from torch import Tensor

from torchnnx._base.checks import describe, is_integer, sequence_length


def pooled_rank(function: str, x: Tensor, kernel_size: Any) -> int:
    """An int pools every axis after the first two, and a sequence that many trailing axes."""
    if is_integer(kernel_size):
        if not 3 <= x.ndim <= 5:
            raise ValueError(
                f"{function}: x has shape {tuple(x.shape)}; with an int kernel_size expected "
                "(N, C, *spatial) with 1 to 3 spatial axes. Pass a sequence as kernel_size to "
                "use that many trailing axes"
            )
        return x.ndim - 2
    rank = sequence_length(kernel_size)
    if rank is None:
        raise TypeError(
            f"{function}: kernel_size must be an int or one int per spatial axis, "
            f"got {describe(kernel_size)}"
        )
    if not 1 <= rank <= min(3, x.ndim):
        raise ValueError(
            f"{function}: kernel_size is {kernel_size} and x has shape {tuple(x.shape)}; "
            "expected 1 to 3 entries, and no more than x has axes"
        )
    return rank


def as_batch(x: Tensor, rank: int) -> Tensor:
    """`x` with exactly two axes before its last `rank`."""
    while x.ndim < rank + 2:
        x = x.unsqueeze(0)
    return x.flatten(0, -rank - 2)
