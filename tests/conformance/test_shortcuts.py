"""A plain forward pass whose backward pass, or whose saved tensors, are not plain."""

import pytest
import torch
from support.helpers import random
from torch import nn
from torch.autograd import grad
from torch.autograd.graph import saved_tensors_hooks
from torch.testing import assert_close

import torchnnx


def laplacian(x):
    torch.manual_seed(1)
    model = nn.Sequential(nn.Linear(2, 20), nn.Tanh(), nn.Linear(20, 1)).to(x.dtype)
    return torchnnx.laplacian(model, x).laplacian


# An op, and the shapes of its arguments.
OPS = {
    "conv": (torchnnx.conv, [(2, 3, 6, 6), (4, 3, 3, 3)]),
    "maxpool": (torchnnx.maxpool, [(2, 3, 6, 6)]),
    "gelu": (torchnnx.gelu, [(2, 3)]),
    "large leaky_relu": (torchnnx.leaky_relu, [(3, 200_003)]),
    "laplacian": (laplacian, [(9, 2)]),
}
every_op = pytest.mark.parametrize(("op", "shapes"), OPS.values(), ids=OPS)


def prepared(op, shapes, dtype=torch.float64):
    inputs = [random(*shape, dtype=dtype, requires_grad=True) for shape in shapes]
    y = op(*inputs)
    cotangent = torch.randn_like(y)
    return inputs, cotangent, grad(y, inputs, cotangent)


@every_op
def test_a_hook_that_unpacks_a_negated_view(op, shapes):
    inputs, cotangent, expected = prepared(op, shapes)
    with saved_tensors_hooks(
        lambda t: -t.detach() if t.is_floating_point() else t,
        lambda t: t._neg_view() if t.is_floating_point() else t,
    ):
        y = op(*inputs)
    assert_close(grad(y, inputs, cotangent), expected)


@every_op
def test_a_hook_sees_no_memory_that_was_never_written(op, shapes):
    inputs, finite = prepared(op, shapes)[0], []
    torch.use_deterministic_algorithms(True, warn_only=True)  # fills new tensors with NaN
    try:
        with saved_tensors_hooks(lambda t: finite.append(t.isfinite().all()), lambda _: None):
            op(*inputs)
    finally:
        torch.use_deterministic_algorithms(False)
    assert finite and all(finite)


@every_op
def test_autocast_around_the_backward_pass_alone(op, shapes):
    inputs, cotangent, expected = prepared(op, shapes, torch.float32)
    y = op(*inputs)
    with torch.autocast(y.device.type, torch.bfloat16):
        assert_close(grad(y, inputs, cotangent), expected)


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
def test_anomaly_mode_does_not_report_a_gradient_that_nobody_asked_for():
    x, weight = [random(*shape, requires_grad=True) for shape in OPS["conv"][1]]
    x.data[0, 0, 0, 0] = torch.inf
    with torch.autograd.detect_anomaly():
        y = torchnnx.conv(x, weight)
        assert not grad(y, x, torch.zeros_like(y))[0].any()
