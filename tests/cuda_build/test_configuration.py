"""What the build decides about CUDA, and what it reports. ci/cuda runs these; they need nvcc."""

import os
import subprocess
import sys
from pathlib import Path

import pybind11
import pytest

ROOT = Path(__file__).parents[2]


def write_program(path, script):
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return str(path)


def cmake(*arguments, **variables):
    environment = {**os.environ, "TORCH_CUDA_ARCH_LIST": "", **variables}
    finished = subprocess.run(
        ["cmake", *arguments], env=environment, capture_output=True, text=True
    )
    return finished.returncode, " ".join(finished.stderr.split())


@pytest.fixture
def configure(tmp_path):
    def run(setting="", **variables):
        options = {
            "TORCHNNX_CUDA": setting,
            "Python_EXECUTABLE": sys.executable,
            "PYBIND11_INCLUDE": pybind11.get_include(),
        }
        definitions = [f"-D{name}={value}" for name, value in options.items()]
        return cmake("-S", ROOT, "-B", tmp_path, "-G", "Ninja", *definitions, **variables)

    return run


@pytest.mark.parametrize(
    ("wanted", "visible", "expected"),
    [
        ("", "exit 9", "80"),
        ("", "echo No devices were found", "80"),
        ("", "echo 9.0; echo 8.6; echo 9.0", "90-real;86"),
        ("", "echo 8.0", "80"),
        ("7.5;8.0 9.0a 12.0+PTX", "echo 8.6", "75;80-real;90a-real;120"),
        ("10.0 9.0 9.0+PTX", "exit 9", "100-real;90"),
        ("9.0a+PTX", "exit 9", "90a;90-virtual"),
        ("Ampere", "exit 9", "80;86"),
        ("8.0 sm_90", "echo 8.6", ""),
    ],
)
def test_architectures(tmp_path, wanted, visible, expected):
    write_program(tmp_path / "nvidia-smi", visible)
    script = tmp_path / "print.cmake"
    script.write_text(
        "cmake_minimum_required(VERSION 3.24)\n"
        f'include("{ROOT}/cmake/cuda_architectures.cmake")\n'
        'choose_architectures(chosen)\nmessage("${chosen}")'
    )
    path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    assert cmake("-P", script, TORCH_CUDA_ARCH_LIST=wanted, PATH=path) == (0, expected)


def test_a_failing_nvcc_leaves_the_cpu_kernels_unless_cuda_is_required(configure, tmp_path):
    nvcc = write_program(tmp_path / "nvcc", "echo unsupported GNU version >&2; exit 1")
    status, messages = configure(CUDACXX=nvcc)
    assert status == 0
    assert "for the CPU only" in messages and "unsupported GNU version" in messages
    architectures, reason = (tmp_path / "_cuda.txt").read_text().split("\n", 1)
    assert architectures == "" and "unsupported GNU version" in reason

    status, messages = configure("1", CUDACXX=nvcc)
    assert status != 0
    assert "TORCHNNX_CUDA=1 requires" in messages and "unsupported GNU version" in messages

    assert configure("0", CUDACXX=nvcc) == (0, "")
    assert "TORCHNNX_CUDA=0" in (tmp_path / "_cuda.txt").read_text()


def test_a_working_nvcc_gets_the_architectures(configure, tmp_path):
    assert configure(TORCH_CUDA_ARCH_LIST="9.0a 10.0") == (0, "")
    assert (tmp_path / "_cuda.txt").read_text() == "sm_90a sm_100 compute_90\n"
    rules = (tmp_path / "build.ninja").read_text()
    assert all(f"code=[{code}]" in rules for code in ("sm_90a", "sm_100", "compute_90"))
    assert "-lcudart_static" in rules
