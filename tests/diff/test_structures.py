"""Tuples, lists, dicts, integer tensors and complex values, in and out of every helper."""

import collections

import pytest
import torch
from support.compiled import compare
from support.helpers import mlp, random
from support.taylor_paths import (
    hooked,
)
from support.taylor_reference import nested_partials
from torch import func
from torch.testing import assert_close

import torchnnx as nx

pytestmark = pytest.mark.filterwarnings("ignore::torchnnx.LaplacianFallbackWarning")

# Each takes a function from (B, 2) to tensors of (B, 2), and returns results that are linear in it.
LINEAR = {
    "partials": lambda f, x: nx.partials(f, x, (), (0,), {(0, 1): 2, (1,): x[:, 0]}),
    "first partials": lambda f, x: nx.partials(f, x, (0,), (1,)),
    "laplacian": lambda f, x: tuple(nx.laplacian(f, x)),
    "directions": lambda f, x: tuple(nx.laplacian(f, x, directions=x[:, None] + 1)),
    "bilaplacian": lambda f, x: (nx.bilaplacian(f, x),),
    "divergence": nx.divergence,
    "taylor": lambda f, x: nx.taylor(f, x, x * 2, 2),
    "batched_jacobian": lambda f, x: (nx.batched_jacobian(f, x),),
    "batched_hessian": lambda f, x: (nx.batched_hessian(f, x),),
    "value_and_jvp": lambda f, x: nx.value_and_jvp(f, x, x * 2),
}
CALLS = LINEAR | {"gradient_penalty": lambda f, x: (nx.gradient_penalty(f, x),)}
Pair = collections.namedtuple("Pair", "u v")
STRUCTURES = {
    "tuple": lambda u, v: (u, v),
    "named": Pair,
    "nested": lambda u, v: {"u": [u], 2: collections.OrderedDict(v=v)},
}


def with_hook(f):
    return lambda x: f(hooked(x))


both_ways = pytest.mark.parametrize("way", [lambda f: f, with_hook], ids=["jets", "autograd"])


def first(x):
    return x.sin() * x.flip(1)


def second(x):
    return (x * x.sum(1, keepdim=True)).cos()[:, None]


@both_ways
@pytest.mark.parametrize("structure", STRUCTURES)
@pytest.mark.parametrize("name", CALLS)
def test_the_results_have_the_structure_of_the_output(name, structure, way):
    call, build, x = CALLS[name], STRUCTURES[structure], random(3, 2)
    found = call(way(lambda x: build(first(x), second(x))), x)
    expected = [*map(build, call(first, x), call(second, x))]
    assert [*map(type, found)] == [*map(type, expected)]
    assert_close([*found], expected)


def test_outputs_of_any_shape_and_dtype():
    x, constant = random(3, 2), random(3, 4)
    _, slopes, sums = nx.laplacian(lambda x: [x[:, 0] ** 3, x.float().exp(), constant, x[:, :0]], x)
    assert_close(sums, [6 * x[:, 0], x.float().exp(), constant * 0, x[:, :0]])
    assert [each.shape for each in slopes] == [(3, 2), (3, 2, 2), (3, 4, 2), (3, 0, 2)]
    assert nx.laplacian(lambda x: (x, x[:, 0] * 1j), x[:0]).gradient[1].shape == (0, 2)


def test_one_output_that_mixes_or_lacks_the_rows():
    with pytest.raises(ValueError, match=r"mixes the rows of the batch in \S*roll"):
        nx.laplacian(lambda x: (x, x.roll(1, 0)), random(3, 2))
    with pytest.raises(ValueError, match="batch on axis 1"):
        nx.laplacian(lambda x: (x, 1j * x.T), random(3, 3))
    with pytest.raises(ValueError, match=r"\(2,\) as \['sum'\], which lacks the batch axis"):
        nx.laplacian(lambda x: {"x": x, "sum": x.sum(0)}, random(3, 2))


@both_ways
@pytest.mark.parametrize("name", LINEAR)
def test_a_complex_output(name, way):
    call, x = LINEAR[name], random(3, 2, requires_grad=True)
    found = call(way(lambda x: (1j * first(x)).exp()), x)
    parts = [call(lambda x, g=g: g(first(x)), x) for g in (torch.cos, torch.sin)]
    expected = [*map(torch.complex, *parts)]
    assert_close([*found], expected)
    assert_close(*[torch.autograd.grad(each[-1].abs().sum(), x) for each in (found, expected)])


def test_a_plane_wave():
    assert nx.partials(lambda x: (1j * x).exp(), torch.zeros(1, 1), (0, 0))[0].item() == -1
    penalty = nx.gradient_penalty(lambda x: (3j * x).exp(), random(4, 1), target=1)
    assert penalty.item() == pytest.approx(4)


@both_ways
@pytest.mark.parametrize("unit", [1, 1j])
@pytest.mark.parametrize("shape", [(), (3,), (3, 1), (2,), (4, 1), (3, 1, 2), (3, 4, 2), (1, 1, 2)])
def test_coefficients(shape, unit, way):
    x, w = random(3, 2), random(4, 1)
    c = (random(1).sum() + torch.rand(shape, dtype=x.dtype) * unit).requires_grad_()

    def f(x):
        return (first(x)[:, None] * w).exp()

    (found,) = nx.partials(way(f), x, {(0,): c, (1, 1): 2 - 3 * unit, (): unit})
    slope, curvature, value = nested_partials(f, x, (0,), (1, 1), ())
    factor = c.view(3, 1, 1) if shape in [(3,), (3, 1)] else c
    expected = factor * slope + (2 - 3 * unit) * curvature + unit * value
    assert_close(found, expected)
    assert_close(*[torch.autograd.grad(each.abs().sum(), c) for each in (found, expected)])


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "name", [each for each in CALLS if each not in ("taylor", "value_and_jvp")]
)
def test_integer_tensors_are_passed_on(name, mode):
    table, x, kinds = random(4, 2), random(3, 2), torch.tensor([2, 0, 2])
    call = {
        "partials": lambda f, x: nx.partials(f, x, "xy", names="xy"),
        "directions": lambda f, x: nx.laplacian(f, x, directions=table),
    }.get(name, CALLS[name])

    def f(kinds, x, flags):
        return first(x * table[kinds.add_(1)]) * flags.sum()

    with mode():
        found = call(f, (kinds, x, torch.tensor([True, False])))
    assert_close(found, call(lambda x: first(x * table[kinds + 1]), x))


