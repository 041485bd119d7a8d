"""The families of `bench --shapes`: what each one computes on a drawn shape, and known extremes."""

import functools
import math
from collections.abc import Callable, Sequence
from random import Random
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import torch.nn.grad
from torch import Tensor

import torchnnx
from torchnnx.bench import shapes_geometry as draws
from torchnnx.bench.shapes_geometry import Axis, Geometry, Sizes, spelled

Op = Callable[..., Any]  # from tensors to a tensor, or to a tuple of them

ACTIVATIONS = (
    *("relu", "relu6", "leaky_relu", "hardtanh", "hardsigmoid", "hardswish", "softshrink"),
    *("tanh", "sigmoid", "logsigmoid", "elu", "selu", "gelu", "silu", "mish", "softplus"),
)


class Case(NamedTuple):
    """Two functions that should agree on random tensors of these shapes."""

    description: str
    ours: Op
    stock: Op
    shapes: Sequence[Sizes]
    channels_last: bool = False
    positive: bool = False


def _with_backward(case: Case, output_shape: Sizes) -> Case:
    def both_passes(op: Op) -> Op:
        def run(*tensors: Tensor) -> Sequence[Tensor]:
            inputs = [tensor.detach().requires_grad_() for tensor in tensors[:-1]]
            y = op(*inputs)
            return y.detach(), *torch.autograd.grad(y, inputs, tensors[-1])

        return run

    return case._replace(
        ours=both_passes(case.ours),
        stock=both_passes(case.stock),
        shapes=[*case.shapes, output_shape],
    )


def _stock(name: str, geometry: Geometry, space: Any = F) -> Op:
    return getattr(space, name.format(len(geometry.axes)))


def _convolution(part: str, g: Geometry) -> Case:
    options: list[Any] = [*g.options("stride", "padding", "dilation"), g.groups]
    x, w, y = g.input_shape, g.weight_shape, g.output_shape
    unread = tuple(
        (a.size + 2 * a.padding - (a.kernel - 1) * a.dilation - 1) % a.stride for a in g.axes
    )
    transposed: list[Any] = [*g.options("stride", "padding"), unread, g.groups, options[2]]
    parts: dict[str, tuple[Op, Op, Sequence[Sizes]]] = {
        "forward": (
            lambda x, w: torchnnx.conv(x, w, None, *options),
            lambda x, w: _stock("conv{}d", g)(x, w, None, *options),
            [x, w],
        ),
        "data": (
            lambda y, w: torchnnx.conv_data_grad(y, w, x, *options),
            lambda y, w: _stock("conv{}d_input", g, torch.nn.grad)(x, w, y, *options),
            [y, w],
        ),
        "filter": (
            lambda x, y: torchnnx.conv_filter_grad(x, y, w[2:], *options),
            lambda x, y: _stock("conv{}d_weight", g, torch.nn.grad)(x, w, y, *options),
            [x, y],
        ),
        "transpose": (
            lambda y, w, b: torchnnx.conv_transpose(y, w, b, *transposed),
            lambda y, w, b: _stock("conv_transpose{}d", g)(y, w, b, *transposed),
            [y, w, (g.channels,)],
        ),
    }
    return Case(str(g), *parts[part], g.channels_last)


def _dense(sizes: Sizes, backward: bool = False) -> Case:
    rows, inputs, outputs = sizes
    shapes = [(rows, inputs), (outputs, inputs), (outputs,)]
    case = Case(f"x {rows}x{inputs}, w {outputs}x{inputs}", torchnnx.dense, F.linear, shapes)
    return _with_backward(case, (rows, outputs)) if backward else case


def _pooling(kind: str, g: Geometry, backward: bool = False, p: float = 2) -> Case:
    window: list[Any] = g.options("kernel", "stride", "padding", "dilation")
    indices = kind == "indices"
    maxima = (
        lambda x: torchnnx.maxpool(x, *window, return_indices=indices),
        lambda x: _stock("max_pool{}d", g)(x, *window, return_indices=indices),
    )
    kinds: dict[str, tuple[Op, Op]] = {
        "max": maxima,
        "indices": maxima,
        "mean": (
            lambda x: torchnnx.meanpool(x, *window),
            lambda x: _stock("avg_pool{}d", g)(x, *window[:3]),
        ),
        "lp": (
            lambda x: torchnnx.lpnormpool(x, p, *window),
            # Stock's 1-D function takes only ints.
            lambda x: _stock("lp_pool{}d", g)(x, p, *(s if s[1:] else s[0] for s in window[:2])),
        ),
    }
    description = f"p {p}, {g}" if kind == "lp" else str(g)
    # Stock's Lp pooling takes no absolute values.
    case = Case(description, *kinds[kind], [g.input_shape], g.channels_last, kind == "lp")
    return _with_backward(case, g.output_shape) if backward else case


