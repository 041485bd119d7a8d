import math

import numpy as np
import pytest
import torch
from support import pooling_reference as reference
from support.helpers import LAYOUTS, assert_same_bits, laid_out, random

from torchnnx import lpnormpool, maxpool, meanpool
from torchnnx._base.window import make_window, window_of
from torchnnx._kernels import backend, composed

ops = torch.ops.torchnnx
FUNCTIONS = {
    "maxpool": maxpool,
    "meanpool": meanpool,
    "lpnormpool": lambda x, **options: lpnormpool(x, 2, **options),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize(
    ("shape", "options", "error", "message"),
    [
        ((4, 4), {}, ValueError, r"x has shape \(4, 4\).*Pass a sequence"),
        ((1, 1, 2, 2, 2, 2), {}, ValueError, "1 to 3 spatial axes"),
        ((4,), {"kernel_size": (2, 2)}, ValueError, r"kernel_size is \(2, 2\)"),
        ((2, 2, 2, 2), {"kernel_size": (2,) * 4}, ValueError, "1 to 3 entries"),
        ((1, 1, 4), {"kernel_size": ()}, ValueError, "1 to 3 entries"),
        ((1, 1, 4), {"kernel_size": 2.0}, TypeError, "kernel_size .* got 2.0"),
        ((1, 1, 4), {"kernel_size": True}, TypeError, "kernel_size .* got True"),
        ((1, 1, 4), {"kernel_size": (2.0,)}, TypeError, "kernel_size .* got 2.0"),
        ((1, 1, 4), {"kernel_size": 0}, ValueError, "kernel_size must be at least 1, got 0"),
        ((1, 1, 4), {"kernel_size": 5}, ValueError, "kernel_size 5"),
        ((1, 1, 4), {"stride": 0}, ValueError, "stride must be at least 1"),
        ((1, 1, 4), {"stride": (1, 1)}, ValueError, "stride has 2 entries"),
        ((1, 1, 4), {"padding": -1}, ValueError, "padding must be at least 0"),
        ((1, 1, 4), {"padding": "full"}, ValueError, "padding .* got 'full'"),
        ((1, 1, 4), {"padding": 2**62}, ValueError, "expected fewer than"),
        ((1, 1, 4), {"dilation": None}, TypeError, "dilation .* got None"),
        ((1, 1, 4), {"ceil_mode": "yes"}, TypeError, "ceil_mode .* got 'yes'"),
        ((1, 1, 0), {}, ValueError, "at least 1 on every axis"),
    ],
)
def test_wrong_windows(name, shape, options, error, message):
    FUNCTIONS[name](torch.ones(1, 1, 4))  # a remembered call must not let a wrong one pass
    with pytest.raises(error, match=f"^{name}: .*{message}"):
        FUNCTIONS[name](torch.ones(shape), **options)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_wrong_tensors(name):
    x = torch.ones(1, 1, 4)
    wrong = [x.tolist(), x.to(torch.complex64), x.to_sparse(), x.to(torch.uint16)]
    for value in wrong if name == "maxpool" else [*wrong, x.long(), x.bool()]:
        with pytest.raises(TypeError, match=f"^{name}: x "):
            FUNCTIONS[name](value)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: maxpool(x, return_indices=None), TypeError, "return_indices"),
        (lambda x: maxpool(x, 2**31, 1, "same"), ValueError, r"fewer than 2\*\*31"),
        (lambda x: meanpool(x, 2, 2, 0, False), TypeError, "dilation"),
        (lambda x: meanpool(x, count_include_pad=2), TypeError, "count_include_pad"),
        (lambda x: meanpool(x, divisor_override=0), ValueError, "divisor_override is 0"),
        (lambda x: meanpool(x, divisor_override=2**70), ValueError, "divisor_override"),
        (lambda x: meanpool(x, divisor_override=1.5), TypeError, "divisor_override"),
        (lambda x: lpnormpool(x, 0.5), ValueError, "p must be at least 1.*0.5"),
        (lambda x: lpnormpool(x, math.nan), ValueError, "p must be at least 1"),
        (lambda x: lpnormpool(x, "2"), TypeError, "p must be a number"),
        (lambda x: lpnormpool(x, True), TypeError, "p must be a number"),
        (lambda x: lpnormpool(x, x), TypeError, "p must be a number"),
    ],
)
def test_wrong_options(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(1, 1, 4))


