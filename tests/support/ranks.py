"""Runs a module of this folder as two processes of one group."""

import os
import subprocess
import sys
from pathlib import Path

import torchnnx


def run_two_ranks(module, folder):
    roots = [Path(file).parents[1] for file in (torchnnx.__file__, __file__)]
    environment = {
        **os.environ,
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join(map(str, roots)),
    }
    command = [sys.executable, "-m", f"support.{module}", folder]
    ranks = [subprocess.Popen([*command, rank], env=environment) for rank in "01"]
    try:
        assert [rank.wait(timeout=300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
