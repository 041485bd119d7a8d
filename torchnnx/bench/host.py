"""The time that the GPU path spends on the host, measured without a GPU.

Tiny CPU tensors stand in for the device's. Our kernels do nothing, and the libraries only
allocate, so the time that a real launch takes is not included.
"""

import contextlib
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

import torchnnx
from torchnnx._kernels import backend, cuda
from torchnnx._kernels.interface import CudaKernels
from torchnnx._ops.convolution import matmul, vendor
from torchnnx.bench.measure import best_times

NAME = "host time of the GPU path"


def _convolution_backward(y: Tensor, x: Tensor, weight: Tensor, *_: Any) -> tuple[None, Tensor]:
    return None, torch.empty_like(weight)


def _product(first: Tensor, *_: Any) -> Tensor:
    """In both layers, the result has the shape of the first factor."""
    return torch.empty_like(first)


@contextlib.contextmanager
def _without_launches() -> Iterator[None]:
    names = [name for name in dir(CudaKernels) if not name.startswith("_")]
    binary: Any = SimpleNamespace(**dict.fromkeys(names, lambda *_: None))
    stubs: Any = {"convolution": _product, "convolution_backward": _convolution_backward}
    gpu = cuda.backend_over(binary)
    with (
        mock.patch.dict(backend.by_device, cpu=gpu),
        mock.patch.multiple(vendor, **stubs),
        mock.patch.multiple(matmul, linear=_product, mm=_product),
    ):
        yield


def _step(layer: nn.Module, shape: tuple[int, ...], autocast: bool) -> Callable[[], Any]:
    layer, x = torchnnx.convert(layer), torch.ones(shape, requires_grad=True)
    inputs = (x, *layer.parameters())
    cotangent = torch.ones(shape, dtype=torch.bfloat16 if autocast else x.dtype)
    scope = torch.autocast("cpu") if autocast else contextlib.nullcontext()

    def step() -> Any:
        with scope:
            y = layer(x)
        return torch.autograd.grad(y, inputs, cotangent)

    return step


def host_times(seconds: float) -> dict[str, float]:
    """The seconds that the forward pass and all three gradients of a converted layer take."""
    steps = {
        "linear": _step(nn.Linear(4, 4), (4, 4), False),
        "convolution, autocast": _step(nn.Conv2d(12, 12, 3, padding=1), (2, 12, 2, 2), True),
    }
    with _without_launches():
        times = best_times(list(steps.values()), seconds, torch.device("cpu"))
    return dict(zip(steps, times, strict=True))
