"""One or more cases for every public op, each beside the same function in stock PyTorch."""

import dataclasses
import functools
from collections.abc import Callable

import pytest
import torch
import torch.nn.functional as F

import torchnnx as nx
from support import formulas
from support.helpers import DEVICE
from torchnnx import functional as NF
from torchnnx._core.redirection import unredirected


@dataclasses.dataclass(frozen=True)
class Case:
    """`name` is a public function's, then optionally a dash and the form that the case takes."""

    name: str
    ours: Callable
    stock: Callable
    shapes: tuple

    def inputs(self, dtype=torch.float64, requires_grad=False, seed=0):
        generator = torch.Generator("cpu").manual_seed(seed)
        values = [torch.randn(shape, generator=generator, device="cpu") for shape in self.shapes]
        values[0] *= 2  # past the kinks of hardswish and its kin
        return tuple(value.to(DEVICE, dtype).requires_grad_(requires_grad) for value in values)

    @functools.cache  # noqa: B019  (the cases live as long as the process)
    def free_to_change(self, trained):
        """The places of the inputs, and after them the result, that stock lets a program change.

        `trained` says of each input whether it requires a gradient.
        """

        def is_free(place):
            pairs = zip(self.inputs(), trained, strict=True)
            inputs = [x.requires_grad_(flag).clone() for x, flag in pairs]
            result = self.stock(*inputs)
            [*inputs, result][place].mul_(2)
            try:
                result.sum().backward()
            except RuntimeError as error:
                assert "inplace" in str(error)
                return False
            return True

        with unredirected():  # the answer is kept, and must be stock's whoever asks first
            return set(filter(is_free, range(len(self.shapes) + 1)))

    def enlarged(self):
        return dataclasses.replace(self, shapes=[LARGER.get(s, s) for s in self.shapes])


CASES = []


def add(name, ours, stock, *shapes):
    CASES.append(Case(name, ours, stock, shapes))


def add_form(name, ours, stock, *shapes, **options):
    """For a function that takes stock's keywords."""
    add(name, functools.partial(ours, **options), functools.partial(stock, **options), *shapes)


def per_channel(values, x):
    return values.reshape(-1, *[1] * (x.ndim - 2))


LINE, IMAGE, VOLUME, ROWS = (2, 4, 7), (2, 4, 5, 6), (2, 4, 3, 5), (2, 4, 3)
HEADS, SHARED_HEADS = (2, 4, 3, 2), (2, 2, 5, 2)
LARGER = {
    LINE: (3, 4, 11),
    IMAGE: (3, 4, 9, 8),
    VOLUME: (2, 5, 6, 7),
    ROWS: (5, 4, 3),
    (2, 3): (5, 3),
    (2, 3, 4): (5, 7, 4),
    (2, 6, 3): (3, 6, 5),
    (2, 8, 6): (3, 12, 6),
    HEADS: (3, 4, 5, 2),
    SHARED_HEADS: (3, 2, 7, 2),
}

add_form("conv", nx.conv, F.conv2d, IMAGE, (6, 2, 3, 2), (6,), stride=(2, 1), padding=1, groups=2)
add(
    "conv-same-flipped",
    lambda x, w: nx.conv(x, w, None, 2, "same", flip_kernel=True, algorithm="direct"),
    lambda x, w: F.conv1d(F.pad(x, (0, 1)), w.flip(2), None, 2),
    *(LINE, (3, 4, 2)),
)
add(
    "conv-vendor-unbatched",
    lambda x, w, b: nx.conv(x, w, b, algorithm="vendor"),
    F.conv3d,
    *(VOLUME, (3, 2, 2, 2, 3), (3,)),
)
add(
    "conv_filter_grad",
    lambda x, y: nx.conv_filter_grad(x, y, 3, 2, groups=2),
    lambda x, y: torch.einsum(
        "ngclk,ngol->gock", windows(x, 3, 2).unflatten(1, (2, 2)), y.unflatten(1, (2, 3))
    ).flatten(0, 1),
    *(LINE, (2, 6, 3)),
)
add(
    "conv_data_grad",
    lambda y, w: nx.conv_data_grad(y, w, 8, 2),
    lambda y, w: F.pad(F.conv_transpose1d(y, w, None, 2), (0, 1)),
    *(ROWS, (4, 2, 3)),
)
add_form(
    "conv_transpose",
    *(nx.conv_transpose, F.conv_transpose2d, IMAGE, (4, 1, 2, 3), (2,)),
    stride=2,
    padding=(0, 1),
    groups=2,
)


