"""A device without kernels of ours, for which the CPU stands in with its binary taken away."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from support.critic import make_critic, make_images
from support.helpers import RecordedOps, assert_same_derivatives, derivatives, random
from support.launches import launches_of
from support.stock_calls import CALLS
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention import SDPBackend
from torch.testing import assert_close

import torchnnx as nx
from torchnnx._kernels import backend, stock
from torchnnx._ops.attention import redraw

IMAGES = (2, 4, 6, 6)


@pytest.fixture(autouse=True)
def without_kernels(on_cpu, monkeypatch):
    monkeypatch.setitem(backend.by_device, "cpu", stock)


def plain_step(f, *inputs):
    torch.autograd.grad(y := f(*inputs), inputs, y.detach())


def assert_launches_like(ours, stock, shapes, extra=0):
    inputs = [random(*shape, dtype=torch.float32, requires_grad=True) for shape in shapes]
    found, allowed = (launches_of(plain_step, f, *inputs).names for f in (ours, stock))
    assert len(found) - extra <= 1.2 * len(allowed), (found, allowed)


@pytest.mark.parametrize("case", CALLS, ids=lambda case: case.name)
def test_a_plain_step_of_each_spelling_launches_what_stock_does(case):
    # A node of ours cannot follow stock's in place, so the result is copied back.
    extra = 4 if case.name == "hardsigmoid-inplace" else 0
    assert_launches_like(case.ours, case.stock, case.shapes, extra)


def _named(name, /, *shapes, **options):
    spaces = (functools.partial(getattr(space, name), **options) for space in (nx, F))
    return *spaces, *(shapes or [IMAGES])


def _normed(name, *options):
    def call(space, x, weight):
        return getattr(space, name)(x, *options, weight)

    return functools.partial(call, nx), functools.partial(call, F), (2, 4, 4), (4,)


def _tracked(space, name, x):
    statistics = x.new_zeros(4), x.new_ones(4)
    return getattr(space, name)(x, *statistics, None, None, True)


# Our function, stock's, and the shapes of the inputs.
DIRECT = {
    **{name: _named(name) for name in ("relu", "gelu", "silu", "mish", "hardsigmoid", "elu")},
    "glu": _named("glu"),
    "softplus": _named("softplus", beta=2.0),
    "maxpool": (nx.maxpool, lambda x: F.max_pool2d(x, 2), IMAGES),
    "maxpool-1d": (lambda x: nx.maxpool(x, (3,), 1, 1), lambda x: F.max_pool1d(x, 3, 1, 1), (2, 7)),
    "meanpool": (lambda x: nx.meanpool(x, 3, 2, 1), lambda x: F.avg_pool2d(x, 3, 2, 1), IMAGES),
    "global": (lambda x: nx.adaptive_meanpool(x, 1), lambda x: x.mean((2, 3), True), IMAGES),
    "im2col": (lambda x: nx.im2col(x, 3), lambda x: F.unfold(x, 3), IMAGES),
    "col2im": (lambda x: nx.col2im(x, (3, 4), 2), lambda x: F.fold(x, (3, 4), 2), (2, 8, 6)),
    "interpolate": _named("interpolate", scale_factor=2, mode="bilinear"),
    "pad": _named("pad", pad=(1, 2, 2, 1), mode="reflect"),
    "layer_norm": _normed("layer_norm", (4,)),
    "rms_norm": _normed("rms_norm", (4,)),
    "group_norm": _normed("group_norm", 2),
    **{
        name: (*[functools.partial(_tracked, space, name) for space in (nx, F)], IMAGES)
        for name in ("batch_norm", "instance_norm")
    },
    "softmax": _named("softmax", dim=1),
    "log_softmax": _named("log_softmax", dim=1),
    "cross_entropy": _named("cross_entropy", (3, 4), (3, 4)),
    "attention": (nx.attention, F.scaled_dot_product_attention, *[(1, 2, 3, 4)] * 3),
    "attention-dropout": (
        functools.partial(nx.attention, dropout_p=0.5, is_causal=True),
        functools.partial(F.scaled_dot_product_attention, dropout_p=0.5, is_causal=True),
        *[(1, 2, 3, 4)] * 3,
    ),
    "conv": (
        functools.partial(nx.conv, activation="silu"),
        lambda *inputs: F.silu(F.conv2d(*inputs)),
        *(IMAGES, (3, 4, 3, 3), (3,)),
    ),
    "dense": (
        functools.partial(nx.dense, activation="gelu"),
        lambda *inputs: F.gelu(F.linear(*inputs)),
        *((2, 3), (4, 3), (4,)),
    ),
}


@pytest.mark.parametrize("name", DIRECT)
def test_a_direct_call_launches_what_stock_does(name):
    ours, theirs, *shapes = DIRECT[name]
    assert_launches_like(ours, theirs, shapes)


@pytest.mark.parametrize("name", DIRECT)
def test_a_direct_call_is_right_in_every_nesting(name):
    ours, theirs, *shapes = DIRECT[name]
    inputs = [random(*shape) for shape in shapes]
    values = [(torch.manual_seed(0), f(*inputs))[1] for f in (ours, theirs)]
    assert_close(*values)
    nx.check(lambda *inputs: ours(*inputs), *inputs, order=3)


def test_our_ops_stay_where_stock_s_are_wrong_or_refuse():
    x = torch.tensor([[[3.0, -4.0]]], requires_grad=True)
    with nx.accelerated():
        nearest = F.interpolate(x, scale_factor=1.25)
    for y, slopes in [
        (nearest, [2, 0]),
        (nx.leaky_relu(x.clone(), -2.0, inplace=True), [1, -2]),
        (nx.pad(x, (-1, 2), "circular"), [0, 3]),
        (nx.maxpool(x, 2, 1, "same"), [1, 1]),
    ]:
        assert torch.autograd.grad(y.sum(), x)[0].flatten().tolist() == slopes
    bias = torch.zeros(1, requires_grad=True)
    assert torch.autograd.grad(nx.group_norm(x, 1, None, bias).sum(), bias)[0] == 2


def test_a_fused_softplus_module_keeps_its_threshold():
    x, module = torch.linspace(-3, 3, 8)[None], nn.Softplus(2, threshold=1)
    assert_close(nx.bias_act(x, None, module), module(x))


def test_attention_in_a_half_type_has_its_higher_orders():
    inputs = [*random(3, 1, 2, 5, 4, dtype=torch.float16)]

    def formula(query, key, value):
        return ((query @ key.mT).float() / 2).softmax(-1).half() @ value

    assert_same_derivatives(nx.attention, formula, inputs, rtol=0.02, atol=2e-3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_stock_s_attention_gets_no_mask_of_another_type(dtype):
    """cuDNN would read its bytes as the query's type, and so does the CPU's kernel for float64."""
    x, mask = random(1, 2, 32, 8, dtype=dtype), random(32, 32, dtype=torch.float32)
    assert not any("attention" in name for name in launches_of(nx.attention, x, x, x, mask).names)
    wide = x.double()
    expected = F.scaled_dot_product_attention(wide, wide, wide, mask.double())
    assert_close(nx.attention(x, x, x, mask), expected.to(dtype))


def test_a_mask_may_have_axes_that_only_the_values_have():
    x, value, mask = random(1, 1, 3, 4), random(1, 2, 3, 4), random(1, 2, 3, 3)
    assert_close(nx.attention(x, x, value, mask), (x @ x.mT / 2 + mask).softmax(-1) @ value)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("hiding", ["nothing", "causal", "boolean", "bias"])
def test_higher_orders_find_the_mask_of_a_fused_dropout(monkeypatch, hiding, dtype):
    """The CPU's unfused kernel stands in, and is the reference too, since it keeps its mask."""
    monkeypatch.setattr(redraw, "fused_backend", lambda *_, **__: SDPBackend.MATH)
    shapes = (2, 4, 19, 3), (2, 2, 17, 3), (2, 2, 17, 2)
    inputs = [random(*shape, dtype=dtype, requires_grad=True) for shape in shapes]
    mask = {"boolean": random(19, 17) > -1, "bias": 9 * random(19, 17, dtype=dtype)}.get(hiding)

    def run(attention):
        torch.manual_seed(1)
        y = attention(*inputs, mask, 0.3, hiding == "causal", enable_gqa=True)
        between = torch.rand(())
        first = torch.autograd.grad(y.square().sum(), inputs, create_graph=True)
        second = torch.autograd.grad(sum(each.square().sum() for each in first), inputs)
        return y, between, *first, *second, torch.rand(())

    for ours, expected in zip(run(nx.attention), run(F.scaled_dot_product_attention), strict=True):
        assert (ours - expected).norm() <= 4 * torch.finfo(dtype).eps ** 0.9 * expected.norm()


