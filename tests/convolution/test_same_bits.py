import sys

import pytest
import torch
from support.convolution_reference import LARGER_LAYERS, Layer
from support.helpers import assert_same_bits, starts_threads, threads

import torchnnx
from torchnnx._kernels import backend


@pytest.mark.parametrize("algorithm", ["im2col", "direct"])
@pytest.mark.parametrize("batch", [10, 400])
def test_filter_gradient_repeats(algorithm, batch):
    """Few results with many terms each, so threads must share a sum, and finish in any order."""
    on_cpu_kernels = backend.backend_for(torch.empty(0)) is backend.cpu
    x, _, _, y = Layer((7, 7), (3, 3), 3, 1, batch=batch).tensors()

    def gradient():
        return torchnnx.conv_filter_grad(x, y, 3, algorithm=algorithm)

    with threads(4):
        if on_cpu_kernels and batch > 10 and sys.platform == "linux":
            assert starts_threads(gradient)
        first = gradient()
        for _ in range(100):
            assert_same_bits(gradient(), first)


@pytest.mark.parametrize("layer", LARGER_LAYERS[:4], ids=str)
def test_inputs_are_left_alone(layer):
    tensors = layer.tensors(dtype=torch.float32, layout="channels_last")
    copies = [tensor.clone() for tensor in tensors]
    layer.ours(*tensors)
    assert all(map(torch.equal, tensors, copies))
