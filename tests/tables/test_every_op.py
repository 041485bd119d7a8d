"""`check` passes every differentiable op and module in torch's own tables, to order 3.

Each gets `--cases` / 25 samples, which the seed picks.
"""

import random

import pytest
from support.sampling import SEED
from support.torch_tables import CALLS, calls

import torchnnx as nx
from torchnnx._core.redirection import redirected
from torchnnx._routing.table import CORRECTED

pytestmark = pytest.mark.filterwarnings("error:check")  # that an order could not be resolved

# Forward mode has no sparse tensors.
RAISING = ("sparse.mm.reduce", "sparse.sampled_addmm", "to_sparse")
NO_FUNCTIONS = {
    "normal": "a draw, whose derivative torch defines as 0",
    "normal.number_mean": "the same",
    "as_strided.partial_views": "it reads memory outside its argument",
}
NAMES = [name for name in CALLS if name.removesuffix("-complex") not in {*RAISING, *NO_FUNCTIONS}]


@pytest.mark.parametrize("name", NAMES)
def test_every_nesting_is_right(name, request):
    most = max(1, request.config.getoption("--cases") // 25)
    # torch fails an assertion of its own where it nests forward mode twice over complex views.
    order, most = (2, (most + 2) // 3) if name.endswith("-complex") else (3, most)
    for f, point in calls(name, most, random.Random(SEED).random()):
        with nx.accelerated():
            assert nx.check(f, *point, order=order).rows
        # The helpers' part of the table makes a difference only where a call runs on our ops.
        if nx.coverage(f, *[x.clone() for x in point]).ours:
            with redirected(CORRECTED):
                assert nx.check(f, *point, order=order).rows


@pytest.mark.parametrize("name", RAISING)
def test_a_sparse_op_says_that_it_has_no_forward_mode(name):
    f, point = calls(name)[-1]
    with (
        nx.accelerated(),
        pytest.raises(nx.DerivativeError, match="Trying to use forward AD"),
    ):
        nx.check(f, *point)
    assert nx.check(f, *point, order=1, forward=False).rows