def test_products_with_a_dict_of_parameters():
    model, x = mlp(2, 3, 2), random(4, 2)
    point = dict(model.named_parameters())
    v = {name: torch.randn_like(point[name]) for name in reversed(point)}
    u = {"wave": random(4, 2) * (1 + 2j), "sum": random(1).sum()}

    def f(parameters):
        y = func.functional_call(model, parameters, x)
        return {"sum": y.square().sum(), "wave": (1j * y).exp()}

    y, pull = func.vjp(f, point)
    found = nx.value_and_jvp(f, point, v), nx.value_and_vjp(f, point, u)
    expected = func.jvp(f, (point,), ({k: v[k] for k in point},)), (y, *pull({k: u[k] for k in y}))
    assert_close(found, expected)
    losses = [each[0][1]["sum"] + each[1][1]["0.bias"].sum() for each in (found, expected)]
    assert_close(*[torch.autograd.grad(loss, model[0].weight) for loss in losses])


def test_products_with_a_tuple():
    a, index, b = random(3), torch.tensor([1, 1, 0]), random(2).float()

    def f(a, index, b):
        return a * b[index]

    value = f(a, index, b)
    for v in [(a, None, b), (a, index * 0, b), [a, b]]:
        assert_close(nx.value_and_jvp(f, (a, index, b), v), (value, 2 * value))
        assert_close(nx.taylor(f, (a, index, b), v, 1), (value, 2 * value))
    by_a, by_index, by_b = nx.value_and_vjp(f, (a, index, b), torch.ones_like(a))[1]
    assert by_index is None
    assert_close((by_a, by_b), (b[index].double(), torch.stack([a[2], a[0] + a[1]]).float()))


X = torch.zeros(3, 2, device="cpu")


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: nx.laplacian(torch.mul, (X.long(), X.long())), TypeError, "x has dtype"),
        (lambda: nx.laplacian(torch.sin, X * 1j), TypeError, "x has dtype"),
        (lambda: nx.laplacian(torch.sin, {"x": X}), TypeError, "x must be a torch.Tensor"),
        (lambda: nx.laplacian(lambda x: (x, x > 0), X), TypeError, r"output\[1\] of f has dtype"),
        (lambda: nx.divergence(lambda x: x.unbind(1), X), ValueError, "has 1 elements"),
        (lambda: nx.value_and_jvp(sum, {"a": X}, {"b": X}), ValueError, r"\['a'\].*\['b'\]"),
        (lambda: nx.value_and_jvp(sum, {"a": X}, X), ValueError, r"\['a'\]"),
        (lambda: nx.value_and_jvp(sum, {"a": X}, {"a": X[0]}), ValueError, r"v\['a'\] has shape"),
        (lambda: nx.value_and_jvp(torch.mul, (X, X.long()), (X, X)), TypeError, "expected None"),
        (lambda: nx.value_and_jvp(torch.mul, (X, X), (X, None)), TypeError, r"v\[1\] must be"),
        (lambda: nx.value_and_vjp(lambda x: (x, x), X, X), ValueError, "has 2 tensors"),
        (lambda: nx.value_and_vjp(lambda x: x * 1j, X, X), TypeError, "v has dtype"),
        (lambda: nx.value_and_vjp(torch.mul, (X, X.to("meta")), X), ValueError, "one device"),
    ],
)
def test_bad_input(call, error, text):
    with pytest.raises(error, match=text):
        call()


def everything(w, x, kinds):
    def f(x, kinds):
        u = first(x * w[kinds])
        return {"u": u, "wave": torch.complex(u.cos(), u.sin())}

    u, rest = nx.partials(f, (x, kinds), (), {(0,): 1j, (1, 1): w[0]})
    along = nx.laplacian(f, (x, kinds), directions=w).laplacian
    pushed = nx.value_and_jvp(lambda p: f(p["x"], kinds), {"x": x}, {"x": x})[1]
    penalty = nx.gradient_penalty(lambda *x: [f(*x)["u"]], (x, kinds))[0]
    loss = sum(part.abs().sum() for each in (u, rest, along, pushed) for part in each.values())
    return loss, torch.autograd.grad(loss + penalty, w)


def test_under_compile():
    def scenario(wrap):
        step, w = wrap(everything), random(2, 2, requires_grad=True)
        for _ in range(2):
            yield step(w, random(3, 2), torch.randint(2, (3,)))

    compare(scenario, count=1)


def test_under_torch_compile():
    def call(x):
        def f(x):
            return {"u": first(x), "v": [second(x)]}

        along = nx.laplacian(f, x, directions=x[:, None])
        return nx.partials(f, x, {(0, 1): x[0]}), tuple(along), nx.value_and_jvp(f, (x,), (x,))

    torch.compiler.reset()
    x = random(3, 2)
    assert_close(torch.compile(call, fullgraph=True, backend="eager")(x), call(x))
