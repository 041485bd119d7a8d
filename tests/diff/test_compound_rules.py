"""Rules that are put together from others, and rows that a mask selects."""

import pytest
import torch
import torch.nn.functional as F
from support.compiled import compare
from support.helpers import mlp, random
from support.laplacian_reference import check_laplacian, nested_laplacian, with_gradients
from support.taylor_paths import forbid_testing_the_rows, use_reverse_passes
from support.taylor_reference import check_partials
from torch import func, linalg
from torch.testing import assert_close

import torchnnx as nx

stays_on_jets = pytest.mark.filterwarnings("error::torchnnx.LaplacianFallbackWarning")
falls_back = pytest.mark.filterwarnings("ignore::torchnnx.LaplacianFallbackWarning")


def positive(x, w):
    root = (x[:, :, None] * w).sin()
    return root @ root.mT + torch.arange(1, 4).diag()


def assigned(target, mask, value):
    target = target.clone()
    target[mask] = value
    return target


def odd(x):
    return torch.arange(len(x)) % 2 == 1


NAMES = {"torch": torch, "F": F, "linalg": linalg} | {
    each.__name__: each for each in (positive, assigned, odd)
}
NAMES["index"] = lambda x: (torch.arange(len(x))[:, None] * torch.arange(3)) % 3
# Of x, (B, 3), and a learned w, (3, 3).
EXPRESSIONS = """
torch.tensordot(x.sin(), w, 1)
torch.tensordot(w, x[:, None] * x[..., None], ([0, 1], [-1, 1]))
torch.tensordot(x.sin(), w, torch.tensor([[1], [0]]))
torch.tensordot(x.sin(), w[0], 0)
linalg.vecdot(x, x.sin()) * linalg.vecdot(w[:, :1], x.T, dim=0)
linalg.vecdot((1j * x).exp(), x * (w[0] + 2j)).imag
torch.stack(torch.broadcast_tensors(x[:, :1, None], w, x.sin()[:, None]), 1).prod(1)
torch.column_stack([x[:, 0].sin(), x * x, torch.ones(len(x)).double()])
torch.cat([x, x.sin() * w[0]], 1).cumprod(1)
(x.T * w[:, :1]).cumprod_(0).T
(x @ w).sin().sort(descending=True).values + torch.sort(x.T.cos(), dim=0, stable=True)[0].T
(x @ w).sin().topk(2).values
linalg.cholesky(positive(x, w))
linalg.cholesky(positive(x, w), upper=True)
linalg.solve_triangular(positive(x, w), w, upper=True)
linalg.solve_triangular(positive(x, w), x[:, None].sin(), upper=False, left=False)
linalg.solve_triangular(positive(x, w), x[..., None], upper=False, unitriangular=True)
linalg.solve_triangular(w.exp(), x.T.sin(), upper=False).T
linalg.eigvalsh(positive(x, w))
torch.cdist(x, w) + torch.cdist(w, x.sin(), 3).T
torch.cdist(x[..., None] * w, x.sin()[:, None], 1.5)
torch.cdist(x.sin().repeat(1, 6), w.repeat(1, 6)) * torch.cdist(w.repeat(1, 6), x.repeat(1, 6)).T
F.pairwise_distance(x.sin(), w[0], keepdim=True)
assigned(x.sin(), odd(x), (x[odd(x)] @ w).tanh())
assigned(torch.zeros(len(x), 3).double(), odd(x), x[odd(x)].exp() * x.sin()[odd(x), :1])
assigned(x.sin(), (odd(x), 1), x[odd(x)].prod(1))
assigned(x.sin(), x > 0, x[x > 0].sqrt() * w[0, 0])
assigned(x.sin(), x[:, 0] > 9, (x[x[:, 0] > 9] @ w).tanh().exp().norm(dim=1, keepdim=True))
assigned(x.sin(), odd(x), w[0])
assigned(x, odd(x), assigned(h := x[odd(x)] * w[0], h[:, 0] > 0, h[h[:, 0] > 0] ** 2))
""".strip().splitlines()
EXPRESSIONS += [
    f"{target}.scatter_reduce(1, index(x), {source}, {reduce!r}, include_self={include})"
    for reduce in ("sum", "mean", "prod", "amax", "amin")
    for target, source, include in [
        ("x.cos()", "(x @ w).repeat(1, 2)[:, :3]", True),
        ("w[:1].expand(len(x), 3)", "x.sin()", False),
    ]
]
every_expression = pytest.mark.parametrize("text", EXPRESSIONS)


def expression(text, w):
    return lambda x: eval(text, NAMES | {"x": x, "w": w})


@every_expression
def test_against_nested_autograd(text):
    w = random(3, 3, requires_grad=True)
    f, terms = expression(text, w), [(), (1,), (0, 2, 2), {(0, 0, 1, 1): 1, (1, 2): -2}]
    reference = nx.accelerated()(f)  # stock lacks some of these derivatives
    assert check_partials(f, random(5, 3), [w], *terms, reference=reference, tolerance=1e-7) == []
    for rows in (1, 2):
        assert check_laplacian(f, random(rows, 3), [w], reference=reference) == []


@every_expression
@stays_on_jets
def test_in_reverse_mode_and_with_sparse_jets(text, monkeypatch):
    use_reverse_passes(monkeypatch)
    forbid_testing_the_rows(monkeypatch)
    f, x = expression(text, random(3, 3)), random(4, 12)
    expected = nested_laplacian(nx.accelerated()(lambda x: f(x[:, 3:6])), x)
    assert_close(nx.batched_jacobian(lambda x: f(x[:, 3:6]), x), expected[1])
    assert_close(tuple(nx.laplacian(lambda x: f(x[:, 3:6]), x)), expected)


