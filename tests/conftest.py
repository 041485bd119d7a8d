from pathlib import Path

import pytest
import torch
from support.helpers import DEVICE, threads
from support.sampling import FULL, sample
from support.stock_reference import replace_coarse_kernels

from torchnnx._kernels import backend, binaries, composed, cuda
from torchnnx._ops.convolution import matmul

TESTS = Path(__file__).parent

# These folders are collected only in the runs that have what they need, or when they are named.
NEEDS = {
    "gpu": {"gpu"},
    "emulator": {"emulated"},
    "cuda": {"emulated", "gpu"},
    "cuda_build": (),
    "tables": (),  # importing torch's tables is slow, and freezes the flags of `torch.backends`
    "tools": (),
}


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        default="native",
        choices=["native", "composed", "emulated"],
        help="what runs the ops on CPU tensors",
    )
    parser.addoption(
        "--emulator",
        default=TESTS.parent / "build" / "emulate",
        type=Path,
        help="the folder in which ci/emulate built the emulator",
    )
    parser.addoption(
        "--share",
        default=1.0,
        type=float,
        help="the share of each test's cases to run, unless the run is a full one",
    )
    parser.addoption("--cases", default=300, type=int, help="how many cases each property draws")
    parser.addoption("--first-seed", default=0, type=int, help="where the properties' seeds start")


def _target(config):
    return "gpu" if DEVICE != "cpu" else config.getoption("--backend")


def pytest_configure(config):
    if _target(config) == "composed":
        backend.by_device["cpu"] = composed
    if _target(config) == "emulated":
        emulated = binaries.load("_emulated", config.getoption("--emulator"))
        backend.by_device["cpu"] = cuda.backend_over(emulated)
        # The host's BLAS stands in for cuBLAS, whose bits do not follow the host's thread count.
        cuda.convolution.multiply = threads(1)(cuda.convolution.multiply)
        matmul.with_matmul_precision = threads(1)(matmul.with_matmul_precision)
    if DEVICE != "cpu":
        torch.set_default_device(DEVICE)
        # cuDNN is a reference here, so it has to be as exact and repeatable as the tests assume.
        torch.backends.cudnn.conv.fp32_precision = "ieee"
        torch.backends.cudnn.deterministic = True
        config.corrected_kernels = replace_coarse_kernels("CUDA")


def pytest_ignore_collect(collection_path, config):
    if collection_path.parent == TESTS and collection_path.name in NEEDS:
        return _target(config) not in NEEDS[collection_path.name] or None
    return None


@pytest.hookimpl(trylast=True)  # the sample is taken from what `-k` and `-m` leave
def pytest_collection_modifyitems(config, items):
    """Huge tests run only if `-m` names them: "not gradcheck" must not select them."""
    wants_huge = "huge" in config.getoption("markexpr")
    kept = {item for item in items if wants_huge or not item.get_closest_marker("huge")}
    if not FULL:
        kept &= sample(items, config.getoption("--share"), backend.cpu.isa())
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


def pytest_generate_tests(metafunc):
    if "isa" in metafunc.fixturenames:
        uses_cpu_kernels = _target(metafunc.config) == "native"
        names = backend.cpu.supported_isas() if uses_cpu_kernels else [backend.cpu.isa()]
        metafunc.parametrize("isa", names, indirect=True)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def isa(request):
    """Runs a test once on each CPU variant that this machine supports, if it runs on those."""
    before = backend.cpu.isa()
    backend.cpu.select_isa(request.param)
    yield request.param
    backend.cpu.select_isa(before)


@pytest.fixture
def on_cpu(request):
    """For the tests of the runner, whose kernels only the CPU binary has."""
    if _target(request.config) != "native":
        pytest.skip("the runner is part of the CPU binary")
