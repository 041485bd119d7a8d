"""The backend for a device.

A backend is a namespace with the functions of `interface.Kernels`: a binary, or `composed` where
there is none.
"""

import os
import threading
import warnings
from typing import Any, cast

import torch
from torch import Tensor

from torchnnx._kernels import binaries, composed, cuda
from torchnnx._kernels.interface import CpuKernels, CudaKernels, Kernels

cpu = cast(CpuKernels, binaries.load_cpu())
signature = cpu.signature

if _isa := os.environ.get("TORCHNNX_ISA"):
    if _isa not in cpu.supported_isas():
        raise ValueError(
            f"TORCHNNX_ISA is {_isa!r}; this build and processor support "
            + ", ".join(cpu.supported_isas())
        )
    cpu.select_isa(_isa)

by_device_type: dict[str, Kernels] = {"cpu": cpu}
_choosing = threading.Lock()


def _load_cuda(tensor: Tensor) -> Kernels | str:
    """The CUDA backend, or else the reason why it cannot serve and what to do about that."""
    if torch.version.hip:
        return "Its kernels are for NVIDIA GPUs only."
    architectures, reason = binaries.cuda_report()
    if not architectures:
        return (
            "To get them, reinstall it with `TORCHNNX_CUDA=1 pip install .` where a CUDA toolkit's "
            f"nvcc is on PATH. This build has none because {reason}"
        )
    try:
        binary = cast(CudaKernels, binaries.load("_cuda"))
        binary.require_usable_device(tensor)
    except (ImportError, RuntimeError) as error:
        return (
            "To get them, reinstall it with `TORCHNNX_CUDA=1 pip install .`, with a toolkit that "
            "the driver supports and this GPU in TORCH_CUDA_ARCH_LIST. This build's, for "
            f"{' '.join(architectures)}, do not load: {error}"
        )
    return cuda.backend_over(binary)


def _choose(device_type: str, tensor: Tensor) -> None:
    found = _load_cuda(tensor) if device_type == "cuda" else "It has them for CPU and CUDA only."
    # Recorded first, so that there is only one warning even where warnings are errors.
    by_device_type[device_type] = composed if isinstance(found, str) else found
    if isinstance(found, str):
        warnings.warn(
            f"torchnnx has no kernels for {device_type} tensors, so it composes its ops from "
            f"torch's, which is slower. {found}",
            stacklevel=2,
        )


def backend_for(tensor: Tensor) -> Kernels:
    device_type = "cpu" if tensor.is_cpu else tensor.device.type
    if device_type not in by_device_type:
        with _choosing:
            if device_type not in by_device_type:
                _choose(device_type, tensor)
    return by_device_type[device_type]


def runs_cpu_kernels(tensor: Tensor) -> bool:
    return tensor.is_cpu and backend_for(tensor) is cpu


def build_info() -> dict[str, Any]:
    """The instruction set in use and those available, the threading, and the CUDA architectures."""
    return {
        "isa": cpu.isa(),
        "supported_isas": cpu.supported_isas(),
        "threading": cpu.threading(),
        "cuda_architectures": binaries.cuda_report()[0] or None,
    }
