"""Checks are remembered. A call that only resembles an earlier one must still get its own."""

import pytest
import torch
import torch.nn.functional as F
from support.helpers import assert_same_bits, needs_torchscript
from torch.testing import assert_close

import torchnnx


@pytest.mark.parametrize("twin", [1.0, True, (1, 1.0), (True, 1), [1.0, 1], "1"], ids=repr)
def test_an_option_that_equals_a_valid_one(twin):
    x, weight = torch.randn(1, 2, 4, 4), torch.randn(2, 2, 1, 1)
    for op in (
        lambda stride: torchnnx.maxpool(x, 2, stride),
        lambda stride: torchnnx.conv(x, weight, None, stride),
        lambda stride: torchnnx.conv_transpose(x, weight, None, stride),
    ):
        for valid in (1, (1, 1), [1, 1]):
            op(valid)
        with pytest.raises(TypeError, match="stride"):
            op(twin)


def test_options_that_change_in_place():
    x, listed, held = torch.randn(1, 2, 6, 6), [1, 1], torch.tensor(1)
    for stride in (1, 2, 3):
        listed[:], held[...] = [stride, stride], stride
        for option in (listed, held):
            assert_close(torchnnx.maxpool(x, 2, option), F.max_pool2d(x, 2, stride))
        assert_close(torchnnx.leaky_relu(x, held.float()), F.leaky_relu(x, stride))


def test_the_sign_of_a_zero_parameter():
    x = -torch.ones(3)
    for slope in (0.0, -0.0, 0.0):
        assert_same_bits(torchnnx.leaky_relu(x, slope), x * slope)


def test_tensors_that_differ_in_one_respect():
    x, weight = torch.randn(2, 4, 5, 5), torch.randn(4, 4, 3, 3)
    torchnnx.conv(x, weight)
    last = x.contiguous(memory_format=torch.channels_last)
    assert torchnnx.conv(last, weight).is_contiguous(memory_format=torch.channels_last)
    with pytest.raises(TypeError, match="one dtype"):
        torchnnx.conv(x, weight.double())
    with pytest.raises(ValueError, match="one device"):
        torchnnx.conv(x, weight.to("meta"))
    with pytest.raises(TypeError, match="dense tensor"):
        torchnnx.conv(x.to_sparse(), weight)


def test_what_autocast_allowed_is_refused_outside_it():
    x, weight = torch.randn(1, 2, 4, 4).half(), torch.randn(2, 2, 3, 3)
    with torch.autocast(x.device.type, torch.bfloat16):
        assert torchnnx.conv(x, weight).dtype == torch.bfloat16
    with pytest.raises(TypeError, match="one dtype"):
        torchnnx.conv(x, weight)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@needs_torchscript
@pytest.mark.parametrize("is_known", [False, True])
def test_a_trace_neither_leaves_nor_takes_a_size(is_known):
    x, weight, wider = torch.randn(2, 6, 7 + is_known), *torch.randn(14, 7 + is_known).split([5, 9])
    if is_known:
        torchnnx.dense(x, weight)
    traced = torch.jit.trace(lambda x, weight: torchnnx.dense(x, weight), (x, weight))
    assert_close(traced(x, wider), F.linear(x, wider))
