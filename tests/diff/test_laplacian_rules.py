"""Each rule gives nested autograd's numbers and gradients, without falling back to it."""

import operator

import pytest
import torch
import torch.nn.functional as F
from support.helpers import mlp, random
from support.laplacian_reference import check_laplacian, nested_laplacian
from support.taylor_paths import (
    forbid_testing_the_rows,
    use_dense_jets,
    use_reverse_passes,
    use_smallest_tiles,
)
from support.taylor_reference import check_partials
from torch import nn

import torchnnx
from torchnnx._base.activation_table import PUBLIC_ROWS

POINTWISE = """
    abs acos acosh addcdiv addcmul arccos arcsin arctan arctan2 asin asinh atan atan2 atanh clamp
    clamp_max clamp_min clip cos cosh erf erfc exp exp2 expm1 fmod hardshrink hypot lerp log log10
    log1p log2 logaddexp logit maximum minimum pow reciprocal remainder rsqrt sinc sinh sqrt tan
    threshold __mod__ __pow__ __rpow__
""".split()  # noqa: SIM905

NAMES = {"torch": torch, "F": F, "torchnnx": torchnnx, "operator": operator}
# Of x, (B, 3), and a learned w, (3, 3).
EXPRESSIONS = """
x
x + x.sin()
2 + x + w[0]
w[0] - x - 1
1 - torch.sub(x.sin(), x, alpha=3)
torch.add(w[0], x.sin(), alpha=-2)
-x * x.sin() * 3 * w[0]
2 * x[:, :1] * x.exp()
x[:, None] * w + x[:, :, None]
(x.sin() + w[:, None]).movedim(1, 0)
x.sin() / 3 / w[0]
1 / (x * x + 1) + w[0] / x.exp() + x / x.cosh()
x**2 + x**3 + x**1 + x**0 + x.square()
2**x + x.abs() ** 1.5 + x.exp() ** x
x.exp()[..., None] ** w[0]
x[..., None] ** torch.arange(4)
(x * 0) ** 2 + (x * 0) ** 1 + x
torch.atan2(x[:, 0], x[:, 1])
torch.where(x > 0, x.sin(), 0.5) + x.exp().where(x < 0, w[0]) + torch.where(x > 0, x, x * x)
x.sin().masked_fill(x > 0, 2.0)
x.sin().clamp(min=-0.3, max=0.5)
torch.lerp(x, x.sin(), x.cos())
F.dropout(x.sin(), 0.5) * x
F.dropout(x.sin(), training=False)
F.linear(x.sin(), w, w[0])
F.linear(x.sin(), w[0])
F.linear(x.sin(), w, w[:1])
F.linear(x.sin()[:, None].expand(-1, 2, -1), w)
x.sin() @ w + torch.mm(x, w.T).sin()
x.sin() @ w[0] + torch.mv(x.cos(), w[1])
(w @ x.sin().T).T
w[0] @ x.sin().t()
w @ x.sin()[..., None]
torch.bmm(x[:, :, None], x.sin()[:, None])
x.sin()[:, None, None] @ torch.stack([w, w.T])
torch.addmm(w[0], x.sin(), w)
torch.einsum("bi,ij,bj->b", x, w, x.sin())
torch.einsum("...i,ji", x.sin(), w)
torch.einsum("bi,bj->ijb", [x, x.sin()]).permute(2, 0, 1)
F.conv1d(x.sin()[:, None], w[:, None], w[0], padding=1).tanh()
F.conv2d(x.sin().view(-1, 1, 1, 3), w[None, None], bias=w[0, :1], padding="same")
torchnnx.conv(x.sin()[:, None], w[:, None], w[0], padding=1, activation="silu")
torchnnx.dense(x.sin(), w, w[0])
torchnnx.dense(x.sin()[:, None].expand(-1, 2, -1), w, w[0], "tanh")
torchnnx.dense(x.sin(), w, None, "relu")
torchnnx.dense(x.sin(), w, w[0], torch.cos)
torchnnx.bias_act(x.sin(), w[0], "gelu") + torchnnx.bias_act(x, w[1])
torchnnx.elu(x.sin(), w[0]) * torchnnx.leaky_relu(x, w[0, 0])
torchnnx.silu(x.sin(), inplace=True)
torchnnx.glu(torch.cat([x, x * x], 1)) + F.glu(torch.cat([x, x * x], 1))
torchnnx.rrelu(x.sin()) + F.rrelu(x.sin())
F.prelu(x.sin(), w[0])
F.pixel_shuffle((x[:, :, None] * x.sin()[:, None]).view(-1, 9, 1, 1), 3)
F.pixel_unshuffle((x[:, :, None] * x.sin()[:, None])[:, None], 3)
F.max_pool1d(x.sin(), 2, 1) * F.avg_pool1d(x, 2, 1) * F.adaptive_avg_pool1d(x, 2)
F.max_pool1d(x.sin()[:, None], 2, 1, return_indices=True)[0]
F.pad(x.sin(), (1, 1), "reflect") * F.pad(x, (1, 1), "circular")
F.conv1d(x.sin()[:, None], w[:, None, :2], padding="same")
x.sin() @ torch.stack([w, w.T])[0, None][0] + (x.sin() @ torch.stack([w, w.T])).sum(0)
F.linear(x[:, None] * w, w, w[0]).tanh()
F.gelu(x, approximate="tanh") + F.elu(x, 0.5) + F.leaky_relu(x.sin(), negative_slope=0.3)
F.softplus(x, 2, 1) + F.softplus(30 * x) + F.hardtanh(x.sin(), -0.5, 0.3) + torch.special.expit(x)
torch.cat([x.sin(), torch.ones_like(x), x[:, :1]], -1)
torch.cat([x.new_zeros(0), x.sin()[:, None]], -2)
torch.concatenate([x.sin(), w[:1].expand_as(x)], axis=1)
torch.stack([x.sin(), x * x], 1) + torch.stack([x.sin(), w[0].expand_as(x)], -1).mT
torch.stack([x.sin(), x * x]).sum(0)
torch.hstack([x.sin(), x]) + torch.column_stack([*x.exp().T, *x.unbind(1)])
x.sin()[:, 1] * x[..., -1]
x.sin()[:, [2, 0, 0]] * x[:, torch.tensor([1])]
x.sin()[:, torch.tensor([True, False, True])]
(x[:, :, None] * x[:, None])[:, [0, 1], [2, 2]]
(x[:, :, None] * x.sin()[:, None]).diagonal(0, 1, 2)
x.sin()[None, :, ::2][0]
x.sin().select(1, 0) * x.narrow(1, 1, 1).squeeze(1)
x.sin().index_select(1, torch.tensor([2, 1]))
x.sin().split([1, 2], 1)[1] * x.chunk(3, -1)[2] * x.tensor_split(3, dim=1)[0]
x.sin().repeat(1, 2) * x.tile(2) * x.repeat_interleave(2, 1)
x.sin().flip(1) * x.roll(1, -1) * x.cumsum(1)
x.sin().reshape(-1, 1).exp().view_as(x)
x.sin().flatten().tanh().unflatten(0, (-1, 3)).unsqueeze(1)
x.sin().T.contiguous().transpose(0, 1).clone()
x.sin().double().to(x.device).type_as(w)
x.sin().sum(1) * x.mean(-1) + torch.sum(x * x, dim=[1])
x.sin().sum(dim=1, keepdim=True) * x
x.prod(1) + x.sin().prod(-1, True)[:, 0]
x.norm(dim=1) + torch.norm(x, 2, -1)
torch.linalg.norm(x, dim=1) + torch.linalg.vector_norm(x, 2, 1)
x.softmax(1) + F.softmax(x * x, dim=-1) + F.log_softmax(x, 1) + x.logsumexp(1, keepdim=True)
(x * 2).sin_().mul_(x).add_(1).div_(2).exp_()
torch.ones_like(x).mul_(w[0]).mul_(x.sin())
F.relu(x.sin() * 2, inplace=True) * x
x.mul_(2).sin()
operator.ipow(operator.itruediv(operator.isub(x * 2, x.sin()), 3), 2)
torch.max(x, x * x) + x.sin().min(w[0])
torch.vstack([x[:, 0], x[:, 1] ** 2]).T
F.normalize(x.sin())
F.batch_norm(x.sin(), w[0].detach(), w[1].detach().exp(), w[2], w[0])
torchnnx.pad(x.sin(), (2, -1, 0, 0), value=3) * torchnnx.pad(x, (1, 0), "reflect")
torchnnx.interpolate(x.sin()[:, None], 5, mode="linear")
torchnnx.adaptive_meanpool(x.sin()[:, None], 2) * torchnnx.adaptive_meanpool(x[:, None], 1)
torchnnx.attention(x.sin()[:, None], w, w.T, x[:, None] * 2, 0.3)
torchnnx.attention(w[None], w[None], x.sin()[..., None], torch.eye(3).flip(0).triu() > 0)
(w @ x[..., None].expand(-1, 3, 2)).view(-1, 6)
x.sin().gather(1, (x > 0).long()) * x.take_along_dim(x.argsort(1), 1)
x.index_add(1, torch.tensor([2, 0, 2]), x.sin(), alpha=2).sin()
torch.zeros_like(x).index_add_(1, torch.tensor([1]), x[:, :1]).sin()
x.scatter_add(1, (x > 0).long(), x.sin() * w[0]) ** 2
torch.linalg.cross(x, x.sin()) + x.cross(w[:1], dim=1) * torch.cross(w[:1], x, 1)
(x[:, None] * x.sin()[..., None]).triu() + (x[:, None] * w).tril(-1).sin()
x.sin().amax(1) * x.amin(-1) + (x * w[0]).max(1).values * x.min(1, True)[0][:, 0]
torch.cat([x, x], 1).sin().amax(1)
x.var(1) * x.sin().std(-1, correction=0) + torch.var(x * x, 1, False, True)[:, 0]
x.norm(3, 1) * x.norm(p=1, dim=1)
torch.linalg.slogdet(x[:, None].sin() * w + x.diag_embed())[1]
(x.exp().diag_embed() + w @ w.T).logdet()
(x[:, None].sin() * w + x.diag_embed()).det()
(torch.cat([x, x.cos()], 1).diag_embed() + w.repeat(2, 2)).det()
torch.linalg.inv(x.exp().diag_embed() + w @ w.T)
torch.linalg.solve(x.exp().diag_embed() + w @ w.T, x.sin()[..., None])
torch.linalg.solve((x.exp().diag_embed() + w @ w.T)[:, None], x.sin()[:, None])
torch.linalg.solve(w @ w.T + torch.eye(3), x.sin()[:, None], left=False)
torch.einsum("bi,bj,ij,bj->bi", x, x.sin(), w, x)
F.linear(x, x.new_ones(1, 3), x.sin()[:, :1])
(F.linear(x, w) * w[0] - w[1]).tanh() + (1 - F.linear(x, w, w[2]) / 3).sin()
x.floor() * x.sign() * x.frac() * x.clamp(max=x.cos())
w.type_as(x)[0] * w[0].expand_as(x) * x.sin()
F.max_pool1d(x.sin()[:, None], 2, 1) * F.avg_pool1d(x[:, None], 2, 1)
F.conv_transpose1d(x.sin()[:, None], w[None, :, :2], w[0]).sin()
F.pad(x.sin(), (1, 1), value=2.0) * F.pad(x[:, None], (1, 1), "reflect")[:, 0]
F.interpolate(x.sin()[:, None], 5, mode="linear")
F.dropout1d(x.sin()[..., None], 0.5) * x[:, None]
torchnnx.maxpool(x.sin()[:, None], 2, 1) * torchnnx.meanpool(x[:, None] * w, 2, 1)
torchnnx.lpnormpool(x.sin()[:, None], 3, 2, 1)
torchnnx.col2im(torchnnx.im2col(x[:, None] * w, 2).sin(), (3,), 2)
torchnnx.conv_transpose(x.sin()[:, None], w[None, :, :2], w[0]).sin()
torchnnx.laplacian(lambda h: F.linear(h, w).tanh() * h, x).laplacian
x.sin().clone().unsqueeze_(1) * w
x.sin().clone().t_().T * x.sin().T.t_()
x.sin()[:, [0, 1]].t_().T
torch.zeros_like(x).copy_(x.sin()) * torch.zeros_like(x).copy_(x[:, :1], non_blocking=True)
torch.stack([x.sin(), x], torch.tensor(1)).sin()
x.sin().narrow(1, torch.tensor(1), 1) * x.narrow(1, start=torch.tensor(0), length=2)
x.sin().tensor_split(torch.tensor([1]), 1)[1] * x.tensor_split(torch.tensor(2), 1)[0]
x.sin().tensor_split(tensor_indices_or_sections=torch.tensor([1]), dim=1)[1]
torch.slogdet(w + x.diag_embed()).sign * x[:, 0].sin()
x.sin().T.reshape(-1).cos().view(3, -1).T
x.sin() * x.detach() * (x > 0) * x.abs().max().item()
""".strip().splitlines()


