"""Functions whose rows depend on each other are refused on every path, and no others are."""

import pytest
import torch
import torch.nn.functional as F
from support.helpers import RecordedOps, mlp, random
from support.taylor_paths import (
    hooked,
    use_reverse_passes,
)
from torch import func
from torch.testing import assert_close

import torchnnx as nx
from torchnnx.diff import rows

pytestmark = pytest.mark.filterwarnings("ignore::torchnnx.LaplacianFallbackWarning")

# Each takes a function from (B, n) to (B, n).
CALLS = {
    "partials": lambda f, x: nx.partials(f, x, (0, 0, 1))[0],
    "laplacian": lambda f, x: nx.laplacian(f, x).laplacian,
    "bilaplacian": nx.bilaplacian,
    "divergence": lambda f, x: nx.divergence(f, x)[1],
    "batched_jacobian": nx.batched_jacobian,
    "batched_hessian": nx.batched_hessian,
}


def by_reverse_passes(call, f, x):
    with pytest.MonkeyPatch.context() as patch:
        use_reverse_passes(patch)
        return call(f, x)


def in_a_dispatch_mode(call, f, x):
    with RecordedOps():
        return call(f, x)


def compiled(call, f, x):
    torch.compiler.reset()
    return torch.compile(lambda x: call(f, x), fullgraph=True, backend="aot_eager")(x)


class Marked(torch.Tensor):
    pass


PATHS = {
    "plain": lambda call, f, x: call(f, x),
    "no_grad": lambda call, f, x: torch.no_grad()(call)(f, x),
    "hook": lambda call, f, x: call(lambda x: f(hooked(x)), x),
    "reverse": by_reverse_passes,
    "vmap": lambda call, f, x: func.vmap(lambda x: call(f, x))(x[None])[0],
    "jvp": lambda call, f, x: func.jvp(lambda x: call(f, x), (x,), (x,))[0],
    "dispatch mode": in_a_dispatch_mode,
    "subclass": lambda call, f, x: call(f, x.as_subclass(Marked)),
    "compile": compiled,
}
every_call = pytest.mark.parametrize("name", CALLS)
every_path = pytest.mark.parametrize("path", PATHS)


def one_reads_another(size, reader, read):
    index = torch.arange(size)
    index[reader] = read
    return lambda x: x[index].sin() * x


