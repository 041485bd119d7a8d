"""Sparse jets, and tiles of rows, give what dense jets of the whole batch give."""

import random as drawing

import pytest
import torch
import torch.nn.functional as F
from support.helpers import random
from support.laplacian_reference import check_laplacian, slope, with_gradients
from support.taylor_paths import (
    use_dense_jets,
    use_smallest_tiles,
)
from torch.testing import assert_close

import torchnnx
from torchnnx.bench.measure import peak_bytes
from torchnnx.bench.pde_models import LogWavefunction, Psiformer, SumOverNodes
from torchnnx.diff import application

pytestmark = pytest.mark.filterwarnings("error::torchnnx.LaplacianFallbackWarning")
PARTICLES = 7
# Each makes (B, PARTICLES, 2) from a and b of that shape, and a learned w, (2, 2).
STEPS = """
a.sin() * b + 1
torch.where(a > 0, b.exp(), a).clamp(max=2) / (1 + b * b)
torch.tanh(F.linear(a, w, w[0]))
F.silu(a.flatten(0, 1) @ w).view(a.shape)
torch.tanh(F.linear(a.transpose(0, 1).reshape(-1, 2), w)).view(7, -1, 2).transpose(0, 1) * b
a.flatten().cos().view_as(b) * b.reshape(-1, 1).sin().reshape(b.shape)
a * b.roll(1, 1)
a.flip(1) + b.flip(2)
a[:, [1, 1, 0, 6, 5, 4, 2]] * b[:, torch.arange(7)]
torch.cat([a[:, :3], b[:, 4:].sin(), torch.ones_like(a[:, :1])], 1)
torch.stack([a[..., 0], b.norm(dim=2)], -1)
torch.stack([*a.unbind(1)[::-1]], 1) * torch.cat(b.chunk(2, 2)[::-1], 2)
torch.stack([a, b.sin()]).prod(0) + torch.stack([a, b], 1).amax(1)
(a[:, :, None] - b[:, None]).cos().mean(2)
(a[:, :, None] * b[:, None]).sin().sum((2, 3))[..., None] * w[0] / 7
(a[:, :, None, 0] - b[:, None, :, 1]).sin().triu(1).mT[..., 2:4]
(a[..., None] * b[..., None, :]).sin().diagonal(0, 2, 3) + a.diag_embed().sum(-1)
a + b.mean(1, keepdim=True).expand_as(a)
a * b[:, :1].expand(-1, 7, -1) + a[:, 3, None, :1]
a.softmax(-1) * F.layer_norm(b, (2,), w[0], w[1], 0.5)
a.softmax(1) + b.cumsum(2) + F.normalize(a + 3, dim=2) + b.logsumexp(2, True)
torch.einsum("bnd,dk->bnk", a, w) * torch.einsum("bnd,bnd->bn", a, b)[..., None]
torch.einsum("bnd,de->bdn", a, w).mT + torch.einsum("bnd,nk->bkd", b, torch.eye(7).to(w))
(a[..., None] @ b[..., None, :] + w).det()[..., None] * a @ w + (b @ w[0])[..., None]
(torch.complex(a, b) * 1j).exp().real + torch.fft.fft(a).imag
a.repeat(1, 1, 2)[..., 1:3] * b.repeat_interleave(2, 1)[:, 3:10]
a.clone().mul_(b).transpose_(1, 2).contiguous().mT
a * a.detach().sin() + torch.cat([a.detach()[..., :1], b[..., 1:]], 2) @ w
torch.einsum("bnd,bde->bne", a, b.detach().mT @ b.detach())
(b.detach()[..., None] @ a[..., None, :])[..., 0]
F.scaled_dot_product_attention(a, b, a) + (a @ b.mT).softmax(2) @ b + a.sort(1).values
a.gather(1, b.argsort(1)) + a.max(2, True).values + a.var(2, keepdim=True)
(w[:1, :1] * a[:, None]).squeeze(1).permute(2, 1, 0).sin().permute(2, 1, 0)
""".strip().splitlines()


def program(texts, picks, w):
    def f(x):
        values = [x.view(-1, PARTICLES, 2)]
        for text, (i, j) in zip(texts, picks, strict=True):
            a, b = values[-1 - i % len(values)], values[j % len(values)]
            values.append(eval(text, {"torch": torch, "F": F, "a": a, "b": b, "w": w}))
        return values[-1]

    return f


@pytest.fixture
def widths(monkeypatch):
    """The most channels that a dense layer got."""
    seen, run = [], application.Application._run

    def watched(self, jets):
        found = run(self, jets)
        seen.extend(len(jet.plan) for jet in found if jet.pending)
        return found

    monkeypatch.setattr(application.Application, "_run", watched)
    return seen


