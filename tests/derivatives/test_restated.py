"""An op whose derivatives we restate goes on doing whatever stock's does."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from support.helpers import random, threads
from torch import func
from torch.autograd import grad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchnnx as nx
from torchnnx._core.restated import FORWARD, RESTATED

CALLS = {
    "weight norm": (lambda v, g: torch._weight_norm(v, g, 0), (3, 4), (3, 1)),
    "cdist": (torch.cdist, (3, 4), (2, 4)),
    "det": (lambda a, b: torch.det(a @ b), (5, 5), (5, 5)),
    "slogdet": (lambda a, b: torch.linalg.slogdet(a + b).logabsdet, (3, 3), (3, 3)),
    "cumprod": (lambda a, b: (a.t() * b).cumprod(1), (3, 4), (3,)),
    "mse_loss": (lambda a, b: F.mse_loss(a, b, reduction="none"), (3, 4), (3, 4)),
    "norm method": (lambda a, b: (a * b).norm(2, 1), (3, 4), (4,)),
    "normalize": (lambda a, b: F.normalize(a * b), (3, 4), (4,)),
    "grid_sample": (
        lambda a, b: F.grid_sample(a, b, align_corners=True),
        (1, 2, 3, 4),
        (1, 2, 3, 2),
    ),
}
every_call = pytest.mark.parametrize("name", CALLS)


def case(name, dtype=torch.float64):
    call, *shapes = CALLS[name]
    return call, [random(*shape, dtype=dtype, requires_grad=True) for shape in shapes]


def penalty(call, inputs):
    first = grad(call(*inputs).sin().sum(), inputs, create_graph=True)
    return grad(sum(each.square().sum() for each in first), inputs)


@every_call
def test_a_plain_step_runs_stock_s_kernels_and_no_others(name):
    call, inputs = case(name)

    def step(call):
        with torch.autograd.profiler.profile() as profile:
            y = call(*inputs)
            gradients = grad(y, inputs, torch.ones_like(y))
        names = [e.name for e in profile.function_events if e.name.startswith("aten::")]
        return [each for each in names if each != "aten::detach"], y, y.stride(), gradients

    (ours, *found), (stock, *expected) = step(nx.accelerated()(call)), step(call)
    assert ours == stock or name == "det"  # whose product runs on our op
    assert_close(found, expected, **{} if name == "det" else {"rtol": 0, "atol": 0})


@every_call
@pytest.mark.parametrize("autocast", [False, True])
def test_forward_mode_keeps_the_value_the_layout_and_the_dtype(name, autocast):
    call, inputs = case(name, torch.float32)
    with torch.autocast(inputs[0].device.type, enabled=autocast and name != "det"):
        y, tangent = func.jvp(nx.accelerated()(call), (*inputs,), (*inputs,))
        expected = call(*inputs)
    assert_close(y, expected, check_stride=True)
    assert tangent.dtype == y.dtype and tangent.shape == y.shape


@every_call
@pytest.mark.parametrize("reentrant", [False, True])
def test_under_a_checkpoint(name, reentrant):
    call, inputs = case(name)
    saving = nx.accelerated()(lambda *x: checkpoint(call, *x, use_reentrant=reentrant))
    saving(*inputs).sum().backward()
    assert_close([each.grad for each in inputs], [*grad(call(*inputs).sum(), inputs)])
    if not reentrant:
        assert_close(penalty(saving, inputs), penalty(nx.accelerated()(call), inputs))


@every_call
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_under_both_vmaps(name):
    call, (a, b) = case(name)
    f = nx.accelerated()(lambda a: call(a, b).sin().sum())
    expected = torch.autograd.functional.hessian(f, a)
    assert_close(torch.autograd.functional.hessian(f, a, vectorize=True), expected)
    assert_close(func.vmap(func.hessian(f))(a[None])[0], expected)


@every_call
def test_compiled_and_exported(name):
    call, inputs = case(name)
    ours = nx.accelerated()(call)

    def curvature(*x):
        return func.jvp(func.grad(lambda *x: ours(*x).sin().sum()), x, x)[1]

    torch.compiler.reset()
    # Dynamo shows a mode no call of a private function, such as that of weight norm.
    for f in (ours, curvature)[: 1 + (name != "weight norm")]:
        assert_close(torch.compile(f, backend="eager", fullgraph=True)(*inputs), f(*inputs))
    module = type("Model", (torch.nn.Module,), {"forward": lambda _, a, b: ours(a, b)})()
    assert_close(torch.export.export(module, (*inputs,)).module()(*inputs), call(*inputs))


@every_call
def test_what_stock_lets_a_program_change(name):
    def is_free(call, place):
        inputs = [each.clone() for each in case(name)[1]]
        y = call(*inputs)
        [*inputs, y][place].mul_(2)
        try:
            y.sum().backward()
        except RuntimeError:
            return False
        return True

    call = CALLS[name][0]
    assert all(is_free(nx.accelerated()(call), i) for i in range(3) if is_free(call, i))


@nx.accelerated()
def test_an_argument_that_is_made_from_another():
    assert nx.check(lambda x: torch.cdist(x, x.flip(1) * 2) + torch.cdist(x, x), random(3, 2)).rows


@nx.accelerated()
def test_backward_frees_the_arguments():
    x = random(3, requires_grad=True) * 2
    y, alive = x.cumprod(0), weakref.ref(x)
    del x
    y.sum().backward()
    assert alive() is None


def test_a_method_in_place_is_functionalized():
    def f(x):
        return (x * 2).cumprod_(0).sum()

    x = random(4)
    assert_close(func.grad(func.functionalize(nx.accelerated()(f)))(x), func.grad(f)(x))


@nx.accelerated()
def test_a_write_that_vmap_refuses_changes_nothing():
    x, index = torch.ones(2), torch.tensor([0, 1])
    for write in (
        lambda each: x.scatter_reduce_(0, index, each, "prod"),
        lambda each: nx.leaky_relu(x, each[:1], inplace=True),
    ):
        with pytest.raises(RuntimeError, match="vmap"):
            func.vmap(write)(torch.ones(3, 2))
        assert x.tolist() == [1, 1]


def test_nested_scopes_correct_once():
    x = random(3, 1, 2, requires_grad=True)

    def loss(x):
        return F.ctc_loss(x, torch.tensor([[1]]), [3], [1])

    with nx.accelerated(), nx.accelerated(algorithm="direct"):
        assert torch.autograd.gradcheck(loss, x)


@nx.accelerated()
def test_a_subclass_and_named_results_are_kept():
    kind, x = type("Own", (torch.Tensor,), {}), random(2, 2, requires_grad=True)
    assert type(x.as_subclass(kind).det()) is kind
    with torch.autograd.forward_ad.dual_level():
        assert type(torch.linalg.slogdet(x.as_subclass(kind)).logabsdet) is kind
        assert torch.arange(1).logsumexp(0) == 0 and x[:0].prod() == 1
        assert torch.arange(1, 4).prod() == 6 and torch.arange(1, 4).cumprod(0)[2] == 6


@pytest.mark.parametrize(
    "call",
    [
        torch.det,
        lambda x: torch.cdist(x, x.t()),
        lambda x: x.cumprod(2),
        lambda x: torch.linalg.solve(x[:, :2] * 0, x),
        lambda x: F.mse_loss(x, x, reduction="other"),
        lambda x: torch.logsumexp(x),
    ],
)
def test_a_wrong_call_gets_stock_s_error(call):
    x = random(2, 3, requires_grad=True)
    with pytest.raises(Exception) as expected:
        call(x)
    for run in (call, lambda x: func.jvp(call, (x,), (x,))):
        with nx.accelerated(), pytest.raises(expected.type) as found:
            run(x)
        assert str(found.value) == str(expected.value)


def test_an_op_that_is_right_in_reverse_mode_is_left_alone_there():
    assert RESTATED[torch.prod].fault == FORWARD
    assert (
        nx.accelerated()(torch.prod)(random(3, requires_grad=True)).grad_fn.name()
        == "ProdBackward0"
    )


@every_call
def test_in_a_compiled_step(name, on_cpu):
    call, _ = case(name)
    step = nx.compile(lambda *inputs: penalty(call, inputs), strict=True)
    for inputs in (case(name)[1], case(name)[1]):
        assert_close(step(*inputs), penalty(nx.accelerated()(call), inputs))


@pytest.mark.parametrize("count", [1, 2, 7])
def test_the_last_element_wins_a_shared_place_on_any_thread_count(count):
    x, indices = torch.arange(64.0).view(1, 1, 64), torch.ones(1, 1, 64, dtype=torch.long)
    expected = torch.zeros(1, 1, 65).index_fill(2, indices[0, 0, :1], 63)
    with threads(count), nx.accelerated():
        for _ in range(50):
            for y in func.jvp(lambda x: F.max_unpool1d(x, indices, 2, 1), (x,), (x,)):
                assert torch.equal(y, expected)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_an_overlapping_unpool_has_stocks_values_and_layout(layout):
    x = random(2, 3, 5, 6, requires_grad=True).contiguous(memory_format=layout)
    pooled = F.max_pool2d(x, 3, 1, return_indices=True)
    y, expected = nx.accelerated()(F.max_unpool2d)(*pooled, 3, 1), F.max_unpool2d(*pooled, 3, 1)
    assert torch.equal(y, expected) and y.stride() == expected.stride()