class Centred(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x - x.mean(0)

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent - cotangent.mean(0)


@every_call
@every_path
def test_one_row_that_reads_another(name, path):
    with pytest.raises(ValueError, match=rf"{name}: f mixes the rows .* in \S*(getitem__|index),"):
        PATHS[path](CALLS[name], one_reads_another(17, 3, 11), random(17, 2))


@pytest.mark.parametrize("path", ["plain", "hook", "vmap"])
@pytest.mark.parametrize(
    ("f", "op"),
    [
        (lambda x: F.batch_norm(x, None, None, training=True), "functional.batch_norm"),
        (lambda x: (x - x.mean(0)).sin(), "mean"),
        (lambda x: x * x.sum(), "sum"),
        (lambda x: x / x.max(), "max"),
        (lambda x: x * x[0], "getitem"),
        (lambda x: x * x.flip(0), "flip"),
        (lambda x: x.sin() + 1e-9 * x.roll(1, 0), "roll"),
        (lambda x: x.cumprod(0), "cumprod"),
        (lambda x: x.sort(0)[0], "sort"),
        (lambda x: x * x.T, "mul|T"),
        (lambda x: x * x[:, 0], "mul"),
        (lambda x: x @ x, "matmul"),
        (lambda x: F.linear(x.T, torch.ones_like(x)).sin(), "linear"),
        (lambda x: torch.cat([x, x * x]).view(3, 6), "cat"),
        (lambda x: x.softmax(0), "Tensor.softmax"),
        (lambda x: nx.softmax(x, 0), "torchnnx.normalize"),
        (lambda x: F.prelu(x[:, None], x[0, :1]), "getitem"),
        (lambda x: x.flip(0).sin().flip(0).softmax(0), "softmax"),
    ],
)
def test_the_op_is_named(f, op, path):
    x = torch.tensor([[-1, 2, 0.5], [0.3, -0.7, 3], [1.5, 0.1, -2]], dtype=torch.float64)
    with pytest.raises(ValueError, match=f"mixes the rows of the batch in [^,]*({op})"):
        PATHS[path](CALLS["laplacian"], f, x)


def test_a_function_that_mixes():
    with pytest.raises(ValueError, match="mixes the rows of the batch in Centred,"):
        nx.laplacian(lambda x: Centred.apply(x.sin()).exp(), random(5, 2))


@pytest.mark.parametrize("size", [2, 3, 16, 17, 129])
def test_every_pair_of_rows_is_told_apart(size):
    subsets = rows._subsets(size, torch.empty(0).device)
    is_apart = (subsets[:, :, None] & ~subsets[:, None]).any(0)
    assert torch.equal(is_apart, ~torch.eye(size, dtype=torch.bool))


@pytest.mark.parametrize("path", ["plain", "vmap"])
@pytest.mark.parametrize(("reader", "read"), [(0, 65536), (99_999, 99_998), (4096, 0), (7, 263)])
def test_one_row_among_very_many(reader, read, path):
    f, x = one_reads_another(100_000, reader, read), torch.rand(100_000, 1) + 0.1
    with pytest.raises(ValueError, match="mixes the rows"):
        PATHS[path](CALLS["laplacian"], f, x)


@every_path
def test_mixing_that_first_derivatives_do_not_show(path):
    with pytest.raises(ValueError, match="mixes the rows"):
        PATHS[path](CALLS["laplacian"], lambda x: x + x.roll(1, 0).cos(), 0 * random(4, 2))


def test_an_op_whose_own_first_derivatives_do_not_show_it():
    with pytest.raises(ValueError, match=r"mixes the rows .* in [^,]*torch.Tensor.prod"):
        nx.laplacian(lambda x: x + x.prod(0), 0 * random(2, 2))


@every_call
@every_path
def test_the_batch_on_another_axis(name, path):
    with pytest.raises(ValueError, match=f"{name}: .*batch on axis 1; expected the batch axis"):
        PATHS[path](CALLS[name], lambda x: x.sin().T, random(3, 3))


ORDER = torch.tensor([3, 0, 4, 1, 2], device="cpu")


def written_back(x):
    y, is_chosen = x.sin(), x[:, 0] > 0
    y[is_chosen] = x[is_chosen].exp()
    return y


def stabilized(x):
    largest = x.max()
    return (x - largest).exp().sum(1, keepdim=True).log() + largest + x


def by_matrices(x):
    matrix = torch.eye(5, dtype=x.dtype)[ORDER]
    return matrix.T @ (matrix @ x).sin()


# A function, and the same without a step across the rows.
APART = {
    "permuted": (lambda x: x[ORDER].sin()[ORDER.argsort()], torch.sin),
    "permuted by matrices": (by_matrices, torch.sin),
    "detached": (lambda x: (x - x.mean(0).detach()).lgamma(),) * 2,
    "written back": (written_back, lambda x: torch.where(x[:, :1] > 0, x.exp(), x.sin())),
    "stabilized": (stabilized, lambda x: x.logsumexp(1, keepdim=True) + x),
    "flat": (lambda x: x.flip(0).relu().flip(0) ** 3, lambda x: x.relu() ** 3),
}


@pytest.mark.parametrize("path", ["plain", "hook", "reverse", "jvp"])
@pytest.mark.parametrize("name", ["laplacian", "batched_jacobian"])
@pytest.mark.parametrize("form", APART)
def test_rows_that_stay_apart(form, name, path):
    (f, same), x = APART[form], random(5, 2)
    assert_close(PATHS[path](CALLS[name], f, x), CALLS[name](same, x))


@every_path
def test_rows_where_derivatives_are_not_finite(path):
    x = torch.tensor([[4.0], [0], [-1], [torch.inf], [torch.nan], [1]], dtype=torch.float64)
    found = PATHS[path](CALLS["laplacian"], lambda x: x.flip(0).sqrt().flip(0), x)
    assert found[[0, 5], 0].tolist() == pytest.approx([-1 / 32, -1 / 4])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_lower_precision(dtype):
    model, x = mlp(2, 8, 2, dtype=dtype), random(300, 2, dtype=dtype)
    assert nx.laplacian(lambda x: model(x.flip(0)).flip(0), x).laplacian.isfinite().all()
    with pytest.raises(ValueError, match="mixes the rows"):
        nx.laplacian(lambda x: model(one_reads_another(300, 1, 257)(x)), x)


def test_a_compiled_graph_checks_each_call():
    torch.compiler.reset()
    x, index = random(6, 2), torch.arange(6)
    call = torch.compile(
        lambda: nx.laplacian(lambda x: x[index].sin(), x).laplacian,
        fullgraph=True,
        backend="aot_eager",
    )
    assert_close(call(), -x.sin())
    index[2] = 4
    with pytest.raises(ValueError, match="mixes the rows"):
        call()


def test_a_compiled_stack_needs_no_check():
    model, x, codes = nx.convert(mlp(2, 3, 1)), random(4, 2), []
    torch.compiler.reset()
    call = torch.compile(
        nx.laplacian, fullgraph=True, backend=lambda graph, _: codes.append(graph.code) or graph
    )
    assert_close(call(model, x), call(lambda x: model(x), x))
    assert ["checked_rows" in code for code in codes] == [False, True]


def test_the_rules_spare_reverse_passes_the_check():
    model, x = mlp(40, 4, 1), random(100, 40)
    with RecordedOps() as recorded:
        nx.batched_jacobian(lambda x: model(x), x)
    assert recorded.names.count("torchnnx::conv_data_grad") == 2


def test_the_penalty_is_that_of_the_summed_output():
    x = random(5, 2, requires_grad=True)
    (gradient,) = torch.autograd.grad((x.softmax(0) * x).sum(), x)
    found = nx.gradient_penalty(lambda x: x.softmax(0) * x, x, target=0)
    assert_close(found, gradient.square().sum(1).mean())


@pytest.mark.parametrize("join", [torch.add, lambda *both: torch.stack(both, 1)])
@pytest.mark.parametrize("mix", [lambda v: v.roll(1) ** 2, lambda v: (v - v.mean()) ** 2])
def test_a_large_scale_elsewhere_hides_nothing(join, mix):
    x = torch.rand(1024, 2, dtype=torch.float32)
    with pytest.raises(ValueError, match="mixes the rows"):
        nx.laplacian(lambda x: join(1e6 * x[:, 0], mix(x[:, 1])), x)


def test_a_half_type_hides_nothing():
    layer, x = torch.nn.Linear(2, 4).float(), torch.rand(64, 2, dtype=torch.float32)
    with torch.autocast(x.device.type, torch.bfloat16), pytest.raises(ValueError, match="roll"):
        nx.laplacian(lambda x: layer(x).tanh() + 0.05 * layer(x).roll(1, 0).tanh(), x)
