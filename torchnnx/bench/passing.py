"""What `accelerated()` adds to a call that it passes on to stock."""

import torch

import torchnnx
from torchnnx.bench.measure import best_times

CALLS = 500


def extra_seconds(seconds: float) -> float:
    x = torch.ones(4, device="cpu")

    def run() -> None:
        for _ in range(CALLS):
            torch.add(x, x)

    inside, outside = best_times([torchnnx.accelerated()(run), run], seconds, x.device)
    return (inside - outside) / CALLS
