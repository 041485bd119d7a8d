"""A norm or a distance that is zero gives the right second derivatives, or NaN."""

import math

import pytest
import torch
import torch.nn.functional as F
from support.helpers import random
from support.taylor_paths import (
    hooked,
)
from torch import func, linalg
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchnnx as nx

pytestmark = pytest.mark.filterwarnings("ignore::torchnnx.LaplacianFallbackWarning")

LENGTHS = {
    "cdist": lambda d: torch.cdist(d, torch.zeros_like(d[:1]))[:, 0],
    "cdist from afar": lambda d: torch.cdist(d + 0.7, d.new_full((1, 2), 0.7))[:, 0],
    "cdist, wide": lambda d: torch.cdist(F.pad(d, (0, 20)) + 0.7, d.new_full((1, 22), 0.7))[:, 0],
    "pairwise_distance": lambda d: F.pairwise_distance(d, torch.zeros_like(d), eps=0),
    "pdist": lambda d: torch.cat([torch.pdist(torch.stack([row, row * 0])) for row in d]),
    "dist": lambda d: torch.stack([torch.dist(row, row * 0) for row in d]),
    "matrix_norm": lambda d: linalg.matrix_norm(d[:, None]),
    "std": lambda d: torch.cat([d, -d], 1).std(1, correction=2),
    "std_mean": lambda d: torch.std_mean(torch.cat([d, -d], 1), 1, correction=2)[0],
    "modulus": lambda d: torch.complex(*d.T).abs(),
    **{f"norm {p}": lambda d, p=p: d.norm(p, 1) for p in (1, 2, 3, math.inf)},
}


@pytest.mark.parametrize("before", [torch.clone, hooked])
@pytest.mark.parametrize("name", LENGTHS)
def test_a_length_at_zero_gives_no_wrong_number(name, before):
    x = random(30, 2).index_fill(0, torch.tensor(4), 0)
    found = nx.laplacian(lambda x: (-(LENGTHS[name](before(x)) ** 2)).exp(), x).laplacian
    assert found[4].isnan() or found[4].item() == pytest.approx(-4)
    assert found[5:].isfinite().all()


@pytest.mark.parametrize("name", ["cdist", "norm 3"])
def test_a_length_at_zero_where_no_numbers_are_read(name):
    def laplacian(x, before=torch.clone):
        return nx.laplacian(lambda x: (-(LENGTHS[name](before(x)) ** 2)).exp(), x).laplacian

    x = random(2, 2) * torch.arange(2)[:, None]
    torch.compiler.reset()
    compiled = torch.compile(laplacian, fullgraph=True, backend="eager")
    for found in (compiled(x), func.jvp(lambda x: laplacian(x, hooked), (x,), (x,))[0]):
        assert found[0].isnan()
        assert_close(found[1], laplacian(x)[1])


@pytest.mark.parametrize("before", [torch.clone, hooked])
def test_a_distance_that_stays_zero_has_derivatives(before):
    def energy(x):
        r = before(x).view(-1, 3, 2)
        return checkpoint(torch.cdist, r, r, use_reentrant=False).square().sum((1, 2))

    assert_close(nx.laplacian(energy, random(2, 6)).laplacian, torch.full((2,), 48.0).double())


def test_a_length_at_zero_under_compile():
    laplacian = nx.compile(
        lambda x: nx.laplacian(lambda x: (-(LENGTHS["cdist"](x) ** 2)).exp().lgamma(), x),
        strict=True,
    )
    for x in (random(3, 2), random(3, 2), random(3, 2) * torch.arange(3)[:, None]):
        assert laplacian(x).laplacian.isnan().tolist() == (x[:, 0] == 0).tolist()
