"""Every row of the activation table, as stock's function and as our op."""

import functools
from typing import Any

from torch import Tensor

from torchnnx._base.activation_table import PUBLIC_ROWS, ROWS, Formula, Row, Spec
from torchnnx._base.layout import along
from torchnnx._ops.activation.channels import ChannelAdd
from torchnnx._ops.activation.pointwise import Activation, at
from torchnnx._ops.activation.spec import make_spec, parameter_names
from torchnnx._ops.jet.elementwise import activated
from torchnnx.diff.jet import Jet, NoRule, require, value_of
from torchnnx.diff.rules.arithmetic import add, multiply
from torchnnx.diff.rules.functions import chained
from torchnnx.diff.rules.table import computes, computes_ours

_STOCK_ONLY_DEFAULTS = {"threshold": 20.0}


def activate(jet: Jet, spec: Spec, dim: int = 1, orders: tuple[int, int] = (0, 0)) -> Jet:
    (formula, parameter), (n, k) = spec, orders
    if parameter is None and orders == (0, 0) and (layer := jet.open_layer()) is not None:
        return jet.with_last(layer._replace(formula=formula))
    if parameter is None and k == 0:
        return jet.holding(activated(jet.channels, formula, jet.plan.text, n))
    require(not isinstance(parameter, Jet), "its parameter depends on x")
    point = at(value_of(jet), formula, parameter, dim)
    return chained(jet, [point.along((), n + r, k) for r in range(jet.plan.order + 1)])


def _stock(row: Row, input: Jet, *args: Any, **kwargs: Any) -> Jet:
    names, defaults = parameter_names(row), {**_STOCK_ONLY_DEFAULTS, **dict(row.defaults)}
    values = [*args, *(kwargs.pop(name, defaults[name]) for name in names[len(args) :])]
    require(len(values) == len(names) and not kwargs)
    try:
        spec = make_spec(row.name, row, values, input.before, 1)
    except (TypeError, ValueError) as complaint:  # of the argument checks: stock takes more
        raise NoRule(str(complaint)) from None
    return activate(input, spec)


for _name, _row in {**PUBLIC_ROWS, "expit": ROWS["sigmoid"]}.items():
    computes(_name)(functools.partial(_stock, _row))


def add_along(x: Any, bias: Any, dim: int, rank: int) -> Any:
    if isinstance(bias, Jet):
        shape = [-1 if axis == dim else 1 for axis in range(rank)]
        return add(x, bias.holding(bias.channels.reshape(len(bias.plan), *shape), dim - rank))
    if bias is None or not isinstance(x, Jet):
        return x if bias is None else x + along(bias, dim, rank)
    return add(x, along(bias, dim, rank))


@computes_ours(ChannelAdd)
def _channel_add(op: Any, _: Any) -> Any:
    return add_along(op.x, op.values, op.dim, op.x.ndim)


@computes_ours(Activation)
def _activation(op: Any, _: Any) -> Jet:
    z, orders = add_along(op.x, op.bias, op.dim, op.x.ndim), (op.order, op.parameter_order)
    require(isinstance(z, Jet))
    result = activate(z, Spec(op.formula, op.parameter), op.dim, orders)
    return functools.reduce(multiply, [m for m in op.directions() if m is not None], result)


@computes("prelu")
def _prelu(input: Jet, weight: Tensor) -> Jet:
    require(input.ndim > 0)
    return activate(input, Spec(Formula("leaky_relu"), weight.flatten()), min(1, input.ndim - 1))


@computes("rrelu")
def _rrelu(input: Jet, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False) -> Jet:
    require(not training, "its slopes are random")
    return activate(input, Spec(Formula("leaky_relu", (lower + upper) / 2)))


@computes("glu")
def _glu(input: Jet, dim: int = -1) -> Jet:
    gain, gate = map(input.holding, input.channels.chunk(2, input.other_axis(dim)))
    return multiply(gain, activate(gate, Spec(Formula("sigmoid"))))
