"""The helpers are right through stock layers whose own higher derivatives are wrong or missing."""

import pytest
import torch
import torch.nn.functional as F
from support import formulas
from support.helpers import RecordedOps, random
from support.laplacian_reference import check_laplacian
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchnnx as nx


def with_weight(module, weight, *args):
    return torch.func.functional_call(module, {"weight": weight}, args)


def multi_head(x, w):
    weights = {"in_proj_weight": torch.cat([w.diag()] * 3), "out_proj.weight": w.diag()}
    return torch.func.functional_call(HEADS, weights, (x, x, x), {"need_weights": False})[0]


LAYER, BATCH = nn.LayerNorm(4, bias=False), nn.BatchNorm1d(4, track_running_stats=False).double()
INSTANCE = nn.InstanceNorm1d(4, affine=True).double()
HEADS = nn.MultiheadAttention(4, 1, bias=False, batch_first=True)
# Of x, (B, 4, 4), and a weight, (4,): stock's layer, and its formula.
LAYERS = {
    "LayerNorm": (
        lambda x, w: with_weight(LAYER, w, x),
        lambda x, w: formulas.layer_norm(x, [4], w),
    ),
    "torch.layer_norm": (
        lambda x, w: torch.layer_norm(x, [4], w, None, 0.1, False),
        lambda x, w: formulas.layer_norm(x, [4], w, None, 0.1),
    ),
    "BatchNorm": (
        lambda x, w: with_weight(BATCH, w, x),
        lambda x, w: formulas.batch_norm(x, None, None, w, None, True),
    ),
    "InstanceNorm": (
        lambda x, w: with_weight(INSTANCE, w, x),
        lambda x, w: formulas.instance_norm(x, weight=w),
    ),
    "group_norm": (lambda x, w: F.group_norm(x, 2, w), lambda x, w: formulas.group_norm(x, 2, w)),
    "rms_norm": (
        lambda x, w: F.rms_norm(x, [4], w, 0.1),
        lambda x, w: formulas.rms_norm(x, [4], w, 0.1),
    ),
    "softmax": (lambda x, w: (x * w).softmax(dim=1), lambda x, w: formulas.softmax(x * w, 1)),
    "attention": (
        lambda x, w: F.scaled_dot_product_attention(*[x[:, None] * w] * 3, is_causal=True)[:, 0],
        lambda x, w: formulas.attention(*[x * w] * 3, is_causal=True),
    ),
    "MultiheadAttention": (multi_head, lambda x, w: formulas.attention(*[x * w] * 3) * w),
}
HELPERS = {
    "batched_hessian": nx.batched_hessian,
    "value_and_jvp": lambda f, x: nx.value_and_jvp(f, x, x.cos())[1],
    "gradient_penalty": nx.gradient_penalty,
    "laplacian": lambda f, x: nx.laplacian(f, x).laplacian,
    "fallen-back laplacian": lambda f, x: nx.laplacian(lambda x: f(x.exp().lgamma()), x).laplacian,
}
pytestmark = pytest.mark.filterwarnings("ignore::torchnnx.LaplacianFallbackWarning")


def outcome(helper, layer, wrap=lambda run: run):
    def run(x, w):
        return helper(lambda x: layer(x[:, :, None] * mixing + mixing.T, w).sin().sum((1, 2)), x)

    torch.manual_seed(0)
    x, w, mixing = random(3, 1), random(4, requires_grad=True), random(4, 4)
    result = wrap(run)(x, w)
    return result, torch.autograd.grad(result.square().sum(), w)


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("helper", HELPERS)
def test_eager(layer, helper):
    if layer == "BatchNorm" and helper not in ("value_and_jvp", "gradient_penalty"):
        with pytest.raises(ValueError, match=r"mixes the rows of the batch in .*batch_norm"):
            outcome(HELPERS[helper], LAYERS[layer][0])
        return
    assert_close(*[outcome(HELPERS[helper], each) for each in LAYERS[layer]])


@pytest.mark.parametrize("helper", ["batched_hessian", "value_and_jvp", "laplacian"])
def test_compiled(helper):
    def every_layer(side):
        pairs = [LAYERS[name] for name in LAYERS if name != "BatchNorm" or "jvp" in helper]
        return lambda x, w: sum([pair[side](x, w) for pair in pairs]) / 4

    torch.compiler.reset()
    compiled = torch.compile(fullgraph=True, backend="aot_eager")
    assert_close(
        outcome(HELPERS[helper], every_layer(0), compiled), outcome(HELPERS[helper], every_layer(1))
    )


@pytest.mark.parametrize("helper", HELPERS)
def test_a_checkpoint_recomputes_on_our_ops(helper):
    stock, formula = LAYERS["LayerNorm"]

    def checkpointed(x, w):
        return checkpoint(lambda x: stock(x, w).tanh(), x, use_reentrant=False)

    expected = outcome(HELPERS[helper], lambda x, w: formula(x, w).tanh())
    assert_close(outcome(HELPERS[helper], checkpointed), expected)


@pytest.mark.parametrize("layer", sorted(LAYERS.keys() - {"BatchNorm"}))
def test_the_laplacian_has_a_rule(layer):
    """Batch norm mixes the rows."""
    w = random(4, requires_grad=True)
    ours, formula = (lambda x, f=f: f(x[:, :, None] * x[:, None].cos(), w) for f in LAYERS[layer])
    assert check_laplacian(ours, random(3, 4), [w], reference=formula) == []


def test_nothing_is_redirected_afterwards():
    with pytest.raises(ZeroDivisionError):
        nx.batched_jacobian(lambda x: 1 / 0, random(2, 3))
    with RecordedOps() as recorded:
        F.layer_norm(random(2, 3), (3,))
    assert not any(name.startswith("torchnnx::") for name in recorded.names)
