import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from support.strategies import (
    assert_adjoint,
    assert_reproducible,
    assert_rounded,
    batches,
    between,
    floats,
    for_all,
    operands,
    thread_counts,
)

import torchnnx

SIZES = st.sampled_from([1, 2, 3, 5, 8, 9, 17, 20])
PADDINGS = ["constant", "reflect", "replicate", "circular"]


@for_all(
    mode=st.sampled_from(["nearest", "linear", "bicubic", "antialias", "area", *PADDINGS]),
    batch=batches,
    channels=st.sampled_from([1, 2, 3, 8, 19, 70]),
    axes=st.lists(st.tuples(SIZES, SIZES), min_size=1, max_size=3),
    dtype=floats,
    drawn=operands,
    thread_count=thread_counts,
    cut=between(0, 7),
)
def test_resampling(mode, batch, channels, axes, dtype, drawn, thread_count, cut):
    axes = (axes * 2)[:2] if mode in ("bicubic", "antialias") else axes
    inputs, outputs = zip(*axes, strict=True)
    x = drawn[0].make((batch, channels if len(axes) < 3 else channels % 5, *inputs), dtype)

    def op(space, x):
        if mode in PADDINGS:
            return space.pad(x, [n for i, o in axes[::-1] for n in (o % i, (o + 1) % i)], mode)
        if mode == "nearest":  # by factors that every dtype rounds alike
            return space.interpolate(x, scale_factor=[1 + o % 2 for o in outputs])
        if mode == "antialias" and space is F:  # whose pass down a single column is wrong
            for size in outputs[::-1]:
                x = F.interpolate(x, (x.shape[2], size), mode="bilinear", antialias=True).mT
            return x
        linear = ["linear", "bilinear", "trilinear"][len(axes) - 1]
        name = linear if mode in ("linear", "antialias") else mode
        return space.interpolate(x, outputs, mode=name, antialias=mode == "antialias")

    if x.numel() == 0:
        assert op(torchnnx, x).numel() == 0
        return
    exact = op(F, x.double().contiguous())
    y = drawn[1].make(exact.shape, dtype)

    def run(samples):
        leaf = x[samples].detach().requires_grad_()
        result = op(torchnnx, leaf)
        return result.detach(), *torch.autograd.grad(result, leaf, y[samples])

    results, terms = run(slice(None)), 8 * sum(inputs) + 64  # a position is rounded as well
    assert_rounded(results[0], exact, terms)
    assert_adjoint((results[0], y), (results[1], x), terms=terms)
    assert_reproducible(run, results, thread_count, batch, cut, per_sample=2)