def test_scores_before_dropout_stay_in_float32_under_autocast():
    x = torch.full((1, 2, 3, 4), 300.0)
    with torch.autocast("cpu", torch.float16):
        assert_close(nx.attention(x, x, x, dropout_p=1e-9), x.half())


@pytest.mark.parametrize("order", [1, -1])
def test_batch_norm_takes_parameters_and_statistics_of_two_types(order):
    x, (own, running) = (
        random(*IMAGES, dtype=torch.float16),
        (torch.float16, torch.float32)[::order],
    )
    mean, var = torch.zeros(4, dtype=running), torch.ones(4, dtype=running)
    found = nx.batch_norm(x, mean, var, torch.ones(4, dtype=own), None, True)
    assert_close(found, F.batch_norm(x.float(), None, None, training=True).half())
    assert_close(mean, (0.1 * x.float().mean((0, 2, 3))).to(running))


def _mobile():
    return nn.Sequential(
        *(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.Hardswish(inplace=True)),
        *(nn.Conv2d(8, 8, 3, groups=8), nn.GroupNorm(2, 8), nn.SiLU(inplace=True)),
        *(nn.ConvTranspose2d(8, 4, 2, 2), nn.InstanceNorm2d(4, track_running_stats=True)),
        *(nn.Hardsigmoid(inplace=True), nn.Upsample(scale_factor=2), nn.AdaptiveAvgPool2d(1)),
        *(nn.Flatten(), nn.Linear(4, 3), nn.LogSoftmax(1)),
    ), torch.randn(2, 3, 7, 7)


