import torch
from support.helpers import assert_same_bits, random

import torchnnx


def test_a_symbolic_size_may_stand_for_every_axis():
    def f(x, weight):
        y, size, kernel_size = torchnnx.conv(x, weight), x.shape[2], weight.shape[2]
        return (
            torchnnx.conv_filter_grad(x, y, kernel_size),
            torchnnx.conv_data_grad(y, weight, size),
            torchnnx.conv_data_grad(y, weight, x.shape),
            torchnnx.col2im(torchnnx.im2col(x, kernel_size), size, kernel_size),
        )

    tensors = random(2, 4, 6, 6), random(5, 4, 3, 3)
    compiled = torch.compile(f, fullgraph=True, dynamic=True, backend="eager")
    for actual, expected in zip(compiled(*tensors), f(*tensors), strict=True):
        assert_same_bits(actual, expected)
