"""A data set that runs every family of kernels, in a module that a spawned process can import."""

import torch

import torchnnx


class Gradients(torch.utils.data.Dataset):
    """Each item has its own sizes, and is large enough to be spread over threads."""

    def __len__(self):
        return 8

    def __getitem__(self, index):
        generator = torch.Generator().manual_seed(index)
        shapes = (2, 32, 20 + index, 24), (32, 32, 3, 3), (32,), (5, 32 * 4)
        inputs = [(torch.randn(s, generator=generator) / 8).requires_grad_() for s in shapes]
        x, weight, bias, matrix = inputs
        y = torchnnx.maxpool(torchnnx.conv(x, weight, bias, padding=1, activation="tanh"), 3, 1)
        y = torchnnx.im2col(torchnnx.gelu(torchnnx.meanpool(y)), 2)
        y = torchnnx.dense(y.mT, matrix)
        return y.detach(), *torch.autograd.grad(y, inputs, y)
