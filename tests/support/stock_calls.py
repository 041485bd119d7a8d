"""Stock's own spelling of every routed op, in each rank and with each option that changes its way.

A case's `stock` is the call itself, and its `ours` is the same call under `accelerated()`.
"""

import functools

import pytest
import torch
import torch.nn.functional as F

import torchnnx
from support import formulas
from support.op_cases import (
    ACTIVATIONS,
    HEADS,
    IMAGE,
    LINE,
    ROWS,
    SHARED_HEADS,
    VOLUME,
    Case,
    by_running_statistics,
    of_classes,
    on_a_copy,
)

CALLS = []
# For the calls whose derivatives stock lacks or gets wrong: the same from its other ops.
FORMULAS = {}


def add(name, call, *shapes, formula=None, **options):
    call = functools.partial(call, **options)
    CALLS.append(Case(name, torchnnx.accelerated()(call), call, shapes))
    if formula is not None:
        FORMULAS[name] = functools.partial(formula, **options)


def add_by_name(name, call, *shapes):
    """`call(function, *inputs)`, for a function that has a namesake in `formulas`."""
    stock = name.partition("-")[0]
    formula = functools.partial(call, getattr(formulas, stock))
    stock = getattr(F, stock.replace("attention", "scaled_dot_product_attention"))
    add(name, functools.partial(call, stock), *shapes, formula=formula)


ELEMENTS, BLOCK = (2, 3, 4), (2, 2, 3, 4, 4)
for name in (
    *("relu", "relu6", "leaky_relu", "elu", "celu", "selu", "silu", "mish", "hardtanh"),
    *("hardswish", "hardsigmoid", "rrelu"),
):
    formula = ACTIVATIONS[name] if name == "hardsigmoid" else None
    add(name, getattr(F, name), ELEMENTS, formula=formula)
    changed = on_a_copy(getattr(F, name), inplace=True)
    add(f"{name}-inplace", changed, ELEMENTS, formula=formula)
for name in ("gelu", "softplus", "softsign", "softshrink", "tanhshrink", "logsigmoid"):
    add(name, getattr(F, name), ELEMENTS)
for name in ("tanh", "sigmoid", "sin"):
    add(name, getattr(torch, name), ELEMENTS)
    add(f"{name}_", on_a_copy(getattr(torch.Tensor, f"{name}_")), ELEMENTS)
add("tanh_-view", on_a_copy(torch.tanh_, part=(..., slice(1, None))), ELEMENTS)
add("celu_", on_a_copy(F.celu_, 0.5), ELEMENTS)
add("expit", torch.special.expit, ELEMENTS)
add("gelu-tanh", F.gelu, ELEMENTS, approximate="tanh")
add("threshold", F.threshold, ELEMENTS, threshold=0.5, value=0.0)
add("threshold_", on_a_copy(F.threshold_, 0.5, 0.0), ELEMENTS)
add(
    "rrelu-training",
    *(lambda x: F.rrelu(x, 0.25, 0.25, training=True), IMAGE),
    formula=lambda x: F.leaky_relu(x, 0.25),  # a checkpoint of stock's reads slopes not yet drawn
)
add("prelu", F.prelu, IMAGE, (4,))
add("prelu-shared", F.prelu, ROWS, (1,))
add("glu", F.glu, IMAGE, dim=1)

add("linear", F.linear, (2, 3), (4, 3), (4,))
add("linear-3", F.linear, ROWS, (5, 3), (5,))
add("linear-4", F.linear, VOLUME, (2, 5))
add("linear-1", F.linear, (3,), (4, 3), (4,))
add("mm", torch.mm, (2, 3), (3, 4))
add("addmm", torch.addmm, (4,), (2, 3), (3, 4))
add("addmm-row", torch.addmm, (1, 4), (2, 3), (3, 4))
add("matmul", torch.matmul, ROWS, (3, 5))
add("matmul-vector", torch.matmul, (3,), (3, 5))
add("matmul-by-vector", torch.matmul, (5, 3), (3,))
add("matmul-from-the-left", torch.matmul, (5, 4), ROWS)
add("matmul-from-the-left-4", torch.matmul, (2, 3), VOLUME)

for rank, shape in enumerate((LINE, IMAGE, BLOCK), 1):
    channels, window = shape[1], (2,) * rank
    conv, transposed = getattr(F, f"conv{rank}d"), getattr(F, f"conv_transpose{rank}d")
    pools = {name: getattr(F, f"{name}_pool{rank}d") for name in ("max", "avg", "adaptive_avg")}
    for x, suffix in ((shape, f"{rank}d"), (shape[1:], f"{rank}d-unbatched")):
        add(f"conv{suffix}", conv, x, (3, channels, *window), (3,), padding=1)
        add(f"conv{suffix}-same-even", conv, x, (3, channels, *window), padding="same")
        add(f"conv_transpose{suffix}", transposed, x, (channels, 3, *window), (3,), stride=2)
        add(f"max_pool{suffix}", pools["max"], x, kernel_size=2, stride=1)
        add(f"avg_pool{suffix}", pools["avg"], x, kernel_size=2, stride=1)
        add(f"adaptive_avg_pool{suffix}", pools["adaptive_avg"], x, output_size=2)
        add(f"pad{suffix}-reflect", F.pad, x, pad=(1, 2) * rank, mode="reflect")
    add(f"conv{rank}d-same", conv, shape, (2, channels, *[3] * rank), padding="same")
    add(f"conv{rank}d-depthwise", conv, shape, (channels, 1, *window), groups=channels)
    add(f"conv{rank}d-pointwise", conv, shape, (3, channels, *[1] * rank), (3,))
    add(f"adaptive_avg_pool{rank}d-global", pools["adaptive_avg"], shape, output_size=1)
    with_indices = functools.partial(pools["max"], kernel_size=2, return_indices=True)
    add(f"max_pool{rank}d-indices", lambda x, pool=with_indices: pool(x)[0], shape)
    for mode in ("replicate", "circular", "constant"):
        add(f"pad{rank}d-{mode}", F.pad, shape, pad=(1, 2) * rank, mode=mode)
    for mode in ("nearest", "area", ("linear", "bilinear", "trilinear")[rank - 1]):
        add(f"interpolate{rank}d-{mode}", F.interpolate, shape, scale_factor=1.5, mode=mode)
