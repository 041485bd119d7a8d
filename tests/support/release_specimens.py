"""What tests/release/write.py stores, and how its tests read the stored things.

Add to `layers` and `networks` freely, but change nothing: each stored format is compared with it.
"""

import contextlib
import importlib
import inspect
import io
import re

import torch
import torch.nn.functional as F
from torch import nn

import torchnnx
from torchnnx.__main__ import main

ROWS, LINE, IMAGE, VOLUME = (2, 3), (2, 2, 5), (2, 2, 4, 3), (2, 2, 3, 2, 3)
ACTIVATIONS = (
    *("CELU", "ELU", "GELU", "Hardsigmoid", "Hardswish", "Hardtanh", "LeakyReLU", "LogSigmoid"),
    *("Mish", "PReLU", "RReLU", "ReLU", "ReLU6", "SELU", "SiLU", "Sigmoid", "Softplus"),
    *("Softshrink", "Softsign", "Tanh", "Tanhshrink"),
)


class Entropy(nn.Module):
    """A loss as a layer of one input."""

    def __init__(self):
        super().__init__()
        self.loss = nn.CrossEntropyLoss(reduction="none", label_smoothing=0.25)

    def forward(self, x):
        return self.loss(x, x.cos().square())


def layers():
    """Stock modules where there are any, each with the shape of its input."""
    ours = torchnnx.nn
    table = {name: (getattr(nn, name)(), ROWS) for name in ACTIVATIONS}
    for rank, shape in enumerate([LINE, IMAGE, VOLUME], 1):
        for kind, arguments in {
            "Conv": (2, 2, 2, 2, 1),
            "ConvTranspose": (2, 1, 2),
            "LazyConv": (1, 2),
            "LazyConvTranspose": (1, 2, 2, 1),
            "MaxPool": (2, 2, 1),
            "AvgPool": (2, 2, 1),
            "AdaptiveAvgPool": (2,),
            "BatchNorm": (2,),
            "InstanceNorm": (2, 1e-5, 0.1, True),
            "LazyBatchNorm": (),
            "LazyInstanceNorm": (),
            "ConstantPad": (1, 0.5),
            **{f"{mode}Pad": (1,) for mode in ("Zero", "Reflection", "Replication", "Circular")},
        }.items():
            table[f"{kind}{rank}d"] = getattr(nn, f"{kind}{rank}d")(*arguments), shape
    return table | {
        "Linear": (nn.Linear(3, 2), ROWS),
        "LazyLinear": (nn.LazyLinear(2), ROWS),
        "GroupNorm": (nn.GroupNorm(1, 2), IMAGE),
        "LayerNorm": (nn.LayerNorm(3), ROWS),
        "RMSNorm": (nn.RMSNorm(3), ROWS),
        "Softmax": (nn.Softmax(1), LINE),
        "Softmax2d": (nn.Softmax2d(), IMAGE),
        "LogSoftmax": (nn.LogSoftmax(1), ROWS),
        "CrossEntropyLoss": (Entropy(), ROWS),
        "Upsample": (nn.Upsample(scale_factor=1.5, mode="bicubic"), IMAGE),
        "UpsamplingNearest2d": (nn.UpsamplingNearest2d(scale_factor=2), IMAGE),
        "UpsamplingBilinear2d": (nn.UpsamplingBilinear2d((5, 2)), IMAGE),
        "attention": (nn.TransformerEncoderLayer(5, 1, 4), LINE),
        "Unfold": (nn.Unfold(2), IMAGE),
        "Fold": (nn.Fold((3, 3), 2), (2, 4, 4)),
        "GLU": (nn.GLU(1), LINE),
        "Lisht": (ours.Lisht(), ROWS),
        "Logcosh": (ours.Logcosh(), ROWS),
        "Sin": (ours.Sin(), ROWS),
        "Trelu": (ours.Trelu(0.25), ROWS),
        "tanh_gelu": (nn.GELU("tanh"), ROWS),
        "softplus_with_threshold": (nn.Softplus(2, 1), ROWS),
        "in_place": (nn.Sequential(nn.Linear(3, 3), nn.LeakyReLU(0.2, inplace=True)), ROWS),
        "reflecting": (nn.Conv2d(2, 2, 3, padding=1, groups=2, padding_mode="reflect"), IMAGE),
        "direct": (nn.Conv2d(2, 2, 2), IMAGE),
        "dense": (ours.Dense(3, 2, bias=False), ROWS),
        "dense_with_name": (ours.Dense(3, 2, "tanh"), ROWS),
        "dense_with_module": (ours.Dense(3, 2, nn.PReLU(2)), ROWS),
        "dense_with_function": (ours.Dense(3, 2, torchnnx.gelu), ROWS),
        "dense_with_functional": (ours.Dense(3, 2, torchnnx.functional.silu), ROWS),
    }


