"""Values against stock, and derivatives against the formula in float64."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from support import formulas
from support.helpers import (
    assert_same_bits,
    assert_same_derivatives,
    check_derivatives,
    derivatives,
    random,
    threads,
)
from support.nestings import assert_derivatives_in_every_nesting
from torch import func
from torch.testing import assert_close

import torchnnx as nx
from torchnnx._kernels.backend import runs_cpu_kernels
from torchnnx._ops.attention import blocks

# The shapes of the query, key and value and of an additive mask, and further options.
FORMS = {
    "plain": ([(2, 3, 5, 4), (2, 3, 7, 4), (2, 3, 7, 4)], {}),
    "no batch": ([(5, 3), (2, 3), (2, 6)], {"scale": -0.7}),
    "causal": ([(1, 2, 70, 3), (1, 2, 135, 3), (1, 2, 135, 3)], {"is_causal": True}),
    "causal, more queries": ([(2, 140, 3), (2, 9, 3), (2, 9, 17)], {"is_causal": True}),
    "grouped": ([(2, 6, 5, 4), (2, 2, 7, 4), (2, 3, 7, 2)], {"enable_gqa": True}),
    "shared keys": ([(2, 3, 5, 4), (7, 4), (2, 1, 7, 3)], {}),
    "shared queries": ([(1, 5, 4), (2, 3, 7, 4), (2, 3, 7, 3)], {}),
    "whole mask": ([(2, 2, 67, 4), (2, 2, 7, 4), (2, 2, 7, 4), (2, 2, 67, 7)], {}),
    "shared mask": ([(2, 3, 5, 4), (2, 3, 7, 4), (2, 3, 7, 4), (5, 7)], {}),
    "mask of keys": ([(2, 3, 70, 4), (2, 3, 7, 4), (2, 3, 7, 4), (2, 1, 1, 7)], {}),
    "mask of queries": ([(3, 5, 4), (3, 7, 4), (3, 7, 4), (5, 1)], {}),
    "one of each": ([(1, 1), (1, 1), (1, 1)], {}),
    "long": ([(530, 2), (131, 2), (131, 2), (1, 131)], {}),
}
every_form = pytest.mark.parametrize("form", FORMS)


def prepared(form, dtype=torch.float64):
    shapes, options = FORMS[form]
    inputs = [random(*shape, dtype=dtype, requires_grad=True) for shape in shapes]
    return *[functools.partial(space.attention, **options) for space in (nx, formulas)], inputs


@every_form
def test_values_and_derivatives_to_order_two(form, isa):
    ours, formula, inputs = prepared(form)
    assert_close(ours(*inputs), F.scaled_dot_product_attention(*inputs, **FORMS[form][1]))
    assert_same_derivatives(ours, formula, inputs, rtol=1e-9, atol=1e-12)
    tangents = tuple(map(torch.randn_like, inputs))
    assert_close(*[func.jvp(f, tuple(inputs), tangents) for f in (ours, formula)])


@every_form
def test_reverse_mode_to_order_four_in_several_blocks(form, monkeypatch):
    monkeypatch.setattr(blocks, "_LEAST_QUERIES", FORMS[form][0][0][-2] // 2 + 1)
    monkeypatch.setattr(blocks, "_CPU_SCORES", 1)
    assert_same_derivatives(*prepared(form), order=4, rtol=1e-8, atol=1e-11)


@pytest.mark.parametrize("form", ["plain", "grouped", "shared mask"])
def test_gradcheck(form):
    ours, _, inputs = prepared(form)
    check_derivatives(ours, inputs)


@pytest.mark.parametrize("form", ["plain", "causal", "whole mask"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_narrower_types(form, dtype, isa):
    ours, formula, inputs = prepared(form, dtype)
    cotangent = torch.randn_like(ours(*inputs))

    def run(f, inputs):
        y = f(*inputs)
        return y, *torch.autograd.grad(y, inputs, cotangent.to(y.dtype))

    exact = run(formula, [each.double() for each in inputs])
    for actual, expected in zip(run(ours, inputs), exact, strict=True):
        assert actual.dtype == dtype
        error = (2 * torch.finfo(dtype).eps + 2e-6) * expected.abs().max().item()
        assert_close(actual.double(), expected, rtol=0, atol=error)


def test_known_derivatives():
    def f(q):
        key, value = q.new_tensor([[0], [1]]), q.new_tensor([[1], [3]])
        return nx.attention(q.view(1, 1), key, value).sum()

    assert_derivatives_in_every_nesting(f, 1.0, [0.393224, -0.181715, -0.070651], 1e-6)


@pytest.mark.parametrize("additive", [False, True])
def test_a_fully_masked_row_is_zero_at_every_order(additive):
    query, key, value = random(3, 2, 4, 3)
    mask = torch.ones(4, 4, dtype=torch.bool).triu(1)
    mask = torch.where(mask, 0.0, -math.inf) if additive else mask

    def f(s):
        return nx.attention(query * s, key + s, value * s, mask)[:, -1].sum()

    assert f(torch.tensor(1.0)) == 0
    assert_derivatives_in_every_nesting(f, 1.0, [0, 0, 0], 0)
    ours, formula = (functools.partial(s.attention, attn_mask=mask) for s in (nx, formulas))
    assert_same_derivatives(ours, formula, [query, key, value], order=3)


@pytest.mark.parametrize("operand", range(3))
@pytest.mark.parametrize("row", [0, 100, 149])
def test_nan_spreads_as_in_the_formula(operand, row):
    inputs = [*random(3, 2, 150, 3)]
    inputs[operand][1, row, 1] = math.nan
    assert_close(nx.attention(*inputs), formulas.attention(*inputs), equal_nan=True)


@pytest.mark.parametrize("row", [1, 100, 149])
def test_a_later_key_that_is_nan_stays_hidden(row):
    query, key, value = random(3, 1, 2, 150, 3)
    expected = formulas.attention(query, key, value, is_causal=True)
    key[..., row, 1] = expected[..., row:, :] = math.nan
    assert_close(nx.attention(query, key, value, is_causal=True), expected, equal_nan=True)


@pytest.mark.parametrize("p", [0.3, 1.0])
def test_dropout_is_one_draw_at_every_order(p, isa):
    query, key, value = random(2, 3, 70, 4), random(2, 3, 9, 4), random(2, 3, 9, 2)

    def ours(*inputs):
        torch.manual_seed(5)
        return nx.attention(*inputs, dropout_p=p)

    factors = 9 * ours(0 * query, key, torch.eye(9, dtype=query.dtype))
    kept = factors > 0
    assert abs(kept.double().mean() - (1 - p)) < 0.03
    assert_close(factors[kept] * (1 - p), torch.ones_like(factors[kept]))
    assert p == 1 or not torch.equal(kept[0, 0], kept[0, 1])
    formula = functools.partial(formulas.attention, factors=factors)
    assert_same_derivatives(ours, formula, [query, key, value], order=3)


def test_dropout_follows_the_generator_and_vmap_s_randomness():
    x = random(2, 9, 3)

    def f(x):
        return nx.attention(x, x, x, dropout_p=0.5)

    assert not torch.equal(f(x), f(x))
    for randomness in ("same", "different"):
        first, second = func.vmap(f, randomness=randomness)(x.expand(2, *x.shape))
        assert torch.equal(first, second) == (randomness == "same")


@pytest.mark.parametrize("shapes", [[(1, 4, 600, 8), (1, 2, 150, 8), (1, 2, 150, 8), (600, 150)]])
def test_the_same_bits_on_any_threads(shapes):
    inputs, results = (
        [random(*shape, dtype=torch.float32, requires_grad=True) for shape in shapes],
        [],
    )
    for count in (1, 2, 7):
        with threads(count):
            outputs = [nx.attention(*inputs, is_causal=True, enable_gqa=True)]
            results.append([*outputs])
            for _ in range(3):
                outputs = torch.autograd.grad(outputs[0], inputs, inputs[0], create_graph=True)
                results[-1] += outputs
    for first, *others in zip(*results, strict=True):
        for other in others:
            if runs_cpu_kernels(first):
                assert_same_bits(other, first)
            else:  # torch's products follow the threads
                assert_close(other, first, rtol=0, atol=1e-5 * first.abs().max().item())


def test_split_heads_join_again_without_a_copy():
    query, key, value = random(2, 5, 3, 4, 6).permute(2, 0, 3, 1, 4)
    result = nx.attention(query, key, value)
    assert_close(result, F.scaled_dot_product_attention(query, key, value))
    assert result.transpose(1, 2).is_contiguous()


@pytest.mark.parametrize("empty", ["batch", "queries", "keys", "width", "value width"])
def test_an_empty_axis(empty):
    n, queries, keys, width, value_width = (
        0 if empty == name else 2 for name in ("batch", "queries", "keys", "width", "value width")
    )
    inputs = [random(n, queries, width), random(n, keys, width), random(n, keys, value_width)]

    def formula(q, k, v):
        return (q @ k.mT).softmax(-1) @ v

    assert_close(*[derivatives(f, inputs, 1) for f in (nx.attention, formula)])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("attention(x, x[..., :3], x)", "expected .*L, E"),
        ("attention(x, x, x[:, :, :2])", "expected .*L, E"),
        ("attention(x[0, 0, 0], x, x)", "expected .*L, E"),
        ("attention(x, x[:, :2], x[:, :2])", "broadcast"),
        ("attention(x, x[:, :3], x[:, :3], enable_gqa=True)", "multiple"),
        ("attention(x, x.double(), x)", "one dtype"),
        ("attention(x, x, x, x[..., :3])", "attn_mask has shape"),
        ("attention(x[0], x[0], x[0], x)", "attn_mask has shape"),
        ("attention(x, x, x, x.double())", "attn_mask has dtype"),
        ("attention(x, x, x, x.long())", "attn_mask has dtype"),
        ("attention(x, x, x, dropout_p=1.5)", "between 0 and 1"),
        ("attention(x, x, x, scale='big')", "scale must be a number"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=f"^attention: .*{message}"):
        eval(call, {"attention": nx.attention, "x": torch.ones(2, 4, 5, 5)})
