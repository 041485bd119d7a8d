"""The package's folders are layers, and its imports go one way."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import torchnnx

PACKAGE = Path(torchnnx.__file__).parent
# Each may import from those before it.
LAYERS = ["_base", "_kernels", "_core", "_ops", "functional", "_routing", "nn", "diff", "_compile"]


def imported(path):
    """The package's own top-level names that a file imports; "" for the package itself."""
    for node in ast.walk(ast.parse(path.read_text())):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        yield from ([*name.split("."), ""][1] for name in names if name.split(".")[0] == "torchnnx")


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_from_those_before_it(layer):
    allowed = {"_version", *LAYERS[: LAYERS.index(layer) + 1]}
    files = [*(PACKAGE / layer).rglob("*.py")]
    wrong = [(str(path), name) for path in files for name in imported(path) if name not in allowed]
    assert files and wrong == []


def test_everything_is_in_a_layer():
    found = {
        path.relative_to(PACKAGE).parts[0]
        for path in PACKAGE.rglob("*.py*")
        if "__pycache__" not in path.parts
    }
    assert found == {*LAYERS, "bench", "__init__.py", "__main__.py", "_version.py"}


def test_a_family_has_one_name_in_every_layer():
    families = {
        path.name for path in (PACKAGE / "_ops").iterdir() if (path / "__init__.py").exists()
    }
    in_functional = {path.stem[1:] for path in (PACKAGE / "functional").glob("_[a-z]*.py")}
    assert in_functional - families == {"stand_in"}


def test_importing_leaves_the_benchmark_alone():
    code = "import sys, torchnnx; assert 'torchnnx.bench' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
