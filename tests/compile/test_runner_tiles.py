"""Loops over tiles of rows: what joins them, and that they compute what the whole nodes do."""

import re

import pytest
import torch
import torch.nn.functional as F
from support.graphs import assert_replays, kinds, parts, program_of, whole
from support.helpers import FLOATS, assert_same_bits, random, threads

import torchnnx
from torchnnx._compile.passes import recomputing, tiles

pytestmark = pytest.mark.usefixtures("on_cpu")


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(tiles, "TILE_BYTES", 2048)
    monkeypatch.setattr(tiles, "LEAST_LONG_ROWS", 8)


def messages(s, v, weights, direction, source, target):
    """As in an equivariant force field."""
    scalar, kept, along = (s[source] * weights)[:, None].chunk(3, -1)
    vectors = v[source] * kept + along * direction[..., None]
    by_direction = (vectors * along).sum(-1)
    return (
        s.new_zeros(s.shape[0], scalar.shape[-1]).index_add(0, target, scalar[:, 0]),
        torch.zeros_like(v).index_add(0, target, vectors),
        by_direction,
        torch.cat([vectors.sum(1), -along[:, 0]], 1),
    )


def molecule(atoms, edges, dtype=torch.float64):
    floats = [
        whole(*x, dtype=dtype) for x in ((atoms, 57), (atoms, 3, 19), (edges, 57), (edges, 3))
    ]
    return [*floats, *torch.randint(atoms, (2, edges))]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("edges", [96, 101])
def test_a_gather_a_product_and_a_scatter_are_one_kernel(edges, dtype, isa):
    args = molecule(7, edges, dtype)
    program = program_of(messages, *args)
    expected = messages(*[x.double() if x.is_floating_point() else x for x in args])
    results = program(args)
    torch.testing.assert_close(results, [x.to(dtype) for x in expected], rtol=0, atol=0)
    roundings = ["elementwise"] * 2 * (dtype.itemsize == 2)  # of the scatters' wider sums
    assert kinds(program, args) == ["tiles", *roundings]


def test_the_rows_may_vary():
    replayed = torchnnx.compile(messages, strict=True)
    for atoms, edges in ((7, 101), (5, 2), (30, 64), (2, 3), (9, 77)):
        args = molecule(atoms, edges)
        torch.testing.assert_close(replayed(*args), messages(*args), rtol=0, atol=0)
    assert "tiles(" in str(torchnnx.coverage(replayed, *args))


def test_a_mask_may_leave_any_number_of_rows():
    def within_cutoff(mask, s, v, *edges):
        return messages(s, v, *[each[mask] for each in edges])

    replayed, args = torchnnx.compile(within_cutoff, strict=True), molecule(7, 101)
    for count in (50, 0, 1, 2, 8, 9, 101):
        mask = torch.randperm(101) < count
        results, expected = replayed(mask, *args), within_cutoff(mask, *args)
        torch.testing.assert_close(results, expected, rtol=0, atol=0)
    assert "tiles(" in str(torchnnx.coverage(replayed, mask, *args))


@pytest.mark.parametrize("place", [0, 100])
@pytest.mark.parametrize("which", [4, 5])
def test_every_index_is_checked(which, place):
    args = molecule(7, 101)
    program = program_of(messages, *args)
    args[which][place] = 7
    with pytest.raises(IndexError, match="index 7 is out of bounds"):
        program(args)


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_norm_written_by_hand_is_one_kernel(dtype, isa):
    def function(x, weight):
        wide = x.to(torch.promote_types(dtype, torch.float32))
        return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(dtype)

    args = random(3, 41, 50, dtype=dtype), random(50, dtype=dtype)
    program = program_of(function, *args)
    assert_replays(function, *args, program=program)
    assert kinds(program, args) == ["tiles"]


def test_a_narrow_network_and_its_gradients_are_one_kernel():
    def function(x, w, v):
        w, v = w.detach().requires_grad_(), v.detach().requires_grad_()
        y = F.linear(F.linear(x, w, w[:, 0]).tanh(), v).sin()
        return torch.autograd.grad(y.square().sum(), (w, v))

    args = random(203, 5), random(20, 5), random(20, 20)
    program = program_of(function, *args)
    assert_replays(function, *args, program=program)
    assert kinds(program, args).count("tiles") == 1 and "product" not in kinds(program, args)


ACROSS_ROWS = {
    "shifted": lambda y, i: y[1:] * y[:-1],
    "transposed": lambda y, i: y * y.T,
    "by a sum of all": lambda y, i: y / y.abs().sum(0),
    "by the first row": lambda y, i: y - y[0],
    "gathered": lambda y, i: y[i] + y,
    "gathered in a row": lambda y, i: y.gather(1, i.expand(len(i), -1)) + y,
    "scattered": lambda y, i: y[:4].index_add(0, i & 3, y)[i & 3] * y,
    "reshaped": lambda y, i: (y.view(2, -1, 32) * y.view(-1, 2, 32).transpose(0, 1)).sum(0),
    "as a weight": lambda y, i: (y @ y) * y,
    "stacked": lambda y, i: torch.stack([y, y * y]).flatten(0, 1)[1:65] * y,
    "largest of all": lambda y, i: y - y.amax(0),
}


@pytest.mark.parametrize("name", ACROSS_ROWS)
def test_what_reads_other_rows_waits_for_them(name):
    def function(x, index):
        y = x - x.sum(1, keepdim=True)
        z = ACROSS_ROWS[name](y, index)
        return z * z.sum(1, keepdim=True)

    args = random(64, 64), torch.randint(64, (64,))
    program = program_of(function, *args)
    assert_replays(function, *args, program=program)
    assert "tiles" in kinds(program, args)


