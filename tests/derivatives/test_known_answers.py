"""Derivatives that stock gets wrong or refuses, under `accelerated()` and inside the helpers."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from support.helpers import random
from support.nestings import assert_derivatives_in_every_nesting
from torch import func, nn
from torch.nn.utils import parametrizations
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchnnx as nx
from torchnnx._ops.restated import recurrent

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")


def vector(*entries):
    return torch.stack([torch.as_tensor(each, dtype=torch.float64) for each in entries])


def weight_normed(apply, gain, direction):
    def output(s):
        values = {gain: vector(5)[None], direction: vector(s, 4)[None]}
        return func.functional_call(layer, values, vector(1, 0))[0]

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        layer = apply(nn.Linear(2, 1, False).double())
    return output


def scattered(x, change=torch.Tensor.scatter_reduce):
    index = torch.zeros(3, dtype=torch.long)
    return change(x * 0 + vector(1), 0, index, vector(x, x + 2, x + 3), "prod")[0]


def singular(x):
    return vector(x, x + 1, 2 * x, 1, 1, 1e-30, 1e30).diag().det()


def overlapping_unpool(x):
    pooled, indices = F.max_pool1d(vector(0, x, 0)[None], 2, 1, return_indices=True)
    return F.max_unpool1d(pooled, indices, 2, 1).square().sum()


def unnormalized_ctc(s):
    return F.ctc_loss(vector(s, 2 * s).view(1, 1, 2), torch.tensor([[1]]), [1], [1]) ** 2


ORIGINAL = "parametrizations.weight.original"
# A function of one number, a point, and its derivatives there from order 1 on.
ANSWERS = {
    "weight norm": (
        weight_normed(parametrizations.weight_norm, ORIGINAL + "0", ORIGINAL + "1"),
        3,
        [0.64, -0.2304],
    ),
    "weight norm by hooks": (
        weight_normed(nn.utils.weight_norm, "weight_g", "weight_v"),
        3,
        [0.64, -0.2304],
    ),
    "native_layer_norm": (
        lambda s: torch.native_layer_norm(vector(s, 1, 3), [3], None, None, 1e-5)[0][0],
        0,
        [0.229082, 0.196355, 0.182328],
    ),
    "slogdet": (lambda s: torch.linalg.slogdet(s.view(1, 1)).logabsdet, 2, [0.5, -0.25, 0.25]),
    "logdet": (lambda s: s.view(1, 1).logdet(), 2, [0.5, -0.25]),
    "solve": (lambda s: torch.linalg.solve(A=s.view(1, 1), B=vector(1))[0], 2, [-0.25, 0.25]),
    "det": (lambda s: torch.det(s * torch.eye(2).double()), 2, [4, 2, 0]),
    "det of a singular matrix": (singular, 0, [0, 4, 12]),
    "cumprod": (lambda x: vector(x + 2, x, x - 3, 2 * x, x + 1).cumprod(0).sum(), 0, [-3, -48]),
    "cumprod_": (lambda x: vector(x + 2, x, x - 3, 2 * x, x + 1).cumprod_(0).sum(), 0, [-3, -48]),
    "prod": (lambda x: vector(x, 2 * x, x + 1).prod(), 0, [0, 4, 12]),
    "scatter_reduce": (scattered, 1, [19, 16, 6]),
    "scatter_reduce_ of a zero": (lambda x: scattered(x, torch.Tensor.scatter_reduce_), 0, [6, 10]),
    "index_reduce": (lambda x: scattered(x, torch.index_reduce), 1, [19, 16]),
    "logcumsumexp": (lambda s: vector(s, 1).logcumsumexp(0)[-1], 0, [0.268941, 0.196612, 0.090858]),
    "logaddexp": (lambda s: torch.logaddexp(s, s * 0 - 1000), 0, [1, 0]),
    "sinc": (torch.sinc, 0, [0, -(torch.pi**2) / 3]),
    "cdist": (lambda s: torch.cdist(vector(s, 4)[None], vector(0, 0)[None])[0, 0], 3, [0.6, 0.128]),
    "mse_loss": (lambda s: F.mse_loss(vector(s, 2 * s), vector(0, 1)), 1, [3, 5]),
    "huber_loss": (lambda s: F.huber_loss(vector(s, 8 * s), vector(0, 0)), 0.5, [4.25, 0.5]),
    "max_unpool": (overlapping_unpool, 3, [6, 2]),
    "ctc_loss": (unnormalized_ctc, -1, [-8, 8]),
}


@pytest.mark.parametrize("name", ANSWERS)
def test_in_every_nesting(name):
    f, at, expected = ANSWERS[name]
    assert_derivatives_in_every_nesting(nx.accelerated()(f), at, expected, 1e-6)


@pytest.mark.filterwarnings("ignore::torchnnx.LaplacianFallbackWarning")
@pytest.mark.parametrize("name", ANSWERS)
def test_inside_the_helpers(name):
    f, at, expected = ANSWERS[name]
    one = vector(1)

    def slope(x):
        return nx.value_and_jvp(lambda x: f(x[0])[None], x, one)[1]

    assert_close(
        func.jvp(slope, (one * at,), (one,)),
        (one * expected[0], one * expected[1]),
        atol=1e-6,
        rtol=0,
    )
    hessian = nx.batched_hessian(lambda x: f(x[0, 0])[None], one[None] * at)
    assert hessian.item() == pytest.approx(expected[1], abs=1e-6)


@pytest.mark.filterwarnings("error::torchnnx.LaplacianFallbackWarning")
@pytest.mark.parametrize("f", [torch.det, lambda a: a.slogdet()[1], lambda a: a.prod(2).sum(1)])
def test_taylor_rules_are_still_used(f):
    x = random(2, 3, 3)
    expected = nx.batched_hessian(f, x).view(2, 9, 9).diagonal(0, 1, 2).sum(1)
    found = func.jvp(lambda x: nx.laplacian(nx.accelerated()(f), x).laplacian, (x,), (x,))[0]
    assert_close((nx.laplacian(f, x).laplacian, found), (expected, expected))


@nx.accelerated()
def test_the_gradient_of_a_squared_force():
    w, x = vector(3).requires_grad_(), vector(3, 4)[None].requires_grad_()
    (force,) = torch.autograd.grad(w * torch.cdist(x, torch.zeros_like(x)), x, create_graph=True)
    assert_close(torch.autograd.grad(force.square().sum(), w)[0], vector(6))


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("corners", [False, True])
@pytest.mark.parametrize(
    ("mode", "rank"), [("bilinear", 2), ("bilinear", 3), ("bicubic", 2), ("nearest", 3)]
)
@nx.accelerated()
def test_grid_sample(mode, rank, padding, corners):
    image, grid = random(2, 2, *(3, 4, 2)[:rank]), 1.5 * random(2, *(2, 3, 1)[:rank], rank)
    assert nx.check(F.grid_sample, image, grid, mode, padding, corners).rows


NETWORKS = {
    "RNN": lambda **options: nn.RNN(3, 4, 2, "relu", bias=False, **options),
    "GRU": lambda **options: nn.GRU(3, 4, 2, bidirectional=True, **options),
    "LSTM": lambda **options: nn.LSTM(3, 4, 2, batch_first=True, **options),
    "projecting LSTM": lambda **options: nn.LSTM(3, 4, 1, bidirectional=True, proj_size=2),
}


def total(results):
    results = [results] if isinstance(results, torch.Tensor) else results
    return sum(
        y.sin().sum() if isinstance(y, torch.Tensor) else total(y) for y in results if y is not None
    )


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("name", NETWORKS)
def test_a_float32_network_in_forward_mode(name, is_packed):
    network, x = NETWORKS[name](dropout=0.5), torch.randn(3, 3, 3)
    if is_packed:
        packed = pack_padded_sequence(x, [3, 1, 2], enforce_sorted=False)
        x = packed.data

    def f(x):
        torch.manual_seed(0)
        y, state = network(packed._replace(data=x) if is_packed else x)
        return total([y.data if is_packed else y, state])

    expected = f(x), (torch.autograd.functional.vjp(f, x)[1] * x).sum()
    assert_close(func.jvp(nx.accelerated()(f), (x,), (x,)), expected)


@pytest.mark.parametrize("name", [*NETWORKS, "GRUCell", "LSTMCell", "RNNCell"])
def test_each_sample_s_gradient_of_a_network(name):
    network = NETWORKS[name]() if name in NETWORKS else getattr(nn, name)(3, 4)
    x, f = torch.randn(2, 3, 3), lambda x: total(network(x))
    expected = torch.stack([torch.autograd.functional.vjp(f, each)[1] for each in x])
    assert_close(func.vmap(func.grad(nx.accelerated()(f)))(x), expected)


@pytest.mark.parametrize("name", NETWORKS)
@nx.accelerated()
def test_a_network_on_kernels_without_a_second_derivative(name, monkeypatch):
    """The way that cuDNN's take."""
    monkeypatch.setattr(recurrent, "has_fused_kernels", lambda _: True)
    network, x = NETWORKS[name](), torch.randn(2, 2, 3)
    assert "Restatement" in network(x)[0].grad_fn.name()
    assert nx.check(network, x, forward=False).rows