add("interpolate-bicubic", F.interpolate, IMAGE, size=(3, 7), mode="bicubic")
add("interpolate-antialias", F.interpolate, IMAGE, size=(3, 4), mode="bilinear", antialias=True)
add("pad-cropping", F.pad, IMAGE, pad=(-1, 0))
add("unfold", F.unfold, IMAGE, kernel_size=2)
add("unfold-unbatched", F.unfold, LINE, kernel_size=2)
add("fold", F.fold, (2, 8, 6), output_size=(3, 4), kernel_size=2)
add("fold-unbatched", F.fold, (8, 6), output_size=(3, 4), kernel_size=2)
add(
    "convolution",
    lambda x, w, b: torch.convolution(x, w, b, [1, 2], [1, 0], [1, 1], False, [0, 0], 1),
    *(IMAGE, (3, 4, 2, 2), (3,)),
)


for shape in (LINE, IMAGE, BLOCK):
    rank, last, each = len(shape), shape[-1:], shape[1:2]
    add_by_name(f"layer_norm-{rank}", lambda f, x, w, b: f(x, w.shape, w, b), shape, last, last)
    add_by_name(f"rms_norm-{rank}", lambda f, x, w: f(x, w.shape, w, 0.1), shape, last)
    add_by_name(f"group_norm-{rank}", lambda f, x, w, b: f(x, 2, w, b), shape, each, each)
    add_by_name(f"batch_norm-{rank}", lambda f, x, w: f(x, None, None, w, None, True), shape, each)
    add_by_name(f"batch_norm-{rank}-eval", by_running_statistics, shape, each, each)
    add_by_name(
        f"instance_norm-{rank}", lambda f, x, w, b: f(x, None, None, w, b), shape, each, each
    )
add_by_name("layer_norm-bare", lambda f, x: f(x, (4, 3)), ROWS)
add_by_name("rms_norm-bare", lambda f, x: f(x, (4, 3), eps=0.1), ROWS)
add_by_name("batch_norm-2", lambda f, x: f(x, None, None, training=True), (5, 3))
for name in ("softmax", "log_softmax"):
    add(name, getattr(F, name), ROWS, dim=-1)
    add(f"{name}-channels", getattr(torch, name), IMAGE, dim=1)
    add(f"{name}-dtype", getattr(torch.Tensor, name), ROWS, dim=0, dtype=torch.float64)
add_by_name("cross_entropy", of_classes, ROWS)
add_by_name("cross_entropy-soft", lambda f, x, p: f(x, p, reduction="none"), ROWS, ROWS)


def without_any_drop(f, *operands):
    """Dropout changes stock's way, however unlikely it is."""
    return f(*operands) if f is formulas.attention else f(*operands, dropout_p=1e-12)


def attend(f, *operands):
    return f(*operands)


for shape in ((3, 2), ROWS, HEADS, (2, *HEADS)):
    add_by_name(f"attention-{len(shape)}", attend, shape, shape, shape)
add_by_name("attention-mask", attend, HEADS, HEADS, HEADS, (3, 3))
add_by_name("attention-3-mask", attend, ROWS, ROWS, ROWS, (2, 4, 4))
add_by_name("attention-wide-values", attend, HEADS, HEADS, (2, 4, 3, 5))
add_by_name("attention-broadcast", attend, HEADS, (1, 4, 3, 2), (1, 4, 3, 2))
add_by_name("attention-one-head", attend, HEADS, (2, 1, 3, 2), (2, 1, 3, 2))
add_by_name("attention-dropout", without_any_drop, HEADS, HEADS, HEADS)
add_by_name("attention-causal", lambda f, *x: f(*x, is_causal=True), HEADS, HEADS, HEADS)
add_by_name(
    "attention-grouped", lambda f, *x: f(*x, enable_gqa=True), HEADS, SHARED_HEADS, SHARED_HEADS
)


def multi_head(x, memory, weight, bias, out, need_weights):
    options = None, None, False, 0.0, out, None
    result, _ = F.multi_head_attention_forward(
        x, memory, memory, 4, 2, weight, bias, *options, need_weights=need_weights
    )
    return result


for weights in (False, True):
    add(
        f"multi_head_attention-{weights}",
        functools.partial(multi_head, need_weights=weights),
        *((3, 2, 4), (5, 2, 4), (12, 4), (12,), (4, 4)),
        formula=functools.partial(multi_head, need_weights=True),
    )

every_call = pytest.mark.parametrize("call", CALLS, ids=lambda call: call.name)
