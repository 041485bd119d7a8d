import pytest
import torch
from support.convolution_reference import Layer


@pytest.mark.parametrize(
    "layer",
    [
        Layer((16, 16), (3, 3), 64, 64, padding=1),
        Layer((14, 14), (3, 3), 256, 64, padding=1),
        Layer((24, 24), (3, 3), 64, 64, padding=4, dilation=4),
        Layer((32, 32), (4, 4), 32, 64, stride=2, padding=1),
    ],
    ids=str,
)
def test_winograd_is_no_less_accurate_than_a_direct_sum(isa, layer):
    tensors = layer.tensors(dtype=torch.float32)
    winograd, direct = layer.ours(*tensors, "auto"), layer.ours(*tensors, "im2col")
    for fast, plain, exact in zip(winograd, direct, layer.naive(*tensors), strict=True):
        assert not torch.equal(fast, plain)
        assert (fast - exact).norm() <= (plain - exact).norm()
