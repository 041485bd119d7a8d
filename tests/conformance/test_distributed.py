import os
import subprocess
import sys
from pathlib import Path

import torch
from support import critic

import torchnnx


def test_two_ranks_with_a_gradient_penalty_match_one_process(tmp_path):
    environment = {
        **os.environ,
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": str(Path(torchnnx.__file__).parents[1]),
    }
    command = [sys.executable, critic.__file__, tmp_path]
    ranks = [subprocess.Popen([*command, rank], env=environment) for rank in "01"]
    try:
        assert [rank.wait(timeout=300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    with torch.device("cpu"):
        expected = [
            critic.train(critic.make_critic(), critic.make_images(), penalized)
            for penalized in (True, True, False)
        ]
    for rank in "01":
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), expected)
