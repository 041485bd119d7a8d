"""Every row of the activation table, as stock's function and as our op."""

import functools
from typing import Any

from torch import Tensor
from torch.nn import functional

from torchnnx._activation_spec import make_spec, parameter_names
from torchnnx._activation_table import PUBLIC_ROWS, ROWS, Formula, Row, Spec
from torchnnx._layout import along
from torchnnx._ops.activation.channels import ChannelAdd
from torchnnx._ops.activation.pointwise import Activation, at
from torchnnx._ops.laplacian.activation import jet_activation
from torchnnx.diff.jet import Jet, require
from torchnnx.diff.rules.arithmetic import add, multiply, pointwise
from torchnnx.diff.rules.table import computes, computes_ours, register

_STOCK_ONLY_DEFAULTS = {"threshold": 20.0}


def activate(jet: Jet, spec: Spec, dim: int = 1, orders: tuple[int, int] = (0, 0)) -> Jet:
    formula, parameter = spec
    if parameter is None and orders == (0, 0):
        return jet.holding(jet_activation(jet.channels, formula, jet.summed))
    require(not isinstance(parameter, Jet))
    return pointwise(lambda x: at(x, formula, parameter, dim).along((), *orders), jet)


def _stock(row: Row, input: Jet, *args: Any, **kwargs: Any) -> Jet:
    names, defaults = parameter_names(row), {**_STOCK_ONLY_DEFAULTS, **dict(row.defaults)}
    values = [*args, *(kwargs.pop(name, defaults[name]) for name in names[len(args) :])]
    require(len(values) == len(names) and not kwargs)
    return activate(input, make_spec(row.name, row, values, input.channels, 1))


for _name, _row in PUBLIC_ROWS.items():
    register(_name, functools.partial(_stock, _row))
register("expit", functools.partial(_stock, ROWS["sigmoid"]))


def add_along(x: Jet, bias: Tensor | None, dim: int) -> Jet:
    return x if bias is None else add(x, along(bias, dim, x.ndim))


@computes_ours(ChannelAdd)
def _channel_add(op: Any) -> Jet:
    return add_along(op.x, op.values, op.dim)


@computes_ours(Activation)
def _activation(op: Any) -> Jet:
    z, orders = add_along(op.x, op.bias, op.dim), (op.order, op.parameter_order)
    result = activate(z, Spec(op.formula, op.parameter), op.dim, orders)
    return functools.reduce(multiply, [m for m in op.directions() if m is not None], result)


@computes("prelu")
def _prelu(input: Jet, weight: Tensor) -> Jet:
    return pointwise(lambda x: functional.prelu(x, weight), input)


@computes("rrelu")
def _rrelu(input: Jet, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False) -> Jet:
    require(not training)
    return activate(input, Spec(Formula("leaky_relu", (lower + upper) / 2)))


@computes("glu")
def _glu(input: Jet, dim: int = -1) -> Jet:
    require(input.shape[dim] % 2 == 0)
    gain, gate = map(input.holding, input.channels.chunk(2, input.other_axis(dim)))
    return multiply(gain, activate(gate, Spec(Formula("sigmoid"))))
