"""Which elementwise ops become one kernel, and in what order the kernels run."""

import math

import pytest
import torch
from support.graphs import assert_replays, kinds, parts, program_of
from support.helpers import FLOATS, random

from torchnnx._ops.jet.plan import plan_of

ours = torch.ops.torchnnx
pytestmark = pytest.mark.usefixtures("on_cpu")


def kernels(function, *args, **tolerances):
    program = program_of(function, *args)
    assert_replays(function, *args, program=program, **tolerances)
    return kinds(program, args)


def rotary(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


BY_HAND = {
    "gelu": lambda x, *_: 0.5 * x * (1 + torch.tanh(0.797885 * (x + 0.044715 * x * x * x))),
    "swiglu": lambda x, *_: x[..., :16] * x[..., :16].sigmoid() * x[..., 16:],
    "rotary": rotary,
    "siblings": lambda x, cos, sin: (x * cos, x * sin),
}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", BY_HAND)
def test_a_layer_written_by_hand_is_one_kernel(name, dtype, isa):
    x = random(2, 5, 3, 32, dtype=dtype).transpose(1, 2)
    assert kernels(BY_HAND[name], x, *random(2, 5, 32, dtype=dtype)) == ["elementwise"]


def test_a_sum_that_waits_does_not_cut_a_chain():
    def function(x):
        y = x.exp()
        return y.sum(0), (y * x).tanh()

    assert kernels(function, random(5, 7)) == ["elementwise", "reduce"]


@pytest.mark.parametrize("dtype", FLOATS[:2])
@pytest.mark.parametrize("length", [1, 9, 37, 70, 200])
def test_a_sum_of_products_rounds_after_each_op(length, dtype, isa):
    def function(a, b, c):
        return (
            a * b - a * b * 1.0,
            (c - (a * 0.3) * b) + -(b * c) - (a + c),
            a * (b * 3.1) + (c + (a - b * 0.7)),
            -a * b + -c,
        )

    a, b, c = random(3, length, dtype=dtype)
    a[0], c[0] = 0.0, 0.0
    results = assert_replays(function, a, b.abs(), c, rtol=0, atol=0)
    assert results[3][0].signbit()


def test_the_gradients_of_slices_are_not_padded_and_added():
    def function(x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(x[:, 0] * x[:, 1].sin() + x[:, 2].exp(), x, x[:, 0].detach())

    assert kernels(function, random(9, 3)) == ["elementwise"]


def test_a_piece_that_nothing_reads_is_not_computed():
    def function(x, y):
        return (torch.cat([x.exp(), x.sin()]) * y)[3:] + 1

    program = program_of(function, *(args := (random(3, 20), random(6, 20))))
    assert_replays(function, *args, program=program)
    assert parts(program, args) == ["elementwise(sin, multiply, add)"]


PIECES = {
    "nested": lambda x, y: torch.cat([torch.cat([x, y], 1) * 2, torch.cat([y, x], 1)], 0).exp(),
    "other cuts": lambda x, y: torch.cat([x, y[:, :3]], 1) * torch.cat([y[:, :3], x], 1),
    "other axes": lambda x, y: torch.cat([x, y])[:, :20] * torch.cat([y, x], 1).view(8, 20),
    "stepped": lambda x, y: torch.cat([x, y], 1)[:, 1::3].sin(),
    "transposed": lambda x, y: torch.stack([x, y], 1).permute(2, 1, 0) + 1,
    "split again": lambda x, y: torch.cat([x, y], 1).view(4, 4, 10) * x[:, None, :10],
    "overwritten": lambda x, y: (x * 2).slice_scatter(y[1:3], 0, 1, 3).tanh(),
    "of a gather": lambda x, y: torch.mul(*x.repeat(1, 2)[(y[0] > 0).long()].chunk(2, 1)),
    "of a product": lambda x, y: torch.mul(*torch.addmm(x[0, 0], x.T, y.repeat(1, 2)).chunk(2, 1)),
    "summed": lambda x, y: [torch.cat([x, torch.zeros_like(x), y.exp()], i).sum() for i in (0, 1)],
    "twice": lambda x, y: (z := x * y, torch.cat([z, z, -z]), z.sum(0)),
    "whole numbers": lambda x, y: torch.cat([torch.full_like(x, 2.5), y * 9]).long() + 1,
}


@pytest.mark.parametrize("name", PIECES)
def test_pieces_may_be_read_in_any_way(name):
    assert_replays(PIECES[name], random(4, 20), random(4, 20))


@pytest.mark.parametrize("fill", [0.0, 1.0, 2.5])
def test_integers_may_be_filled_with_a_float(fill):
    def function(index):
        filled = torch.full_like(index, fill)
        return torch.cat([index, filled]), filled.index_add(0, index, index)

    assert_replays(function, torch.arange(3))


PLAN = "[[[[],1]],[[[0],1]],[[[1],1]],[[[0,0],1],[[1,1],1]]]"  # a Laplacian in the plane


def jets(count, dtype):
    return random(count, len(plan_of(PLAN)), 5, 9, dtype=dtype).unbind()


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_gate_on_jets_and_its_gradient_are_one_kernel(dtype, isa):
    def function(z, u, v, cotangent):
        gate = ours.jet_function(z, None, "tanh", 0, 0, 0, PLAN)
        mixed = ours.jet_product(gate, u - v, PLAN, False) + v
        by_gate, by_u = ours.jet_product_grad(gate, u, cotangent, PLAN)
        return mixed, by_u, *ours.jet_function_grad(z, None, by_gate, "tanh", 0, 0, 2, PLAN)

    assert kernels(function, *jets(4, dtype)) == ["elementwise"]


def test_a_zero_absorbs_an_infinite_slope_as_in_the_jets_own_kernel():
    def function(jet, derivatives):
        grads = ours.jet_function_grad(jet, derivatives, jet, "", 0, 0, 0, PLAN)
        return ours.jet_function(jet, derivatives, "", 0, 0, 0, PLAN), *grads

    jet, derivatives = jets(2, torch.float64)
    jet[1:, 0], derivatives[1:, :2] = 0, math.inf
    value, *_ = assert_replays(function, jet, derivatives[:3], rtol=0, atol=0)
    assert value[:, 0].isfinite().all() and not value[:, 1].isfinite().all()


def test_a_value_is_made_when_it_is_needed_and_summed_at_once():
    def function(x, w):
        products = [x @ w[i] for i in range(8)]
        return [each.sum() for each in products]

    args = [random(200, 200), random(8, 200, 200)]
    program = program_of(function, *args)
    assert_replays(function, *args, program=program)
    assert program._arenas[0].bytes < 2 * args[0].nbytes
