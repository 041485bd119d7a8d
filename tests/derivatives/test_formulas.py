"""A call of each restated op passes `check`. tests/tables has many more, and runs at night."""

import pytest
import torch
import torch.nn.functional as F
from support.helpers import random
from torch import linalg

import torchnnx as nx

pytestmark = pytest.mark.filterwarnings("error:check", "ignore:.*(deprecated|in beta)")


def index(*values):
    return torch.tensor(values)


def positive(a):
    return a @ a.mT + torch.eye(len(a))


PLACES, WEIGHTS = index(1, 2), index(1, 2, 3).double()

# Each takes two 3 x 3 matrices.
CALLS = {
    "native_group_norm": lambda a, b: torch.native_group_norm(a[None], b[0], b[1], 1, 3, 3, 1, 0.1),
    "native_batch_norm": lambda a, b: torch.native_batch_norm(
        a, b[0], b[1], None, None, True, 0.1, 0.1
    )[0],
    "layer_norm that ours declines": lambda a, b: F.layer_norm(9 * a, [3], b[0], eps=-0.01),
    "complex slogdet": lambda a, b: linalg.slogdet(torch.complex(a, b)),
    "complex det": lambda a, b: torch.block_diag(a * 1j + b, b).det(),
    "solve from the right": lambda a, b: linalg.solve(a, b, left=False),
    "complex det of one entry": lambda a, b: torch.complex(a, b)[:1, :1].det(),
    "tensor_split by a tensor": lambda a, b: (a * b).tensor_split(PLACES, 1),
    "binary_cross_entropy_with_logits": lambda a, b: [
        F.binary_cross_entropy_with_logits(a, b.sigmoid(), **options)
        for options in ({}, {"pos_weight": WEIGHTS}, {"weight": WEIGHTS, "reduction": "none"})
    ],
    "tensorsolve": lambda a, b: linalg.tensorsolve(a[:, None], b[0]),
    "triangular_solve": lambda a, b: torch.triangular_solve(a, b, transpose=True),
    "cholesky_inverse": lambda a, b: linalg.cholesky(positive(a)).cholesky_inverse(),
    "ormqr": lambda a, b: torch.ormqr(a, a[0], b, left=False),
    "householder_product": lambda a, b: linalg.householder_product(a, b[0]),
    "eigh": lambda a, b: [each.abs() for each in linalg.eigh(a + a.T)],
    "eig": lambda a, b: [each.abs() for each in linalg.eig(a)],
    "vector_norm": lambda a, b: [linalg.vector_norm(a, p, 1) for p in (1, 2, 2.5, -torch.inf)],
    "matrix_norm": lambda a, b: [linalg.norm(a, p) for p in (None, 1, 2, "nuc", torch.inf)],
    "wrappers": lambda a, b: (a.norm(dim=1), F.softmin(b, 0), F.gumbel_softmax(a)),
    "distances": lambda a, b: (
        a.dist(b),
        F.pairwise_distance(a, b),
        F.cosine_similarity(a, b),
        F.pdist(a),
    ),
    "cdist by a product": lambda a, b: torch.cdist(a.repeat(9, 6), b.repeat(1, 6)),
    "renorm": lambda a, b: a.renorm(2, 0, 1.5),
    "std": lambda a, b: (a.std(False), torch.std_mean(b, 1, keepdim=True)),
    "logsumexp": lambda a, b: (a.logsumexp((0, 1)), torch.logaddexp2(a, b[0])),
    "series": lambda a, b: (a.sinc(), a.i0(), torch.special.i1(a), b.sigmoid().logit(0.3)),
    "segment_reduce": lambda a, b: [
        torch.segment_reduce(a, each, lengths=index(2, 1)) for each in ("mean", "max", "prod")
    ],
    "index_reduce": lambda a, b: a.index_reduce(1, index(2, 0, 2), b, "amin", include_self=False),
    "as_strided_scatter": lambda a, b: a.as_strided_scatter(b[0], (3,), (2,), 1),
    "smooth_l1_loss": lambda a, b: F.smooth_l1_loss(a, b, reduce=False),
    "of single numbers": lambda a, b: (F.huber_loss(a[0, 0], b[0, 0]), a[1, 1].norm(3)),
    "soft_margin_loss": lambda a, b: F.soft_margin_loss(a, b.detach().sign()),
    "binary_cross_entropy": lambda a, b: F.binary_cross_entropy(a.sigmoid(), b.sigmoid()),
    "cosine_embedding_loss": lambda a, b: F.cosine_embedding_loss(a, b, index(1, -1, 1), -0.9),
    "triplet_margin_loss": lambda a, b: F.triplet_margin_loss(a, b, a * b, swap=True),
    "multi_margin_loss": lambda a, b: F.multi_margin_loss(a, index(0, 2, 2), 2),
    "multilabel_margin_loss": lambda a, b: F.multilabel_margin_loss(a[0], index(2, -1, 0)),
}


@pytest.mark.parametrize("name", CALLS)
@nx.accelerated()
def test_every_nesting_is_right(name):
    assert nx.check(CALLS[name], random(3, 3), random(3, 3)).rows


@pytest.mark.parametrize("f", [F.glu, F.hardsigmoid, F.mish, F.silu])
def test_the_helpers_take_the_activations_that_stock_cannot_nest(f):
    x = random(2, 4)
    assert nx.check(lambda x: nx.value_and_jvp(f, x, x.sin()), x, order=1).rows


@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize("adjoint", [False, True])
@pytest.mark.parametrize("size", [1, 3])
def test_a_complex_lu_solve(left, adjoint, size):
    a, b = [torch.complex(*random(2, size, size)) for _ in range(2)]
    factors, pivots = linalg.lu_factor(a)
    with nx.accelerated():
        rows = nx.check(
            lambda lu, b: linalg.lu_solve(lu, pivots, b, left=left, adjoint=adjoint), factors, b
        ).rows
    assert rows
