"""The passes on convolutional networks, and pointwise layers as products."""

import pytest
import torch
import torch.nn.functional as F
from support.helpers import Calling
from torch import nn
from torch.autograd import grad

import torchnnx
from torchnnx._compile import backends
from torchnnx._compile.schemas import name_of

pytestmark = pytest.mark.usefixtures("on_cpu")


@pytest.fixture
def graphs(monkeypatch):
    """Those that are lowered during the test."""
    found = []
    monkeypatch.setattr(backends, "LOWERING", (*backends.LOWERING, found.append))
    return found


def formats(graphs):
    """Of the convolutions that did not become products."""
    nodes = [node for graph in graphs for node in graph.nodes]
    return {node.args[-1] for node in nodes if name_of(node.op) == "torchnnx::conv"}


def separable(middle, rank=2):
    conv = getattr(nn, f"Conv{rank}d")

    def block():
        return conv(16, 32, 1), nn.SiLU(), conv(32, 32, 3, padding=1, groups=32), conv(32, 16, 1)

    return nn.Sequential(conv(3, 16, 3), *block(), middle, *block()).double()


def assert_step_is_stocks(model, *shapes):
    def step(x):
        x = x.detach().requires_grad_()
        y = model(x)
        (slope,) = grad(y.square().sum(), x, create_graph=True)
        return y.detach(), slope.detach(), *grad(slope.square().sum(), [*model.parameters()])

    compiled = torchnnx.compile(step, strict=True)
    for shape in shapes:
        x = torch.randn(shape, dtype=torch.float64)
        results, expected = compiled(x), step(x)
        torch.testing.assert_close(results, expected)
        assert all(each.is_contiguous() for each in results)


MIDDLES = {
    "batch norm": nn.BatchNorm2d(16, track_running_stats=False),
    "group norm": nn.GroupNorm(4, 16),
    "max pooling": nn.MaxPool2d(2),
    "mean pooling": nn.AvgPool2d(2),
    "upsampling": nn.Upsample(scale_factor=2, mode="bilinear"),
    "a gate": Calling(lambda x: x * x.mean((2, 3), keepdim=True).sigmoid()),
    "slices": Calling(lambda x: torch.cat([x[:, 8:], x[:, :8]], 1)),
    "a reshape": Calling(lambda x: x.view(x.shape[0], 4, 4, -1).mT.reshape(x.shape)),
    "a softmax": nn.Softmax(1),
    "an op of torch's": Calling(lambda x: F.pad(x.cumsum(2), (1, 0))),
}


@pytest.mark.parametrize("name", MIDDLES)
def test_separable_layers_become_channels_last(name, graphs):
    assert_step_is_stocks(separable(MIDDLES[name]), (2, 3, 8, 6))
    assert True in formats(graphs)


def test_volumes_and_batches_of_any_size(graphs):
    assert_step_is_stocks(separable(nn.Tanh(), 3), *[(n, 3, 4, 5, 4) for n in (2, 3, 5)])
    assert formats(graphs) == {True}


@pytest.mark.parametrize("axis", [1, 2, 3])
def test_the_slices_of_an_image_whose_sides_equal_its_channels(axis):
    layer = nn.Conv2d(8, 32, 1).double().requires_grad_(False)

    def gated(x):
        return torch.mul(*layer(x).chunk(2, axis))

    x = torch.randn(2, 32, 32, 8, dtype=torch.float64).permute(0, 3, 1, 2)
    torch.testing.assert_close(torchnnx.compile(gated, strict=True)(x), gated(x))


def test_dense_windows_keep_their_format(graphs):
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.Tanh(), nn.Conv2d(16, 16, 3)).double()
    assert_step_is_stocks(model, (2, 3, 8, 6))
    assert formats(graphs) == {False}


def test_recorded_signs_are_read_in_the_order_they_were_written(graphs):
    """Inside one graph, and from a forward graph to its backward one."""
    model, shape = separable(nn.LeakyReLU(0.2)), (2, 3, 96, 96)
    assert_step_is_stocks(model, shape)
    assert any("with_signs" in name_of(node.op) for node in graphs[0].nodes)
    x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    both = torchnnx.compile(lambda x: model(x), strict=True), model
    torch.testing.assert_close(*[grad(f(x).square().sum(), x) for f in both])


def test_gradients_do_not_keep_the_inputs_of_pooling_and_of_leaky_relu(graphs):
    layers = nn.Conv2d(3, 16, 3), nn.LeakyReLU(0.2), nn.MaxPool2d(2), nn.Conv2d(16, 2, 3)
    assert_step_is_stocks(nn.Sequential(*layers).double(), (2, 3, 96, 96))
    nodes = graphs[0].nodes
    for name in ("torchnnx::leaky_relu_with_signs", "torchnnx::maxpool"):
        (forward,) = [node for node in nodes if name_of(node.op) == name]
        assert [node for node in nodes if forward.args[0].base in node.reads()] == [forward]
