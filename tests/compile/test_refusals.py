"""What cannot be replayed runs as it is, with one warning that names the line and the cause."""

import copy
import datetime
import inspect
import itertools
import logging
import random
import time

import numpy as np
import pytest
import torch
from support.compiled import compare, grads, rand, replays
from support.helpers import mlp, needs_torchscript

import torchnnx

COUNT = 0


class World:
    def __init__(self):
        self.count, self.log, self.array, self.members = 0, [], np.zeros(2), set()
        self.numbers, self.own, self.modern = (
            itertools.count(),
            random.Random(1),
            np.random.default_rng(2),
        )
        self.state = torch.get_rng_state()

    def seen(self):
        return self.count, self.log, self.array.tolist(), self.members, COUNT


def counts(x, world):
    world.count += 1  # here
    return x * world.count


def counts_globally(x, world):
    global COUNT
    COUNT += 1  # here
    return x


def appends(x, world):
    y = x.sin()
    world.log.append(y)  # here
    return y


def fills_an_array(x, world):
    world.array += 1  # here
    return x


def adds_to_a_set(x, world):
    world.members.add(len(world.members))  # here
    return x


def prints(x, world):
    y = x.add_(1)
    print("a line")  # here
    return y


def prints_a_tensor(x, world):
    print(x)  # here


def logs(x, world):
    logging.getLogger("compiled").warning("a line")  # here
    return x


def draws_in_python(x, world):
    y = x.add_(torch.rand(()))
    y = y * random.random()  # here
    return y + 1


def draws_from_its_own(x, world):
    return x * world.own.gauss(0, 1)  # here


def draws_in_numpy(x, world):
    scale = np.random.rand()  # here
    return x * scale


def draws_from_a_generator(x, world):
    scale = world.modern.normal()  # here
    return x * scale


def draws_unseeded(x, world):
    return x + 0 * np.random.default_rng().normal()  # here


def seeds(x, world):
    torch.manual_seed(3)  # here
    return x + torch.rand(3)


def sets_the_state(x, world):
    torch.set_rng_state(world.state)  # here
    return x + torch.rand(3)


def makes_a_generator(x, world):
    return x + torch.rand(3, generator=torch.Generator())  # here


def reads_the_clock(x, world):
    return x + 0 * time.time()  # here


def reads_the_date(x, world):
    return x + 0 * datetime.datetime.now().second  # here


def advances(x, world):  # here
    return x * next(world.numbers)


def uses_numpy(x, world):
    return torch.from_numpy(np.sin(x.numpy()))  # here


def reads_an_address(x, world):
    return x * (x.data_ptr() != 0)  # here


def writes_to_an_array(x, world):
    return torch.from_numpy(array := np.zeros(3)).copy_(x), array.tolist()


def reads_a_version(x, world):
    return x * x._version  # here


def copies(x, world):
    return copy.deepcopy(x)  # here


def is_sparse(x, world):
    return x.to_sparse().to_dense()  # here


def catches(x, world):
    try:
        return torch.linalg.cholesky(-x.abs().diag())  # here
    except torch.linalg.LinAlgError:
        return x


def swallows(x, world):
    try:
        print("a line")  # here
    except BaseException:
        return x * 2
    return x


CAUSES = {
    counts: "changes args[1].count",
    counts_globally: "changes COUNT",
    appends: "changes args[1].log",
    fills_an_array: "changes args[1].array",
    adds_to_a_set: "changes args[1].members",
    prints: "writes output",
    prints_a_tensor: "writes output",
    logs: "writes to a log",
    draws_in_python: "Python's random numbers",
    draws_from_its_own: "Python's random numbers",
    draws_in_numpy: "NumPy's random numbers",
    draws_from_a_generator: "NumPy's random numbers",
    draws_unseeded: "the system's random numbers",
    seeds: "seeds one of torch's generators",
    sets_the_state: "sets the state",
    makes_a_generator: "generator that it has made",
    reads_the_clock: "reads the clock",
    reads_the_date: "reads the clock",
    advances: "an iterator",
    uses_numpy: "to NumPy",
    reads_an_address: "data_ptr",
    reads_a_version: "_version",
    copies: "deep-copies",
    is_sparse: "no plain tensor",
    catches: "catches an error",
    swallows: "writes output",
}


def marked_line(function):
    lines, first = inspect.getsourcelines(function)
    return f"{__file__}:{first + next(i for i, line in enumerate(lines) if '# here' in line)}"


@pytest.mark.parametrize("function", CAUSES, ids=lambda each: each.__name__)
def test_it_runs_as_it_is(function, capsys, caplog):
    def scenario(wrap):
        globals()["COUNT"] = 0
        random.seed(0), np.random.seed(0), caplog.clear()
        f, world = wrap(function), World()
        for _ in range(4):
            yield f(x := rand(3), world), x, world.seen(), capsys.readouterr().out, caplog.messages
        yield random.random(), np.random.rand(), world.own.random(), next(world.numbers)

    assert marked_line(function) in compare(scenario, refusal=CAUSES[function])


@pytest.mark.parametrize("function", [prints, draws_in_python, counts])
def test_strict_raises_and_changes_nothing(function, capsys):
    f, world, x = torchnnx.compile(function, strict=True), World(), torch.ones(3)
    if function is counts:
        f(x, world)
    before = copy.deepcopy((world.seen(), random.getstate())), torch.get_rng_state()
    for _ in range(2):
        with pytest.raises(torchnnx.CompileError, match=marked_line(function)):
            f(x, world)
    assert (world.seen(), random.getstate()) == before[0] and not capsys.readouterr().out
    assert torch.equal(torch.get_rng_state(), before[1]) and torch.equal(x, torch.ones(3))


