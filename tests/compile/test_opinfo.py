"""Every op of torch's own table does under `compile` what it does under `accelerated()`."""

import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
from support.sampling import FULL, SEED

PARTS = 32


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("part", range(PARTS) if FULL else [random.Random(SEED).randrange(PARTS)])
def test_torchs_ops_and_their_gradients(part):
    paths = [str(Path(__file__).parents[1]), *sys.path]
    done = subprocess.run(
        [sys.executable, "-m", "support.opinfo", str(part), str(PARTS), "8" if FULL else "2"],
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
    )
    assert done.returncode == 0, done.stdout + done.stderr
