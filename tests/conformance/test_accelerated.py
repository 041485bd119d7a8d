"""An accelerated model under each front end, beside the same model left alone."""

import copy
import functools
import re

import pytest
import torch
import torch.nn.functional as F
from support.critic import make_images, scores_and_penalty
from support.helpers import DEVICE, RecordedOps, assert_same_bits, needs_torchscript
from support.mixed_model import make_mixed, math_attention, our_ops
from torch import func, nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchnnx as nx


def penalty_gradients(model, call=None):
    scores, penalty = scores_and_penalty(call or model, make_images())
    return torch.autograd.grad(scores.sin().sum() + penalty, list(model.parameters()))


def plain_gradients(model, call=None):
    (model if call is None else call)(make_images()).sin().sum().backward()
    return [parameter.grad for parameter in model.parameters()]


def per_sample_gradients(model):
    def loss(parameters, x):
        return func.functional_call(model, parameters, x[None]).sin().sum()

    return func.vmap(func.grad(loss), (None, 0))(dict(model.named_parameters()), make_images())


def checkpointed(model, reentrant):
    return functools.partial(model, around=functools.partial(checkpoint, use_reentrant=reentrant))


def in_inference_mode(model):
    with torch.inference_mode():
        return model(make_images())


FRONT_ENDS = {
    "penalty": penalty_gradients,
    "per-sample gradients": per_sample_gradients,
    "jvp": lambda model: func.jvp(model, (make_images(),), (make_images().cos(),)),
    "hessian": lambda model: func.hessian(lambda x: model(x).sum())(make_images(1)),
    "checkpoint inside": lambda model: penalty_gradients(model, checkpointed(model, False)),
    "checkpoint outside": lambda model: penalty_gradients(
        model, lambda x: checkpoint(lambda x: model(x).tanh(), x, use_reentrant=False)
    ),
    "reentrant checkpoint": lambda model: plain_gradients(model, checkpointed(model, True)),
    "helper around a checkpoint": lambda model: nx.gradient_penalty(
        checkpointed(model, False), make_images()
    ),
    "batched_hessian": lambda model: nx.batched_hessian(model, make_images(2)),
    "inference": in_inference_mode,
    "export": lambda model: torch.export.export(model, (make_images(),)).module()(make_images()),
}


@pytest.mark.parametrize("name", FRONT_ENDS)
def test_front_ends(name):
    expected = math_attention(FRONT_ENDS[name])(make_mixed())
    assert_close(FRONT_ENDS[name](nx.accelerate(make_mixed())), expected)
    assert_close(nx.accelerated()(FRONT_ENDS[name])(make_mixed()), expected)


def test_the_vectorized_hessian():
    """Stock's group norm raises under it."""
    model, x = nx.accelerate(make_mixed()), make_images(1)
    actual = torch.autograd.functional.hessian(lambda x: model(x).sum(), x, vectorize=True)
    assert_close(actual, math_attention(FRONT_ENDS["hessian"])(make_mixed()))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_draws_the_same_dropout_after_the_scope(reentrant):
    def attend(x):
        return F.scaled_dot_product_attention(x.exp(), x, x, dropout_p=0.5)

    def gradient(call):
        x = make_images().requires_grad_()
        y = nx.accelerated()(call)(x)
        y.sin().sum().backward()
        return x.grad

    assert_close(
        gradient(lambda x: checkpoint(attend, x, use_reentrant=reentrant)), gradient(attend)
    )


def test_autocast():
    models, x = (nx.accelerate(make_mixed()), make_mixed()), make_images().float()
    with torch.autocast(DEVICE, torch.bfloat16):
        actual, expected = (model.float()(x) for model in models)
    assert_close(actual, expected, rtol=0.05, atol=0.05)


COMPILED = {
    "the model": lambda model, compile: compile(nx.accelerate(model)),
    "a function that calls it": lambda model, compile: compile(
        lambda x, model=nx.accelerate(model): model(x)  # noqa: B008
    ),
    "a scope inside": lambda model, compile: compile(lambda x: nx.accelerated()(model)(x)),
    "a checkpoint inside": lambda model, compile: compile(
        checkpointed(nx.accelerate(model), False)
    ),
    "a checkpoint outside": lambda model, compile: compile(
        lambda x, model=nx.accelerate(model): checkpoint(model, x, use_reentrant=False)  # noqa: B008
    ),
    "a scope outside": lambda model, compile: nx.accelerated()(compile(model)),
}


@pytest.mark.parametrize("form", COMPILED)
def test_compiled(form):
    def backend(graph, inputs):
        graphs.append(graph.print_readable(print_output=False))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    model, graphs = make_mixed(), []
    call = COMPILED[form](model, torch.compile(fullgraph=True, backend=backend))
    assert_close(plain_gradients(model, call), plain_gradients(make_mixed()))
    (code,) = graphs
    for op in ("conv", "conv_data_grad", "normalize", "activation", "maxpool", "attend"):
        assert f"torchnnx.{op}.default" in code


def test_inductor_and_a_graph_break():
    class Broken(nn.Sequential):
        def forward(self, x):
            x = self[0](x).relu()
            torch._dynamo.graph_break()
            return self[1](x)

    torch.compiler.reset()
    stock = Broken(nn.Conv2d(2, 3, 3), nn.Linear(4, 2)).double()
    model = nx.accelerate(copy.deepcopy(stock))
    assert_close(plain_gradients(model, torch.compile(model)), plain_gradients(stock))
    assert not our_ops(lambda: stock(make_images()))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "record",
    [
        torch.fx.symbolic_trace,
        pytest.param(lambda model: torch.jit.trace(model, make_images()), marks=needs_torchscript),
    ],
)
def test_tracers_record_stock_s_ops(record):
    layers = nn.Sequential(make_mixed().conv, nn.Tanh(), nn.Linear(6, 2)).double()
    recorded = record(nx.accelerate(layers))
    assert not re.search(r"torchnnx[.:]", str(getattr(recorded, "inlined_graph", recorded.graph)))
    assert_close(recorded(make_images()), layers(make_images()))


@pytest.mark.filterwarnings("error::torchnnx.LaplacianFallbackWarning")
def test_the_laplacian_keeps_its_fused_paths():
    def kernels_and_result(f):
        with RecordedOps() as recorded:
            result = nx.laplacian(f, x).laplacian
        return [name for name in recorded.names if name.startswith("torchnnx::jet")], result

    class Field(nn.Module):
        def __init__(self, layers):
            super().__init__()
            self.layers, self.matrix = layers, nn.Parameter(torch.randn(4, 3))

        def forward(self, x):
            return (self.layers(x).relu_() @ self.matrix).sigmoid().sum(1)

    x, layers = torch.randn(5, 2), nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 4))
    for f in (layers, Field(layers)):
        kernels, expected = kernels_and_result(f)
        for found, actual in (
            kernels_and_result(nx.accelerate(copy.deepcopy(f))),
            nx.accelerated()(kernels_and_result)(f),
        ):
            assert found == kernels and "torchnnx::jet_stack" in found
            assert_same_bits(actual, expected)
