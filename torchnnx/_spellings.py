"""For each of torch's spellings of an op, the function of ours that takes the same arguments."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchnnx import functional


def _without_cudnn_flag(ours: Callable[..., Tensor], count: int) -> Callable[..., Tensor]:
    """The `torch` namespace's norm has the `count` arguments of `F`'s, and then that flag."""

    def norm(
        *args: Any, cudnn_enable: bool = True, cudnn_enabled: bool = True, **kw: Any
    ) -> Tensor:
        return ours(*args[:count], **kw)

    return norm


def _batch_norm(
    input: Tensor,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Any,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    operands = input, running_mean, running_var, weight, bias
    return functional.batch_norm(*operands, training, momentum, eps)


def _instance_norm(
    input: Tensor,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Any,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    operands = input, running_mean, running_var, weight, bias
    return functional.instance_norm(*operands, use_input_stats, momentum, eps)


def _softmaxes(name: str) -> dict[Any, Callable[..., Tensor]]:
    ours, stock = getattr(functional, name), getattr(torch, name)

    def softmax(input: Tensor, dim: Any = None, dtype: Any = None, **others: Any) -> Tensor:
        if others:  # `out`, or NumPy's name for `dim`
            return stock(input, *() if dim is None else (dim,), dtype=dtype, **others)
        return ours(input, dim, 3, dtype)

    return dict.fromkeys([stock, getattr(Tensor, name), getattr(torch.special, name)], softmax)


_CORRECTED_NAMES = (
    *("batch_norm", "group_norm", "instance_norm", "layer_norm", "rms_norm"),
    *("softmax", "log_softmax", "scaled_dot_product_attention", "multi_head_attention_forward"),
)

# The ops whose higher derivatives stock lacks or gets wrong.
CORRECTED: dict[Any, Callable[..., Any]] = {
    **{getattr(F, name): getattr(functional, name) for name in _CORRECTED_NAMES},
    **_softmaxes("softmax"),
    **_softmaxes("log_softmax"),
    torch.batch_norm: _batch_norm,
    torch.group_norm: _without_cudnn_flag(functional.group_norm, 5),
    torch.instance_norm: _instance_norm,
    torch.layer_norm: _without_cudnn_flag(functional.layer_norm, 5),
    torch.rms_norm: functional.rms_norm,
}