def _transformer(dropout):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout, "gelu", batch_first=True)
    return nn.TransformerEncoder(layer, 2, nn.RMSNorm(8)), torch.randn(2, 5, 8)


NETWORKS = {
    "critic": lambda: (make_critic().float(), make_images().float()),
    "mobile": _mobile,
    "transformer": lambda: _transformer(0.0),
    "transformer with dropout": lambda: _transformer(0.1),
}


@pytest.mark.parametrize("change", [nx.accelerate, nx.convert])
@pytest.mark.parametrize("name", NETWORKS)
def test_a_plain_step_of_a_network_launches_what_stock_does(name, change):
    model, x = NETWORKS[name]()
    found, allowed = (
        launches_of(lambda model=each: model(x).square().mean().backward()).names
        for each in (change(copy.deepcopy(model)), model)
    )
    assert len(found) <= 1.2 * len(allowed), (found, allowed)


@pytest.mark.parametrize("name", ["mobile", "transformer"])
def test_a_network_has_the_derivatives_that_our_kernels_give(name, monkeypatch):
    model, x = NETWORKS[name]()
    model = nx.accelerate(model.double())

    def twice(x):  # the second call moves the running statistics of the first
        return model(x) * model(2 * x)

    def on_our_kernels(x):
        with monkeypatch.context() as patch:
            patch.setitem(backend.by_device, "cpu", backend.cpu)
            return twice(x)

    assert_same_derivatives(twice, on_our_kernels, [x.double()], order=3, rtol=1e-6, atol=1e-9)
    nx.check(model.eval(), x.double())


def test_the_taylor_engine_keeps_our_ops():
    model, x = nn.Sequential(nn.Linear(2, 4), nn.LayerNorm(4), nn.Tanh()), torch.randn(3, 2)
    with RecordedOps() as recorded:
        nx.laplacian(lambda x: model(x), x)
    assert "torchnnx::normalize" in recorded.names and "aten::tanh" not in recorded.names


def test_dynamo_sees_stock_s_ops():
    model, x = _transformer(0.0)
    graphs = []
    compiled = torch.compile(
        nx.accelerate(copy.deepcopy(model)),
        backend=lambda graph, _: graphs.append(graph) or graph,
        fullgraph=True,
    )
    assert_close(compiled(x), model(x))
    assert "torchnnx" not in graphs[0].code


def test_fake_tensors_have_attention_s_second_order():
    with FakeTensorMode():
        x = torch.empty(1, 2, 3, 4)
        assert derivatives(lambda x: nx.attention(x, x, x), [x], 2)[2][0].shape == x.shape


@pytest.mark.parametrize("name", ["mobile", "transformer"])
def test_a_penalty_is_compiled(name):
    model, x = NETWORKS[name]()
    copies = [nx.accelerate(copy.deepcopy(model).double()) for _ in range(2)]

    def step(model, x):
        x = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [*model.parameters()], allow_unused=True)

    compiled = nx.compile(step, strict=True)
    for _ in range(3):
        x = random(*x.shape)
        assert_close(compiled(copies[0], x), step(copies[1], x))
    assert_close(*[each.state_dict() for each in copies])


def test_coverage_says_why():
    model, x = _mobile()
    report = nx.coverage(model, x)
    assert set(report.ours) == {"conv2d", "conv_transpose2d"}
    assert ("linear", "torchnnx has no kernels for this device") in {
        (name, why.partition(";")[0]) for name, why in report.reasons
    }
