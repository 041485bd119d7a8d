"""A tensor may begin at any address, as those of a mapped checkpoint do."""

import random

import pytest
import torch
import torch.nn.functional as F
from support.direct_calls import CALLS, arguments
from support.helpers import FLOATS, LAYOUTS, assert_same_bits, laid_out
from support.op_cases import every_case, pattern
from torch import nn
from torch.autograd import grad
from torch.utils._pytree import tree_leaves, tree_map_only

import torchnnx as nx

pytestmark = pytest.mark.usefixtures("cpu_kernels")


def misaligned(tensor):
    """The same values and strides, one byte past an aligned address."""
    if tensor.numel() == 0:
        return tensor
    span = 1 + sum(
        (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    memory = torch.frombuffer(bytearray(1 + span * tensor.itemsize), dtype=tensor.dtype, offset=1)
    memory.copy_(tensor.detach().as_strided((span,), (1,)))
    assert memory.data_ptr() % 2 == 1
    moved = memory.as_strided(tensor.shape, tensor.stride()).detach()
    return moved.requires_grad_(tensor.requires_grad)


def assert_indifferent(function, *args):
    """`function` gets the arguments, and the way to place any further tensor."""
    moved = tree_map_only(torch.Tensor, misaligned, args)
    actual = function(misaligned, *moved), moved
    expected = function(lambda tensor: tensor, *args), args
    for ours, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if isinstance(wanted, torch.Tensor):
            torch.testing.assert_close(ours, wanted, equal_nan=True)


def test_a_weight_from_a_buffer():
    weight = misaligned(torch.ones(1, 4))
    assert nx.functional.linear(torch.tensor([1.0, 2, 3, 4]), weight).tolist() == [10]
    weight[0, 0] = 2
    assert nx.functional.linear(torch.tensor([1.0, 2, 3, 4]), weight).tolist() == [11]


@every_case
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_operands_cotangents_and_tangents(case, dtype):
    def run(place, *inputs):
        y = case.ours(*inputs)
        options = {"create_graph": True, "materialize_grads": True}
        first = grad(y, inputs, place(pattern(y)).requires_grad_(), **options)
        second = grad(first, inputs, [place(pattern(each)) for each in first], **options)
        plain = grad(y, inputs, place(pattern(y)), materialize_grads=True)
        tangents = tuple(place(pattern(each)) for each in inputs)
        return y, first, second, plain, torch.func.jvp(case.ours, inputs, tangents)

    assert_indifferent(run, *case.inputs(dtype, requires_grad=True))


@pytest.mark.parametrize("name", CALLS)
def test_direct_calls(name):
    op, choices = getattr(torch.ops.torchnnx, name), random.Random(name)
    for _ in range(8):
        assert_indifferent(lambda _, call: op(**call), arguments(CALLS[name], choices))


VIEWS = {
    "whole": lambda x: x,
    "transposed": lambda x: x.transpose(2, 3),
    "cropped": lambda x: x[1:, :, 2:7, ::3],
    "expanded": lambda x: x[:, :1].expand(x.shape),
    "overlapping": lambda x: x[:, :, 0].unfold(2, 4, 1),
    "empty": lambda x: x[:0],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_views_give_the_same_bits(view, dtype):
    x, weight = torch.randn(3, 4, 100, 90).to(dtype), torch.randn(2, 4, 3, 3).to(dtype)
    assert_same_bits(nx.conv(view(misaligned(x)), misaligned(weight)), nx.conv(view(x), weight))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_a_target_in_place(layout, dtype):
    x = laid_out(torch.randn(2, 3, 4, 5).to(dtype), layout)
    target = misaligned(x)
    address = target.data_ptr()
    assert nx.functional.silu(target, inplace=True) is target and target.data_ptr() == address
    assert_same_bits(target, nx.functional.silu(x))


def test_running_statistics():
    def run(_, x, mean, variance):
        return nx.functional.batch_norm(x, mean, variance, training=True)

    assert_indifferent(run, torch.randn(5, 3), torch.zeros(3), torch.ones(3))


def test_a_weight_changed_before_the_backward_pass_is_noticed():
    x, weight = torch.ones(2, 4, requires_grad=True), misaligned(torch.ones(3, 4))
    y = nx.functional.linear(x, weight)
    weight += 1
    with pytest.raises(RuntimeError, match="inplace operation"):
        y.sum().backward()


PDE_FUNCTIONS = {
    "laplacian": lambda f, x, v: nx.laplacian(f, x),
    "bilaplacian": lambda f, x, v: nx.bilaplacian(f, x),
    "divergence": lambda f, x, v: nx.divergence(f, x),
    "taylor": lambda f, x, v: nx.taylor(f, x, v, 3),
    "value_and_jvp": nx.value_and_jvp,
    "value_and_vjp": nx.value_and_vjp,
}


@pytest.mark.parametrize("function", PDE_FUNCTIONS.values(), ids=PDE_FUNCTIONS)
@pytest.mark.parametrize("as_module", [False, True])
def test_pde_functions(function, as_module):
    model = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 2)).double()

    def run(place, x, v):
        for parameter in model.parameters():
            parameter.data = place(parameter.detach().clone())
        a, b, c, d = parameters = list(model.parameters())
        f = model if as_module else lambda x: F.linear(F.linear(x, a, b).tanh(), c, d)
        last = tree_leaves(function(f, x, v))[-1]
        return last, grad(last, parameters, place(pattern(last)), materialize_grads=True)

    assert_indifferent(run, *torch.randn(2, 40, 2, dtype=torch.float64))
