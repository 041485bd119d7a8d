"""The one place that decides whether a call may go straight to its kernel.

The dispatcher's round trips through Python cost more than a small kernel, so plain eager tensors
skip it. Both ways run the same kernels and the same rules.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import Tensor, is_grad_enabled
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from torchnnx._checks import dtype_under_autocast
from torchnnx._core.internals import (
    PLAIN_TYPES,
    SPECIAL_KEYS,
    dispatch_mode_count,
    function_mode_enabled,
    is_jit_tracing,
    keys_of,
    only_sets_default_device,
    profiler_enabled,
    profiler_event,
    transforms_active,
    without_autocast,
)

T = TypeVar("T")

DISPATCH, RUN, RECORD = "dispatch", "run", "record"


def way(tensors: Sequence[Tensor | None], past_watchers: bool = False) -> str:
    """`DISPATCH` if a transform, mode, tracer, wrapper or tangent could have a say in the call.

    Otherwise `RECORD` if autograd has to record it, and else `RUN`. `past_watchers` ignores
    dispatch modes, such as `FlopCounterMode`.
    """
    if is_dynamo_compiling() or forward_ad._current_level >= 0:
        return DISPATCH
    if transforms_active() or is_jit_tracing() or (dispatch_mode_count() and not past_watchers):
        return DISPATCH
    if function_mode_enabled() and not only_sets_default_device():
        return DISPATCH
    records = False
    for tensor in tensors:
        if tensor is not None:
            if type(tensor) not in PLAIN_TYPES or keys_of(tensor).raw_repr() & SPECIAL_KEYS:
                return DISPATCH
            records = records or tensor.requires_grad
    return RECORD if records and is_grad_enabled() else RUN


def observed(label: str, kernel: Callable[[], T]) -> T:
    """Runs a kernel under the name that the dispatcher would have given the profiler."""
    if profiler_enabled():
        with profiler_event(label):
            return kernel()
    return kernel()


def with_casts(call: Callable[..., T], args: Sequence[Any]) -> T:
    """Calls an op that follows autocast."""
    args = [
        arg.to(dtype_under_autocast(arg))
        if isinstance(arg, Tensor) and arg.is_floating_point()
        else arg
        for arg in args
    ]
    with without_autocast():
        return call(*args)
