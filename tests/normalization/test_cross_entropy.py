"""`cross_entropy` has all of stock's options, values and derivatives."""

import pytest
import torch
import torch.nn.functional as F
from support import formulas
from support.helpers import random, threads
from torch.autograd import grad
from torch.testing import assert_close

import torchnnx as nx


def operands(shape, is_soft, dtype=torch.float64):
    x, axis = 3 * random(*shape, dtype=dtype), min(len(shape) - 1, 1)
    classes = torch.randint(shape[axis], shape[:axis] + shape[axis + 1 :])
    return x.requires_grad_(), random(*shape, dtype=dtype).softmax(axis) if is_soft else classes


def to_order(order, f, x, *args, **options):
    found = [f(x, *args, **options)]
    for _ in range(order):
        found += grad(found[-1].sin().sum(), x, create_graph=len(found) < order)
    return found


@pytest.mark.parametrize("shape", [(4,), (5, 4), (3, 4, 2, 3), (0, 4)], ids=str)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("target", ["classes", "ignored", "probabilities"])
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("smoothing", [0, 0.2])
def test_as_stock(shape, reduction, target, is_weighted, smoothing):
    inputs = *operands(shape, target == "probabilities"), random(4).exp() if is_weighted else None
    options = {"reduction": reduction, "label_smoothing": smoothing}
    options |= {"ignore_index": 1} if target == "ignored" and len(shape) > 1 else {}
    for order in (2, 3):
        found, expected = (to_order(order, s.cross_entropy, *inputs, **options) for s in (nx, F))
        assert_close(found, expected, equal_nan=True)


@pytest.mark.filterwarnings("ignore:size_average")
@pytest.mark.parametrize("name", ["size_average", "reduce"])
@pytest.mark.parametrize("value", [False, True, 0, 1], ids=repr)
def test_the_older_options(name, value):
    inputs, options = operands((5, 4), False), {name: value}
    assert_close(nx.cross_entropy(*inputs, **options), F.cross_entropy(*inputs, **options))


def test_masked_and_unlikely_classes():
    x = torch.tensor([[0, -torch.inf, 1], [0, -500, 1.0]], requires_grad=True)
    found, expected = (to_order(2, s.cross_entropy, x, torch.tensor([0, 1])) for s in (nx, F))
    assert_close(found, expected)


def test_ignored_samples_alone():
    x, target = random(2, 3, requires_grad=True), torch.tensor([-100, -100])
    (loss,), (expected,) = (to_order(0, s.cross_entropy, x, target) for s in (nx, F))
    assert_close((loss, grad(loss, x)), (expected, grad(expected, x)), equal_nan=True)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("is_soft", [False, True])
def test_half_types(autocast, is_soft):
    x, target = operands((50, 4), is_soft, torch.bfloat16)
    with torch.autocast(x.device.type, enabled=autocast):
        loss = nx.cross_entropy(x, target)
        assert loss.dtype == F.cross_entropy(x, target).dtype
    expected = formulas.cross_entropy(x.double(), target.double() if is_soft else target)
    assert_close(loss, expected.to(loss.dtype))


def test_the_same_bits_on_any_threads():
    inputs = operands((40_000, 3), False, torch.float32)
    one, three = (threads(count)(to_order)(2, nx.cross_entropy, *inputs) for count in (1, 3))
    assert_close(one, three, rtol=0, atol=0)


def test_a_hessian_vector_product_makes_three_copies_of_the_logits(on_cpu):
    x, target = operands((16, 1000), False, torch.float32)
    v = torch.randn_like(x)
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        grad(grad(nx.cross_entropy(x, target), x, create_graph=True), x, v)
    sizes = [e.nbytes() for e in profile.kineto_results.events() if e.name() == "[memory]"]
    assert sum(size >= x.nbytes for size in sizes) == 3


def test_the_module_and_the_route():
    inputs, options = operands((5, 4), False), {"weight": random(4).exp(), "ignore_index": 2}
    stock = torch.nn.CrossEntropyLoss(**options)
    assert type(nx.convert(torch.nn.CrossEntropyLoss())) is nx.nn.CrossEntropyLoss
    for ours in (nx.nn.CrossEntropyLoss(**options), nx.accelerated()(stock)):
        assert_close(ours(*inputs), stock(*inputs))
        assert nx.coverage(ours, *inputs).ours == {"cross_entropy": 1}


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"target": torch.tensor([0, 3])}, IndexError, "Target 3 is out of bounds"),
        ({"target": torch.tensor([0, -1]), "label_smoothing": 0.1}, IndexError, "Target -1"),
        ({"target": torch.tensor([0])}, ValueError, "target has shape"),
        ({"target": torch.tensor([0, 1]).int()}, TypeError, "int32"),
        ({"target": torch.rand(2, 3), "ignore_index": 0}, ValueError, "ignore_index"),
        ({"input": torch.rand(())}, ValueError, "input has shape"),
        ({"weight": torch.rand(2)}, ValueError, "weight has shape"),
        ({"weight": torch.rand(3).double()}, TypeError, "weight has dtype"),
        ({"reduction": "max"}, ValueError, "reduction"),
        ({"label_smoothing": 2}, ValueError, "label_smoothing"),
    ],
)
def test_bad_input(change, error, words, on_cpu):
    with pytest.raises(error, match=words):
        nx.cross_entropy(**{"input": torch.rand(2, 3), "target": torch.tensor([0, 1]), **change})
