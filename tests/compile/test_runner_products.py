"""The product's kernel in each of its forms, and the passes on products."""

import functools
import itertools

import pytest
import torch
from support import graphs
from support.graphs import EXACT, assert_replays, parts, program_of
from support.helpers import assert_same_bits, threads

import torchnnx

pytestmark = pytest.mark.usefixtures("on_cpu")

whole = functools.partial(graphs.whole, dtype=torch.float32)


def nodes(program, op):
    return [node for node in program.graph.nodes if node.op == op]


SHAPES = {
    "no depth": (5, 0, 19),
    "narrower than a vector": (83, 37, 3),
    "a last vector that overlaps": (50, 21, 20),
    "a lone last vector": (13, 9, 66),
    "several strips and chains": (150, 300, 100),
    "several rounds and blocks": (80, 600, 530),
    "rows that share a cache set": (20, 1024, 330),
    "several tasks": (2100, 5, 17),
    "few rows, in pieces": (3, 301, 1037),
    "slabs": (21, 2500, 35),
    "slabs of a narrow result": (3, 1100, 2),
    "dots": (2, 2100, 3),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16])
@pytest.mark.parametrize("name", SHAPES)
def test_each_form_of_the_kernel_is_exact(name, dtype, isa):
    n, k, m = SHAPES[name]
    a, b, c = whole(n, k), whole(k, m), whole(n, m)
    for left, right, addend in itertools.product(
        [a, a.T.contiguous().T], [b, b.T.contiguous().T], [c, c[0], c.T.contiguous().T]
    ):
        args = [each.to(dtype) for each in (addend, left, right)]
        with threads(1 + 2 * addend.is_contiguous()):
            (result,) = program_of(torch.addmm, *args)(args)
        assert torch.equal(result, (addend + a @ b).to(dtype))


@pytest.mark.parametrize("name", SHAPES)
def test_the_bits_do_not_follow_the_threads(name, isa):
    n, k, m = SHAPES[name]
    args = [torch.randn(2, n, k), torch.randn(2, k, m)]
    program = program_of(torch.bmm, *args)
    with threads(1):
        (expected,) = program(args)
    torch.testing.assert_close(expected, torch.bmm(*args), rtol=0, atol=1e-6 * (k + 10))
    for count in (2, 7):
        with threads(count):
            assert_same_bits(program(args)[0], expected)


def test_a_sample_has_the_bits_of_the_eager_layer_in_any_batch():
    x, weight, bias = torch.randn(70, 1500), torch.randn(9, 1500), torch.randn(9)
    expected, compiled = torchnnx.dense(x, weight, bias), torchnnx.compile(torchnnx.dense)
    assert_same_bits(compiled(x, weight, bias), expected)
    assert_same_bits(compiled(x[:1], weight, bias), expected[:1])


SUMS = {
    "products": lambda x, w, v, b: x @ w + x @ v + x @ v.T,
    "a bias": lambda x, w, v, b: x @ w + b,
    "a copied bias first": lambda x, w, v, b: b.expand(x.shape).clone() + x @ w + x @ v,
    "a residual": lambda x, w, v, b: x + x @ w,
    "transposes": lambda x, w, v, b: (x[0] @ w).T + (x[1] @ v).T,
    "a column": lambda x, w, v, b: x[0] @ w + x[1, :, :1],
    "batches": lambda x, w, v, b: x @ x.mT + x @ (x @ w).mT,
}


@pytest.mark.parametrize("sizes_vary", [False, True])
@pytest.mark.parametrize("name", SUMS)
def test_summed_products_accumulate(name, sizes_vary):
    def arguments(rows):
        return whole(3, rows, 11), whole(11, 11), whole(11, 11), whole(11)

    program = program_of(SUMS[name], *arguments(5), sizes_vary=sizes_vary)
    assert not nodes(program, "elementwise")
    for rows in [5, 7][: 1 + sizes_vary]:
        assert_replays(SUMS[name], *arguments(rows), program=program, **EXACT)


def test_a_sum_of_products_takes_the_memory_of_one():
    program = program_of(SUMS["products"], whole(3, 5, 11), whole(11, 11), whole(11, 11), whole(11))
    assert len({node.results[0] for node in nodes(program, "product")}) == 1


KEPT_APART = {
    "read twice": lambda x, w: [(y := x @ w) + x, y],
    "an addend that is read later": lambda x, w: [(y := x @ w) + x @ w.T, y * 2],
    "an addend that is a factor": lambda x, w: (y := x @ w) + y @ w,
    "added to itself": lambda x, w: (y := x @ w) + y,
    "added to its transpose": lambda x, w: (y := x[0, :4] @ w) + y.T,
    "a part": lambda x, w: (x @ w)[:, :2] + x[:, :2],
    "broadcast": lambda x, w: x[0] @ w + x,
    "a term that repeats along some rows": lambda x, w: x @ w + x[0],
    "a later term": lambda x, w: x @ w + x.cumsum(0),
    "another dtype": lambda x, w: x @ w + x.double(),
    "a transposed addend": lambda x, w: (w @ w).T + w @ w.T,
}


@pytest.mark.parametrize("name", KEPT_APART)
def test_other_sums_keep_their_values(name):
    assert_replays(KEPT_APART[name], whole(3, 5, 4), whole(4, 4), is_native=False, **EXACT)


@pytest.mark.parametrize("rows, packs", [(10, 0), (600, 1)])
def test_a_weight_is_packed_once_for_many_rows(rows, packs):
    def function(x, y, w):
        return x @ w.T, y @ w.T

    args = whole(rows, 7), whole(rows, 7), whole(20, 7)
    program = program_of(function, *args)
    assert_replays(function, *args, program=program, **EXACT)
    assert parts(program, args).count("assemble") == packs


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("points", [(40,), (5, 8), (40, 1)])
def test_a_dense_layer_on_a_jet_is_a_product(points, has_bias):
    def function(jet, weight, bias):
        return torch.ops.torchnnx.jet_dense(jet, weight, bias if has_bias else None)

    args = whole(3, *points, 6), whole(9, 6), whole(9)
    program = program_of(function, *args)
    assert_replays(function, *args, program=program, **EXACT)
    assert len(nodes(program, "product")) == 1
