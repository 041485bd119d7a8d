"""Sizes may change between calls, and may depend on values."""

import types

import pytest
import torch
from support.compiled import compare, grads, rand, replays
from support.helpers import mlp, needs_torchscript
from torch import func, nn
from torch.autograd import grad
from torch.nn import functional

import torchnnx

SIZES = (5, 7, 3, 11, 6, 5, 8)
TABLE = torch.arange(100.0, dtype=torch.float64).sin()


@torch.library.custom_op("compile_tests::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.numpy().repeat(2, 0))


def written(x):
    y = torch.zeros(len(x), 5, dtype=x.dtype)
    y[:, 1:4] = x
    y[1:].mul_(2)
    y.t()[0, ::2] = 1
    return y


FUNCTIONS = {
    "mean": lambda x: x.sin().mean(),
    "arithmetic on sizes": lambda x: x[: len(x) // 2].sum() / x.shape[0] ** 0.5 + x.numel(),
    "reshape": lambda x: x.t().reshape(-1).softmax(0).view(3, x.size(0)),
    "pairs": lambda x: ((x[:, None] - x).square().sum(-1) + torch.eye(len(x))).sqrt(),
    "table": lambda x: x * TABLE[: len(x), None] + torch.arange(len(x))[:, None],
    "cat": lambda x: torch.cat([x, x[1:] * 2, x[-1:]]).cumsum(0).tanh(),
    "vector product": lambda x: x[:, 0] @ x,
    "writes": written,
    "sizes in results": lambda x: (x * 2).sum() * (2 if isinstance(x.shape[0], int) else 3),
    "integer padding": lambda x: x.sin() * functional.pad(x.long().t(), (0, 1)).t()[1:],
    "a changed view": lambda x: (x * 2)[1:, ::2].tanh_(),
    "a changed view that is used": lambda x: (y := x * 2)[1:].sigmoid_().sum() * y,
    "einsum": lambda x: torch.einsum("ni,nj,ij->n", x, x, TABLE[:9].view(3, 3)),
    "distribution": lambda x: torch.distributions.Normal(x, 2.0).log_prob(x * x),
    "an op without a rule for sizes": lambda x: doubled(x.detach())[::2] * x.sin(),
    "abs": lambda x: (x.abs() * x).sin() + abs(x - x.detach()),
    "embedding": lambda x: functional.embedding((x > 0).long(), x.t() @ x, padding_idx=-2).sin(),
    "norms": lambda x: functional.layer_norm(functional.gelu(x), (3,)),
    "leaky_relu": lambda x: functional.leaky_relu(x).sin(),
    "batch norm": lambda x: functional.batch_norm(x, None, None, training=True).sin(),
    "dropout": lambda x: functional.dropout(x).sin(),
    "convolution": lambda x: functional.conv1d(x.t()[None], TABLE[:12].view(2, 3, 2)).tanh(),
    "pooling": lambda x: functional.max_pool1d(x.view(-1, 1, 3), 2).sin(),
    "attention": lambda x: functional.scaled_dot_product_attention(*[x[None, None]] * 3),
    "vmap": lambda x: func.vmap(func.grad(lambda row: row.sin().sum().exp()))(x),
    "laplacian": lambda x: torchnnx.laplacian(lambda x: x.sin().square().sum(1), x).laplacian,
}


@pytest.mark.parametrize("where", ["inside", "outside"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_size_that_has_changed_is_a_variable(name, where):
    def twice(f, x):
        (slope,) = grad(f(x).sin().sum(), x, create_graph=True)
        return slope.detach(), grad(slope.sin().sum(), x)

    def scenario(wrap):
        f = wrap(FUNCTIONS[name]) if where == "outside" else FUNCTIONS[name]
        step = wrap(twice) if where == "inside" else twice
        for size in (5, 9, 7, 11, 6, 5, 8):
            yield step(f, rand(size, 3, requires_grad=True))

    compare(scenario, count=2)


@replays(count=4)
def test_a_second_gradient_by_a_changed_view_and_its_base(wrap):
    def step(x, keeps_view):
        results = [x * 2]
        results.append(results[0][1:, ::2].tanh_())
        loss = results[1].sin().sum()
        del results[1 + keeps_view :]
        return grad(grad(loss, x, create_graph=True)[0].sin().sum(), results)

    f = wrap(step)
    for n in SIZES:
        yield [f(rand(n, 3, requires_grad=True), keeps_view) for keeps_view in (False, True)]


@replays()
def test_sizes_of_one_and_zero_and_sizes_that_part(wrap):
    f = wrap(lambda a, b: (a.squeeze(0).sum(0), a @ b.t(), a.shape, a.size(0) == b.size(0)))
    for m, n in ((2, 2), (3, 3), (4, 4), (1, 4), (4, 5), (0, 2), (6, 1), (7, 3), (1, 1), (5, 5)):
        yield f(rand(m, 2), rand(n, 2))


@replays()
def test_layouts_that_change_with_the_size(wrap):
    f = wrap(lambda x: x.reshape(-1).cumsum(0))
    for n in SIZES:
        yield f(rand(n, 3)), f(rand(3, n).t()), f(rand(n, n + 2)[:, :3]), f(rand(3).expand(n, 3))


@pytest.mark.parametrize(
    "read",
    [
        lambda x: 2 * (len(x) > 6),
        lambda x: len([*x]),
        lambda x: len(str(x.shape[0])),
        lambda x: type(len(x)) is int,
    ],
)
def test_a_size_that_python_has_read(read):
    def scenario(wrap):
        f = wrap(lambda x: x * read(x))
        for size in SIZES:
            yield f(rand(size))

    compare(scenario)


def by_count(x):
    return x * x.size(0)


@needs_torchscript
@replays()
def test_a_size_that_torchscript_has_read(wrap):
    f = wrap(torch.jit.script(by_count))
    for size in SIZES:
        yield f(rand(size))


BY_VALUES = {
    "mask": lambda x: x[x > 0].sin().mean(),
    "rows": lambda x: x[x[:, 0] > 0].tanh(),
    "two masks": lambda x: x[x > 0] * x.cos()[x > 0],
    "nonzero": lambda x: x[(x > 0).nonzero(as_tuple=True)].exp(),
    "masked_select": lambda x: x.masked_select(x > 0).sin(),
    "unique": lambda x: x.sin().sum() * (x * 2).detach().round().unique(),
    "repeat_interleave": lambda x: x.repeat_interleave((x[:, 0] > 0).long() + 1, 0).sin(),
    "assignment": lambda x: x.sin().index_put((x > 0,), x[x > 0] * 2),
    "its length": lambda x: x.sin() / len(x[x > 0]),
}


@pytest.mark.parametrize("where", ["inside", "outside"])
@pytest.mark.parametrize("name", BY_VALUES)
def test_sizes_that_depend_on_values(name, where):
    def scenario(wrap):
        f = wrap(BY_VALUES[name]) if where == "outside" else BY_VALUES[name]

        def step(x):
            y = f(x)
            return y.detach(), grad(y.square().sum(), x)

        step = wrap(step) if where == "inside" else step
        for _ in range(5):
            yield step(rand(20, 3, requires_grad=True))

    compare(scenario, count=1)


@replays()
def test_a_mask_that_selects_nothing_or_one(wrap):
    f = wrap(lambda x: x[x > 0].squeeze().exp())
    for count in (3, 0, 1, 2, 0, 4):
        y = f(x := torch.arange(count, count - 5.0, -1, dtype=torch.float64).requires_grad_())
        yield y, grad(y.sum(), x)


@replays(count=2)
def test_a_force_field(wrap):
    embedding, filters, head = nn.Embedding(4, 6).double(), mlp(1, 6, 6), mlp(6, 6, 1)
    model = nn.ModuleList([embedding, filters, head])

    @wrap
    def step(batch):
        model.zero_grad()
        x = batch.positions.requires_grad_()
        near = torch.cdist(x.detach(), x.detach()) < 2
        i, j = (near & ~torch.eye(len(x), dtype=torch.bool)).nonzero().t()
        features = embedding(batch.kinds)
        messages = features[j] * filters((x[i] - x[j]).norm(dim=1, keepdim=True))
        energy = head(features.index_add(0, i, messages)).sum()
        loss = (grad(energy, x, create_graph=True)[0] + batch.forces).square().mean() + energy
        loss.backward()
        return loss.detach()

    for n in (9, 12, 10, 15, 11):
        fields = {"positions": rand(n, 3), "forces": rand(n, 3), "kinds": torch.randint(4, (n,))}
        batch = types.SimpleNamespace(**fields)
        yield step(batch), grads(model), batch.positions, batch.positions.grad


@replays(count=2)
def test_a_buffer_that_grows(wrap):
    state = {"seen": rand(2, 3)}

    @wrap
    def f(x):
        state["seen"] = torch.cat([state["seen"], x])
        return state["seen"].mean(0)

    for _ in range(6):
        yield f(rand(1, 3)), state
