import pytest
import torch
import torch.nn.functional as F
from support.convolution_reference import SMALL_LAYERS, Layer, naive_conv
from support.helpers import LAYOUTS, assert_same_derivatives, check_derivatives, random

import torchnnx

ALGORITHMS = ["im2col", "direct", "auto", "vendor"]


@pytest.mark.gradcheck
@pytest.mark.parametrize("layer", SMALL_LAYERS, ids=str)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("layout", LAYOUTS[:2])
def test_all_three_members(layer, algorithm, layout):
    tensors = layer.tensors(layout=layout, requires_grad=True)
    check_derivatives(lambda *tensors: layer.ours(*tensors, algorithm), tensors)


@pytest.mark.gradcheck
def test_every_entry_of_the_jacobians(isa):
    layer = Layer((3, 4), (2, 2), 1, 2, stride=(1, 2), padding=((1, 0), (0, 1)), batch=1)
    check_derivatives(layer.ours, layer.tensors(requires_grad=True), fast_mode=False)


@pytest.mark.gradcheck
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_transpose_and_flip(rank, algorithm):
    def function(x, weight, bias):
        y = torchnnx.conv_transpose(x, weight, bias, 2, 1, 1, 2, algorithm=algorithm)
        return torchnnx.conv(
            y, weight, None, 2, "same", 1, 2, flip_kernel=True, algorithm=algorithm
        )

    shapes = [(2, 4, *[2] * rank), (4, 1, *[3] * rank), (2,)]
    check_derivatives(function, [random(*shape, requires_grad=True) for shape in shapes])


@pytest.mark.parametrize("layer", SMALL_LAYERS, ids=str)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_orders_up_to_four(layer, algorithm):
    assert_same_derivatives(
        lambda *tensors: torchnnx.conv(*tensors, *layer.options, algorithm=algorithm),
        lambda *tensors: naive_conv(*tensors, *layer.options),
        layer.tensors()[:3],
        order=4,
    )


def test_transpose_to_order_four():
    def transposed(y, weight, bias):  # stock raises at this order when it has output padding
        x = random(2, 6, 6, 7, requires_grad=True)
        forward = naive_conv(x, weight, None, (2, 2), ((1, 1), (1, 1)), (1, 1), 2)
        return torch.autograd.grad(forward, x, y, create_graph=True)[0] + bias[:, None, None]

    assert_same_derivatives(
        lambda *tensors: torchnnx.conv_transpose(*tensors, 2, 1, 1, 2),
        transposed,
        [random(2, 4, 3, 4), random(4, 3, 3, 2), random(6)],
        order=4,
    )


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_wgan_gradient_penalty(algorithm):
    x = random(3, 2, 8, 8, requires_grad=True)
    parameters = [
        random(*shape, requires_grad=True) for shape in [(4, 2, 3, 3), (4,), (1, 4, 4, 4)]
    ]

    def gradients(conv, leaky_relu, maxpool):
        hidden = maxpool(leaky_relu(conv(x, *parameters[:2], padding=1), 0.2), 2)
        (slope,) = torch.autograd.grad(conv(hidden, parameters[2]).sum(), x, create_graph=True)
        return torch.autograd.grad((slope.flatten(1).norm(dim=1) - 1).square().mean(), parameters)

    def conv(*args, **options):
        return torchnnx.conv(*args, **options, algorithm=algorithm)

    ours = gradients(conv, torchnnx.leaky_relu, torchnnx.maxpool)
    torch.testing.assert_close(ours, gradients(F.conv2d, F.leaky_relu, F.max_pool2d))
