"""A model that calls torch in all the ways that `accelerate` has to reach."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from support.helpers import RecordedOps


class Standardized(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(x, self.weight - self.weight.mean((1, 2, 3), True), self.bias, padding=1)


class Mixed(nn.Module):
    """Its stock form has right derivatives, so that it can be the reference: no layer norm."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = Standardized(2, 4, 3), nn.GroupNorm(2, 4)
        self.heads = nn.MultiheadAttention(4, 2, batch_first=True)
        self.matrix, self.last = nn.Parameter(torch.randn(4, 4) / 2), nn.Linear(4, 1)

    def mix(self, x):
        x = self.heads(x, x, x, need_weights=False)[0] + x
        return F.gelu(x @ self.matrix).tanh()

    def forward(self, x, around=lambda f, x: f(x)):
        x = F.max_pool2d(self.norm(self.conv(x)).relu(), 2)
        x = around(self.mix, x.flatten(2).transpose(1, 2))
        return self.last(x).sum(1)


def make_mixed():
    torch.manual_seed(0)
    return Mixed().double()


math_attention = sdpa_kernel(SDPBackend.MATH)


def our_ops(call):
    with RecordedOps() as recorded:
        call()
    return {name[10:] for name in recorded.names if name.startswith("torchnnx::")}


def is_accelerated():
    return "torchnnx" in type(torch.ones(1, requires_grad=True).relu().grad_fn).__name__
