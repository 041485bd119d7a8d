"""What runs on cuDNN and cuBLAS, in how many calls and with which settings."""

import collections

import pytest
import torch
from support.convolution_reference import Layer
from support.cuda_helpers import small_integers
from support.helpers import backend_in_use, laid_out, precision, random

import torchnnx
from torchnnx._kernels import backend
from torchnnx._kernels.cuda import trial
from torchnnx._ops.convolution import vendor

DEPTHWISE = Layer((5, 5), (3, 3), 1, 1, groups=200)
FEW_CHANNELS = Layer((5, 5), (3, 3), 3, 32)
DENSE = Layer((5, 6), (3, 3), 16, 16, stride=2, padding=1)
ON_CUDNN = {"aten::_convolution": 2, "aten::convolution_backward": 1}
PRODUCTS = {"aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm"}


def calls_of(run):
    """How often our ops call each of torch's directly."""
    with torch.autograd.profiler.profile() as profile:
        run()
    called = [event for event in profile.function_events if event.cpu_parent is not None]
    callers = ("torchnnx::", "aten::linear", "aten::matmul")
    return collections.Counter(e.name for e in called if e.cpu_parent.name.startswith(callers))


def only(calls, names):
    return {name: count for name, count in calls.items() if name in names}


def test_the_kernels_pass_their_trial():
    assert trial.faults(backend_in_use(), torch.empty(0).device, backend.cpu) == {}


@pytest.mark.parametrize(
    ("layer", "layout", "algorithm", "expected"),
    [
        (DEPTHWISE, "contiguous", "auto", {}),
        (FEW_CHANNELS, "contiguous", "auto", {}),
        (DEPTHWISE, "channels_last", "auto", ON_CUDNN),
        (DENSE, "contiguous", "auto", ON_CUDNN),
        (DENSE, "channels_last", "auto", ON_CUDNN),
        (DENSE, "contiguous", "direct", {}),
        (DENSE, "contiguous", "im2col", {"aten::bmm": 3}),
    ],
    ids=str,
)
def test_who_computes_a_convolution(layer, layout, algorithm, expected):
    tensors = [small_integers(like, torch.float32) for like in layer.tensors()]
    tensors = [laid_out(each, layout) if each.ndim > 1 else each for each in tensors]
    calls = calls_of(lambda: layer.ours(*tensors, algorithm))
    assert only(calls, {*ON_CUDNN, *PRODUCTS}) == expected
    if expected == ON_CUDNN:  # nothing is allocated or copied around the library's own results
        assert only(calls, {"aten::empty", "aten::new_empty", "aten::contiguous"}) == {}
    for actual, wanted in zip(layer.ours(*tensors, algorithm), layer.naive(*tensors), strict=True):
        torch.testing.assert_close(actual, wanted.float())


@pytest.mark.parametrize(("chosen", "other"), [("tf32", "ieee"), ("ieee", "tf32")])
def test_cudnn_is_deterministic_and_follows_the_convolution_s_precision(chosen, other, monkeypatch):
    cudnn, seen = torch.backends.cudnn, []
    monkeypatch.setattr(cudnn, "benchmark", True)
    monkeypatch.setattr(cudnn, "deterministic", False)
    forward, backward = vendor.convolution, vendor.convolution_backward

    def watched_forward(*args):
        benchmark, deterministic, _, tf32 = args[-4:]
        seen.append((benchmark, deterministic, tf32))
        return forward(*args)

    def watched_backward(*args):
        seen.append((cudnn.benchmark, cudnn.deterministic, cudnn.conv.fp32_precision == "tf32"))
        return backward(*args)

    monkeypatch.setattr(vendor, "convolution", watched_forward)
    monkeypatch.setattr(vendor, "convolution_backward", watched_backward)
    with precision(cudnn.conv, chosen), precision(cudnn.rnn, other):  # `allow_tf32` then raises
        DENSE.ours(*DENSE.tensors(dtype=torch.float32))
    assert seen == [(False, True, chosen == "tf32")] * 3
    assert (cudnn.benchmark, cudnn.deterministic) == (True, False)


def test_a_linear_layer_is_one_product_in_each_direction():
    x, weight, bias = (random(*shape, requires_grad=True) for shape in ((9, 3), (2, 3), (2,)))
    forward = calls_of(lambda: torchnnx.dense(x, weight, bias))
    assert only(forward, {*PRODUCTS, "aten::new_empty", "aten::add_"}) == {"aten::addmm": 1}
    y = torchnnx.dense(x, weight, bias)
    assert only(calls_of(lambda: y.backward(y.detach())), PRODUCTS) == {"aten::mm": 2}


def test_mapped_linear_layers_are_one_product():
    inputs = random(4, 9, 3), random(4, 2, 3), random(4, 2)
    calls = calls_of(lambda: torch.func.vmap(torchnnx.dense)(*inputs))
    assert only(calls, PRODUCTS) == {"aten::baddbmm": 1}


def test_each_layer_of_a_laplacian_is_one_product():
    layers = torch.nn.Linear(2, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1)
    model, x = torch.nn.Sequential(*layers), torch.randn(5, 2)
    assert only(calls_of(lambda: torchnnx.laplacian(model, x)), PRODUCTS) == {"aten::mm": 2}