def _draw_pooling(kind: str, backward: bool, rng: Random) -> Case:
    lacking = {"mean": ["dilation"], "lp": ["dilation", "padding"]}.get(kind, [])

    def stock_offers(g: Geometry) -> bool:
        return all(set(g.per_axis(field)) == {Axis._field_defaults[field]} for field in lacking)

    return _pooling(kind, draws.draw_pooling(rng, stock_offers), backward, rng.choice((1, 2, 2, 3)))


def _draw_columns(transposed: bool, rng: Random) -> Case:
    g = draws.draw_pooling(rng, lambda g: len(g.axes) == 2 and g.taps_read <= draws.MOST_ELEMENTS)
    size, kernel, stride, padding, dilation = g.options(*Axis._fields)
    if not transposed:
        return Case(
            str(g),
            lambda x: torchnnx.im2col(x, kernel, stride, padding, dilation),
            lambda x: F.unfold(x, kernel, dilation, padding, stride),
            [g.input_shape],
            g.channels_last,
        )
    return Case(
        str(g._replace(channels_last=False)),
        lambda columns: torchnnx.col2im(columns, size, kernel, stride, padding, dilation),
        lambda columns: F.fold(columns, size, kernel, dilation, padding, stride),
        [(g.batch, g.channels * math.prod(kernel), math.prod(g.per_axis("outputs")))],
    )


def _draw_activation(backward: bool, rng: Random) -> Case:
    name, last = rng.choice(ACTIVATIONS), rng.random() < 0.5
    shape = draws.draw_shape(rng, rng.randint(1, 3))
    ours, stock = getattr(torchnnx.functional, name), getattr(F, name)
    description = f"{name}, x {spelled(shape)}, {draws.layout_name(last)}"
    case = Case(description, ours, stock, [shape], last)
    return _with_backward(case, shape) if backward else case


def _draw_convolution(part: str, rng: Random) -> Case:
    return _convolution(part, draws.draw_convolution(rng))


def _draw_dense(backward: bool, rng: Random) -> Case:
    return _dense(draws.draw_dense(rng), backward)


_PASSES = {"forward": False, "backward": True}  # "backward" includes the forward pass

FAMILIES: dict[str, Callable[[Random], Case]] = {
    **{
        f"conv-{part}": functools.partial(_draw_convolution, part)
        for part in ("forward", "data", "filter", "transpose")
    },
    **{f"dense-{name}": functools.partial(_draw_dense, both) for name, both in _PASSES.items()},
    **{
        f"pool-{kind}-{name}": functools.partial(_draw_pooling, kind, both)
        for kind in ("max", "mean", "lp")
        for name, both in _PASSES.items()
    },
    "pool-max-indices": functools.partial(_draw_pooling, "indices", False),
    "im2col": functools.partial(_draw_columns, False),
    "col2im": functools.partial(_draw_columns, True),
    **{
        f"activation-{name}": functools.partial(_draw_activation, both)
        for name, both in _PASSES.items()
    },
}

# Shapes that are hard for some natural design of a kernel, and that a draw may miss.
EXTREMES = {
    "conv-data/whole-signal": _convolution("data", Geometry(16, 8, (Axis(2048, 2048),), filters=8)),
    "conv-data/one-long-filter": _convolution(
        "data", Geometry(1, 1, (Axis(32000, 32000),), filters=1)
    ),
    "conv-data/long-frames": _convolution(
        "data", Geometry(8, 1, (Axis(65536, 2048, 2048),), filters=64)
    ),
    "conv-data/whole-rows": _convolution(
        "data", Geometry(50, 1, (Axis(56, 5), Axis(768, 768)), filters=100)
    ),
    "dense-forward/one-long-row": _dense((1, 2_000_000, 1)),
    "pool-max-forward/whole-signal": _pooling("max", Geometry(1, 1, (Axis(2_000_000, 2_000_000),))),
    "pool-max-forward/whole-image": _pooling("max", Geometry(1, 3, (Axis(512, 512),) * 2)),
    "pool-max-forward/whole-small-images": _pooling(
        "max", Geometry(8, 512, (Axis(7, 7),) * 2, channels_last=True)
    ),
    "pool-max-forward/wide-dilation": _pooling(
        "max", Geometry(1, 1, (Axis(3000, 2, dilation=1500),) * 2)
    ),
    "pool-max-forward/wide-stride": _pooling("max", Geometry(8, 16, (Axis(65536, 2, 32),))),
    "pool-max-backward/odd-channels": _pooling(
        "max", Geometry(6, 72, (Axis(97, 3, 2), Axis(101, 3, 2)), channels_last=True), True
    ),
    "pool-mean-forward/whole-volume": _pooling("mean", Geometry(1, 1, (Axis(256, 256),) * 3)),
}
