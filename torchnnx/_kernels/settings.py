"""Torch's process-wide settings, held for one call into a library that cannot be given its own.

A lock keeps our calls on other threads from seeing or saving the held values. It is held only
while work is enqueued.
"""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from torchnnx._base import internals

T = TypeVar("T")

_cudnn_lock, _matmul_lock = threading.Lock(), threading.Lock()


def convolves_in_tf32() -> bool:
    # The older `cudnn.allow_tf32` raises once convolutions and RNNs have different settings.
    return internals.fp32_precision("cuda", "conv") == "tf32"


def with_repeatable_cudnn(call: Callable[..., T], *args: Any) -> T:
    """Timing kernels to choose one, as `benchmark` does, could choose another in the next run."""
    with _cudnn_lock:
        deterministic, benchmark = internals.cudnn_deterministic(), internals.cudnn_benchmark()
        try:
            internals.set_cudnn_deterministic(True)
            internals.set_cudnn_benchmark(False)
            return call(*args)
        finally:
            internals.set_cudnn_deterministic(deterministic)
            internals.set_cudnn_benchmark(benchmark)


def with_matmul_precision(call: Callable[..., T], *args: Any) -> T:
    """For a product that follows the user's setting, and so must wait while another is held."""
    with _matmul_lock:
        return call(*args)


def with_conv_precision(call: Callable[..., T], *args: Any) -> T:
    """For a product that computes a convolution."""
    matmul, wants_tf32 = torch.backends.cuda.matmul, convolves_in_tf32()
    with _matmul_lock:
        before = matmul.fp32_precision
        if (before == "tf32") == wants_tf32:
            return call(*args)
        try:
            matmul.fp32_precision = "tf32" if wants_tf32 else "ieee"
            return call(*args)
        finally:
            matmul.fp32_precision = "none"  # `before` may have been inherited, and must stay so
            if matmul.fp32_precision != before:
                matmul.fp32_precision = before