def windows(x, size, step):
    return torch.stack([x[..., i : x.shape[-1] - size + i + 1 : step] for i in range(size)], -1)


def with_indices(pool):
    def weighted(x):
        values, indices = pool(x, 2, 1, return_indices=True)
        return values * (1 + indices).to(values.dtype) / 8

    return weighted


add_form("maxpool", nx.maxpool, F.max_pool2d, IMAGE, kernel_size=3, stride=2, padding=1)
add("maxpool-indices", with_indices(nx.maxpool), with_indices(F.max_pool1d), LINE)
add_form(
    "meanpool",
    *(nx.meanpool, F.avg_pool2d, IMAGE),
    kernel_size=3,
    stride=2,
    padding=1,
    ceil_mode=True,
    count_include_pad=False,
)
add(
    "lpnormpool",
    lambda x: nx.lpnormpool(x, 3, 3, 2),
    lambda x: windows(x, 3, 2).abs().pow(3).sum(-1).pow(1 / 3),
    LINE,
)
add_form("im2col", nx.im2col, F.unfold, IMAGE, kernel_size=(2, 3), stride=2, padding=1)
add_form("col2im", nx.col2im, F.fold, (2, 8, 6), output_size=(3, 4), kernel_size=2)

# Where stock lacks a function, or some of its derivatives, its formula in stock's other ops.
ACTIVATIONS = {
    "hardsigmoid": lambda x: F.relu6(x + 3) / 6,
    "lisht": lambda x: x * x.tanh(),
    "logcosh": lambda x: x.cosh().log(),
    "sin": torch.sin,
    "trelu": lambda x: F.threshold(x, 1.0, 0.0),
    "rrelu": lambda x: F.leaky_relu(x, (1 / 8 + 1 / 3) / 2),
    "glu": lambda x: x[..., :2] * x[..., 2:].sigmoid(),
    "silu": lambda x: x * x.sigmoid(),
    "mish": lambda x: x * x.exp().log1p().tanh(),
    "logsigmoid": lambda x: -x.neg().exp().log1p(),
}
for name in (
    *("relu", "relu6", "leaky_relu", "elu", "celu", "selu", "gelu", "softplus", "softsign"),
    *("softshrink", "hardtanh", "hardswish", "tanh", "tanhshrink", "sigmoid"),
):
    ACTIVATIONS[name] = getattr(F, name)
for name, stock in ACTIVATIONS.items():
    add(name, getattr(nx, name), stock, (2, 3, 4))


def leaky_relu(x, slope):
    return torch.where(x > 0, x, x * per_channel(slope, x))


def elu(x, alpha):
    return torch.where(x > 0, x, per_channel(alpha, x) * x.expm1())


def celu(x, alpha):
    return torch.where(x > 0, x, alpha * (x / alpha).expm1())


add_form("gelu-tanh", nx.gelu, F.gelu, ROWS, approximate="tanh")
add_form("softplus-threshold", NF.softplus, F.softplus, ROWS, beta=2, threshold=1)
add("leaky_relu-tensor", nx.leaky_relu, leaky_relu, ROWS, (4,))
add("elu-tensor", nx.elu, elu, ROWS, (4,))
add("celu-tensor", lambda x, a: nx.celu(x, 1 + a * a), lambda x, a: celu(x, 1 + a * a), ROWS, ())


def on_a_copy(function, *args, part=..., **options):
    """For a function that changes its argument, or this part of it, in place."""

    def call(x):
        x = x.clone()
        function(x if part is ... else x[part], *args, **options)
        return x

    return call


