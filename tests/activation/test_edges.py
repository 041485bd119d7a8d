"""Higher orders pass through the results that stock differentiates, with values from the input."""

import contextlib
import math

import pytest
import torch
import torch.nn.functional as F
from support.helpers import RecordedOps, assert_same_derivatives, random
from support.op_cases import pattern
from torch import nn
from torch.autograd import forward_ad, grad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchnnx as nx


def number(value):
    return torch.tensor(value, dtype=torch.float64, requires_grad=True)


def test_the_slope_of_tanh_by_its_result():
    x = number(0.5)
    h = nx.tanh(x)
    (slope,) = grad(h, x, create_graph=True)
    assert grad(slope, h)[0].item() == pytest.approx(-0.924234, abs=1e-6)


@pytest.mark.parametrize("sigmoid", [nx.sigmoid, nx.functional.sigmoid, nx.nn.Sigmoid()])
def test_the_tails_come_from_the_input(sigmoid):
    x = number(45.0)
    y = sigmoid(x)
    for order in range(4):
        (y,) = grad(y, x, create_graph=True)
        assert y.item() == pytest.approx((-1) ** order * math.exp(-45), rel=1e-14, abs=0)


def test_the_tails_outlast_a_change_of_the_input():
    x = number(45.0)
    copy = x.clone()
    y = nx.functional.sigmoid(copy)
    copy.zero_()
    assert grad(y, x)[0].item() == pytest.approx(math.exp(-45), rel=1e-14, abs=0)


LAYERS = {
    "dense": (nx.dense, F.linear, [(5, 3), (4, 3), (4,)]),
    "dense of more axes": (nx.dense, F.linear, [(2, 5, 3), (4, 3), (4,)]),
    "conv": (nx.conv, F.conv1d, [(2, 3, 5), (4, 3, 2), (4,)]),
    "unbatched conv": (nx.conv, F.conv1d, [(3, 5), (4, 3, 2), (4,)]),
    "bias_act": (nx.bias_act, torch.add, [(5, 3), (3,)]),
}
MODULES = [
    *(nn.Tanh(), nn.Sigmoid(), nn.Softsign(), nn.ELU()),
    *(nn.ELU(0.5, inplace=True), nn.CELU(0.5, inplace=True), nn.SELU(inplace=True)),
]


@pytest.mark.parametrize("module", MODULES, ids=str)
@pytest.mark.parametrize(("ours", "stock", "shapes"), LAYERS.values(), ids=LAYERS)
def test_a_fused_result_sees_what_stock_s_does(ours, stock, shapes, module):
    inputs = [random(*shape, requires_grad=True) for shape in shapes]

    def by_result(function):
        with forward_ad.dual_level():
            y = function(*[forward_ad.make_dual(x, pattern(x)) for x in inputs])
            loss = forward_ad.unpack_dual(y).tangent.sin().sum()
        found = grad(loss + y.sum(), y)
        y = function(*inputs)
        loss = y.sin().sum()
        for _ in range(3):
            loss = sum((each / 8).sin().sum() for each in grad(loss, inputs, create_graph=True))
            found += grad(loss, y, retain_graph=True)
        return found

    # The copy is for the view that stock's layer may give.
    expected = by_result(lambda *inputs: module(stock(*inputs).clone()))
    assert_close(by_result(lambda *inputs: ours(*inputs, activation=module)), expected)


RESULTS = {
    "tanh": (nx.tanh, torch.tanh),
    "sigmoid": (nx.sigmoid, torch.sigmoid),
    "softmax": (nx.softmax, nn.Softmax(-1)),
    "log_softmax": (nx.log_softmax, nn.LogSoftmax(-1)),
    "dense": (lambda x: nx.dense(x, x, None, "tanh"), lambda x: F.linear(x, x).tanh()),
    "in place": (lambda x: nx.elu(x.clone(), inplace=True), F.elu),
}
each_result = pytest.mark.parametrize(("ours", "stock"), RESULTS.values(), ids=RESULTS)


@pytest.mark.parametrize("context", ["plain", "mode", "checkpoint"])
@each_result
def test_a_top_level_result_may_be_changed_although_stock_s_may_not(ours, stock, context):
    def changed(x):
        with RecordedOps() if context == "mode" else contextlib.nullcontext():
            return ours(x).mul_(-3).sin()

    def checkpointed(x):
        return checkpoint(changed, x, use_reentrant=False)

    function = checkpointed if context == "checkpoint" else changed
    assert_same_derivatives(function, lambda x: (stock(x) * -3).sin(), [random(3, 3)], order=3)


@each_result
def test_with_a_tangent_such_a_change_is_refused(ours, stock):
    x = random(3, 3, requires_grad=True)
    with forward_ad.dual_level():
        y = ours(forward_ad.make_dual(x, pattern(x))).mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            grad(y.sum(), x)


@pytest.mark.parametrize("function", [nx.tanh, nx.softmax])
def test_a_top_level_function_keeps_its_input_itself(function):
    x = random(4, requires_grad=True).clone()
    y = function(x)
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize(
    "name", ["relu", "relu6", "leaky_relu", "softshrink", "hardswish", "elu", "selu", "tanh"]
)
@pytest.mark.parametrize("order", [1, 2])
def test_a_derivative_at_nan_is_one_that_stock_gives(name, order):
    def derivative(space, count):
        x = torch.full((count,), math.nan, requires_grad=True)
        y = getattr(space, name)(x)
        for _ in range(order):
            (y,) = grad(y.sum(), x, create_graph=True)
        return str(y[0].item() + 0)

    assert derivative(nx, 64) in {derivative(F, 1), derivative(F, 64)}  # its two loops disagree