def expression(text, w):
    return lambda x: eval(text, {**NAMES, "x": x, "w": w})


@pytest.mark.parametrize("text", EXPRESSIONS)
def test_expression(text):
    """A batch of 3 could hide a confusion of axes behind equal sizes, and 4 could not."""
    w = random(3, 3, requires_grad=True)
    for batch, dims in ((4, None), (3, [2, 0]), (1, [0])):
        assert check_laplacian(expression(text, w), random(batch, 3), [w], dims=dims) == []


@pytest.mark.parametrize("text", EXPRESSIONS)
def test_expression_to_order_4(text):
    w, terms = random(3, 3, requires_grad=True), [(0, 2, 2), {(0, 0, 1, 1): 1, (1, 2): -2, (0,): 1}]
    assert check_partials(expression(text, w), random(2, 3), [w], *terms, tolerance=1e-8) == []


@pytest.mark.parametrize("text", EXPRESSIONS)
def test_expression_on_each_particle_with_sparse_jets_and_in_tiles(text, monkeypatch):
    on_particles, x = expression(text, random(3, 3)), random(5, 12)

    def laplacian():
        torch.manual_seed(1)
        return torchnnx.laplacian(lambda x: on_particles(x.view(-1, 3)).reshape(5, -1), x)

    at_once = laplacian()
    use_smallest_tiles(monkeypatch)
    with torch.no_grad():
        in_tiles = laplacian()
    use_dense_jets(monkeypatch)
    torch.testing.assert_close([at_once, in_tiles], [laplacian()] * 2)


