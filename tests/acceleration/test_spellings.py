"""Each of torch's spellings runs on our op, with stock's result, or on stock, unchanged."""

import pytest
import torch
import torch.nn.functional as F
from support.helpers import random
from support.mixed_model import our_ops
from support.op_cases import every_case
from torch import Tensor
from torch.testing import assert_close

import torchnnx as nx
from torchnnx import functional
from torchnnx._kernels import backend
from torchnnx._routing.table import ROUTES

IMAGE, ROWS = (2, 4, 5, 6), (3, 4)
UNARY = [
    *(Tensor.relu, Tensor.relu_, torch.relu, torch.relu_, torch.selu, torch.selu_, torch.celu),
    *(Tensor.tanh, Tensor.tanh_, torch.tanh, torch.tanh_, torch.special.expit),
    *(Tensor.sigmoid, Tensor.sigmoid_, torch.sigmoid, torch.sigmoid_, torch.rrelu),
    *(Tensor.sin, Tensor.sin_, torch.sin, torch.sin_, F.gelu, F.logsigmoid, F.hardtanh_, F.glu),
]
SOFTMAXES = [
    getattr(s, n) for s in (F, torch, Tensor, torch.special) for n in ("softmax", "log_softmax")
]
TAKEN = {
    **{f.__qualname__: (f, ROWS) for f in UNARY},
    **{f"softmax {i}": (lambda x, f=f: f(x, 0), ROWS) for i, f in enumerate(SOFTMAXES)},
    "softmax by keyword": (lambda x: torch.softmax(input=x, dim=1, dtype=torch.float32), ROWS),
    "in-place flag": (lambda x: F.leaky_relu(x, 0.2, inplace=True), ROWS),
    "prelu": (Tensor.prelu, ROWS, (4,)),
    "threshold": (lambda x: F.threshold(x, 0.5, 0), ROWS),
    "threshold_": (lambda x: torch.threshold_(x, 0.5, 0), ROWS),
    "conv2d": (lambda x, w: torch.conv2d(x, w, None, 2, groups=2), IMAGE, (2, 2, 3, 3)),
    "convolution": (
        lambda x, w, b: torch.convolution(x, w, b, [2], [1], [1], False, [0], 1),
        *(IMAGE, (3, 4, 2, 2), (3,)),
    ),
    "transposed convolution": (
        lambda x, w: torch.convolution(x, w, None, [2, 3], [1, 0], [2, 1], True, [1, 0], 2),
        *(IMAGE, (4, 3, 2, 2)),
    ),
    "max_pool2d": (lambda x: torch.max_pool2d(x, 2, [], 1, 1, True), IMAGE),
    "F.max_pool2d": (lambda x: F.max_pool2d(x, 2, return_indices=True)[0], IMAGE),
    "max_pool1d_with_indices": (lambda x: torch.max_pool1d_with_indices(x, 2)[0], ROWS),
    "constant_pad_nd": (lambda x: torch.constant_pad_nd(x, [1, 2], 0.5), ROWS),
    "layer_norm": (lambda x, w: torch.layer_norm(x, [4], w, cudnn_enable=False), ROWS, (4,)),
    "group_norm": (lambda x, w: torch.group_norm(x, 2, w, None, 0.1, True), IMAGE, (4,)),
    "batch_norm": (
        lambda x, w, b: torch.batch_norm(x, w, b, None, None, True, 0.1, 0.2, False),
        *(IMAGE, (4,), (4,)),
    ),
    "instance_norm": (
        lambda x, w, b: torch.instance_norm(x, w, b, None, None, True, 0.1, 0.2, False),
        *(IMAGE, (4,), (4,)),
    ),
    "x @ matrix": (lambda x, w: x @ w, IMAGE, (6, 3)),
    "x @ matrix.T": (lambda x, w: x.matmul(w.T), IMAGE, (3, 6)),
    "vector @ matrix": (torch.matmul, (3,), ROWS),
    "matrix @ vector": (torch.linalg.matmul, ROWS, (4,)),
    "matrix @ x": (torch.matmul, (3, 5), IMAGE),
    "empty @ matrix": (torch.matmul, (2, 0, 3), ROWS),
    "no terms": (torch.matmul, (2, 0), (0, 3)),
    "mm": (Tensor.mm, ROWS, (4, 2)),
    "addmm": (torch.addmm, (2,), ROWS, (4, 2)),
    "addmm of a row": (lambda b, x, w: b.addmm(x, w.t(), beta=1), (1, 2), ROWS, (2, 4)),
}
DECLINED = {
    "dtype torch.complex128": (lambda x: (x + 1j).tanh().abs(), ROWS),
    "not dense": (lambda x, w: torch.mm(x.to_sparse(), w), ROWS, (4, 2)),
    "neither factor": (torch.matmul, (2, 3, 4), (2, 4, 3)),
    "alpha or beta": (lambda b, x, w: torch.addmm(b, x, w, alpha=2), (2,), ROWS, (4, 2)),
    "bias has shape": (torch.addmm, (3, 2), ROWS, (4, 2)),
    "weight (4,)": (F.linear, ROWS, (4,)),
    "value is not 0": (lambda x: F.threshold(x, 0.5, 1), ROWS),
    "'out'": (lambda x: x * torch.tanh(x.detach(), out=x.new_empty(ROWS)), ROWS),
    "no such op": (lambda x: x.unfold(1, 2, 1).sum(0), ROWS),
}


