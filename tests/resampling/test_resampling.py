"""Values against stock. The gradient is the transpose of the forward pass, which stock's is not."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from support.helpers import FLOATS, assert_same_bits, check_derivatives, random, threads
from torch.testing import assert_close

import torchnnx as nx

layouts = pytest.mark.parametrize("layout", ["contiguous", "channels_last"])


def assert_as_stock(ours, stock, x, atol=1e-12):
    actual, expected = ours(x.requires_grad_()), stock(x)
    assert_close(actual, expected, rtol=0, atol=atol)
    if x.is_cpu and min(*x.shape, *actual.shape) > 1:
        assert actual.stride() == expected.stride()
    cotangent, direction = torch.randn_like(actual), torch.randn_like(x)
    (gradient,) = torch.autograd.grad(actual, x, cotangent)
    change = ours(direction) - ours(0 * direction)
    assert_close(
        (gradient * direction).sum(), (cotangent * change).sum(), rtol=1e3 * atol, atol=1e3 * atol
    )


MODES = [
    *[
        (rank, {"mode": mode})
        for mode in ("nearest", "nearest-exact", "area")
        for rank in (1, 2, 3)
    ],
    *[
        (rank, {"mode": mode, "align_corners": aligns})
        for rank, mode in ((1, "linear"), (2, "bilinear"), (3, "trilinear"), (2, "bicubic"))
        for aligns in (False, True)
    ],
    *[
        (2, {"mode": mode, "align_corners": aligns, "antialias": True})
        for mode in ("bilinear", "bicubic")
        for aligns in (False, True)
    ],
]
RESIZES = [{"scale_factor": factor} for factor in (2, 3, 0.5, 1.7, 0.37)]
RESIZES += [{"size": size} for size in (1, 5, 7, 19)]
RESIZES += [{"scale_factor": 1.7, "recompute_scale_factor": True}]


@pytest.mark.parametrize(("rank", "options"), MODES, ids=str)
@layouts
@pytest.mark.parametrize(("dtype", "atol"), [(torch.float64, 1e-12), (torch.float32, 2e-5)])
def test_interpolate(rank, options, layout, dtype, atol, isa):
    for resize, channels in itertools.product(RESIZES, (3, 20)):
        x = random(2, channels, *(13, 7, 6)[:rank], dtype=dtype, layout=layout)
        ours, stock = (lambda x, s=s, r=resize: s.interpolate(x, **r, **options) for s in (nx, F))
        assert_as_stock(ours, stock, x, atol)


def test_lanczos():
    x = random(1, 1, 1, 40)
    offsets = (torch.arange(40, dtype=x.dtype) + 0.5 - 2 * torch.arange(20)[:, None] - 1) / 2
    weights = offsets.sinc() * (offsets / 3).sinc() * (offsets.abs() < 3)
    expected = x @ (weights / weights.sum(1, keepdim=True)).T
    assert_close(nx.interpolate(x, (1, 20), mode="lanczos", antialias=True), expected)


def test_the_gradient_is_the_transpose_where_stock_s_is_not():
    x = torch.tensor([[[3.0, 4.0]]], requires_grad=True)
    y = nx.interpolate(x, scale_factor=1.25)
    assert y.tolist() == [[[3, 3]]] and torch.autograd.grad(y.sum(), x)[0].tolist() == [[[2, 0]]]


@pytest.mark.parametrize(("rank", "options"), MODES, ids=str)
@pytest.mark.parametrize(("dtype", "atol"), [(torch.float64, 1e-11), (torch.float32, 2e-5)])
def test_long_lines(rank, options, dtype, atol, isa):
    """They are cut into pieces, and few of them take another path than many."""
    sizes = [(20_000, 7_000), (7_000, 20_000), (130, 259), (259, 3), (3, 700), (2, 5_000)]
    for (inputs, outputs), channels in itertools.product(sizes, (1, 25)):
        if channels * max(inputs, outputs) > 20_000 or (inputs > 999 and dtype == torch.float64):
            continue  # large, or so far along that stock's float64 picks its inputs in float32
        x, size = random(1, channels, *(2, 3, inputs)[-rank:], dtype=dtype), (3, 2, outputs)[-rank:]
        ours, stock = (lambda x, s=s, n=size: s.interpolate(x, n, **options) for s in (nx, F))
        assert_as_stock(ours, stock, x, atol)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "linear", "area"])
@pytest.mark.parametrize("sizes", [(50_000, 18_001), (18_001, 50_000), (50_000, 37), (70, 50_000)])
def test_a_line_alone_is_resampled_as_beside_others(mode, sizes, isa):
    """As the first column of an image, a line takes the general path."""
    line, cotangent = random(1, 2, sizes[0], requires_grad=True), random(1, 2, sizes[1])
    alone = nx.interpolate(line, sizes[1], mode=mode)
    image = line[..., None].expand(-1, -1, -1, 2)
    beside = nx.interpolate(image, (sizes[1], 2), mode=mode.replace("lin", "bilin"))[..., 0]
    assert_close(alone, beside, rtol=0, atol=1e-12)
    assert_close(*[torch.autograd.grad(y, line, cotangent) for y in (alone, beside)])


def test_far_along_a_float64_line_positions_are_exact():
    """Stock rounds them to float32 before it picks the inputs, and is off by up to 0.004 here."""
    y = nx.interpolate(torch.arange(100_000.0).double()[None, None], 137_003, None, "linear", True)
    assert_close(y[0, 0], torch.linspace(0, 99_999, 137_003, dtype=y.dtype), rtol=0, atol=1e-9)


def test_nearest_where_stock_s_kernels_disagree():
    row = torch.tensor([[[[1.0, 2.0]]]])
    assert nx.nn.Upsample(scale_factor=1.25)(row).tolist() == [[[[1, 2]]]]
    if row.is_cpu:
        assert nx.interpolate(row[0], 41, mode="nearest-exact")[0, 0, 20] == 2


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("layout", ["contiguous", "channels_last", "channels_last with gaps"])
@pytest.mark.parametrize("dtype", FLOATS)
def test_nearest_picks_stock_s_inputs(mode, rank, layout, dtype):
    resizes = [{"size": (2, 2, size)[-rank:]} for size in (6, 41, 47, 82, 126, 127, 166)]
    resizes += [{"scale_factor": (1, 1, f)[-rank:]} for f in (0.7, 1.005, 1.25, 1.7, 2.005, 2.1)]
    for size, channels in itertools.product((2, 10, 14, 26, 140), (3, 4)):
        x = random(
            1,
            channels + ("gaps" in layout),
            *(2, 2, size)[-rank:],
            dtype=dtype,
            layout=layout.split()[0],
        )
        x = x[:, :channels].requires_grad_()
        for resize in resizes:
            y = nx.interpolate(x, **resize, mode=mode)
            assert torch.equal(y, F.interpolate(x, **resize, mode=mode))
            if dtype == torch.float64:
                (copies,) = torch.autograd.grad(y.sum(), x)
                assert_close((copies * x).sum(), y.sum())


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_every_padding_of_a_short_axis(mode):
    """Stock is the judge of what may be refused, too."""
    for size, low, high in itertools.product([1, 2, 5, 12], range(-4, 6), range(-4, 6)):
        x, kept = random(2, 3, size), size + min(low, 0) + min(high, 0)
        ours, stock = (lambda x, s=s, p=(low, high): s.pad(x, p, mode) for s in (nx, F))
        if mode == "circular" and kept < max(low, high) <= size and size + low + high > 0:
            # Stock's copies overlap here, and some read memory that was never set.
            first, places = max(-low, 0), torch.arange(size + low + high) - max(low, 0)
            if kept > 0:
                assert_as_stock(ours, lambda x, at=first + places % kept: x[..., at], x)
                continue
        else:
            try:
                stock(x)
            except RuntimeError:
                pass
            else:
                assert_as_stock(ours, stock, x)
                continue
        with pytest.raises(ValueError, match=r"^pad: "):
            ours(x)


def test_a_circular_padding_may_wrap_more_than_its_cropping_leaves():
    x = torch.arange(8.0).view(1, 2, 4)
    assert nx.pad(x, (-2, 3), "circular").tolist() == [[[2, 3, 2, 3, 2], [6, 7, 6, 7, 6]]]


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
@pytest.mark.parametrize(
    ("shape", "amounts"),
    [
        ((1, 5000, 2), (1, 1)),
        ((1, 2, 5000, 2), (1, 1, 1, 1)),
        ((1, 2, 5000, 2), (0, 0, 1, 1)),
        ((3, 700, 3, 2), (1, 0, 2, 1)),
        ((2, 90, 3, 2, 3), (2, 1, 0, 1, 1, 2)),
        ((1, 2, 3, 900, 5), (2, -1, -1, 70, 1, 2)),
        ((1, 2, 20_000), (9000, 300)),
    ],
    ids=str,
)
def test_padding_of_many_short_lines_or_of_long_ones(mode, shape, amounts, isa):
    value = 1.5 if mode == "constant" else None
    ours, stock = (lambda x, s=s: s.pad(x, amounts, mode, value) for s in (nx, F))
    assert_as_stock(ours, stock, random(*shape))


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
@pytest.mark.parametrize(
    "shape", [(2, 3, 6, 40), (3, 6, 5), (2, 17, 4, 6, 5), (2, 4, 6, 5)], ids=str
)
@layouts
def test_padding_of_several_axes(mode, shape, layout, isa):
    rank = 2 if shape[-1] == 40 or len(shape) == 3 else 3
    amounts, value = (1, 2, 3, -1, 0, 2)[: 2 * rank], -1.5 if mode == "constant" else None
    ours, stock = (lambda x, s=s: s.pad(x, amounts, mode, value) for s in (nx, F))
    assert_as_stock(ours, stock, random(*shape, layout=layout))


@pytest.mark.parametrize("rank", range(6))
@pytest.mark.parametrize("value", [2.0, -math.inf])
@layouts
def test_constant_padding_of_any_axes(rank, value, layout):
    amounts, x = (1, 0, 0, 2, -1, 1, 2, 1, 1, -1)[: 2 * rank], random(2, 3, 4, 2, 3, layout=layout)
    actual, expected = (s.pad(x.requires_grad_(), amounts, value=value) for s in (nx, F))
    assert_close(actual, expected, check_stride=True)
    cotangent = torch.randn_like(actual)
    assert_close(*[torch.autograd.grad(y, x, cotangent) for y in (actual, expected)])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("mode", ["constant", "reflect"])
def test_copies_keep_special_values(dtype, mode):
    x = torch.tensor([-0.0, math.inf, 1, -math.inf], dtype=dtype).repeat(2, 3, 5, 5)
    assert_same_bits(nx.pad(x, (2, 1, 1, 1), mode), F.pad(x, (2, 1, 1, 1), mode))
    assert_same_bits(nx.interpolate(x, scale_factor=2), F.interpolate(x, scale_factor=2))


def test_empty_tensors():
    x = random(0, 2, 3, requires_grad=True)
    for y in (nx.interpolate(x, 5), nx.adaptive_meanpool(x, 2), nx.pad(x, (1, 1), "reflect")):
        assert torch.autograd.grad(y.sum(), x)[0].shape == x.shape and len(y) == 0
    assert nx.pad(torch.empty(0), (1, 1), value=3).tolist() == [3, 3]
    assert nx.adaptive_meanpool(random(1, 2, 3), 0).shape == (1, 2, 0)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("size", [1, 3, 4, 12, 17])
@layouts
def test_adaptive_meanpool(rank, size, layout, isa):
    x, stock = (
        random(2, 5, *(12, 8, 4)[:rank], layout=layout),
        getattr(F, f"adaptive_avg_pool{rank}d"),
    )
    assert_as_stock(lambda x: nx.adaptive_meanpool(x, size), lambda x: stock(x, size), x)
    sizes = (size, None, 3)[:rank]
    assert_close(nx.adaptive_meanpool(x[0], sizes), stock(x[0], sizes))


OPS = {
    "bicubic": lambda x: nx.interpolate(x, scale_factor=1.6, mode="bicubic"),
    "nearest": lambda x: nx.interpolate(x, scale_factor=1.7),
    "bilinear": lambda x: nx.interpolate(x, scale_factor=0.7, mode="bilinear"),
    "antialias": lambda x: nx.interpolate(x, 3, mode="bilinear", antialias=True),
    "constant": lambda x: nx.pad(x, (1, 2, -1, 1), value=2),
    "reflect": lambda x: nx.pad(x, (1, 2, 3, 1), "reflect"),
    "replicate": lambda x: nx.pad(x, (1, 2, 3, 1), "replicate"),
    "adaptive": lambda x: nx.adaptive_meanpool(x, (3, 4)),
}
every_op = pytest.mark.parametrize("op", OPS.values(), ids=OPS)


@every_op
@layouts
def test_gradcheck(op, layout):
    check_derivatives(op, [random(2, 3, 5, 7, layout=layout, requires_grad=True)])


@every_op
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@layouts
def test_half_types_sum_in_float32(op, dtype, layout):
    x = random(2, 8, 50, 70, dtype=dtype, layout=layout, requires_grad=True)
    y, wide = op(x), op(x.float())
    assert_same_bits(y, wide.to(dtype))
    assert_same_bits(*[torch.autograd.grad(each, x, y.to(each.dtype))[0] for each in (y, wide)])


@every_op
@pytest.mark.parametrize("shape", [(5, 7, 50, 70), (1, 1, 4, 30_000)], ids=str)
@layouts
def test_the_same_bits_on_any_threads_and_in_any_batch(op, shape, layout):
    def run(x):
        y = op(x.requires_grad_())
        return y, *torch.autograd.grad(y, x, y)

    x = random(*shape, dtype=torch.float32, layout=layout)
    with threads(1):
        expected, alone = run(x), run(x[:1])
    with threads(7):
        for actual, together, first in zip(run(x), expected, alone, strict=True):
            assert_same_bits(actual, together)
            assert_same_bits(first, together[:1])


@pytest.mark.parametrize("name", ["reflect", "replicate", "adaptive"])
def test_a_gradient_has_zero_derivatives_where_stock_s_has(name):
    x = random(1, 2, 5, 7, requires_grad=True)
    (slope,) = torch.autograd.grad(OPS[name](x).sum(), x, create_graph=True)
    assert_close(torch.autograd.grad(slope.square().sum(), x), (torch.zeros_like(x),))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("interpolate(x)", "one of size and scale_factor"),
        ("interpolate(x, 2, 2)", "one of size and scale_factor"),
        ("interpolate(x, (2, 2, 2))", "3 entries"),
        ("interpolate(x, 2.5)", "size must be an int"),
        ("interpolate(x, 0)", "positive"),
        ("interpolate(x, scale_factor=float('nan'))", "positive and finite"),
        ("interpolate(x, 2, mode='linear')", "x has 4 axes"),
        ("interpolate(x, 2, mode='cubic')", "mode must be one of"),
        ("interpolate(x, 2, align_corners=False)", "align_corners=None"),
        ("interpolate(x, 2, antialias=True)", "antialias expects"),
        ("interpolate(x, 2, mode='lanczos')", "expects antialias"),
        ("interpolate(x, 2, recompute_scale_factor=True)", "expects scale_factor"),
        ("pad(x, 1)", "sequence of ints"),
        ("pad(x, (1, 2, 3))", "3 entries"),
        ("pad(x, (1, 1), 'reflect', 2)", "no value"),
        ("pad(x, (5, 1), 'reflect')", "at most 4"),
        ("pad(x.long(), (1, 1))", "x has dtype"),
        ("adaptive_meanpool(x[0, 0], 2)", "one to three axes"),
        ("adaptive_meanpool(x, -1)", "at least 0"),
        ("adaptive_meanpool(x[..., :0], 1)", "no empty pooled axis"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=f"^{call.partition('(')[0]}: .*{message}"):
        eval(call, {**vars(nx), "x": torch.ones(2, 3, 4, 5)})


def test_antialiasing_a_single_column():
    """Stock repeats the first output."""
    column = torch.tensor([0.0, 1.0]).view(1, 1, 2, 1)
    y = nx.interpolate(column, (3, 1), mode="bilinear", antialias=True)
    assert y.flatten().tolist() == [0, 0.5, 1]
