"""Torch's private names are in one place, and a missing one takes only its own feature away."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import torchnnx
from torchnnx._base import internals

PACKAGE = Path(torchnnx.__file__).parent
PATHS = [path for paths in internals.GROUPS.values() for path in paths]


@pytest.mark.parametrize("path", PATHS)
def test_this_torch_has_it(path):
    assert type(internals.find(path)) is not internals.Missing


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_names_in(tree):
    """Private attributes and imports, less those that the package defines itself."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            yield node.attr
        elif isinstance(node, (ast.Import, ast.ImportFrom)):
            for alias in node.names:
                parts = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                yield from (".".join(parts) for p in parts if parts[0] == "torch" and is_private(p))


def defined_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield from [node.attr] if getattr(node.value, "id", "") == "self" else []


def test_no_other_file_has_any():
    files = set(PACKAGE.rglob("*.py")) - set(Path(internals.__file__).parent.glob("internals*.py"))
    trees = {path: ast.parse(path.read_text()) for path in files}
    allowed = {name for tree in trees.values() for name in defined_in(tree)}
    allowed |= {"_replace", "_asdict", "_fields", "_field_defaults", "_getframe", "_current_level"}
    found = {(str(path), name) for path in trees for name in private_names_in(trees[path])}
    assert {each for each in found if each[1] not in allowed} == set()


# Torch's own modules keep what they have imported, so only torchnnx finds the names gone.
WITHOUT = """
import importlib, operator, sys, torch, torch.nn.functional as F
gone, attrgetter = sys.argv[2:], operator.attrgetter

def lacking(name, *others):
    return attrgetter("absent") if name in gone else attrgetter(name, *others)

operator.attrgetter = lacking
import torchnnx as nx
operator.attrgetter = attrgetter

x = torch.randn(2, 3, 4, requires_grad=True)
(slope,) = torch.autograd.grad(nx.maxpool(nx.tanh(x)).sum(), x, create_graph=True)
slope.sum().backward()
print("works")
exec(sys.argv[1])
"""
USES = {
    "forward mode": "torch.func.jvp(nx.tanh, (x,), (x,))",
    "torch.func": "torch.func.vmap(nx.tanh)(x)",
    "vectorize=True and is_grads_batched": (
        "torch.autograd.functional.jacobian(nx.tanh, x, vectorize=True)"
    ),
    "the profiler": "with torch.autograd.profiler.profile(): nx.tanh(x)",
    "tensor subclasses": "nx.functional.tanh(x.as_subclass(type('Own', (torch.Tensor,), {})))",
    "accelerate and the nested derivatives": "nx.laplacian(lambda x: x * x, x)",
    "convolutions on torch's libraries": "nx.conv(x, x, algorithm='vendor')",
    "attention on a GPU": (
        "from torchnnx._ops.attention import vendor, weighting; "
        "vendor.takes([x], [x[None]] * 3 + [None], weighting.Weighting(1, 0, False))"
    ),
    "compiled steps": "nx.compile(nx.tanh)(x)",
    "torch.compile": "torch.compile(nx.tanh, backend='eager', fullgraph=True)(x)",
}


def run_without(feature, use):
    names = [path.rpartition(":")[2] for path in internals.GROUPS[feature]]
    command = [sys.executable, "-c", WITHOUT, use, *names]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize("feature", sorted(internals.GROUPS.keys() - {"every op"}))
def test_a_missing_group_disables_only_its_feature(feature):
    done = run_without(feature, USES[feature])
    assert done.stdout == "works\n", done.stderr
    assert f" for {feature}, but torch" in done.stderr


def test_without_what_every_op_needs_the_import_says_so():
    done = run_without("every op", "")
    assert "ImportError: torchnnx needs torch._C._are_functorch_transforms_active" in done.stderr
