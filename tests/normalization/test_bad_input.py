import pytest
import torch

import torchnnx as nx

ERRORS = """
layer_norm(x, 5) | end in normalized_shape
layer_norm(x, ()) | one or more
layer_norm(x, (1, 2, 3, 4)) | end in normalized_shape
layer_norm(x, 4.0) | normalized_shape must be an int
layer_norm(x, 4, v) | weight has shape
layer_norm(x, 4, None, x[0, 0].double()) | bias has dtype
layer_norm(x, 4, x[0, 0].to("meta")) | one device
layer_norm(x, 4, eps=-1) | eps must be at least 0
layer_norm(x, 4, eps=None) | eps must be a number
rms_norm(x.long(), 4) | x has dtype
group_norm(x, 2) | multiple of num_groups
group_norm(x, 0) | num_groups must be at least 1
group_norm(v, 1) | expected .N, C
batch_norm(x, None, None) | expected both
batch_norm(x, v, None, training=True) | expected both
batch_norm(x, v, v[:2], training=True) | running_var has shape
batch_norm(x[:1, :, :1], v, v, training=True) | more than one value
batch_norm(x, v, v, training="yes") | training must be True or False
batch_norm(x, v, v, training=True, momentum=None) | momentum must be a number
batch_norm(x, v, v.clone().requires_grad_(), training=True) | must not require a gradient
instance_norm(x[..., :1]) | more than one value
instance_norm(x, use_input_stats=False) | expected both
softmax(x, 3) | expected -3 to 2
log_softmax(x, None) | dim must be an int
softmax([1.0]) | must be a torch.Tensor
""".strip().splitlines()


@pytest.mark.parametrize("line", ERRORS)
def test_the_error_names_the_cause_and_nothing_changes(line):
    call, message = line.split(" | ")
    x, v = torch.randn(2, 3, 4), torch.ones(3)
    with pytest.raises((TypeError, ValueError), match=f"^{call.partition('(')[0]}: .*{message}"):
        eval(call, {**vars(nx), "x": x, "v": v})
    assert v.tolist() == [1, 1, 1]