def outcome(call, *shapes):
    torch.manual_seed(0)
    leaves = [random(*shape, requires_grad=True) for shape in shapes]
    operands = [leaf * 2 for leaf in leaves]
    y = call(*operands)
    return y, y is operands[0], operands, torch.autograd.grad(y.double().exp().sum(), leaves)


@pytest.mark.parametrize("name", TAKEN)
def test_taken(name):
    call, *shapes = TAKEN[name]
    assert our_ops(lambda: outcome(nx.accelerated()(call), *shapes))
    assert_close(outcome(nx.accelerated()(call), *shapes), outcome(call, *shapes))


@pytest.mark.parametrize("reason", DECLINED)
def test_declined(reason):
    call, *shapes = DECLINED[reason]
    assert not our_ops(lambda: outcome(nx.accelerated()(call), *shapes))
    assert_close(outcome(nx.accelerated()(call), *shapes), outcome(call, *shapes), rtol=0, atol=0)
    assert reason in str(nx.coverage(call, *[random(*shape) for shape in shapes]))


def test_a_subclass_is_asked_nothing_and_keeps_its_meaning():
    class OnlyLinear(Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            return "its own" if function is F.linear else NotImplemented

    x = random(*ROWS)
    assert nx.accelerated()(F.linear)(x, x.as_subclass(OnlyLinear)) == "its own"


def test_every_function_of_ours_with_a_namesake_has_a_route():
    shared = [name for name in functional.__all__ if hasattr(F, name)]
    assert [name for name in shared if getattr(F, name) not in ROUTES] == []


@every_case
def test_our_own_functions_are_unchanged(case):
    assert torch.equal(nx.accelerated()(case.ours)(*case.inputs()), case.ours(*case.inputs()))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: F.linear(x, x.T),
        lambda x: x @ x,
        lambda x: F.conv1d(x, x[None].float()),
        lambda x: F.max_pool1d(x, 9),
        lambda x: F.batch_norm(x[:1], None, None, training=True),
        lambda x: F.pad(x, (9, 9), "reflect"),
        lambda x: x.softmax(5),
    ],
)
def test_a_wrong_call_gets_stock_s_error(call):
    with pytest.raises((RuntimeError, ValueError, IndexError)) as expected:
        call(random(*ROWS))
    with nx.accelerated(), pytest.raises(expected.type) as actual:
        call(random(*ROWS))
    assert str(actual.value) == str(expected.value)


def test_an_error_in_an_op_is_not_a_reason_to_try_stock(monkeypatch):
    class Broken:
        def activation(self, *_):
            raise ValueError("a fault")

    monkeypatch.setitem(backend.by_device, "cpu", Broken())
    for call in (nx.accelerated()(torch.relu), functional.relu):
        with pytest.raises(ValueError, match="a fault"):
            call(torch.ones(2, device="cpu"))


@pytest.mark.parametrize("gate", [Tensor.sigmoid, torch.tanh, lambda x: F.softmax(x, 0)])
def test_an_input_that_stock_does_not_save_may_be_changed(gate):
    def gated(x):
        return x.mul_(gate(x))

    assert_close(outcome(nx.accelerated()(gated), ROWS), outcome(gated, ROWS))


@pytest.mark.parametrize("algorithm", ["im2col", "direct", "vendor"])
def test_the_algorithm(algorithm):
    x, weight = random(2, 32, 8, 8, dtype=torch.float32), random(32, 32, 3, 3, dtype=torch.float32)
    with nx.accelerated(algorithm=algorithm):
        y = F.conv2d(x, weight)
    assert torch.equal(y, nx.conv(x, weight, algorithm=algorithm))
    with pytest.raises(ValueError, match="algorithm must be one of"):
        nx.accelerate(torch.nn.ReLU(), algorithm="fast")
