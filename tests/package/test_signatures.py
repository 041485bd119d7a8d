"""The stubs that show editors the activations agree with the objects made from the table."""

import ast
import inspect
from pathlib import Path

import pytest

import torchnnx
from torchnnx._ops.activation import public as activation
from torchnnx.functional._activation import FUNCTIONS
from torchnnx.nn import _MODULES as MODULES


def parameters(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


@pytest.mark.parametrize(
    ("package", "made"),
    [(activation, activation.FUNCTIONS), (torchnnx.functional, FUNCTIONS), (torchnnx.nn, MODULES)],
    ids=["torchnnx", "functional", "nn"],
)
def test_the_stub_has_every_name_with_its_real_signature(package, made):
    source, stub = (Path(package.__file__).parent / "_signatures.pyi").read_text(), {}
    exec(compile(ast.parse(source), "stub", "exec"), stub)
    assert {name for name in stub if name[0] != "_"} - {"Tensor", "nn"} == set(made)
    for name, real in made.items():
        assert parameters(stub[name]) == parameters(real), name
