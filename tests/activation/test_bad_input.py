import pytest
import torch
from support.helpers import backend_in_use
from torch import nn

import torchnnx
from torchnnx import bias_act, dense
from torchnnx._kernels import composed


def ones(*shape, **options):
    return torch.ones(shape, **options)


WRONG_CALLS = [
    (lambda: torchnnx.tanh([1.0]), TypeError, "tanh: x must be a torch.Tensor"),
    (lambda: torchnnx.tanh(ones(2).long()), TypeError, "tanh: x has dtype torch.int64"),
    (lambda: torchnnx.relu(ones(2).bool()), TypeError, "relu: x has dtype torch.bool"),
    (lambda: torchnnx.sin(ones(2).cfloat()), TypeError, "sin: x has dtype torch.complex64"),
    (lambda: torchnnx.relu(ones(2).to_sparse()), TypeError, "relu: x has layout"),
    (lambda: torchnnx.relu(ones(2), inplace="yes"), TypeError, "relu: inplace must be"),
    (lambda: torchnnx.elu(ones(2), "1"), TypeError, "elu: alpha must be a number or a tensor"),
    (lambda: torchnnx.elu(ones(2), True), TypeError, "elu: alpha must be"),
    (lambda: torchnnx.elu(ones(2), 10**400), ValueError, "elu: alpha"),
    (lambda: torchnnx.elu(ones(2, 3), ones(2)), ValueError, r"alpha has shape \(2,\).*\(3,\)"),
    (lambda: torchnnx.elu(ones(3), ones(3)), ValueError, "alpha has shape.*one element"),
    (lambda: torchnnx.elu(ones(2, 3), ones(3).double()), TypeError, "alpha has dtype"),
    (lambda: torchnnx.elu(ones(2, 3), ones(3, device="meta")), ValueError, "alpha is on meta"),
    (lambda: torchnnx.celu(ones(2), 0), ValueError, "celu: got alpha=0; expected alpha != 0"),
    (lambda: torchnnx.softplus(ones(2), 0), ValueError, "softplus: got beta=0"),
    (lambda: torchnnx.softplus(ones(2), ones(requires_grad=True)), TypeError, "beta must be"),
    (lambda: torchnnx.hardtanh(ones(2), 1, -1), ValueError, "expected min_val <= max_val"),
    (lambda: torchnnx.softshrink(ones(2), -1), ValueError, "expected lambd >= 0"),
    (lambda: torchnnx.gelu(ones(2), "erf"), ValueError, "gelu: approximate must be one of"),
    (lambda: torchnnx.glu(ones(2, 3)), ValueError, "glu: x has size 3 along dim 1"),
    (lambda: torchnnx.glu(ones()), ValueError, "glu: dim is -1"),
    (lambda: torchnnx.rrelu(ones(2), 0.5, 0.1), ValueError, "rrelu: got lower=0.5"),
    (lambda: bias_act(ones(2, 3), ones(2)), ValueError, r"bias_act: bias has shape.*\(3,\)"),
    (lambda: bias_act(ones(2, 3), ones(3), dim=2), ValueError, "bias_act: dim is 2"),
    (lambda: bias_act(ones(2, 3), ones(3).double()), TypeError, "bias_act: bias has dtype"),
    (lambda: bias_act(ones(2, 3), None, "tahn"), ValueError, "activation must be one of.*'tanh'"),
    (lambda: bias_act(ones(2, 3), None, 3), TypeError, "bias_act: activation must be a name"),
    (lambda: bias_act(ones(2, 3), None, nn.ReLU), TypeError, "a module instance"),
    (lambda: dense(ones(2, 3), ones(4, 2)), ValueError, r"dense: x has shape \(2, 3\)"),
    (lambda: dense(ones(), ones(4, 1)), ValueError, "dense: x has shape"),
    (lambda: dense(ones(2, 3), ones(4, 3), ones(3)), ValueError, "dense: bias has shape"),
    (lambda: dense(ones(2, 3), ones(4, 3).half()), TypeError, "dense: weight has dtype"),
    (lambda: dense(ones(2, 3), ones(4, 3), None, nn.PReLU(3)), ValueError, r"dense: .*\(4,\)"),
]


@pytest.mark.parametrize(("call", "error", "message"), WRONG_CALLS)
def test_a_wrong_call_says_what_would_fit(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    "changes",
    [
        {"bias": (4,)},
        {"bias": (3, 3)},
        {"bias": (3,), "dim": 7},
        {"bias": (3,), "dim": -1},
        {"parameter": (4,)},
        {"parameter": (3,), "name": "tanh"},
        {"m2": (2, 4)},
        {"m0": (6,)},
        {"name": "nothing"},
        {"order": -1},
        {"parameter_order": -1},
        {"parameter_order": 1, "name": "tanh"},
    ],
    ids=str,
)
def test_the_binding_refuses_operands_that_do_not_fit(changes):
    if backend_in_use() is composed:
        pytest.skip("torch's own ops guard the composed backend")
    arguments = dict.fromkeys(["bias", "parameter", "m0", "m1", "m2", "m3"])
    arguments |= {"name": "elu", "first": 1, "second": 0, "dim": 1, "order": 0}
    arguments["parameter_order"] = 0
    arguments |= {k: ones(*v) if isinstance(v, tuple) else v for k, v in changes.items()}
    with pytest.raises(ValueError, match="activation: "):
        torch.ops.torchnnx.activation(ones(2, 3), *arguments.values())


def test_the_op_without_a_pre_activation_refuses_a_derivative_that_needs_one():
    x = ones(2, 3, requires_grad=True)
    options = ([], 1, "auto", False, "tanh", 0, 0)
    y = torch.ops.torchnnx.conv_act_output(x, ones(4, 3), None, None, *options)
    with pytest.raises(ValueError, match="needs the pre-activation"):
        y.sum().backward()