class Functions(nn.Module):
    """Options that no stock module has, and a derivative inside `forward`."""

    def forward(self, x):
        y = F.scaled_dot_product_attention(x, x[:, :1], x[:, 1:], is_causal=True, enable_gqa=True)
        y = F.interpolate(y, (3, 2), mode="bilinear", antialias=True)
        z, slope = torch.func.jvp(lambda y: F.layer_norm(y.sin().flatten(2), (6,)), (y,), (y,))
        return F.interpolate(z + slope, 4, mode="nearest-exact") @ x[0, 0]


def networks():
    """Stock models to accelerate, each with the shape of its input."""
    image = nn.Sequential(
        *(nn.Conv2d(2, 4, 3, padding=1, padding_mode="circular"), nn.BatchNorm2d(4), nn.SiLU()),
        *(nn.Upsample(scale_factor=2, mode="bilinear"), nn.GroupNorm(2, 4), nn.MaxPool2d(2)),
        *(nn.InstanceNorm2d(4), nn.AdaptiveAvgPool2d((3, 2)), nn.RMSNorm(2), nn.LogSoftmax(1)),
    )
    return {
        "image": (image, IMAGE),
        "encoder": (nn.TransformerEncoderLayer(4, 2, 8, activation="gelu"), (3, 2, 4)),
        "functions": (Functions(), IMAGE),
        "linear": (nn.Linear(3, 2), ROWS),
        "compiled": (nn.Sequential(nn.Linear(3, 2), nn.Tanh()), ROWS),
    }


def converted(modules):
    """The modules as one converted model. In float64, the CPU variants differ very little."""
    model = torchnnx.convert(nn.ModuleDict(modules))
    torchnnx.convert(model["direct"], algorithm="direct")
    return model.double().eval()


class SideBySide(nn.Module):
    """Runs each layer on the input of its name."""

    def __init__(self, model):
        super().__init__()
        for name, layer in model.items():
            self.add_module(name, layer)

    def forward(self, inputs):
        return {name: getattr(self, name)(x) for name, x in inputs.items()}


def _loss(tensors):
    """Nonlinear in every element, so that no order of derivative vanishes."""
    total = 0
    for tensor in tensors:
        weights = torch.arange(tensor.numel(), dtype=torch.float64).cos().view(tensor.shape)
        total = total + (weights * (tensor + tensor.square() / 8)).mean()
    return total


def results(module, inputs):
    """The module's values, and two orders of gradients for its inputs and parameters."""
    inputs = {name: x.detach().requires_grad_() for name, x in inputs.items()}
    found = {"values": module(inputs)}
    leaves, last = inputs | dict(module.named_parameters()), found["values"].values()
    for order in ("first order", "second order"):
        last = torch.autograd.grad(
            _loss(last), list(leaves.values()), create_graph=True, materialize_grads=True
        )
        found[order] = dict(zip(leaves, last, strict=True))
    return {part: {name: x.detach().clone() for name, x in found[part].items()} for part in found}


def find(path):
    """The object at "module:name" or "module:name.attribute"."""
    module, names = path.split(":")
    found = importlib.import_module(module)
    for name in names.split("."):
        found = getattr(found, name)
    return found


def parameters(function):
    """The name, kind and default of each parameter; None for what has no signature."""
    if not callable(function) or (inspect.isclass(function) and issubclass(function, Exception)):
        return None
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def flags(*command):
    """The options that `python -m torchnnx COMMAND --help` lists."""
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
        main([*command, "--help"])
    return sorted(set(re.findall(r"--\w[\w-]*", output.getvalue())))
