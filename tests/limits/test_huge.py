"""Tensors of more than 2**31 elements. `pytest -m huge tests/limits` needs 14 GB of memory.

Each input is zero except in its last rows, which lie on both sides of offset 2**31. So the result
must end as that of the input's end alone does, and be zero elsewhere.
"""

import mmap

import pytest
import torch
from support.helpers import assert_same_bits

import torchnnx as nx
from torchnnx._base.activation_table import Formula
from torchnnx._ops.jet.elementwise import activated
from torchnnx._ops.jet.plan import laplacian_plan

pytestmark = [pytest.mark.huge, pytest.mark.usefixtures("cpu_kernels")]

ROWS, ROW, END, DTYPE = 2**15 + 16, 2**16, 64, torch.bfloat16

# The axis that runs over the rows, and the input that they form.
INPUTS = {
    "one-plane": (2, lambda rows: rows[None, None]),
    "many-samples": (0, lambda rows: rows.view(-1, 32, 32, 64).movedim(3, 1)),
}
each_input = pytest.mark.parametrize(("axis", "arrange"), INPUTS.values(), ids=INPUTS)


@pytest.fixture
def rows():
    """Small integers, whose sums are exact, after zeros that take no memory."""
    memory = mmap.mmap(-1, ROWS * ROW * DTYPE.itemsize, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    rows = torch.frombuffer(memory, dtype=DTYPE).view(ROWS, ROW)
    rows[-END // 2 :] = torch.randint(-2, 3, (END // 2, ROW))
    return rows


def assert_ends_as(whole, end, axis):
    count = end.shape[axis]
    rest, actual = whole.split([whole.shape[axis] - count, count], axis)
    assert end.any()
    assert_same_bits(actual, end)
    in_memory_order = rest.permute(sorted(range(rest.ndim), key=rest.stride, reverse=True))
    assert in_memory_order.view(-1).view(torch.uint8).amax() == 0


def check(function, rows, axis, arrange):
    """The value and the input's gradient."""
    results = []
    for part in (rows, rows[-END:]):
        x = arrange(part).requires_grad_()
        y = function(x)
        results.append((y.detach(), *torch.autograd.grad(y, x, y)))
    for pair in zip(*results, strict=True):
        assert_ends_as(*pair, axis)


def filters(x):
    channels = x.shape[1]
    return (torch.arange(9 * channels) % 3 + 1).to(x).view(channels, 1, 3, 3)


FUNCTIONS = {
    "conv": lambda x: nx.conv(x, filters(x), padding=1, groups=x.shape[1]),
    "maxpool": lambda x: nx.maxpool(x, 3, 2, 1),
    "meanpool": nx.meanpool,
    "tanh": nx.tanh,
}


@each_input
@pytest.mark.parametrize("name", FUNCTIONS)
def test_value_and_gradient(name, rows, axis, arrange):
    check(FUNCTIONS[name], rows, axis, arrange)


def test_dense(rows):
    weight = torch.randint(1, 3, (16, 16)).to(DTYPE)
    check(lambda x: nx.dense(x, weight, activation="relu"), rows, 0, lambda part: part.view(-1, 16))


def test_columns(rows):
    check(lambda x: nx.im2col(x, 2, 2), rows, 0, lambda part: part.view(-1, 1, 256, 256))


@each_input
def test_sums_over_the_whole_input(rows, axis, arrange):
    def sums(x):
        weight_gradient = nx.conv_filter_grad(x, x, 3, padding=1, groups=x.shape[1])
        return weight_gradient, torch.ops.torchnnx.channel_sum(x, 1)

    torch.testing.assert_close(sums(arrange(rows)), sums(arrange(rows[-END:])))


def test_maxpool_indices(rows):
    y, indices = nx.maxpool(rows[None, None], 8, return_indices=True)
    assert indices.max() > 2**31
    assert torch.equal(rows.view(-1)[indices], y)


def test_the_laplacians_activation(rows):
    jet = rows.view(3, -1)  # a value, a gradient and a Laplacian: the last holds the numbers
    whole, end = (
        activated(part, Formula("tanh"), laplacian_plan(1, (0,)).text)
        for part in (jet, jet[:, -END * ROW :])
    )
    assert_ends_as(whole.view(-1), end[-1], 0)
