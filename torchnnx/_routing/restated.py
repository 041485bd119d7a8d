"""The routes of the ops that keep stock's kernels and get our derivatives."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchnnx._base import internals
from torchnnx._base.borrowing import borrowed
from torchnnx._core.redirection import Declined, Route, Table, call_unredirected, redirected
from torchnnx._core.restated import RESTATED
from torchnnx._ops import restated  # noqa: F401 (it declares them)
from torchnnx.functional._stand_in import route_through

_DTYPES = {each for each in vars(torch).values() if isinstance(each, torch.dtype)}
_STOCK_IS_RIGHT = Declined("stock's derivatives are right here")

# These are written in Python, and no mode sees the calls that they make of ops with a fault.
WRAPPERS = [
    torch.norm,
    Tensor.norm,
    F.normalize,
    F.softmin,
    F.gumbel_softmax,
    F.triplet_margin_with_distance_loss,
]


def opened(function: Any, table: Callable[[], Table]) -> Route:
    """In forward mode, runs a wrapper's own code under the table."""
    tests = [f"has_torch_function{kind}" for kind in ("", "_unary", "_variadic")]
    body = borrowed(function, **dict.fromkeys(tests, lambda *_: False))

    def run(*args: Any, **kwargs: Any) -> Any:
        with redirected(table()):
            return body(*args, **kwargs)

    checked = route_through(
        lambda *args, **kwargs: lambda: run(*args, **kwargs), _DTYPES, anywhere=True
    )
    return lambda args, kwargs, _="auto": (
        checked(args, kwargs) if internals.in_forward_mode() else _STOCK_IS_RIGHT
    )


def _route(function: Any, in_place: bool) -> Route:
    rule = RESTATED[function]
    run = rule.overwrite if in_place else rule.run

    def check(*args: Any, **kwargs: Any) -> Any:
        if (named := rule.named(args, kwargs)) is None:
            return _STOCK_IS_RIGHT
        # An outer scope would restate it again.
        return lambda: call_unredirected(function, run, args, kwargs, named)

    checked = route_through(check, _DTYPES, anywhere=True)
    return lambda args, kwargs, _="auto": (
        checked(args, kwargs) if rule.is_due() else _STOCK_IS_RIGHT
    )


def _mask_is_left_aligned(args: Sequence[Any], kwargs: Mapping[str, Any], _: str = "auto") -> Any:
    """An encoder asks before it packs sequences, which it cannot do under a transform anyway."""
    return (lambda: False) if internals.transforms_active() else _STOCK_IS_RIGHT


ROUTES: dict[Any, Route] = {internals.mask_is_left_aligned: _mask_is_left_aligned}
ROUTES |= {function: _route(function, False) for function in RESTATED}
for _name in ("cumprod", "scatter_reduce", "index_reduce", "renorm", "logit", "sinc", "i0"):
    ROUTES[getattr(Tensor, _name + "_")] = _route(getattr(Tensor, _name), True)
