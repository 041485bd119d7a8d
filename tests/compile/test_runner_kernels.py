"""The runner's sums, products, gathers and scatters beside torch's."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from support.graphs import EXACT, assert_replays, program_of, whole
from support.helpers import FLOATS, LAYOUTS, assert_same_bits, random, threads

pytestmark = pytest.mark.usefixtures("on_cpu")


def exactly(function, *args):
    """Beside the function in float64, rounded once."""
    results = program_of(function, *args)(list(args))
    expected = function(*[arg.double() if arg.is_floating_point() else arg for arg in args])
    torch.testing.assert_close(results[0], expected.to(results[0].dtype), **EXACT)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [*FLOATS, torch.int64, torch.int8])
@pytest.mark.parametrize("shape", [(3, 70, 5), (2, 3, 300), (41, 1, 9), (1, 1, 1)])
def test_reductions_over_any_axes(shape, dtype, layout, isa):
    def function(x):
        choices = [dims for count in (1, 2, 3) for dims in itertools.combinations(range(3), count)]
        folds = (torch.sum, torch.amax, torch.amin, torch.any, torch.all)
        return [fold(x, dims, keepdim=len(dims) == 2) for fold in folds for dims in choices]

    assert_replays(function, whole(*shape, dtype=dtype, layout=layout), **EXACT)


def test_reductions_of_nothing_and_of_nan():
    assert_replays(lambda x: (x.sum(0), x.sum(1), x.mean(), x.any(), x.all(0)), random(0, 3))
    x = random(40, 40)
    x[3, 37], x[9, 2] = math.nan, -math.inf
    assert_replays(lambda x: (x.amax(0), x.amin(1), x.max(), x.sum(1), x.norm(dim=0)), x)


@pytest.mark.parametrize("shape", [(3_000_000,), (1_000_000, 3)])
def test_a_long_sum_stays_accurate(shape):
    x = torch.full(shape, 0.1)
    (total,) = program_of(lambda x: x.sum(0), x)([x])
    torch.testing.assert_close(total, x.double().sum(0).float(), rtol=5e-7, atol=0)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("addend", ["none", "row", "column", "matrix"])
@pytest.mark.parametrize(
    ("n", "k", "m"),
    [(10, 40, 40), (300, 3, 1), (1, 1, 1), (2, 270, 33), (5, 0, 8), (270, 9, 300), (130, 140, 128)],
)
def test_products_with_any_strides(n, k, m, addend, dtype, isa):
    shape = {"none": (), "row": (m,), "column": (n, 1), "matrix": (n, m)}[addend]
    function = torch.addmm if shape else lambda _, a, b: a @ b
    for left, right in itertools.product(LAYOUTS[:3], ["contiguous", "transposed"]):
        a = (
            whole(k, n, dtype=dtype).T
            if left == "channels_last"
            else whole(n, k, dtype=dtype, layout=left)
        )
        b = whole(m, k, dtype=dtype).T if right == "transposed" else whole(k, m, dtype=dtype)
        exactly(function, whole(*shape, dtype=dtype), a, b)


@pytest.mark.parametrize("dtype", FLOATS)
def test_batched_products_and_vectors(dtype, isa):
    def function(a, b, v):
        shared = b[:1].expand(b.shape)
        return a @ b, torch.baddbmm(v, b.mT @ a.mT, a)[:, 0], a @ shared, a[0] @ v, v @ v

    args = whole(3, 5, 7, dtype=dtype), whole(3, 7, 9, dtype=dtype), whole(7, dtype=dtype)
    assert_replays(function, *args)


INDEXED = {
    "index_select": lambda x, i: x.index_select(1, i),
    "rows": lambda x, i: x[i],
    "two indices": lambda x, i: x[i[:, None], i],
    "indices apart": lambda x, i: x[i, :, i],
    "embedding": lambda x, i: F.embedding(i.view(2, -1), x[0]),
    "gather": lambda x, i: x.gather(2, i.expand(2, 3, -1)),
    "index_add": lambda x, i: x.index_add(0, i, x[:1].expand(len(i), -1, -1)),
    "scatter_add": lambda x, i: x.scatter_add(0, i[:4, None, None].expand(4, 5, 19), x),
    "scatter_add of elements": lambda x, i: x.scatter_add(2, i.expand(5, 5, -1), x),
    "scatter": lambda x, i: x.scatter(1, i[:5].expand(2, 3, -1), 7),
    "accumulate": lambda x, i: x.index_put((i, i), x[0, 0], accumulate=True),
    "put": lambda x, i: x.index_put((i,), x[0]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [*FLOATS, torch.int8])
@pytest.mark.parametrize("name", INDEXED)
def test_gathers_and_scatters(name, dtype, layout, isa):
    x = whole(5, 5, 19, dtype=dtype, layout=layout)
    assert_replays(INDEXED[name], x, torch.randint(5, (12,)), **EXACT)


@pytest.mark.parametrize("bad", [19, -20, -1, 2**40])
@pytest.mark.parametrize("name", INDEXED)
def test_an_index_out_of_range_raises_as_in_torch(name, bad):
    function, x, index = INDEXED[name], whole(5, 5, 19), torch.randint(5, (12,))
    program, wrong = program_of(function, x, index), index.clone()
    wrong[2] = bad
    try:
        function(x, wrong)
    except (IndexError, RuntimeError) as error:
        with pytest.raises(type(error), match=f"index {bad} is out of bounds"):
            program([x, wrong])
    else:
        assert_replays(function, x, wrong, program=program)
    assert_replays(function, x, index, program=program)


def test_an_unused_gather_still_checks_its_indices():
    x = random(3)
    program = program_of(lambda x, i: (x[i], x + 1)[1], x, torch.tensor([0]))
    with pytest.raises(IndexError):
        program([x, torch.tensor([3])])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_tensors_are_put_into_parts(layout):
    def function(x):
        aten = torch.ops.aten
        return (
            torch.cat([x, x[:, :2].float(), x.new_empty(0)], -2),
            torch.stack([x, -x], -1),
            x.repeat(2, 1, 3, 2),
            x.slice_scatter(x[:, :2] * 2, 1, -3, None, 2),
            x.select_scatter(x[..., 0], 2, -1),
            x.diagonal_scatter(x[:, 0, :3], -1, 1, 2),
            aten.slice_backward(x, [3, 4, 11], 2, 1, 11, 2),
            aten.select_backward(x, [3, 2, 4, 5], 1, 1),
            torch.diag_embed(x, 1),
        )

    assert_replays(function, random(3, 4, 5, layout=layout), **EXACT)


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_bits_do_not_follow_the_threads(dtype):
    def function(x, w, index):
        sums = x.sum(), x.sum(0), x.sum(1), x.view(4, -1, 64).sum(1)
        products = x @ w, x.T @ x, x.view(8, -1, 64).mT @ x.view(8, -1, 64)
        scattered = w.index_add(0, index, x), x.scatter_add(1, index[:, None].expand(-1, 64), x)
        return *sums, *products, *scattered, w[index]

    args = [random(8000, 64, dtype=dtype), random(64, 64, dtype=dtype), torch.randint(64, (8000,))]
    program = program_of(function, *args)
    with threads(1):
        expected = program(args)
    for count in (2, 7):
        with threads(count):
            for result, each in zip(program(args), expected, strict=True):
                assert_same_bits(result, each)
