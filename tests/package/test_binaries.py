"""The CPU binary's stub, its threads, and what an import says without it."""

import importlib.machinery
import importlib.util
import shutil
import sys
from pathlib import Path

import pytest
import torch
from support.stubs import assert_stub_describes

import torchnnx
from torchnnx._kernels import backend, binaries, interface


def test_the_cpu_stub_lists_what_the_binary_exports():
    assert_stub_describes(interface.CpuKernels, backend.cpu)


@pytest.mark.skipif(sys.platform != "linux", reason="torch exports its OpenMP runtime on Linux")
def test_the_kernels_run_on_the_threads_of_torch():
    expected = "OpenMP" if torch.backends.openmp.is_available() else "std::thread"
    assert torchnnx.build_info()["threading"] == expected


@pytest.fixture
def unbuilt(tmp_path, monkeypatch):
    """The loader, in a folder without binaries and with none installed."""
    spec = importlib.util.spec_from_file_location(
        "unbuilt.binaries", shutil.copy(binaries.__file__, tmp_path)
    )
    loader = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(loader)
    monkeypatch.setattr(sys, "path", [])
    return loader


def put_junk_binary(folder: Path):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"_cpu{importlib.machinery.EXTENSION_SUFFIXES[0]}").write_text("junk")


def test_a_missing_binary_says_how_to_build_it(unbuilt):
    with pytest.raises(ImportError, match=r"were not found.*`pip install \.`"):
        unbuilt.load_cpu()


def test_a_broken_binary_says_why_and_how_to_rebuild_it(unbuilt, tmp_path):
    put_junk_binary(tmp_path)
    with pytest.raises(ImportError, match=r"(?s)do not load: .*_cpu.*`pip install \.`"):
        unbuilt.load_cpu()


def test_a_checkout_uses_the_installed_binaries(unbuilt, tmp_path):
    installed = tmp_path / "site" / "torchnnx" / "_kernels"
    put_junk_binary(installed)
    (installed / "_cuda.txt").write_text("sm_90\n")
    sys.path.append(str(tmp_path / "site"))
    assert unbuilt.cuda_report() == (["sm_90"], "")
