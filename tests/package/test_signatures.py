"""The stubs that editors see agree with the objects that are made from tables."""

import inspect
from pathlib import Path

import pytest
import torch

import torchnnx
from torchnnx._ops.activation import public as activation


def parameters(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


def beyond(ours, stock):
    """tests/dropin holds the others to stock's signatures."""
    names = set(ours.__all__) - set(vars(stock)) - {"Dense"}
    return {name: getattr(ours, name) for name in names}


@pytest.mark.parametrize(
    ("package", "made"),
    [
        (activation, activation.FUNCTIONS),
        (torchnnx.functional, beyond(torchnnx.functional, torch.nn.functional)),
        (torchnnx.nn, beyond(torchnnx.nn, torch.nn)),
    ],
    ids=["torchnnx", "functional", "nn"],
)
def test_the_stub_has_every_name_with_its_real_signature(package, made):
    lines = (Path(package.__file__).parent / "_signatures.pyi").read_text().splitlines()
    exec("\n".join(line for line in lines if "import *" not in line), stub := {})
    own = {name for name in stub if name[0] != "_"} - {"Tensor", "nn"}
    assert own - {"leaky_relu", "silu"} <= set(made) <= own
    for name, real in made.items():
        assert parameters(stub[name]) == parameters(real), name