@pytest.mark.parametrize("seed", range(3 * len(STEPS)))
def test_drawn_program(seed, monkeypatch):
    draw, w = drawing.Random(seed), random(2, 2, requires_grad=True)
    texts = [
        *draw.choices(STEPS, k=seed // len(STEPS)),
        STEPS[seed % len(STEPS)],
        draw.choice(STEPS),
    ]
    f = program(texts, [(draw.random() < 0.2, draw.randrange(9)) for _ in texts], w)
    x = (random(draw.choice([1, 2, 5, 7]), 2 * PARTICLES) / 2).requires_grad_()
    dims = draw.choice([None, None, [0, 1, 2, 5, 6, 7, 8, 9, 12, 13]])

    def operators():
        return [*torchnnx.laplacian(f, x, dims=dims), torchnnx.divergence(f, x)[1]]

    actual = with_gradients(operators(), [x, w])
    use_smallest_tiles(monkeypatch)
    with torch.no_grad():
        in_tiles = operators()
    use_dense_jets(monkeypatch)
    expected = with_gradients(operators(), [x, w])
    assert_close(actual, expected, rtol=1e-9, atol=1e-9)
    assert_close(in_tiles, expected[:4], rtol=1e-9, atol=1e-9)


def assigned(x, index):
    y = x.exp().clone()
    y[index] = 0
    return y


# Of x, (8, 12), and its particles p. `c(...)` is a constant. Rows differ in more than their values.
UNLIKE_ROWS = """
x.tril()
x.T.triu().T
x.diagonal()
assigned(x, 0)
assigned(x, slice(3))
assigned(x, [1, 5])
assigned(x, (1, 2))
torch.column_stack([x[:, 0], c(8, 2)])
torch.column_stack([x, c(8)])
F.linear(x, c(5, 12), c(8, 5))
F.batch_norm(x.T, c(8), c(8).exp(), c(8), c(8)).T
F.scaled_dot_product_attention(x[None, None], c(1, 1, 5, 12), c(1, 1, 5, 3), is_causal=True)[0, 0]
F.scaled_dot_product_attention(p[None], c(1, 2, 5, 3), c(1, 2, 5, 2), enable_gqa=True)[0]
torch.linalg.solve(p[:, :2, :2] + 9 * torch.eye(2), c(2, 2))
torch.linalg.vecdot(p, c(4, 1, 1, 3)).transpose(0, 1).triu()
""".strip().splitlines()


@pytest.mark.parametrize("text", UNLIKE_ROWS)
def test_rows_that_go_by_their_numbers_or_have_constants_of_their_own(text, monkeypatch):
    def f(x):
        names = {"x": x.sin(), "p": x.cos().view(-1, 4, 3), "c": random, "assigned": assigned}
        torch.manual_seed(0)
        return eval(text, {"torch": torch, "F": F, **names}).reshape(8, -1).cumsum(1).sin().sum(1)

    x = random(8, 12)
    assert check_laplacian(f, x) == []
    expected = torchnnx.laplacian(f, x)
    use_smallest_tiles(monkeypatch)
    with torch.no_grad():
        assert_close(torchnnx.laplacian(f, x), expected)


MODELS = {
    "nodes": lambda: SumOverNodes(3, 8, 8, 1),
    "pairs": lambda: LogWavefunction(4, 8, 4, 2),
    "attention": lambda: Psiformer(4, False, 8, 1, 2),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_against_nested_autograd(name):
    model = MODELS[name]().double()
    assert check_laplacian(model, random(3, 12), [*model.parameters()]) == []


def test_layers_carry_the_coordinates_of_their_own_particles(widths):
    torchnnx.laplacian(SumOverNodes(4, 8, 8, 1).double(), random(3, 128))
    assert set(widths) == {4 + 2}
    widths.clear()
    torchnnx.laplacian(LogWavefunction(6).double().requires_grad_(False), random(3, 18))
    assert set(widths) == {6 + 2, 18 + 2}


@pytest.mark.parametrize(
    ("build", "rows"), [(lambda: LogWavefunction(6), 512), (lambda: Psiformer(6, False, 32), 1024)]
)
def test_a_wave_function_needs_at_most_twice_the_memory_of_nested_autograd(build, rows, on_cpu):
    model, x = build().requires_grad_(False), torch.randn(rows, 18)

    def one_direction():
        slopes = slope(model(x.requires_grad_()), x)
        torch.autograd.grad(slopes[:, 0].sum(), x, retain_graph=True)

    ours = peak_bytes(torch.no_grad()(lambda: torchnnx.laplacian(model, x)))
    assert ours < 2 * peak_bytes(one_direction)


def test_an_op_without_a_rule_gets_dense_jets():
    def f(x):
        return torch.lgamma(x.view(-1, 4, 3).square().sum(2) + 1).sin().sum(1)

    assert check_laplacian(f, random(3, 12)) == ["torch.lgamma"]


@pytest.mark.parametrize("name", MODELS)
def test_compiled_and_transformed(name):
    model = MODELS[name]().double()

    def step(x):
        laplacian = torchnnx.laplacian(model, x).laplacian
        return laplacian.detach(), torch.autograd.grad(
            laplacian.sum(), [*model.parameters()], materialize_grads=True
        )

    compiled = torchnnx.compile(step, strict=True)
    for batch in (3, 3, 5, 4) if name == "nodes" else (3, 3):
        x = random(batch, 12)
        assert_close(compiled(x), step(x))
    each = torch.func.vmap(lambda x: torchnnx.laplacian(model, x).laplacian)(x[:, None])
    assert_close(each[:, 0], step(x)[0])


def test_a_compiled_step_sees_new_indices():
    def step(x, index):
        return torchnnx.laplacian(lambda x: (x[:, index] * x).sin().sum(1), x).laplacian

    compiled, x = torchnnx.compile(step, strict=True), random(3, 12)
    for _ in range(3):
        index = torch.randint(12, (12,))
        assert_close(compiled(x, index), step(x, index))