def add_in_place(name, *parameters, stock=None):
    """`stock` is for the calls whose in-place form lacks some derivatives there."""
    ours, own = (on_a_copy(getattr(s, name), *parameters, inplace=True) for s in (nx, F))
    add("-".join([name, "inplace", *map(str, parameters)]), ours, stock or own, ROWS)


def in_place_on_view(x, slope):
    # It must be mapped to hold mapped values, and stock's sum has tangents that cannot be changed.
    changed = (x + 0 * slope[:1]).clone()
    nx.leaky_relu(changed[..., 1:], slope, inplace=True)
    return changed


add_in_place("relu")
add_in_place("leaky_relu", 0.2)
add_in_place("leaky_relu", -0.5, stock=lambda x: F.leaky_relu(x, -0.5))
add_in_place("relu6")
add_in_place("silu", stock=ACTIVATIONS["silu"])
add(
    "leaky_relu-inplace-view-tensor",
    in_place_on_view,
    lambda x, slope: torch.cat([x[..., :1], leaky_relu(x[..., 1:], slope)], -1),
    *(ROWS, (4,)),
)

add(
    "bias_act",
    lambda x, b: nx.bias_act(x, b, "tanh", dim=-1),
    lambda x, b: (x + b).tanh(),
    *(ROWS, (3,)),
)
add(
    "bias_act-unfused",
    lambda x, b: nx.bias_act(x, b, torch.cos),
    lambda x, b: (x + per_channel(b, x)).cos(),
    *(ROWS, (4,)),
)
add(
    "dense",
    lambda x, w, b: nx.dense(x, w, b),
    lambda x, w, b: F.linear(x, w, b),
    *(ROWS, (5, 3), (5,)),
)


add(
    "dense-sigmoid-rows",
    lambda x, w: nx.dense(x, w, None, "sigmoid"),
    lambda x, w: F.linear(x, w).sigmoid(),
    *(ROWS, (5, 3)),
)


def add_fused(name, ours, stock, *parameters):
    """`ours(layer, *parameters)` calls `layer` with its `activation` argument."""
    add(
        f"dense-{name}",
        lambda x, w, b, *rest: ours(lambda f: nx.dense(x, w, b, f), *rest),
        lambda x, w, b, *rest: stock(F.linear(x, w, b), *rest),
        *((2, 3), (4, 3), (4,), *parameters),
    )
    add(
        f"conv-{name}",
        lambda x, w, b, *rest: ours(lambda f: nx.conv(x, w, b, 2, activation=f), *rest),
        lambda x, w, b, *rest: stock(F.conv1d(x, w, b, 2), *rest),
        *(LINE, (4, 4, 3), (4,), *parameters),
    )