def test_other_spellings_of_numbers():
    x = random(1, 2, 6, 6)
    expected = lpnormpool(x, 2, 3, 2)
    for kernel_size in (np.int64(3), [3, 3], torch.Size([3, 3]), np.array([3, 3])):
        assert_same_bits(lpnormpool(x, np.float32(2), kernel_size, np.int32(2)), expected)


@pytest.mark.parametrize("layout", LAYOUTS[:2])
@pytest.mark.parametrize("kernel", [3, 7, 17])
@pytest.mark.parametrize("channels", [1, 19])
def test_winners_that_are_no_real_tap_are_ignored(layout, kernel, channels, isa):
    size, options = (5, 6), (kernel, 2, kernel // 2 + 1)
    geometry = make_window("", size, *options, 1).numbers(), layout == "channels_last"
    offsets, _ = reference.windows(size, *options)
    x = random(2, channels, *size, layout=layout, requires_grad=True)
    y, real_winners = ops.maxpool(x, *geometry)
    winners = torch.randint(-3, kernel**2 + 3, y.shape)
    winners.view(-1)[::7] = torch.randint(-(2**31), 2**31, y.shape).view(-1)[::7]
    winners = laid_out(winners.to(real_winners.dtype), layout)

    numbers = winners.long()
    indices = offsets.expand(*y.shape, -1).gather(-1, numbers.clamp(0, kernel**2 - 1)[..., None])
    indices = indices[..., 0].masked_fill((numbers < 0) | (numbers >= kernel**2), -1)
    gathered = x.flatten(2).gather(2, indices.clamp(min=0).flatten(2)).view(y.shape) * (
        indices >= 0
    )
    cotangent = random(*y.shape)
    assert torch.equal(ops.maxpool_indices(winners, *geometry), indices)
    assert torch.equal(ops.maxpool_gather(x, winners, x, *geometry), gathered)
    torch.testing.assert_close(
        ops.maxpool_scatter(cotangent, winners, x, *geometry),
        *torch.autograd.grad(gathered, x, cotangent),
    )


@pytest.mark.parametrize(
    "window", [(4, 9, 2, 2, 1, 0, 0), (40, 1, 2, 2, 1, 0, 0), (4, 3, 2, 2**40, 2**40, 2**40, 0)]
)
def test_windows_whose_output_size_is_not_the_usual_one(window, isa):
    x = random(2, 3, window[0])
    y, winners = ops.maxpool(x, window, False)
    expected = torch.empty_like(y), torch.empty_like(winners)
    composed.maxpool(*expected, x, window_of([window]))
    torch.testing.assert_close((y, winners), expected, rtol=0, atol=0)
    composed.meanpool_transpose(x, winners.double(), window_of([window]), True, 0)
    torch.testing.assert_close(ops.meanpool_transpose(winners.double(), window, False, True, 0), x)


def test_the_binary_refuses_tensors_that_do_not_fit():
    with torch.device("cpu"):
        x, y = torch.ones(2, 3, 4, 4), torch.ones(2, 3, 2, 2)
    binary, winners, window = backend.cpu, y.byte(), make_window("", (4, 4), 2, 2, 0, 1)
    for call in (
        lambda: binary.maxpool(y, winners, x[..., :3], window),
        lambda: binary.maxpool(y, winners[:1], x, window),
        lambda: binary.maxpool(y, winners.int(), x, window),
        lambda: binary.maxpool(y, None, x, window_of(window.axes()[:1])),
        lambda: binary.maxpool(y, None, laid_out(x, "channels_last"), window),
        lambda: binary.maxpool_gather(y, x.double(), winners, window),
        lambda: binary.maxpool_scatter(x, y[:, :2], winners, window),
        lambda: binary.maxpool_scatter(x.int(), y.int(), winners, window),
        lambda: binary.maxpool_indices(y.int(), winners, window),
        lambda: binary.meanpool(y, x[..., :0], window._replace(input=(4, 0)), True, 0),
        lambda: binary.meanpool_transpose(x, y[:1].expand(y.shape), window, True, 0),
        lambda: binary.lpnormpool(y, y, x, window, math.nan),
        lambda: binary.lpnormpool(y.half(), y.half(), x.half(), window, 2),
        lambda: binary.power_gather(y, y, x, None, window, 2, False),
        lambda: binary.power_scatter(x, y, x, x, window, 2, False),
    ):
        with pytest.raises(ValueError):
            call()
