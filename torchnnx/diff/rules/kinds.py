"""Our ops, by their kind.

A linear op takes the channels as it takes a mapped axis, and a bilinear one adds Leibniz's rule.
Whatever these decline, and our ops that are derivatives themselves, go by their own rules of every
order, as `recovery` applies them.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torchnnx._base.activation_table import Spec
from torchnnx._core.kinds import Bilinear, Linear
from torchnnx._ops.activation.channels import ChannelBroadcast, ChannelSum
from torchnnx._ops.columns import patches  # noqa: F401  (its ops are linear)
from torchnnx._ops.convolution.activated import ConvAct, ConvActOutput
from torchnnx._ops.convolution.bilinear import Conv, ConvDataGrad, ConvFilterGrad
from torchnnx._ops.jet.dense import JetDense, jet_dense
from torchnnx._ops.jet.elementwise import JetFunction, JetProduct, activated, jet_product
from torchnnx._ops.jet.plan import nested_plan
from torchnnx._ops.pooling.maximum import MaxPool, MaxPoolGather
from torchnnx._ops.pooling.mean import MeanPool, MeanPoolWithAnchor
from torchnnx._ops.resampling.resample import PADDINGS, Resample, resample
from torchnnx.diff.jet import Jet, channels_of, fixed, leader, require
from torchnnx.diff.rules.activations import activate, add_along, are_constant
from torchnnx.diff.rules.leibniz import product_rule
from torchnnx.diff.rules.products import linear, transposed
from torchnnx.diff.rules.table import computes_ours

_ACROSS_SAMPLES = (ChannelBroadcast, ChannelSum, ConvFilterGrad)


def _declarations(kind: Any) -> Iterator[Any]:
    for each in kind.__subclasses__():
        yield from [each] if "schema" in vars(each) else []
        yield from _declarations(each)


def _mapped(op: Any, tensors: Sequence[Any], places: Sequence[int], *channels: Tensor) -> Tensor:
    """The op on each channel of the tensors in these places."""
    count = max(map(len, channels))
    given = {
        i: each.expand(count, *each.shape[1:]) for i, each in zip(places, channels, strict=True)
    }
    call = type(op)(*[given.get(i, fixed(t)) for i, t in enumerate(tensors)], *op.options())
    dims = type(op)(*[0 if i in given else None for i in range(len(tensors))], *op.options())
    result, axis = call.batch(count, dims)
    return torch.movedim(result, axis, 0)


def _by_sample(op: Any, jet: Any, channels: Tensor) -> Jet:
    """Pooling keeps the next axis apart too. The rows are there if stock's call had no samples."""
    axis, last = jet.rows.axis + jet.ndim, int(isinstance(op, (MeanPool, MaxPoolGather)))
    jet.require_rows_apart(axis <= last and not isinstance(op, _ACROSS_SAMPLES))
    result: Jet = jet.holding(channels, axis + 1 - channels.ndim)
    return result


@computes_ours(*_declarations(Linear))
def _linear(op: Any, _: Any) -> Jet:
    """Any other tensor is a constant, or an anchor, by which the derivative is zero."""
    jet, *others = op.tensors()
    require(isinstance(jet, Jet))
    return _by_sample(op, jet, _mapped(op, [None, *others], [0], jet.channels))


def _is_dense(op: Any) -> bool:
    return (
        isinstance(op, (Conv, ConvDataGrad)) and not op.layer.window.kernel and op.layer.groups == 1
    )


def _dense_reach(op: Any) -> Sequence[int] | None:
    return [-1] if _is_dense(op) and are_constant(*op.tensors()[1:]) else None