def test_each_sample_s_gradient_of_a_padded_encoder():
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    encoder, x = nn.TransformerEncoder(layer, 1).double().eval(), random(2, 1, 3, 4)
    masks = torch.tensor([[[False, False, True]], [[False, True, True]]])

    def f(x, mask):
        return encoder(x, src_key_padding_mask=mask).sin().sum()

    expected = [
        torch.autograd.functional.vjp(lambda x, i=i: f(x, masks[i]), x[i])[1] for i in (0, 1)
    ]
    assert_close(func.vmap(func.grad(nx.accelerated()(f)))(x, masks), torch.stack(expected))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("transform", ["jvp", "grad", "vmap"])
def test_a_checkpoint_under_a_transform(transform, reentrant):
    layer, x = nn.Sequential(nn.Linear(3, 3), nn.Tanh()), torch.randn(2, 3)

    def outcome(call):
        def f(x):
            return call(x).sum()

        y = func.jvp(f, (x,), (x,))[1] if transform == "jvp" else getattr(func, transform)(f)(x)
        return y, torch.autograd.grad(y.square().sum(), layer[0].weight)

    def saving(x):
        return checkpoint(layer, x, use_reentrant=reentrant)

    assert_close(outcome(nx.accelerated()(saving)), outcome(layer))
    with pytest.raises(RuntimeError):  # stock is as it was
        outcome(saving)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@nx.accelerated()
def test_embedding_bag(mode):
    bag = nn.EmbeddingBag(5, 3, mode=mode, padding_idx=1, include_last_offset=True)
    indices, offsets = torch.tensor([0, 1, 4, 4, 2, 1]), torch.tensor([0, 4, 4, 5, 6])
    weights = torch.randn(6) if mode == "sum" else None
    assert nx.check(bag, indices, offsets, weights).rows


@pytest.mark.parametrize("is_padded", [False, True])
@nx.accelerated()
def test_ctc_loss(is_padded):
    targets = torch.tensor([[1, 1], [2, 9], [2, 2]] if is_padded else [1, 1, 2, 2, 2])
    lengths = torch.tensor([4, 3, 2]), torch.tensor([2, 1, 2])  # the last has no alignment

    def loss(x):
        return F.ctc_loss(x.log_softmax(2), targets, *lengths, zero_infinity=True)

    assert nx.check(loss, random(4, 3, 3)).rows