class WithPReLU(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.prelu = torch.nn.PReLU(4)

    def forward(self, layer):
        return layer(self.prelu)


def with_prelu(layer, slope):
    return torch.func.functional_call(WITH_PRELU, {"prelu.weight": slope}, (layer,))


LEAKY, WITH_PRELU = torch.nn.LeakyReLU(0.1, inplace=True), WithPReLU()
add_fused("tanh", lambda layer: layer("tanh"), torch.tanh)
add_fused("leaky_relu", lambda layer: layer(LEAKY), LEAKY)
add_fused("prelu", with_prelu, lambda z, slope: leaky_relu(z, slope.to(z.dtype)), (4,))


def add_formula(name, call, *shapes):
    """`call(function, *inputs)`, where stock's function has wrong derivatives or none."""
    ours, formula = (getattr(space, name.partition("-")[0]) for space in (nx, formulas))
    add(name, functools.partial(call, ours), functools.partial(call, formula), *shapes)


def by_running_statistics(f, x, weight, bias):
    mean = torch.arange(x.shape[1], dtype=weight.dtype, device=x.device) / 4
    return f(x, mean, mean + 1, weight, bias)


def masked_attention(f, query, key, mask):
    mask = mask[:, None, None] * key[:, :1, None, :, 0]
    return f(query / 2, key, key.cos(), mask, is_causal=True, enable_gqa=True)


def of_classes(f, x, **options):
    places = torch.arange(x[:, 0].numel(), device=x.device).view(x[:, 0].shape)
    classes = (places * 3 % x.shape[1]).masked_fill(places == 2, -100)
    return f(x, classes, reduction="none", **options)


add_formula("cross_entropy", of_classes, ROWS)
add_formula("cross_entropy-smoothed", functools.partial(of_classes, label_smoothing=0.25), ROWS)
add_formula("cross_entropy-soft", lambda f, x, p, w: f(x, p, w, reduction="none"), ROWS, ROWS, (4,))
add_formula("layer_norm", lambda f, x, w, b: f(x, (3,), w, b, 0.5), ROWS, (3,), (3,))
add_formula("rms_norm", lambda f, x, w: f(x, (4, 3), w, 0.5), ROWS, (4, 3))
add_formula("group_norm", lambda f, x, w, b: f(x, 2, w, b), IMAGE, (4,), (4,))
add_formula("batch_norm", lambda f, x, w: f(x, None, None, w, None, True), IMAGE, (4,))
add_formula("batch_norm-eval", by_running_statistics, ROWS, (4,), (4,))
add_formula("instance_norm", lambda f, x, b: f(x, bias=b, eps=0.5), LINE, (4,))
add_formula("softmax", lambda f, x: f(x), ROWS)
add_formula("log_softmax", lambda f, x: f(x, 1), ROWS)
add("softmax-functional", lambda x: NF.softmax(x, 0), lambda x: formulas.softmax(x, 0), ROWS)
add_formula("attention", lambda f, q, k, v: f(q / 2, k, v), HEADS, HEADS, HEADS)
add_formula("attention-masked", masked_attention, HEADS, SHARED_HEADS, (4,))
add_form("interpolate", nx.interpolate, F.interpolate, IMAGE, scale_factor=2, mode="bicubic")
add_form("pad", nx.pad, F.pad, LINE, pad=(2, -1, 0, 1), value=0.5)
add_form("pad-reflect", nx.pad, F.pad, IMAGE, pad=(2, 1, 0, 3), mode="reflect")
add_form("adaptive_meanpool", nx.adaptive_meanpool, F.adaptive_avg_pool1d, LINE, output_size=3)

every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


def in_reverse_mode(case):
    """The softmaxes have formulas only for want of stock's forward mode. Those have other edges."""
    own = {
        "softmax": lambda x: x.softmax(-1),
        "softmax-functional": lambda x: x.softmax(0),
        "log_softmax": lambda x: x.log_softmax(1),
    }
    return dataclasses.replace(case, stock=own.get(case.name, case.stock))


def pattern(like, phase=0):
    """Fixed values of mixed signs, in the shape of `like`."""
    steps = torch.arange(like.numel(), device=like.device) + phase
    return (1.7 * steps).cos().to(like.dtype).reshape(like.shape)


def patterns(tensors):
    return tuple(pattern(tensor, phase) for phase, tensor in enumerate(tensors))


def scalar(function):
    """`function`, followed by a loss whose derivatives do not vanish at any order."""

    def loss(*inputs):
        result = function(*inputs)
        return (result / 4 + pattern(result)).cos().sum()

    return loss


def restricted(function, inputs):
    """`function` on a plane through `inputs`, and their coordinates: Hessians stay 2 x 2."""
    planes = [(x, pattern(x, i), pattern(x, i + 5)) for i, x in enumerate(inputs)]
    origin = inputs[0].new_zeros(2)
    return lambda t: function(*[x + t[0] * u + t[1] * v for x, u, v in planes]), origin


def leaves(inputs):
    return tuple(tensor.detach().clone().requires_grad_() for tensor in inputs)


def assert_agrees(case, front_end, **strategy):
    """Runs `front_end(function, inputs)` on ours and on stock, and compares what it returns.

    Only ours gets the `strategy`, since some stock ops lack a batched or forward-mode rule.
    """
    actual = front_end(case.ours, case.inputs(), **strategy)
    expected = front_end(case.stock, case.inputs())
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-10)
