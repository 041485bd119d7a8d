"""A replay has the results and the effects of the function."""

import collections
import dataclasses

import pytest
import torch
from support.compiled import compare, grads, rand, replays
from support.helpers import mlp, needs_torchscript
from torch import nn
from torch.autograd import grad
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import torchnnx

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Box:
    value: torch.Tensor
    label: str


@replays(count=2)
def test_a_training_step_with_forces(wrap):
    model = mlp(3, 8, 8, 1)
    optimizer = torch.optim.Adam(model.parameters())

    @wrap
    def step(positions, forces):
        energy = model(positions.requires_grad_())
        (slope,) = grad(energy.sum(), positions, create_graph=True)
        loss = (slope + forces).square().mean() + energy.mean()
        loss.backward()
        return loss.detach()

    for i in range(6):
        positions = rand(5, 3)
        yield step(positions, rand(5, 3)), grads(model), positions, positions.grad
        if i % 2:
            optimizer.step()
            optimizer.zero_grad()


@replays(count=2)
def test_zero_grad_inside_under_a_schedule(wrap):
    model = mlp(2, 4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    @wrap
    def step(x):
        optimizer.zero_grad()
        model(x).square().sum().backward()

    for _ in range(20):
        yield step(rand(3, 2)), grads(model)
        optimizer.step()
        schedule.step()


@replays(count=1)
def test_containers(wrap):
    @wrap
    def f(batch, *, scale):
        y, shared = batch["x"].sin() * scale, []
        ordered = collections.OrderedDict(b=y.shape, a=None)
        return Pair([y, 1.5, "text"], {"box": Box(y + 1, "b")}), y.max(0), ordered, shared, shared

    for _ in range(3):
        results = f({"x": rand(2, 3)}, scale=2)
        yield results, results[-1] is results[-2]
        results[-1].append(0)


@replays(count=1)
def test_aliases(wrap):
    @wrap
    def f(x):
        y = x * 2
        return x, x[1:].t(), y, y, y[0], y.view(-1), x * 2, x.clone()

    for _ in range(2):
        results = f(x := rand(3, 2))
        yield results[0] is x, results[2] is results[3]
        for each in results:
            each.add_(1)
            yield results, x


WRITES = {
    "whole": lambda x: x.mul_(2).add_(1),
    "slice": lambda x: x[1:].sin_(),
    "column": lambda x: x[:, 1].zero_(),
    "nested views": lambda x: x.t()[1:, ::2].fill_(3),
    "diagonal": lambda x: x.diagonal().exp_(),
    "flat": lambda x: x.reshape(-1).relu_(),
    "copy": lambda x: x[0].copy_(x[1].float()),
    "broadcast": lambda x: x.copy_(x[2].clone()),
    "set items": lambda x: x.__setitem__((slice(None), 0), 7),
    "mask": lambda x: x.__setitem__(x > 0, 0.5),
    "indices": lambda x: x.index_add_(0, torch.tensor([0, 0]), x[1:].clone()),
    "chunks": lambda x: x.chunk(2, 1)[1].neg_(),
    "out": lambda x: torch.add(x, 1, out=x),
    "empty out": lambda x: torch.mul(x, 2, out=x.new_empty(0)),
    "two outs": lambda x: torch.max(x, 0, out=(x.new_empty(0), x.new_empty(0, dtype=torch.long))),
    "data": lambda x: x.data.clamp_(-0.5, 0.5),
    "lists": lambda x: torch._foreach_mul_([x[0], x[2]], 3),
    "ours": lambda x: functional.leaky_relu(x, 0.1, inplace=True),
    "reshaped": lambda x: (x * 1).unsqueeze_(0).transpose_(0, 2).mul_(2),
}


@pytest.mark.parametrize("layout", ["plain", "transposed", "strided", "made inside"])
@pytest.mark.parametrize("name", WRITES)
def test_changes_in_place(name, layout):
    def scenario(wrap):
        @wrap
        def f(x):
            x = x + 1 if layout == "made inside" else x
            before, row = x.sum(), x[1]
            return before, WRITES[name](x), row * 2, row, x

        for _ in range(2):
            base = rand(5, 9)
            x = {"transposed": rand(4, 3).t(), "strided": base[1:4, 1::2]}.get(layout, rand(3, 4))
            count = x._version
            yield f(x), x, base, x._version > count

    compare(scenario, count=1)


@replays(count=1)
def test_a_write_that_joins_the_graph(wrap):
    weight = rand(3, requires_grad=True)
    f = wrap(lambda x, y: (x.mul_(weight).sin(), y.add_(weight * weight)))
    for _ in range(2):
        leaf, y = rand(3, requires_grad=True), rand(3)
        first, second = f(x := leaf * 2, y)
        slopes = grad((first * x * y).sum(), (leaf, weight), create_graph=True)
        yield second is y, x, y, slopes, grad(sum(each.square().sum() for each in slopes), weight)


@pytest.mark.parametrize("kind", [nn.BatchNorm1d, nn.InstanceNorm1d])
def test_running_statistics(kind):
    def scenario(wrap):
        model = wrap(kind(3, track_running_stats=True, affine=True).double())
        for training in (True, True, False, True):
            losses = [model.train(training)(rand(4, 3, 5)).sin().sum() for _ in range(2)]
            sum(losses).backward()
            yield losses, grads(model), model.state_dict()

    compare(scenario, count=2)


@replays(count=1)
def test_stocks_batch_norm(wrap):
    mean, variance = rand(3), rand(3).abs()
    f = wrap(lambda x: torch.native_batch_norm(x, None, None, mean, variance, True, 0.1, 1e-5)[0])
    for _ in range(2):
        yield f(rand(4, 3)), mean, variance


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize("norm", ["weight_norm", "spectral_norm"])
@pytest.mark.parametrize("home", [nn.utils, nn.utils.parametrizations])
def test_weight_and_spectral_norm(home, norm):
    def scenario(wrap):
        layer = getattr(home, norm)(nn.Linear(3, 4).double())
        model = wrap(nn.Sequential(layer, nn.Tanh()))
        for _ in range(4):
            x = rand(2, 3, requires_grad=True)
            (slope,) = grad(model(x).sum(), x, create_graph=True)
            slope.square().sum().backward()
            yield slope, grads(model), model.state_dict(), vars(layer).get("weight")

    compare(scenario)


@replays(count=2)
def test_a_lazy_cache_and_a_recurrent_state(wrap):
    class Cell(nn.Module):
        table, state, size = None, (torch.zeros(3), torch.ones(3)), 0

        def forward(self, x):
            if self.table is None:
                self.table, self.size = torch.arange(3.0).cos(), 3
            self.state = (self.state[1] + x, self.state[0] * self.table)
            return self.state[0] / self.size

    cell = wrap(Cell())
    for _ in range(4):
        yield cell(torch.randn(3)), cell.state, cell.table
    cell.state = (torch.zeros(3, dtype=torch.float64), torch.ones(3))
    yield cell(torch.randn(3))


@replays(count=1)
def test_a_lazy_module(wrap):
    model = wrap(nn.Sequential(nn.LazyLinear(2), nn.Tanh()))
    for _ in range(3):
        yield model(torch.randn(4, 3))


DRAWS = {
    "dropout": lambda x, _: functional.dropout(x, 0.3),
    "like": lambda x, _: torch.randn_like(x) + torch.rand_like(x),
    "unused": lambda x, _: (torch.rand(3), x + torch.rand(()))[1],
    "own generator": lambda x, g: x + torch.randn(x.shape, generator=g, dtype=x.dtype),
    "integers": lambda x, g: x[torch.randperm(4)] + torch.randint(5, (1,), generator=g),
    "multinomial": lambda x, _: torch.multinomial(x.abs(), 2),
    "rrelu": lambda x, _: functional.rrelu(x, training=True),
    "distribution": lambda x, _: torch.distributions.Normal(x, 1.0).rsample(),
    **{
        name: lambda x, _, name=name: getattr(x.clone(), name)()
        for name in ("normal_", "uniform_", "bernoulli_", "exponential_", "cauchy_", "log_normal_")
    },
    "a slice": lambda x, _: x.clone()[:, ::2].uniform_(),
    "a probability each": lambda x, _: x.clone().bernoulli_(x.sigmoid()),
}


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("name", DRAWS)
def test_draws(name, transposed):
    def scenario(wrap):
        f, generator = wrap(DRAWS[name]), torch.Generator().manual_seed(3)
        for _ in range(3):
            yield f(rand(6, 4).t() if transposed else rand(4, 6), generator), generator.get_state()

    compare(scenario, count=1)


class Gated(nn.Module):
    def forward(self, x):
        return x * x.detach().sigmoid().bernoulli()


@pytest.mark.parametrize("where", ["inside", "inside, reentrant", "outside"])
def test_a_checkpoint_with_dropout(where):
    def scenario(wrap):
        model = nn.Sequential(mlp(3, 5, 5), nn.Dropout(0.4), Gated(), mlp(5, 5, 1))

        @wrap
        def f(x):
            loss = checkpoint(model, x, use_reentrant="reentrant" in where).square().sum()
            return loss if where == "outside" else loss.backward()

        for _ in range(3):
            loss = f(x := rand(4, 3, requires_grad=True))
            yield torch.rand(2), loss if loss is None else loss.backward(), x.grad, grads(model)

    compare(scenario)


@replays(count=2)
def test_autocast(wrap):
    model = mlp(4, 8, 2).float()
    f = wrap(lambda x: (model(x), x @ x.t()))
    for enabled in (True, False, True):
        with torch.autocast("cpu", torch.bfloat16, enabled):
            yield f(torch.randn(3, 4))


@replays(count=3)
def test_grad_and_inference_modes(wrap):
    model = wrap(nn.Sequential(mlp(3, 4, 4), nn.Flatten(0), nn.Dropout(0.2)))
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode) * 2:
        with mode():
            y = model(rand(2, 3))
        yield y, y.is_inference()