def by_item(x, _):
    return x.sum().item()  # here


@pytest.mark.parametrize(
    ("function", "cause"),
    [(by_item, f"read at {marked_line(by_item)}"), (lambda x, n: x * n, "args[1] changed")],
)
def test_too_many_variants(function, cause):
    def scenario(wrap):
        f = wrap(function)
        for n in range(20):
            yield f(rand(50), 0 if function is by_item else n)

    assert cause in compare(scenario, refusal="more than 16 variants", count=0)


@replays(count=16)
def test_sixteen_variants(wrap):
    f = wrap(lambda x, n: x * n)
    for n in range(32):
        yield f(rand(2), n % 16)


def test_a_branch_that_prints_leaves_the_other_captured(capsys):
    def scenario(wrap):
        f = wrap(lambda x: print("negative") if x < 0 else x.sqrt())
        for value in (4.0, -1.0, 9.0, -2.0):
            yield f(torch.tensor(value)), capsys.readouterr().out

    compare(scenario, refusal="writes output", count=1)


def test_arguments_that_overlap_one_that_is_written():
    def scenario(wrap):
        f = wrap(lambda a, b: a.add_(1) * b)
        for start in (3, 1, 3):
            x = rand(6)
            yield f(x[:3], x[start : start + 3]), x

    compare(scenario, refusal="overlaps another")


@pytest.mark.parametrize(
    ("kind", "refusal"), [(torch.optim.SGD, None), (torch.optim.Adam, "more than 16 variants")]
)
def test_an_optimizer_inside_is_right(kind, refusal):
    def scenario(wrap):
        model = mlp(2, 3, 1)
        optimizer = kind(model.parameters(), 0.1, **({} if refusal else {"momentum": 0.9}))

        @wrap
        def step(x):
            optimizer.zero_grad()
            model(x).square().sum().backward()
            optimizer.step()

        for _ in range(19):
            yield step(rand(4, 2)), list(model.parameters()), grads(model)

    compare(scenario, refusal=refusal)


@replays(count=1)
def test_a_log_in_the_first_call_alone(wrap):
    class Talker:
        has_spoken = False

        def __call__(self, x):
            if not self.has_spoken:
                self.has_spoken = logging.getLogger("compiled").warning("once") or True
            return x.sin()

    f = wrap(Talker())
    for _ in range(3):
        yield f(rand(2))


def test_a_tensor_that_writes_to_an_array():
    def scenario(wrap):
        f = wrap(writes_to_an_array)
        yield f(rand(3), None), f(rand(3), None)

    compare(scenario, refusal="NumPy array's memory")


class SparseSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        return weight * 2

    @staticmethod
    def backward(ctx, cotangent):
        return (cotangent * 2).to_sparse()


SPARSE = {
    "embedding": lambda weight, rows: torch.nn.functional.embedding(rows, weight, sparse=True),
    "gather": lambda weight, rows: weight.gather(0, rows[:, None], sparse_grad=True),
    "Function": lambda weight, rows: SparseSlope.apply(weight)[rows],
}


@pytest.mark.parametrize("records", [False, True])
@pytest.mark.parametrize("name", SPARSE)
def test_a_sparse_gradient_outside(name, records):
    def scenario(wrap):
        f, weight = wrap(SPARSE[name]), rand(4, 2, requires_grad=True)
        for loss in [f(weight, torch.tensor([1, i])).sin().sum() for i in range(2)]:
            (slope,) = torch.autograd.grad(loss, weight, create_graph=records)
            yield slope.is_sparse, slope.to_dense()

    compare(scenario, refusal="gradient is sparse")


def test_a_weight_that_is_frozen_after_its_use():
    def scenario(wrap):
        weight = rand(2)
        f = wrap(lambda: (weight.requires_grad_().sin().sum(), weight.requires_grad_(False))[0])
        loss = f()
        yield torch.autograd.grad(loss, weight.requires_grad_())

    compare(scenario, refusal="freezes a tensor")


def as_numbers(x):
    numbers: list[float] = x.tolist()
    return x * numbers[0]


@pytest.mark.parametrize(
    ("make", "refusal"),
    [
        pytest.param(
            lambda: torch.jit.script(as_numbers), "tolist() in TorchScript", marks=needs_torchscript
        ),
        (lambda: lambda x: lambda y=x * 2: y, "a new function"),
    ],
)
def test_values_that_no_op_carries(make, refusal):
    def scenario(wrap):
        f = wrap(make())
        for result in (f(rand(2)), f(rand(2))):
            yield result() if callable(result) else result

    compare(scenario, refusal=refusal)


def test_a_subclass():
    class Own(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            function = torch.Tensor.cos if function is torch.Tensor.sin else function
            return super().__torch_function__(function, types, args, kwargs)

    def scenario(wrap):
        f = wrap(lambda x: x.sin())
        yield f(rand(2)), f(rand(2).as_subclass(Own)).as_subclass(torch.Tensor)

    compare(scenario, refusal="a subclass")


@pytest.mark.parametrize(
    ("args", "options", "error"),
    [
        ((3,), {}, TypeError),
        ((torch.nn.Linear,), {}, TypeError),
        ((abs,), {"strict": 1}, TypeError),
        ((abs,), {"backend": "fast"}, ValueError),
        ((), {"algorithm": "fast"}, ValueError),
    ],
)
def test_bad_arguments(args, options, error):
    with pytest.raises(error, match="compile: "):
        torchnnx.compile(*args, **options)
