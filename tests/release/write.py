"""Stores what the installed torchnnx saves and exposes, for later versions to be tested against.

PYTHONPATH=tests python tests/release/write.py tests/release/format-N
"""

import inspect
import io
import json
import pickle
import sys
import zipfile
from pathlib import Path

import torch
from support import release_specimens as specimens
from support.direct_calls import CALLS

import torchnnx

PACKAGES = [torchnnx, torchnnx.nn, torchnnx.functional, torchnnx.diff]
OPS = sorted(
    name.removeprefix("torchnnx::")
    for name in torch._C._dispatch_get_all_op_names()
    if name.startswith("torchnnx::")
)

# Calls that differ from the op's entry in CALLS, where that has no derivative or misses a case.
VARIATIONS = {
    "activation": [{}, {"name": "celu", "order": 0, "parameter_order": 1}],
    "conv": [{}, {"bias": None, "channels_last": True, "algorithm": "im2col"}],
    "conv_act_output": [{"name": "leaky_relu", "first": 0.25, "parameter": None}],
    "meanpool": [{}, {"include_padding": False}, {"divisor": 5}],
    "power_gather": [{}, {"values": None, "scale": None, "odd": False}],
    "taylor": [{"axis": -2}],
}


class EveryOp(torch.nn.Module):
    """Calls each op directly. Those of max pooling pass their winners on, as in any graph."""

    def __init__(self):
        super().__init__()
        self.calls = {
            f"{op}_{number}": (op, CALLS[op] | changes)
            for op in OPS
            for number, changes in enumerate(VARIATIONS.get(op, [{}]))
        }

    def shapes(self):
        return {
            f"{label}_{name}": value
            for label, (_, call) in self.calls.items()
            for name, value in call.items()
            if isinstance(value, tuple) and name != "winners"
        }

    def forward(self, inputs):
        ops, outputs = torch.ops.torchnnx, {}
        for label, (op, call) in self.calls.items():
            call = {name: inputs.get(f"{label}_{name}", value) for name, value in call.items()}
            if "winners" in call:
                x = call.get("x", inputs["maxpool_0_x"])
                call["winners"] = ops.maxpool(x, call["window"], call["channels_last"])[1]
            if call.get("scale") is not None:
                call["scale"] = call["scale"].detach().abs() + 1
            if call.get("name") == "celu":
                call["parameter"] = call["parameter"].abs() + 1
            result = getattr(ops, op)(**call)
            for number, output in enumerate(result if isinstance(result, tuple) else [result]):
                if output.dtype != torch.uint8:  # how winners are encoded is no promise
                    outputs[f"{label}_{number}"] = output
        return outputs


def random_inputs(shapes):
    """Multiples of 1/256 compress well. The offset keeps them off every kink."""
    return {
        name: (512 * torch.randn(shape, dtype=torch.float64)).round() / 256 + 1 / 512
        for name, shape in shapes.items()
    }


def store(path, save, value):
    """torch writes zip archives without compression, but reads compressed ones too."""
    save(value, plain := io.BytesIO())
    with zipfile.ZipFile(plain) as source, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as copy:
        for name in source.namelist():
            copy.writestr(name, source.read(name))


def store_program(folder, name, module, inputs, **options):
    program = torch.export.export(module, (inputs,), **options)
    program.example_inputs = None
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds the writer's paths
    store(folder / f"{name}.pt2", torch.export.save, program)
    expected = specimens.results(module, inputs)
    assert all(x.isfinite().all() for part in expected.values() for x in part.values())
    store(folder / f"{name}-results.pt", torch.save, {"inputs": inputs, "expected": expected})
    return specimens.ops_named_in(program)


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


def public_paths():
    """Each name in a package's `__all__`, and the same in the public module that defines it."""
    paths = set()
    for package in PACKAGES:
        for name in package.__all__:
            paths.add(f"{package.__name__}:{name}")
            home = getattr(getattr(package, name), "__module__", package.__name__)
            if "._" not in home:
                paths.add(f"{home}:{name}")
    return sorted(paths)


def store_interface(folder):
    paths = public_paths()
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
        "exports": {package.__name__: sorted(package.__all__) for package in PACKAGES},
        "schemas": {op: str(getattr(torch.ops.torchnnx, op).default._schema) for op in OPS},
        "flags": {"bench": specimens.flags("bench")},
    }
    for name, table in tables.items():
        lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in table.items()]
        (folder / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main(folder):
    folder.mkdir()  # a stored format is never rewritten
    torch.manual_seed(0)
    store_model(folder)
    every_op = EveryOp()
    named = store_program(folder, "ops", every_op, random_inputs(every_op.shapes()))
    assert named == set(OPS)
    store_interface(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
