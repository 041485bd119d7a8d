"""Results, gradients and arguments behave in the graph as stock's do."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support.helpers import random
from support.op_cases import CASES, every_case, scalar
from torch import func, nn
from torch.autograd import grad
from torch.testing import assert_close

import torchnnx
from torchnnx import functional as NF

# Calls that reshape an op's result, and the shapes of their arguments.
RESHAPING = {
    "linear": (NF.linear, [(2, 3, 4), (4, 4)]),
    "linear of a vector": (NF.linear, [(4,), (3, 4), (3,)]),
    "dense with relu": (lambda x, w: torchnnx.dense(x, w, None, "relu"), [(2, 3, 4), (4, 4)]),
    "conv": (NF.conv2d, [(2, 5, 5), (3, 2, 2, 2)]),
    "conv with relu": (lambda x, w: torchnnx.conv(x, w, activation="relu"), [(2, 5), (3, 2, 2)]),
    "conv_transpose": (NF.conv_transpose1d, [(2, 5), (2, 3, 2)]),
    "conv_data_grad": (lambda y, w: torchnnx.conv_data_grad(y, w, 6), [(2, 5), (2, 3, 2)]),
    "max_pool": (lambda x: NF.max_pool2d(x, 2), [(2, 4, 4)]),
    "channels-last max_pool1d": (lambda x: NF.max_pool1d(x.mT, 2), [(2, 6, 3)]),
    "avg_pool": (lambda x: NF.avg_pool1d(x, 2), [(2, 4)]),
    "lpnormpool": (lambda x: torchnnx.lpnormpool(x, 2, (2,)), [(2, 4)]),
    "unfold": (lambda x: NF.unfold(x, 2), [(2, 4, 4)]),
    "fold": (lambda x: NF.fold(x, 3, 2), [(8, 4)]),
    "rrelu": (lambda x: NF.rrelu(x, 0.2, 0.2, training=True), [(2, 3)]),
}
reshaping = pytest.mark.parametrize(("op", "shapes"), RESHAPING.values(), ids=RESHAPING)


@every_case
def test_no_result_is_a_view(case):
    assert not case.ours(*case.inputs(requires_grad=True))._is_view()


@reshaping
def test_a_reshaped_result_keeps_its_hooks_when_changed_in_place(op, shapes):
    inputs, seen = [random(*shape, requires_grad=True) for shape in shapes], []
    expected = grad(op(*inputs).neg().relu().sum(), inputs)
    y = op(*inputs)
    assert not y._is_view() and not op(*[x.detach() for x in inputs])._is_view()
    y.register_hook(seen.append)
    assert_close(grad(y.neg_().relu_().sum(), inputs), expected)
    assert len(seen) == 1


@reshaping
def test_a_reshaped_result_takes_a_hook_after_a_slice_changed(op, shapes):
    y, seen = op(*[random(*shape, requires_grad=True) for shape in shapes]), []
    y[:1].mul_(2)
    y.register_hook(seen.append)
    y.sum().backward()
    assert_close(seen, [torch.ones_like(y)])


@pytest.mark.parametrize("case", [c for c in CASES if len(c.shapes) > 1], ids=lambda c: c.name)
def test_an_argument_that_requires_a_gradient_but_has_no_edge(case):
    def gradients(f, cut):
        inputs = case.inputs(requires_grad=True)
        with torch.no_grad():
            view = inputs[cut].view_as(inputs[cut])
        loss = scalar(f)(*[view if i == cut else x for i, x in enumerate(inputs)])
        first = grad(loss, inputs, create_graph=True, materialize_grads=True)
        return first, grad(sum(g.square().sum() for g in first), inputs, materialize_grads=True)

    for cut in range(len(case.shapes)):
        assert_close(gradients(case.ours, cut), gradients(case.stock, cut))


def test_a_large_weight_without_an_edge():
    x, weight = random(64, 64, requires_grad=True), random(64, 64, requires_grad=True)
    with torch.no_grad():
        view = weight.t()
    assert_close(grad(NF.linear(x, view).sum(), x), grad(F.linear(x, view).sum(), x))


@every_case
def test_vmap_over_no_samples(case):
    # Stock's arithmetic, which some cases use, raises for a scalar that is mapped over nothing.
    inputs = torch.atleast_1d(case.inputs(requires_grad=True))
    everything = tuple(range(len(inputs)))
    for mapped in [*[(i,) for i in everything], everything]:
        dims = tuple(0 if i in mapped else None for i in everything)
        args = [x.expand(0, *x.shape) if i in mapped else x for i, x in enumerate(inputs)]
        assert torch.vmap(case.ours, dims)(*args).shape == (0, *case.ours(*inputs).shape)
        gradients = torch.vmap(func.grad(lambda *xs: case.ours(*xs).sum(), everything), dims)(*args)
        assert [g.shape for g in gradients] == [(0, *x.shape) for x in inputs]


@pytest.mark.parametrize("empty", ["batch", "inputs", "outputs"])
@pytest.mark.parametrize("dims", [(0, None, None), (None, 0, 0), (0, 0, None), (0, 0, 0)], ids=str)
def test_vmap_with_another_axis_empty(empty, dims):
    batch, inputs, outputs = (0 if empty == name else 2 for name in ("batch", "inputs", "outputs"))
    shapes = [(batch, inputs), (outputs, inputs), (outputs,)]
    args = [random(*[3] * (dim == 0), *shape) for shape, dim in zip(shapes, dims, strict=True)]

    def gradients(linear, tanh):
        loss = func.grad(lambda *xs: tanh(linear(*xs)).sum(), (0, 1, 2))
        return torch.vmap(loss, dims)(*args)

    assert_close(gradients(NF.linear, NF.tanh), gradients(F.linear, torch.tanh))


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_the_gradient_of_a_mean_has_zero_derivatives(rank):
    x = random(2, 3, *[4] * rank, requires_grad=True)
    pool = getattr(NF, f"avg_pool{rank}d")
    (slope,) = grad(pool(x, 2).sum(), x, create_graph=True)
    assert_close(grad(slope.square().sum(), x), (torch.zeros_like(x),))


def test_a_mean_does_not_keep_its_input():
    x = random(2, 3, 4, requires_grad=True)
    changed = x.clone()
    y = NF.avg_pool1d(changed, 2)
    changed.zero_()
    assert_close(grad(y.sum(), x), (torch.full_like(x, 0.5),))


@pytest.mark.parametrize("activation", [nn.ReLU, nn.SiLU, nn.RReLU])
def test_an_activation_in_place_survives_functionalization(activation):
    stock = nn.Sequential(nn.Conv2d(2, 3, 2), activation(inplace=True)).double().eval()
    ours, x = torchnnx.convert(copy.deepcopy(stock)), random(2, 2, 4, 4, requires_grad=True)
    expected = grad(stock(x).square().sum(), x)
    exported = torch.export.export(ours, (x,)).run_decompositions().module()
    assert_close(grad(exported(x).square().sum(), x), expected)
    loss = func.functionalize(lambda x: ours(x).square().sum())
    assert_close(grad(loss(x), x), expected)


@pytest.mark.parametrize("kind", [nn.Conv1d, nn.Conv2d, nn.ConvTranspose2d, nn.ConvTranspose3d])
def test_an_int_assigned_to_kernel_size(kind):
    stock = kind(2, 3, 3)
    ours, x = torchnnx.convert(copy.deepcopy(stock)), torch.randn(1, 2, *[4] * len(stock.stride))
    ours.kernel_size = stock.kernel_size = 3
    assert_close(ours(x), stock(x))


@pytest.mark.parametrize("transformed", [False, True])
def test_a_penalty_through_a_frozen_convolution_has_a_backward_pass(transformed):
    x, weight = random(2, 3, 5, requires_grad=True), random(4, 3, 2)

    def slope(x):
        if transformed:
            return func.grad(lambda x: NF.conv1d(x, weight).sum())(x)
        return grad(NF.conv1d(x, weight).sum(), x, create_graph=True)[0]

    slope(x).square().sum().backward()
    assert x.grad is None
    y, pull = func.vjp(lambda x: NF.conv1d(x, weight), x.detach())
    assert not pull(y)[0].requires_grad


def test_a_convolution_without_input_channels():
    inputs = random(2, 0, 5), random(3, 0, 2), random(3)
    assert NF.conv1d(*inputs).shape == F.conv1d(*inputs).shape