@computes_ours(*_declarations(Bilinear), reach=_dense_reach)
def _bilinear(op: Any, _: Any) -> Any:
    a, b, *bias = op.tensors()
    if _is_dense(op):
        return linear(a, b if isinstance(op, Conv) else transposed(b), *bias)
    places = [i for i, factor in enumerate((a, b)) if isinstance(factor, Jet)]
    require(bool(places))
    jet = leader((a, b))
    product = functools.partial(_mapped, op, [a, b, *[None] * len(bias)], places)
    are_filters = places == [1] and isinstance(op, Conv) and op.layer.groups == 1
    jet.require_rows_apart(places == [0] or are_filters)
    if len(places) == 2:
        result = _by_sample(op, jet, product_rule(product, a.channels, b.channels, jet.plan))
    else:
        result = _by_sample(op, jet, product(jet.channels))
    if are_filters:  # as in a matrix times a stack of them: each row gives one of the outputs
        result = result.holding(result.channels, 1 - result.ndim)
    return add_along(result, bias[0] if bias else None, 1, result.ndim)


@computes_ours(ConvAct, ConvActOutput, reach=lambda op: _dense_reach(op.conv()))
def _conv_act(op: Any, _: Any) -> tuple[Jet, Jet]:
    z = _bilinear(op.conv(), ())
    return activate(z, Spec(op.formula, op.parameter)), z


@computes_ours(MeanPoolWithAnchor)
def _meanpool(op: Any, results: Sequence[Tensor]) -> tuple[Jet, Tensor]:
    return _linear(MeanPool(op.x, op.geometry, op.count), ()), results[1]


@computes_ours(MaxPool)
def _maxpool(op: Any, results: Sequence[Tensor]) -> Jet:
    return _linear(MaxPoolGather(op.x, results[1], op.x, op.geometry), ())


@computes_ours(Resample)
def _resample(op: Any, _: Any) -> Jet:
    jet, plan = op.x, op.plan._replace(channels_last=False)
    require(isinstance(jet, Jet))
    for i, (size, resized, low) in enumerate(
        zip(plan.inputs, plan.outputs, plan.lows, strict=True)
    ):
        if plan.mode not in PADDINGS or size != resized or low != 0:
            jet.other_axis(i - len(plan.inputs))
    if jet.rows.size > 1 and (axis := jet.rows.axis) >= -len(plan.inputs):
        inputs, outputs = [*plan.inputs], [*plan.outputs]
        inputs[axis] = outputs[axis] = jet.shape[axis]  # a tile has fewer rows than the call had
        plan = plan._replace(inputs=tuple(inputs), outputs=tuple(outputs))
    channels = resample(jet.channels, None, plan.linear_part(plan.transposed))
    if plan.value != 0:  # which only the value gets
        channels = torch.cat([resample(jet.channels[:1], None, plan), channels[1:]])
    result: Jet = jet.holding(channels)
    return result


# A jet of jets is one jet, with a channel for each pair of channels.


def _merged(operand: Any, like: Jet) -> Tensor:
    like.other_axis(0)
    return channels_of(operand, like).flatten(0, 1)


def _split(channels: Tensor, like: Jet) -> Jet:
    return like.holding(channels.unflatten(0, (len(like.plan), -1)))


@computes_ours(JetDense)
def _jet_dense(op: Any, _: Any) -> Jet:
    jet = op.jet
    require(not any(isinstance(each, Jet) for each in (op.weight, op.bias)))
    jet.other_axis(-1)
    return _split(jet_dense(_merged(jet, jet), op.weight, op.bias), jet)


@computes_ours(JetProduct)
def _jet_product(op: Any, _: Any) -> Jet:
    require(not op.transposed)
    jet = leader((op.a, op.b))
    plan = nested_plan(jet.plan.text, op.plan)
    return _split(jet_product(_merged(op.a, jet), _merged(op.b, jet), plan, False), jet)


@computes_ours(JetFunction)
def _jet_function(op: Any, _: Any) -> Jet:
    require(op.derivatives is None)
    plan = nested_plan(op.jet.plan.text, op.plan)
    return _split(activated(_merged(op.jet, op.jet), op.formula, plan, op.order), op.jet)
