"""On a large tensor, the derivatives of leaky_relu read recorded signs."""

import math

import pytest
import torch
import torch.nn.functional as F
from support.helpers import (
    FLOATS,
    LAYOUTS,
    assert_same_bits,
    assert_same_derivatives,
    laid_out,
    random,
    threads,
)
from torch.autograd import forward_ad, grad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchnnx
from torchnnx._kernels import backend

SHAPE = (3, 5, 271, 263)  # over 2 MiB in every dtype, and no whole number of blocks
WRAPS = {
    "plain": lambda op, *args: op(*args),
    "checkpointed": lambda op, *args: checkpoint(op, *args, use_reentrant=False),
}


def to_order_2(op, x, first, second):
    x, first = x.detach().requires_grad_(), first.detach().requires_grad_()
    y = op(x)
    (gradient,) = grad(y, x, first, create_graph=True)
    return y, gradient, *grad(gradient, (x, first), second)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("layout", "cotangent_layout", "slope"),
    [
        ("contiguous", "contiguous", 0.2),
        ("channels_last", "channels_last", -0.5),
        ("contiguous", "channels_last", 3.0),
        ("strided", "contiguous", 0.2),
    ],
)
def test_the_bits_are_those_of_small_pieces(isa, dtype, layout, cotangent_layout, slope):
    x = random(*SHAPE, dtype=dtype)
    x.view(-1)[-4:] = x.view(-1)[:4] = torch.tensor([0.0, -0.0, math.inf, -math.inf])
    tensors = laid_out(x, layout), *random(2, *SHAPE, dtype=dtype)
    tensors = tensors[0], *[laid_out(each, cotangent_layout) for each in tensors[1:]]

    def op(x):
        return torchnnx.leaky_relu(x, slope)

    with threads(3):
        whole = to_order_2(op, *tensors)
    for part in (slice(0, 20), slice(-20, None)):
        pieces = to_order_2(op, *[tensor[:, :, part] for tensor in tensors])
        for actual, expected in zip(whole, pieces, strict=True):
            assert_same_bits(actual[:, :, part], expected)
    assert_close(whole, to_order_2(lambda x: F.leaky_relu(x, slope), *tensors))


def test_each_pass_reads_the_signs(monkeypatch):
    recorded, kernel = [], backend.cpu.signed_scale
    monkeypatch.setitem(backend.by_device, "cpu", backend.cpu)
    monkeypatch.setattr(
        backend.cpu, "signed_scale", lambda *args: (recorded.append(args[-1]), kernel(*args))
    )
    to_order_2(torchnnx.leaky_relu, *random(3, *SHAPE, dtype=torch.float32))
    assert recorded == [True, False, False]


@pytest.mark.parametrize("layout", LAYOUTS[:2])
@pytest.mark.parametrize("wrap", WRAPS.values(), ids=WRAPS)
def test_third_derivatives(layout, wrap):
    assert_same_derivatives(
        lambda x: wrap(torchnnx.leaky_relu, x.sin()),
        lambda x: torch.where(x.sin() > 0, x.sin(), 0.01 * x.sin()),
        [random(*SHAPE, layout=layout)],
        order=3,
    )


def test_zeros_stay_on_the_graph():
    x, cotangent = random(*SHAPE, requires_grad=True), random(*SHAPE, requires_grad=True)
    (result,) = grad(torchnnx.leaky_relu(x), x, cotangent, create_graph=True)
    for _ in range(3):
        (result,) = grad(result.sum(), x, create_graph=True)
        assert not result.any()
    assert not grad(result.sum(), cotangent)[0].any()


@pytest.mark.parametrize("wrap", WRAPS.values(), ids=WRAPS)
def test_batched_and_dual_cotangents(wrap):
    x, cotangents = random(*SHAPE, requires_grad=True), random(2, *SHAPE)
    y, expected = wrap(torchnnx.leaky_relu, x, 0.5), torch.where(x > 0, cotangents, cotangents / 2)
    assert_close(grad(y, x, cotangents, is_grads_batched=True, retain_graph=True)[0], expected)
    with forward_ad.dual_level():
        (dual,) = grad(y, x, forward_ad.make_dual(*[each.clone() for each in cotangents]))
        assert_close(torch.stack(forward_ad.unpack_dual(dual)), expected)


def test_the_kernel_refuses_tensors_that_do_not_fit():
    x, signs = torch.ones(4, 200), torch.zeros(128, dtype=torch.uint8)
    for arguments in (
        (x.clone(), signs[:127], x),
        (x.clone(), signs.float(), x),
        (x[:3].clone(), signs, x),
        (x.t().contiguous().t(), signs, x),
        (x.clone(), signs, x[:1].expand(4, 200)),
    ):
        with pytest.raises(ValueError, match="signed_scale"):
            backend.cpu.signed_scale(*arguments, 0.5, True)