def test_the_rows_may_be_an_inner_axis():
    def function(x, w):
        y = torch.stack([x[0] * x[1], x[2].exp(), x[0]]) * w
        return y.sum(0) * x[1], y[1:] * 2

    args = random(3, 150, 17), random(17)
    program = program_of(function, *args)
    assert_replays(function, *args, program=program)
    assert "tiles" in kinds(program, args)


def interpolated(x, table, index, w):
    """As in a grid of features, where all but the first axis are short."""
    a, b, c = (x[:, None] * w[:, :3]).unbind(-1)
    features = table[index] * (a * b * c)[..., None]
    y = torch.cat([features.sum(1), x, features.sum((1, 2))[:, None]], 1) * x.sum(1, keepdim=True)
    pushed = torch.zeros_like(table).index_put((index,), features * y[:, None, :2], True)
    return y @ w.T, y.sum(0), y.T @ x, pushed, features.flatten(0, 1).amax(1)


@pytest.mark.parametrize("dtype", FLOATS[:2])
@pytest.mark.parametrize("rows", [96, 101])
def test_the_rows_may_be_innermost_in_a_tile(rows, dtype, isa, monkeypatch):
    monkeypatch.setattr(tiles, "is_better_turned", lambda _: True)
    x, table, w = [whole(*shape, dtype=dtype).sign() for shape in ((rows, 3), (9, 2), (8, 6))]
    args = x, table, torch.randint(9, (rows, 8)), w
    program = program_of(interpolated, *args)
    assert_replays(interpolated, *args, program=program, rtol=0, atol=0)
    assert kinds(program, args) == ["tiles"]


@pytest.mark.parametrize("is_turned", [False, True])
@pytest.mark.parametrize("dtype", FLOATS)
def test_a_tensor_product_of_irreps_joins_the_loop(dtype, is_turned, monkeypatch):
    def function(h, harmonics, coupling, index):
        x = h[index].view(-1, 6, 3)
        mixed = (x.flatten(0, 1) @ coupling).view(-1, 10, 3) @ harmonics
        summed = h.new_zeros(4, 20).index_add(0, index, mixed.flatten(1))
        return summed, mixed.mT @ mixed[..., :1].sign()

    monkeypatch.setattr(tiles, "is_better_turned", lambda _: is_turned)
    args = [whole(*shape, dtype=dtype).sign() for shape in ((4, 18), (101, 3, 2), (3, 5))]
    args.append(torch.randint(4, (101,)))
    program = program_of(function, *args)
    assert_replays(function, *args, program=program, rtol=0, atol=0)
    assert "1 product" in parts(program, args)[0]


@pytest.mark.parametrize("width", [3, 32])
def test_only_short_rows_become_innermost(width):
    def function(x, w):
        return (x[:, None] * w).sin().sum(-1).square().sum(1)

    args = random(200, width), random(4, width)
    program = program_of(function, *args)
    assert_replays(function, *args, program=program)
    assert bool(re.search(rf"reduce\(sum, [^(]*\(4, {width}, \d+\)", str(program))) == (width == 3)


def test_products_that_are_added_share_one_total():
    def function(x, w, start):
        y = (x * w).tanh()
        first = torch.addmm(start, y.T, x)
        return first, torch.addmm(torch.addmm(y.T @ y, x.T, y), y.T, x * y)

    args = random(203, 20), random(20), random(20, 20)
    program = program_of(function, *args)
    assert_replays(function, *args, program=program)
    assert kinds(program, args) == ["tiles", "elementwise"]


@pytest.mark.parametrize("dtype", FLOATS[:2])
def test_the_bits_do_not_follow_the_threads(dtype):
    def function(x, w, table, index):
        y = (x @ w).tanh() * table[index]
        return y.sum(0), y.T @ x, table.index_add(0, index, y), y.sum()

    args = [random(*x, dtype=dtype) for x in ((9001, 24), (24, 24), (5, 24))]
    args.append(torch.randint(5, (9001,)))
    program = program_of(function, *args)
    expected = assert_replays(function, *args, program=program, rtol=1e-3, atol=1e-3)
    for count in (1, 2, 7):
        with threads(count):
            for result, each in zip(program(args), expected, strict=True):
                assert_same_bits(result, each)


def test_what_lies_between_the_nodes_takes_no_memory():
    args = molecule(7, 2000)
    program = program_of(lambda *args: messages(*args)[:2], *args)
    program(args)
    assert program._arenas[0].bytes < args[2].nbytes // 20


def test_cheap_values_on_the_edges_are_computed_again_and_not_kept(monkeypatch):
    def function(h, w, radial, source, target):
        h, w, radial = [x.detach().requires_grad_() for x in (h, w, radial)]
        y = h
        for scale in (0.1, 0.2, 0.3):
            y = torch.zeros_like(y).index_add(0, target, y[source] * (radial @ (w * scale)).sin())
        (force,) = torch.autograd.grad(y.tanh().sum(), radial, create_graph=True)
        return torch.autograd.grad(force.square().sum(), (h, w))

    def arena_bytes():
        program = program_of(function, *args)
        assert_replays(function, *args, program=program)
        return program._arenas[0].bytes

    args = [random(9, 64), random(3, 64), random(300, 3) / 9, *torch.randint(9, (2, 300))]
    keeping = arena_bytes()
    monkeypatch.setattr(recomputing, "LEAST_BYTES", 0)
    assert arena_bytes() < keeping / 4