# Norm pooling is left to its own derivatives, which only the PDE functions apply.
@pytest.mark.parametrize("text", [text for text in EXPRESSIONS if "lpnormpool" not in text])
def test_a_jet_of_the_value_alone_follows_the_rows(text, monkeypatch):
    use_reverse_passes(monkeypatch)
    forbid_testing_the_rows(monkeypatch)
    f, x = expression(text, random(3, 3)), random(4, 3)
    torch.manual_seed(1)
    actual = torchnnx.batched_jacobian(f, x)
    torch.manual_seed(1)
    torch.testing.assert_close(actual, nested_laplacian(f, x)[1])


@pytest.mark.parametrize("name", POINTWISE)
def test_pointwise_function(name):
    unit = torch.rand(3, 2, dtype=torch.float64) * 0.8 + 0.1
    two_tensors = "arctan2 atan2 fmod hypot logaddexp maximum minimum pow remainder"
    numbers = {"lerp": (unit, 0.3), "threshold": (0.3, 2.0), "hardshrink": (0.3,)}
    numbers |= dict.fromkeys(["addcdiv", "addcmul"], (unit, unit + 1))

    def f(x):
        x = x * x + (name == "acosh")
        others = numbers.get(name, (0.3,) if name.startswith(("cl", "__")) else ())
        function = getattr(torch, name, None) or getattr(torch.Tensor, name)
        return function(x, x.flip(1).cos()) if name in two_tensors.split() else function(x, *others)

    assert check_laplacian(f, unit) == []


