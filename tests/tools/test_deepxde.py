"""The manual's recipe for a DeepXDE script trains to the losses of the usual residual."""

import runpy
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
SCRIPT = ROOT / "examples" / "deepxde_kdv.py"


@pytest.mark.filterwarnings("error::torchnnx.LaplacianFallbackWarning")
def test_the_recipe(monkeypatch):
    monkeypatch.setenv("DDE_BACKEND", "pytorch")
    script = runpy.run_path(str(SCRIPT))
    usual, ours = (script["train"](script[name], 20, 200)[0] for name in ("usual", "with_partials"))
    torch.testing.assert_close(ours, usual, rtol=1e-3, atol=0)


def test_the_manual_shows_the_scripts_call():
    (call,) = [line for line in SCRIPT.read_text().splitlines() if "torchnnx.partials(" in line]
    assert call.strip() in (ROOT / "docs" / "pdes.md").read_text()
