import numpy as np
import pytest
import torch
from support.helpers import random

import torchnnx


def conv_arguments(**changes):
    return {"x": random(2, 4, 6, 6), "weight": random(6, 4, 3, 3), **changes}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda: {"x": [[1.0]]}, TypeError, "x must be a torch.Tensor"),
        (lambda: {"weight": None}, TypeError, "weight must be a torch.Tensor"),
        (lambda: {"x": random(2, 4, 6, 6).long()}, TypeError, "x has dtype torch.int64"),
        (lambda: {"x": random(2, 4, 6, 6).cdouble()}, TypeError, "x has dtype torch.complex128"),
        (lambda: {"x": random(2, 4, 6, 6).float()}, TypeError, "weight has dtype torch.float64"),
        (lambda: {"x": random(2, 4, 6, 6).to_sparse()}, TypeError, "x has layout"),
        (lambda: {"weight": random(6, 4, 3, 3).to("meta")}, ValueError, "weight is on meta"),
        (lambda: {"x": random(4, 6)}, ValueError, r"x has shape \(4, 6\)"),
        (lambda: {"x": random(2, 5, 6, 6)}, ValueError, "x has 5 channels; expected 4"),
        (lambda: {"x": random(2, 4, 0, 6)}, ValueError, "spatial size"),
        (lambda: {"x": random(2, 4, 2, 6)}, ValueError, "spans 3 elements"),
        (lambda: {"weight": random(6, 4)}, ValueError, r"weight has shape \(6, 4\)"),
        (lambda: {"weight": random(6, 4, 0, 3)}, ValueError, "non-empty kernel axes"),
        (lambda: {"bias": random(5)}, ValueError, r"bias has shape \(5,\); expected \(6,\)"),
        (lambda: {"stride": 0}, ValueError, "stride must be at least 1, got 0"),
        (lambda: {"stride": 1.0}, TypeError, "stride must be an int"),
        (lambda: {"stride": True}, TypeError, "stride must be an int"),
        (lambda: {"stride": (1, 1.0)}, TypeError, "stride must be an int"),
        (lambda: {"stride": (1, 1, 1)}, ValueError, "stride has 3 entries"),
        (lambda: {"dilation": -1}, ValueError, "dilation must be at least 1"),
        (lambda: {"padding": -1}, ValueError, "padding must be at least 0"),
        (lambda: {"padding": "full"}, ValueError, "padding must be .* got 'full'"),
        (lambda: {"padding": [(1, 2, 3), (1, 1)]}, ValueError, r"a \(low, high\) pair"),
        (lambda: {"padding": 2**70}, ValueError, r"fewer than 2\*\*46"),
        (lambda: {"groups": 4}, ValueError, "groups is 4"),
        (lambda: {"groups": 0}, ValueError, "groups must be at least 1"),
        (lambda: {"algorithm": "fft"}, ValueError, "algorithm must be one of"),
        (lambda: {"flip_kernel": "yes"}, TypeError, "flip_kernel must be True or False"),
    ],
)
def test_conv_names_the_cause(change, error, message):
    torchnnx.conv(**conv_arguments())  # a cached geometry must not let the wrong call through
    with pytest.raises(error, match=f"^conv: .*{message}"):
        torchnnx.conv(**conv_arguments(**change()))


def test_the_other_members_name_the_cause():
    x, weight, y = random(2, 4, 6, 6), random(6, 4, 3, 3), random(2, 6, 4, 4)
    with pytest.raises(ValueError, match=r"^conv_filter_grad: .*expected \(5, 5\)"):
        torchnnx.conv_filter_grad(x, y, 2)
    with pytest.raises(ValueError, match=r"^conv_filter_grad: .*one batch size"):
        torchnnx.conv_filter_grad(x, y[:1], 3)
    with pytest.raises(ValueError, match=r"^conv_data_grad: .*expected \(5, 4\)"):
        torchnnx.conv_data_grad(y, weight, (7, 6))
    with pytest.raises(ValueError, match=r"^conv_data_grad: .*begin with \(2, 4\)"):
        torchnnx.conv_data_grad(y, weight, (3, 4, 6, 6))
    with pytest.raises(ValueError, match=r"^conv_transpose: output_padding is 2"):
        torchnnx.conv_transpose(y, weight, stride=2, output_padding=2)
    with pytest.raises(ValueError, match=r"^conv_transpose: padding \(3, 3\) leaves 0"):
        torchnnx.conv_transpose(y, weight, padding=3)


@pytest.mark.parametrize(
    "stride", [(2, 2), [2, 2], torch.Size([2, 2]), np.int64(2), np.array([2, 2]), (np.int32(2), 2)]
)
def test_spellings_of_a_size(stride):
    arguments = conv_arguments()
    assert torch.equal(
        torchnnx.conv(**arguments, stride=stride), torchnnx.conv(**arguments, stride=2)
    )