@pytest.mark.parametrize("name", PUBLIC_ROWS)
def test_activation(name):
    ours, x = getattr(torchnnx, name), 3 * random(5, 2)
    for function in (ours, getattr(F, name, None)):
        if function is not None:
            f, reference = (lambda x, g=g: g(x * x.flip(1).cos()) for g in (function, ours))
            assert check_laplacian(f, x, reference=reference) == []


def test_layer_norm():
    """Against its formula, since the third derivative of stock's op is wrong."""
    w = random(2, 3, requires_grad=True)
    f = expression("F.layer_norm(x, (3,), w[0], w[1], eps=0.1)", w)
    formula = "(x - x.mean(1, True)) / (x.var(1, False, True) + 0.1).sqrt() * w[0] + w[1]"
    assert check_laplacian(f, random(4, 3), [w], reference=expression(formula, w)) == []


class FreeForm(nn.Module):
    """Fourier features, skip connections, a gate, a hard boundary and several outputs."""

    def __init__(self):
        super().__init__()
        self.register_buffer("frequencies", random(3, 4))
        self.blocks = nn.ModuleList(mlp(8, 8, 8, activation=nn.SiLU) for _ in range(2))
        self.head = nn.utils.parametrizations.weight_norm(nn.Linear(8, 2, dtype=torch.float64))

    def forward(self, points):
        points.requires_grad_(True)
        phases = 2 * torch.pi * points @ self.frequencies / 10
        h = torch.cat([torch.sin(phases), torch.cos(phases)], dim=-1)
        for block in self.blocks:
            h = h.clone()
            h += block(h.clone()) * torch.sigmoid(h.clone())
        t, x, y = points.T
        u, v = self.head(h).unbind(-1)
        if (t > 100).any():
            raise ValueError("out of range")
        out = points.new_zeros(len(points), 3)
        out[:, 0] = u * x * (1 - x)
        out[:, 1:] = torch.stack([v * y, u * torch.exp(-t)], 1)
        return out


@pytest.mark.parametrize("dims", [None, [1, 2]])
def test_free_form_model(dims):
    model = FreeForm()
    assert check_laplacian(model, random(5, 3), [*model.parameters()], dims=dims) == []


@pytest.mark.parametrize("shape", [(4,), (4, 2, 3)])
def test_input_of_any_rank(shape):
    f = expression("(x * x.flip(-1) if x.ndim > 1 else x).sin()", None)
    assert check_laplacian(f, random(*shape, layout="strided")) == []
    assert check_laplacian(f, random(*shape), dims=[-1]) == []
