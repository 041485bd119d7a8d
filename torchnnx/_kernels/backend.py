"""The backend for a device.

A backend is a namespace with the functions of `interface.Kernels`: a binary, or `stock` where
there is none.
"""

import os
import threading
import warnings
from typing import Any, cast

import torch
from torch import Tensor

from torchnnx._base.internals import PLAIN_TYPES, evaluated_by_dynamo, has_storage
from torchnnx._kernels import binaries, cuda, stock
from torchnnx._kernels.cuda import trial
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

by_device: dict[torch.device | str, Kernels] = {"cpu": cpu}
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


def _choose(device: torch.device | str, tensor: Tensor) -> Kernels:
    kind = tensor.device.type
    found = _load_cuda(tensor) if kind == "cuda" else "It has them for CPU and CUDA only."
    if isinstance(found, str):
        # Recorded first, so that there is only one warning even where warnings are errors.
        by_device[device] = cast(Kernels, stock)
        warnings.warn(
            f"torchnnx has no kernels for {kind} tensors, so its ops run on torch's, with "
            f"torch's speed and reproducibility. {found}",
            stacklevel=2,
        )
        return by_device[device]
    if trial.must_wait(tensor):
        return found
    faults = trial.faults(found, tensor.device, cpu)
    for family in faults:
        vars(found).update(trial.composed_functions(family))
    by_device[device] = found
    if faults:
        warnings.warn(
            f"torchnnx checked its kernels on {device}, and composes these families from torch's "
            "ops there, which is slower: "
            + "; ".join(f"{family}, because {fault}" for family, fault in faults.items()),
            stacklevel=2,
        )
    return found


def backend_for(tensor: Tensor) -> Kernels:
    device = "cpu" if tensor.is_cpu else tensor.device
    if device not in by_device:
        with _choosing:
            if device not in by_device:
                return _choose(device, tensor)
    return by_device[device]


@evaluated_by_dynamo
def lacks_kernels_on(device: torch.device) -> bool:
    """As far as can be told without a real tensor."""
    known = by_device.get("cpu" if device.type == "cpu" else device)
    if known is not None or device.type == "meta":
        return known is stock
    return device.type != "cuda" or bool(torch.version.hip) or not binaries.cuda_report()[0]


def lacks_kernels(tensor: Tensor) -> bool:
    if (known := by_device.get("cpu" if tensor.is_cpu else tensor.device)) is not None:
        return known is stock
    is_real = type(tensor) in PLAIN_TYPES and has_storage(tensor) and not tensor.is_meta
    return backend_for(tensor) is stock if is_real else lacks_kernels_on(tensor.device)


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
