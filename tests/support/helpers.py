"""What the tests of every family share."""

import contextlib
import io
import itertools
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.utils._python_dispatch import TorchDispatchMode

from torchnnx._kernels.backend import backend_for

DEVICE = os.environ.get("TORCHNNX_TEST_DEVICE", "cpu")
FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
LAYOUTS = ["contiguous", "channels_last", "strided"]

needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="this release of torch has no TorchScript"
)


def backend_in_use():
    return backend_for(torch.empty(0))


def laid_out(tensor, layout):
    """The same values in another arrangement in memory."""
    if layout == "channels_last":
        return tensor.movedim(1, -1).contiguous().movedim(-1, 1)
    if layout == "strided":
        return torch.stack([tensor, tensor], -1)[..., 1]
    return tensor.contiguous()


def random(*shape, dtype=torch.float64, layout="contiguous", requires_grad=False):
    values = torch.randn(shape, dtype=torch.float64).to(dtype)
    return laid_out(values, layout).requires_grad_(requires_grad)


def mlp(*widths, activation=torch.nn.Tanh, dtype=torch.float64):
    layers = []
    for inputs, outputs in itertools.pairwise(widths):
        layers += [torch.nn.Linear(inputs, outputs, dtype=dtype), activation()]
    return torch.nn.Sequential(*layers[:-1])


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextlib.contextmanager
def precision(settings, value):
    """`settings` is such as `torch.backends.cudnn.conv`, which `monkeypatch` cannot restore."""
    before, settings.fp32_precision = settings.fp32_precision, value
    try:
        yield
    finally:
        settings.fp32_precision = before


def starts_threads(function):
    """Whether `function` is spread over threads: a kernel keeps a small job on the caller's.

    OpenMP gives each new caller a team of its own, which Linux then lists.
    """

    def call():
        torch.get_num_threads()  # torch sets up a thread at its first use
        before = set(os.listdir("/proc/self/task"))
        function()
        return bool(set(os.listdir("/proc/self/task")) - before)

    with ThreadPoolExecutor(1) as new_caller:
        return new_caller.submit(call).result()


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    flat = [t.detach().flatten() for t in (actual, expected)]
    as_bytes = [t.clone(memory_format=torch.contiguous_format).view(torch.uint8) for t in flat]
    assert torch.equal(*as_bytes)


def check_derivatives(function, inputs, *, fast_mode=True):
    """gradcheck and gradgradcheck with the forward-mode, batched and undefined checks on."""
    common = {"check_batched_grad": True, "check_undefined_grad": True, "fast_mode": fast_mode}
    forward = {"check_forward_ad": True, "check_batched_forward_grad": True}
    assert gradcheck(function, inputs, **forward, **common)
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True, **common)


def derivatives(function, inputs, order):
    """The value, then the gradients of orders 1 to `order` along fixed directions.

    Each scalar is nonlinear in the result before it, so that no order vanishes.
    """
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    results = [[function(*inputs)]]
    for _ in range(order):
        scalar = 0
        for result in results[-1]:
            direction = torch.arange(result.numel()).to(result).cos().reshape(result.shape)
            scalar = scalar + (direction * (result + result.square() / 8)).mean()
        results.append(
            torch.autograd.grad(scalar, inputs, create_graph=True, materialize_grads=True)
        )
    return results


def assert_same_derivatives(ours, reference, inputs, order=2, **tolerances):
    actual, expected = derivatives(ours, inputs, order), derivatives(reference, inputs, order)
    torch.testing.assert_close(actual, expected, **tolerances)


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


class Calling(torch.nn.Module):
    """A function as a module."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class RecordedOps(TorchDispatchMode):
    """Collects the names of the ops that reach the dispatcher, such as "torchnnx::conv"."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func._schema.name)
        return func(*args, **(kwargs or {}))
