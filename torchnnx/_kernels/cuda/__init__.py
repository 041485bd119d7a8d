"""The CUDA backend: the binary's kernels, and convolution as matrix products on top of them."""

from types import SimpleNamespace
from typing import Any

from torchnnx._kernels.cuda.convolution import Convolution
from torchnnx._kernels.interface import CudaKernels


def backend_over(binary: CudaKernels) -> Any:
    functions = dict(vars(binary))
    convolution = Convolution(binary)
    for name in ("conv", "conv_act", "conv_data_grad", "conv_filter_grad"):
        functions[name] = getattr(convolution, name)
    return SimpleNamespace(**functions)