@pytest.mark.parametrize("text", [each for each in EXPRESSIONS if "positive" in each])
@stays_on_jets
def test_under_torch_func(text):
    w, v, x = random(3, 3), random(3, 3), random(2, 3)

    def energy(w):
        return nx.laplacian(expression(text, w), x).laplacian.sum()

    assert_close(func.jvp(energy, (w,), (v,))[1], (func.grad(energy)(w) * v).sum())


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(
    ("mode", "rank"), [("bilinear", 2), ("nearest", 2), ("bicubic", 2), ("bilinear", 3)]
)
def test_grid_sample(mode, rank, padding, aligned):
    image = random(2, 3, *[4, 5, 3][:rank], requires_grad=True)

    def shared(x):
        grid = torch.stack([x, x.sin()]).view(2, *[1] * (rank - 1), -1, rank)
        return F.grid_sample(image, grid, mode, padding, aligned).flatten(0, -2).T.sin()

    def each_its_own(x):
        images = image[:1] * x[:, 0].view(-1, *[1] * (rank + 1)).cos()
        moving, still = [g.view(-1, *[1] * rank, rank) for g in (x, x.detach())]
        return torch.cat(
            [F.grid_sample(images, g, mode, padding, aligned) for g in (moving, still)], 1
        )

    for f in (shared, each_its_own):
        reference, terms = nx.accelerated()(f), [(), (0,), (0, 1), (0, 0, 1)]
        assert check_partials(f, random(6, rank), [image], *terms, reference=reference) == []


@falls_back
@pytest.mark.parametrize(
    "text",
    [
        "torch.tensordot(torch.ones(3, 3).double(), x, 1)",
        "x.cumprod(0)",
        "x.sort(0)[0]",
        "linalg.cholesky(x @ x.T)",
        "linalg.solve_triangular(w, x, upper=True)",
        "linalg.eigvalsh(x + x.T)",
        "torch.cdist(x, x)",
        "x.scatter_reduce(0, index(x), x, 'sum')",
        "F.grid_sample(x[None, None], w[None, None, :, :2] / 9, align_corners=True).flatten()",
        "assigned(x, odd(x), x[torch.arange(3) == 0])",
        "assigned(x, odd(x), x[odd(x)] * x[torch.arange(3) == 0])",
        "assigned(x, ~odd(x), x[~odd(x)].flip(0))",
        "assigned(x, ~odd(x), x[~odd(x)] - x[~odd(x)].mean(0))",
        "assigned(x[:, :2], ~odd(x), x[~odd(x), :2].T)",
        "assigned(x.T, ~odd(x), x[~odd(x)]).T",
        "x * x[odd(x)]",
        "x[odd(x)].expand(3, 3)",
    ],
)
@pytest.mark.parametrize("call", [nx.laplacian, nx.batched_jacobian])
def test_mixed_rows_are_refused(call, text):
    with pytest.raises(ValueError, match="mixes the rows"):
        call(expression(text, random(3, 3)), random(3, 3))


def test_equal_eigenvalues_that_stay_apart():
    x = torch.ones(1, 2, dtype=torch.float64)
    found = nx.laplacian(lambda x: linalg.eigvalsh(x.diag_embed()).pow(3).sum(1), x)
    assert found.laplacian.item() == 12


@stays_on_jets
def test_under_compile():
    texts = [each for each in EXPRESSIONS if "assigned" not in each]
    texts += ["F.grid_sample(w[None, None], x[None, None, :, :2], align_corners=True).flatten()"]

    def scenario(wrap):
        w = random(3, 3, requires_grad=True)

        @wrap
        def step(x):
            sums = [nx.laplacian(f, x).laplacian for f in functions]
            return with_gradients(sums, [w])

        functions = [eval(f"lambda x: {text}", NAMES | {"w": w}) for text in texts]
        for _ in range(2):
            yield step(random(4, 3))

    compare(scenario, count=1)


@stays_on_jets
def test_any_count_of_selected_rows_under_compile():
    def scenario(wrap):
        inner, outer = mlp(2, 4, 1), mlp(2, 4, 1)

        def f(x):
            y, is_inside = x.new_zeros(len(x), 1), x[:, 0] > 0
            y[is_inside] = inner(x[is_inside])
            y[~is_inside] = outer(x[~is_inside])
            return y

        step = wrap(lambda x: with_gradients(nx.laplacian(f, x), [*inner.parameters()]))
        for count in range(21):
            yield step(random(20, 2).abs() * (count - 0.5 - torch.arange(20)[:, None]).sign())

    compare(scenario)


def test_eigenvalues_that_only_rounding_parts_give_no_wrong_curvature():
    matrix = torch.tensor([1, 1 + 2**-52, 2], dtype=torch.float64).diag()

    def f(x):
        return torch.linalg.eigvalsh(matrix + x[:, None] * torch.ones_like(matrix))

    x = matrix.new_zeros(1, 1).requires_grad_()
    _, gradient, laplacian = nx.laplacian(f, x)
    assert gradient.flatten().tolist() == [1, 1, 1]
    assert laplacian[0, :2].isnan().all()
    assert laplacian[0, 2].item() == pytest.approx(4)
    assert torch.autograd.grad(laplacian[0, 2], x)[0].isfinite().all()
