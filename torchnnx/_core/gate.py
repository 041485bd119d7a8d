"""The one place that decides whether a call may go straight to its kernel.

The dispatcher's round trips through Python cost more than a small kernel, so plain eager tensors
skip it. Both ways run the same kernels and the same rules.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from torch import Tensor, is_grad_enabled
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from torchnnx._base import internals
from torchnnx._base.dtypes import as_under_autocast
from torchnnx._core.redirection import modes_leave_our_ops_alone
from torchnnx._kernels.backend import cpu

T = TypeVar("T")
Saved = TypeVar("Saved", bound=Tensor | None)

DISPATCH, RUN, RECORD = "dispatch", "run", "record"


def make_gate(*watchers: Callable[[], Any]) -> Callable[[tuple[Any, ...]], str]:
    """`way` less its first test, with further reasons to answer `DISPATCH`."""
    return cpu.make_gate(
        (
            (DISPATCH, RUN, RECORD),
            (internals.transforms_active, internals.is_jit_tracing, *watchers),
            ("is_cpu", "is_cuda"),
            (internals.has_storage,),  # which the wrappers of vmap and `func.grad` lack
            (Tensor.is_neg, internals.is_lazy_zero),
            ("requires_grad",),
            (is_grad_enabled,),
        )
    )


_gate, _gate_past_watchers = make_gate(internals.dispatch_mode_count), make_gate()


def way(args: tuple[Any, ...], past_watchers: bool = False) -> str:
    """`DISPATCH` if a transform, mode, tracer, subclass or tangent could have a say in a call.

    Otherwise `RECORD` if autograd has to record it, and else `RUN`. `args` begin with the call's
    tensors. `past_watchers` ignores dispatch modes, such as `FlopCounterMode`.
    """
    if is_dynamo_compiling() or forward_ad._current_level >= 0:
        return DISPATCH
    if internals.function_mode_enabled() and not modes_leave_our_ops_alone():
        return DISPATCH
    return _gate_past_watchers(args) if past_watchers else _gate(args)


def spared(x: Saved, *others: Tensor | None) -> Saved:
    """A copy of x if an op on it and the others may save it, so that x stays free to be changed."""
    if x is None or not is_grad_enabled():
        return x
    # A transform hides `requires_grad`, and a tangent has its own.
    is_hidden = not is_dynamo_compiling() and internals.transforms_active()
    records = x.requires_grad or any(each is not None and each.requires_grad for each in others)
    return cast(Saved, x.clone()) if records or is_hidden or internals.in_dual_level() else x


def is_plain(x: Tensor) -> bool:
    """Whether nothing but a plain tangent could have a say in a call on x."""
    if is_dynamo_compiling() or (
        internals.function_mode_enabled() and not modes_leave_our_ops_alone()
    ):
        return False
    gate = (
        _gate_past_watchers
        if internals.dispatch_mode_count() and internals.is_captured()
        else _gate
    )
    if gate((x,)) is DISPATCH:
        return False
    return not internals.in_dual_level() or gate((internals.unpack_dual(x, 0)[1],)) is not DISPATCH


def observed(label: str, call: Callable[..., T], *args: Any) -> T:
    """Runs a kernel under the name that the dispatcher would have given the profiler."""
    if internals.profiler_enabled():
        with internals.profiler_event(label):
            return call(*args)
    return call(*args)


def with_casts(call: Callable[..., T], args: Sequence[Any]) -> T:
    """Calls an op that follows autocast."""
    args = [as_under_autocast(arg) if isinstance(arg, Tensor) else arg for arg in args]
    with internals.without_autocast():
        return call(*args)
