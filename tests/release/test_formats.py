"""What earlier releases saved still opens and gives its values, and what they exposed is there."""

import json
import pickle
from pathlib import Path

import pytest
import torch
from support import release_specimens as specimens
from support.mixed_model import our_ops
from torch.fx.experimental.proxy_tensor import make_fx

import torchnnx

FOLDERS = sorted(Path(__file__).parent.glob("format-*"))
each_format = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)

POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def table(folder, name):
    return json.loads((folder / f"{name}.json").read_text())


def size_lazy_layers(model, folder):
    """Loading weights into a lazy instance norm does not tell it its size."""
    specimens.SideBySide(model)(torch.load(folder / "model-results.pt")["inputs"])


def assert_gives_stored_results(module, folder, name):
    stored = torch.load(folder / f"{name}-results.pt")
    actual = specimens.results(module, stored["inputs"])
    torch.testing.assert_close(actual, stored["expected"], rtol=1e-10, atol=1e-12)


@each_format
def test_the_pickled_model_gives_its_values(folder, isa):
    model = torch.load(folder / "model.pt", weights_only=False)
    assert model["direct"].algorithm == "direct"
    assert type(model["LazyConv2d"]) is torchnnx.nn.LazyConv2d

    state = torch.load(folder / "state_dict.pt")
    model.double()  # torch pickles a lazy parameter without its dtype
    size_lazy_layers(model, folder)
    model.load_state_dict({key: state[key] for key in state if "Lazy" in key}, strict=False)
    assert_gives_stored_results(specimens.SideBySide(model), folder, "model")
    assert type(model["LazyConv2d"]) is torchnnx.nn.Conv2d


@pytest.mark.parametrize("folder", FOLDERS[1:], ids=lambda folder: folder.name)
def test_the_pickled_accelerated_model_gives_its_values(folder):
    """The first release had no `accelerate`."""
    model = torch.load(folder / "accelerated.pt", weights_only=False)
    assert_gives_stored_results(specimens.SideBySide(model), folder, "accelerated")
    x = torch.ones(specimens.IMAGE, dtype=torch.float64)
    assert "direct" in str(make_fx(model["image"])(x).graph)
    assert our_ops(lambda: model["twin"].forward(x)) == {"conv"}
    assert not our_ops(lambda: torchnnx.revert(model)["twin"](x))


@each_format
def test_the_state_dict_fits_a_new_model(folder):
    layers, names = specimens.layers(), torch.load(folder / "model-results.pt")["inputs"]
    model = specimens.converted({name: layers[name][0] for name in names})
    size_lazy_layers(model, folder)
    model.load_state_dict(torch.load(folder / "state_dict.pt"))
    assert_gives_stored_results(specimens.SideBySide(model), folder, "model")


@each_format
def test_the_exported_programs_give_their_values(folder):
    for path in folder.glob("*.pt2"):
        program = torch.export.load(path)
        assert_gives_stored_results(program.module(), folder, path.stem)


def public(path):
    """Where the docs show the name that a release had at this path."""
    module, name = path.split(":")
    return path if module in ("torchnnx.nn", "torchnnx.functional") else f"torchnnx:{name}"


@each_format
def test_pickled_references_lead_to_the_public_names(folder):
    references = pickle.loads((folder / "references.pickle").read_bytes())
    assert references == {path: specimens.find(public(path)) for path in references}


def without_additions(parameters, stored):
    """Drops each new parameter that no old call can notice."""
    names = {name for name, _, _ in stored}
    old_positions = sum(kind in POSITIONAL for _, kind, _ in stored)

    def is_addition(position, name, kind, default):
        optional = default is not None or kind.startswith("VAR_")
        return name not in names and optional and position >= old_positions

    return [each for position, each in enumerate(parameters) if not is_addition(position, *each)]


@each_format
def test_the_public_names_keep_their_signatures(folder):
    stored, found = table(folder, "signatures"), {}
    for path, old in stored.items():
        value = specimens.find(public(path))
        found[path] = None if old is None else without_additions(specimens.parameters(value), old)
    assert found == stored


@each_format
def test_the_command_line_keeps_its_flags(folder):
    for command, flags in table(folder, "flags").items():
        assert set(flags) <= set(specimens.flags(command))
