"""The work grows no faster than a function does, and large requests are planned or refused."""

import itertools
import math

import pytest
import torch
from support.helpers import mlp, random
from support.laplacian_reference import check_laplacian
from torch.testing import assert_close

import torchnnx as nx
from torchnnx.diff import graph

pytestmark = pytest.mark.filterwarnings("ignore::torchnnx.LaplacianFallbackWarning")


def chain(op, length):
    def f(x):
        for _ in range(length):
            x = (op(x.sin() + 2) / 8).sin() + x
        return x

    return f


def searched_nodes(f, monkeypatch):
    """A pass of autograd searches all that lies above the lowest of its targets."""
    grad, depths, counts = torch.autograd.grad, {None: -1}, []

    def depth(root):
        pending = [root]
        while pending:
            if pending[-1] not in depths:
                upstream = [each for each, _ in pending[-1].next_functions]
                if new := [each for each in upstream if each not in depths]:
                    pending += new
                    continue
                depths[pending[-1]] = 1 + max(map(depths.get, upstream), default=-1)
            pending.pop()
        return depths[root]

    def counting(outputs, inputs, *args, **kwargs):
        ends, starts = ([e] if torch.is_tensor(e) else e for e in (inputs, outputs))
        lowest = min(depth(each.grad_fn if torch.is_tensor(each) else each.node) for each in ends)
        above = graph.nodes([y.grad_fn for y in starts], lambda n: n and depth(n) >= lowest)
        counts.append(len([*above]))
        return grad(outputs, inputs, *args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(torch.autograd, "grad", counting)
        nx.laplacian(f, random(2, 2, requires_grad=True))
    return sum(counts)


def test_elementwise_ops_without_a_rule_cost_only_themselves(monkeypatch):
    few, many = (searched_nodes(chain(torch.lgamma, n), monkeypatch) for n in (30, 120))
    assert many <= 4.1 * few


def test_other_ops_without_a_rule_take_linear_work(monkeypatch):
    monkeypatch.setattr(nx.diff.evaluation, "_MOST_SEARCHES", 3)
    f = lambda x: x.xlogy(x.flip(1))  # noqa: E731
    few, many = (searched_nodes(chain(f, n), monkeypatch) for n in (10, 40))
    assert many <= 4.1 * few
    assert check_laplacian(chain(f, 5), random(3, 2)) == ["torch.Tensor.xlogy"]


@pytest.mark.parametrize("term", [range(12), range(11), [0] * 32 + [1] * 32])
def test_a_term_with_too_many_products(term):
    with pytest.raises(ValueError, match="1048576 products"):
        nx.partials(torch.sin, random(1, 12), tuple(term))


@pytest.mark.parametrize(("count", "order"), [(20, 4), (70, 2)])
def test_a_dense_operator(count, order):
    terms = [*itertools.combinations_with_replacement(range(count), order)]
    weights, w, x = random(len(terms)), random(count), random(2, count) / count
    operator = dict(zip(terms, weights.tolist(), strict=True))
    (found,) = nx.partials(lambda x: (x @ w).exp(), x, operator)
    assert_close(found, (x @ w).exp() * (weights * w[torch.tensor(terms)].prod(1)).sum())


def test_order_64():
    x = torch.tensor(30.0, dtype=torch.float64)
    found = nx.taylor(lambda x: torch.lgamma(x) + 1 / x, x, torch.ones_like(x), 64)
    assert_close(found[64], x.polygamma(63) + float(math.factorial(64)) / x**65)


def test_order_64_by_autograd_is_refused(monkeypatch):
    monkeypatch.setattr(nx.diff.engine, "_MOST_NODES", 2000)
    model = mlp(2, 2, 2)
    with pytest.raises(ValueError, match="outgrows 2000 nodes"):
        nx.taylor(lambda x: model(x).cummax(0)[0], random(2), random(2), 64)
