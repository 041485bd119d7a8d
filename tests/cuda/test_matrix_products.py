"""The im2col algorithm: its arrangements, its parts and its bound on scratch."""

import pytest
import torch
from support.convolution_reference import Layer
from support.cuda_helpers import PLACEMENTS, placed, small_integers
from support.helpers import backend_in_use

import torchnnx
from torchnnx._base.window import Axis, window_of
from torchnnx._kernels.cuda import convolution
from torchnnx._kernels.cuda.matrices import Arrangement

LAYERS = [
    Layer((9, 8), (3, 3), 4, 8, padding=1, batch=5),
    Layer((16, 20), (3, 2), 3, 2, padding=1),
    Layer((16, 16), (1, 1), 4, 4),
    Layer((6, 6), (1, 1), 2, 3, groups=2, batch=7),
    Layer((12, 11), (3, 3), 2, 4, groups=2, stride=2, padding=((0, 5), (4, 1))),
    Layer((70,), (2,), stride=5, padding=((23, 31),), dilation=2),
    Layer((6, 7, 8), (2, 2, 3), 1, 2, stride=(1, 3, 2), padding=1),
    Layer((4, 4), (4, 4), 4, 1, batch=40),
]


@pytest.fixture
def allocated(monkeypatch):
    """The bytes of each buffer of columns or products."""
    sizes, empty = [], Arrangement.empty

    def recording(*args):
        buffer = empty(*args)
        sizes.append(buffer.nbytes)
        return buffer

    monkeypatch.setattr(Arrangement, "empty", recording)
    return sizes


@pytest.mark.parametrize("layer", LAYERS, ids=str)
@pytest.mark.parametrize("scratch", [2**27, 20000, 4000, 300, 1])
def test_exact_in_any_amount_of_scratch(layer, scratch, allocated, monkeypatch):
    monkeypatch.setattr(convolution, "SCRATCH_BYTES", scratch)
    for dtype, placement in zip([torch.float32, torch.float16] * 2, PLACEMENTS, strict=True):
        tensors = [placed(small_integers(like, dtype), placement) for like in layer.tensors()]
        results = zip(layer.ours(*tensors, "im2col"), layer.naive(*tensors), strict=True)
        for actual, expected in results:
            assert torch.equal(actual, expected.to(dtype))
    assert max(allocated, default=0) <= scratch
    assert allocated or scratch < 4000


@pytest.mark.parametrize("placement", PLACEMENTS[:2])
def test_pre_activation_in_parts(placement, monkeypatch):
    monkeypatch.setattr(convolution, "SCRATCH_BYTES", 4000)
    layer = LAYERS[0]
    x, weight, bias, y = layer.tensors(layout=placement, requires_grad=True)
    options = {"padding": 1, "algorithm": "im2col"}
    fused = torchnnx.conv(x, weight, bias, activation="tanh", **options)
    unfused = torchnnx.conv(x, weight, bias, **options).tanh()
    torch.testing.assert_close(*[(z, torch.autograd.grad(z, x, y)) for z in (fused, unfused)])


def test_half_types_round_once_across_parts(monkeypatch):
    monkeypatch.setattr(convolution, "SCRATCH_BYTES", 24)
    ones = torch.ones(513, 1, 1, dtype=torch.bfloat16)
    assert torchnnx.conv_filter_grad(ones, ones, 1, algorithm="im2col").item() == 512


def test_the_bindings_check_their_operands():
    x, columns, window = torch.ones(2, 3, 5), torch.ones(2, 3, 4, 2), window_of([Axis(5, 4, 2)])
    for wrong in (columns[:1], columns[:, :2], columns[:, :, :3], columns[..., :1], x[0, 0, 0]):
        with pytest.raises(ValueError, match="columns"):
            backend_in_use().unfold(wrong, x, window)
        with pytest.raises(ValueError, match="columns"):
            backend_in_use().fold(x, wrong, None, window)
    for wrong in (x[:1], x[:, :2], x[..., :4], x.double()):
        with pytest.raises(ValueError, match="sums"):
            backend_in_use().finish(x, None, wrong, None, None, None, 0.0, 0.0)
        with pytest.raises(ValueError, match="z "):
            backend_in_use().finish(x, wrong, x, None, None, "tanh", 0.0, 0.0)
