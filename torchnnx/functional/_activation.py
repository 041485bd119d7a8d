"""The activations with stock's signatures; those that are rows of the table are made from it."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchnnx._base.activation_table import PUBLIC_ROWS, Row
from torchnnx._base.checks import check_companion, check_tensor
from torchnnx._base.dtypes import as_under_autocast, in_float32_under_autocast
from torchnnx._core.gate import spared
from torchnnx._core.redirection import Ready, Route
from torchnnx._ops.activation import public as ours
from torchnnx._ops.activation.spec import check_learned
from torchnnx.functional._stand_in import FUNCTIONS, stand_in, stands_in


def options(row: Row) -> dict[str, Any]:
    """The parameters that follow `input`, with their defaults: stock's, where it has the row."""
    if row.module is None:
        return {**dict(row.defaults), "inplace": False}
    stock = inspect.signature(getattr(torch.nn, row.module)).parameters
    further = [name for name in (*row.stock_only, "inplace") if name in stock]
    return {**dict(row.defaults), **{name: stock[name].default for name in further}}


def signature(defaults: dict[str, Any], *leading: str) -> inspect.Signature:
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    optional = [inspect.Parameter(name, kind, default=value) for name, value in defaults.items()]
    return inspect.Signature([*[inspect.Parameter(name, kind) for name in leading], *optional])


def _from_row(row: Row, always_in_place: bool = False) -> Callable[..., Tensor]:
    row_name, name, defaults = row.name, row.name + "_" * always_in_place, options(row)
    if always_in_place:
        defaults.pop("inplace", None)
    names, default_values = tuple(defaults), tuple(defaults.values())

    def activation(input: Tensor, *args: Any, **kwargs: Any) -> Ready[Tensor]:
        given = len(args)
        values = [*args, *default_values[given:]]
        if given > len(names) or (kwargs and any(key not in names[given:] for key in kwargs)):
            raise TypeError(
                f"{name}: got {given + 1} positional arguments and the keywords {list(kwargs)}; "
                f"expected at most {['input', *names]}"
            )
        for key, value in kwargs.items():
            values[names.index(key)] = value
        inplace = bool(values.pop()) if "inplace" in names else always_in_place
        ours.checked_activation(input, row_name, values, name)

        def run() -> Tensor:
            x = spared(input) if row.spares_input and not inplace else input
            if row_name == "softplus":
                x = in_float32_under_autocast(x, "cuda", "mps", "xpu")
            elif row_name == "logsigmoid" and x.is_cpu:
                x = x.contiguous()  # as stock's result is
            return ours.activate(row_name, x, values, inplace, name)

        return run

    activation.__doc__ = row.doc
    activation.__signature__ = signature(defaults, "input")  # type: ignore[attr-defined]
    return stand_in(name, activation)


def in_place_form(name: str) -> Route:
    """For the rows that torch changes in place only through a method."""
    return vars(_from_row(PUBLIC_ROWS[name], always_in_place=True))["route"]


@stands_in
def _glu(input: Tensor, dim: int = -1) -> Ready[Tensor]:
    ours.halved_axis(input, dim)
    return lambda: ours.glu(input, dim)


@stands_in
def _prelu(input: Tensor, weight: Tensor) -> Ready[Tensor]:
    check_tensor("prelu", "x", input)
    check_companion("prelu", "weight", weight, "x", input, autocast=True)
    check_learned("prelu", "weight", weight, input, None)
    return lambda: ours.activate("leaky_relu", as_under_autocast(input), (weight,), False, "prelu")


@stands_in
def _rrelu(
    input: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    inplace: bool = False,
) -> Ready[Tensor]:
    ours.slope_bounds(input, lower, upper)
    return lambda: ours.rrelu(input, lower, upper, bool(training), inplace=bool(inplace))


@stands_in
def _rrelu_(
    input: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False
) -> Ready[Tensor]:
    return _rrelu(input, lower, upper, training, True)


for _name, _row in PUBLIC_ROWS.items():
    FUNCTIONS[_name] = FUNCTIONS.get(_row.name) or _from_row(_row)
    if hasattr(F, _name + "_"):
        FUNCTIONS[_name + "_"] = _from_row(_row, always_in_place=True)
