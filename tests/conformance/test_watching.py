"""The gate's shortcuts, the profiler and the FLOP counter change no bit of any result."""

import contextlib
import copy

import pytest
import torch
from support.helpers import RecordedOps, assert_same_bits, random
from support.op_cases import CASES, Case, pattern
from torch import nn
from torch.autograd import grad
from torch.autograd.profiler import profile
from torch.overrides import BaseTorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

import torchnnx
from torchnnx._kernels.backend import runs_cpu_kernels


def stack(x, *parameters):
    model = nn.Sequential(nn.Linear(2, 20), nn.Tanh(), nn.Linear(20, 1))
    for layer, weight, bias in zip(model[::2], parameters[::2], parameters[1::2], strict=True):
        del layer.weight, layer.bias
        layer.weight, layer.bias = weight, bias
    return torchnnx.laplacian(model, x).laplacian


STACK = Case("stack", stack, None, [(700, 2), (20, 2), (20,), (1, 20), (1,)])
SIGNS = Case("signs", torchnnx.leaky_relu, None, [(3, 200_003)])
STREAMED_ZEROS = Case("streamed zeros", torchnnx.relu6, None, [(2_100_000,)])
LARGE_CONV = Case("large conv", torchnnx.conv, None, [(4, 16, 12, 12), (16, 16, 3, 3)])
EVERY = [*CASES, STACK, SIGNS, STREAMED_ZEROS, LARGE_CONV]
every_size = pytest.mark.parametrize("case", EVERY, ids=lambda case: case.name)


def three_orders(case):
    """Each gradient both unrecorded and recorded, since the two take different shortcuts."""
    inputs = case.inputs(torch.float32, requires_grad=True)
    with torch.no_grad():
        results = [case.ours(*inputs)]
    outputs = [case.ours(*inputs)]
    for _ in range(3):
        loss = sum((each * pattern(each) + each * each).sum() for each in outputs)
        results += [*outputs, *grad(loss, inputs, retain_graph=True, materialize_grads=True)]
        outputs = grad(loss, inputs, create_graph=True, materialize_grads=True)
    return [*results, *outputs]


def assert_unchanged_by(watcher, case):
    expected = three_orders(case)
    with watcher:
        actual = three_orders(case)
    for pair in zip(actual, expected, strict=True):
        assert_same_bits(*pair)


@every_size
@pytest.mark.parametrize("watcher", [RecordedOps, profile])
def test_the_same_bits_through_the_dispatcher_and_under_the_profiler(case, watcher):
    assert_unchanged_by(watcher(), case)


def test_the_signs_give_the_bits_of_their_decomposition():
    assert_unchanged_by(BaseTorchFunctionMode(), SIGNS)


def events_of(run):
    with profile() as recorded:
        run()
    return recorded.function_events


@pytest.mark.parametrize(
    ("case", "names"),
    [
        (STACK, {"jet_stack", "jet_stack_grad"}),
        (SIGNS, {"leaky_relu_with_signs", "scale_by_signs"}),
        (LARGE_CONV, {"conv", "conv_data_grad", "conv_filter_grad"}),
    ],
    ids=["stack", "signs", "conv"],
)
def test_the_profiler_sees_the_kernels_that_really_run(case, names):
    inputs = case.inputs(requires_grad=True)
    if not runs_cpu_kernels(inputs[0]) and case is not LARGE_CONV:
        names = {"jet_dense"} if case is STACK else {"activation"}
    seen = {event.name for event in events_of(lambda: case.ours(*inputs).sin().sum().backward())}
    assert {f"torchnnx::{name}" for name in names} <= seen
    assert not seen & {"Conv", "Activation", "JetStack"}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_the_profiler_sees_an_activation_in_place(mode):
    x = random(5, requires_grad=True).clone()
    with mode():
        events = events_of(lambda: torchnnx.relu(x, inplace=True))
    assert "torchnnx::activation" in {event.name for event in events}


def flops(run):
    with FlopCounterMode(display=False) as counter:
        run()
    return counter.get_total_flops()


@pytest.mark.parametrize("backward", [False, True])
def test_flops_are_counted_as_stocks_are(backward):
    stock = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, 2), nn.ReLU(), nn.ConvTranspose2d(8, 4, 2, 2), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(4 * 7 * 7, 50)),
    )
    ours, x = torchnnx.convert(copy.deepcopy(stock)), torch.randn(4, 3, 15, 15)

    def count(model):
        with contextlib.nullcontext() if backward else torch.no_grad():
            return flops(lambda: model(x).sum().backward() if backward else model(x))

    assert count(ours) == count(stock) > 0


@pytest.mark.filterwarnings("error::torchnnx.LaplacianFallbackWarning")
def test_a_fusion_counts_the_flops_of_its_parts():
    x, weight = random(5, 3), random(4, 3)
    assert flops(lambda: torchnnx.dense(x, weight, None, "tanh")) == 2 * 5 * 3 * 4
    model, x = nn.Sequential(nn.Linear(2, 20), nn.Tanh(), nn.Linear(20, 3)), torch.randn(9, 2)
    counts = [
        flops(lambda f=f: torchnnx.laplacian(f, x).laplacian.sum().backward())
        for f in (model, lambda x: model(x))
    ]
    assert counts[0] == counts[1] > 0