@needs_torchscript
@replays(count=1)
def test_torchscript(wrap):
    scripted = torch.jit.script(mlp(3, 4, 1))
    first = next(scripted.children())

    @wrap
    def f(x):
        return grad(scripted(x.requires_grad_()).sum(), x, create_graph=True)[0].square().sum()

    for _ in range(4):
        yield grad(f(rand(2, 3)), first.weight)
        first.weight = nn.Parameter(rand(4, 3))


@replays(count=1)
def test_complex_numbers(wrap):
    f = wrap(lambda x: ((torch.fft.fft(x).conj() * 1j).imag.square().sum(), (x * 1j).conj()))
    for _ in range(2):
        loss, other = f(x := rand(4, requires_grad=True))
        yield loss, other.resolve_conj(), grad(loss + other.abs().sum(), x)


def test_an_index_out_of_range_raises_and_changes_nothing_more():
    def scenario(wrap):
        total = rand(2)
        f = wrap(lambda x, index: total.add_(x[index] + torch.rand(())))
        for index in ([0, 1], [0, 5], [2, 1], [-9, 0], [1, 1]):
            try:
                yield f(rand(3), torch.tensor(index))
            except IndexError as error:
                yield str(error), total

    compare(scenario, count=1)


@replays(count=1)
def test_our_pde_functions(wrap):
    model = mlp(2, 8, 8, 1)

    @wrap
    def step(x):
        model.zero_grad()
        plain = torchnnx.laplacian(model, x)
        free = torchnnx.laplacian(lambda x: model(x) * x[:, :1].sin(), x)
        loss = sum(each.square().mean() for each in (*plain, *free))
        return grad(loss, [*model.parameters()])

    for _ in range(2):
        yield step(rand(5, 2))


@replays(count=1)
def test_an_activation_in_place_has_the_edges_that_it_has_eagerly(wrap):
    @wrap
    def f(x):
        (y := (x * 2).tanh_()).retain_grad()
        grad(y.sum(), x, create_graph=True)[0].square().sum().backward()
        return y.grad

    yield f(rand(3, requires_grad=True))
