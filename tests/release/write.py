"""Stores what the installed torchnnx saves and exposes, for later versions to be tested against.

PYTHONPATH=tests python tests/release/write.py tests/release/format-N
"""

import copy
import inspect
import io
import json
import pickle
import sys
import zipfile
from pathlib import Path

import torch
from support import release_specimens as specimens

import torchnnx

PACKAGES = [torchnnx, torchnnx.nn, torchnnx.functional]


def random_inputs(shapes):
    """Multiples of 1/256 compress well. The offset keeps them off every kink."""
    return {
        name: (512 * torch.randn(shape, dtype=torch.float64)).round() / 256 + 1 / 512
        for name, shape in shapes.items()
    }


def store(path, save, value):
    """torch writes zip archives without compression, but reads compressed ones too."""
    save(value, plain := io.BytesIO())
    with (
        zipfile.ZipFile(plain) as source,
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as packed,
    ):
        for name in source.namelist():
            packed.writestr(name, source.read(name))


def store_program(folder, name, module, inputs, **options):
    program = torch.export.export(module, (inputs,), **options)
    program.example_inputs = None
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds the writer's paths
    store(folder / f"{name}.pt2", torch.export.save, program)
    expected = specimens.results(module, inputs)
    assert all(x.isfinite().all() for part in expected.values() for x in part.values())
    store(folder / f"{name}-results.pt", torch.save, {"inputs": inputs, "expected": expected})


def store_model(folder):
    layers = specimens.layers()
    model = specimens.converted({name: layer for name, (layer, _) in layers.items()})
    classes = {type(module) for module in model.modules()}
    missing = [name for name in torchnnx.nn.__all__ if getattr(torchnnx.nn, name) not in classes]
    assert not missing, f"add {missing} to release_specimens.layers"
    store(folder / "model.pt", torch.save, model)

    inputs = random_inputs({name: shape for name, (_, shape) in layers.items()})
    module = specimens.SideBySide(model)
    module(inputs)  # gives the lazy layers their parameters
    store(folder / "state_dict.pt", torch.save, model.state_dict())
    any_batch = {name: {0: torch.export.Dim.DYNAMIC} for name in inputs}
    store_program(folder, "model", module, inputs, dynamic_shapes=(any_batch,))


def store_accelerated(folder):
    networks = specimens.networks()
    model = torch.nn.ModuleDict({name: network for name, (network, _) in networks.items()})
    torchnnx.accelerate(model.double().eval())
    torchnnx.accelerate(model["image"], algorithm="direct")
    torchnnx.compile(model["compiled"], strict=True)
    shapes = {name: shape for name, (_, shape) in networks.items()}
    # A shallow copy with weights of its own, as meta-learning libraries make.
    twin, shapes["twin"] = copy.copy(model["linear"]), shapes["linear"]
    twin._parameters = {n: torch.nn.Parameter(-p.detach()) for n, p in twin.named_parameters()}
    model["twin"] = twin
    store(folder / "accelerated.pt", torch.save, model)
    store_program(folder, "accelerated", specimens.SideBySide(model), random_inputs(shapes))


def store_interface(folder):
    paths = sorted(f"{package.__name__}:{name}" for package in PACKAGES for name in package.__all__)
    callables = {path: value for path in paths if callable(value := specimens.find(path))}
    (folder / "references.pickle").write_bytes(pickle.dumps(callables))

    methods = [
        f"{path}.forward"
        for path, value in callables.items()
        if inspect.isclass(value) and issubclass(value, torch.nn.Module)
    ]
    tables = {
        "signatures": {
            path: specimens.parameters(specimens.find(path)) for path in sorted(paths + methods)
        },
        "flags": {"bench": specimens.flags("bench")},
    }
    for name, table in tables.items():
        lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in table.items()]
        (folder / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main(folder):
    folder.mkdir()  # a stored format is never rewritten
    torch.manual_seed(0)
    store_model(folder)
    store_accelerated(folder)
    store_interface(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
