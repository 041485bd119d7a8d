"""Stock's transformers on nested tensors. Under any mode, they leave the only path for those."""

import inspect
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from torchnnx._base import internals
from torchnnx._base.borrowing import in_place_of
from torchnnx._core.redirection import is_redirected, unredirected


def _uses_nested_tensors(module: Any, arguments: dict[str, Any]) -> bool:
    _, x, *_ = arguments.values()
    if getattr(x, "is_nested", False):
        return True
    # Where nothing needs a derivative, an encoder packs padded sequences and pads them with zeros.
    if not getattr(module, "use_nested_tensor", False) or module.layers[0].training:
        return False
    if arguments.get("src_key_padding_mask") is None or arguments.get("mask") is not None:
        return False
    tensors = (x, *module.parameters())
    needs_gradient = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
    return not (needs_gradient or internals.transforms_active() or internals.in_dual_level())


def _keep_nested_path(kind: Any) -> None:
    method, signature = kind.forward, inspect.signature(kind.forward)

    @internals.start_no_graph_at
    def forward(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        may_leave = not is_dynamo_compiling() and is_redirected() and not args[0].training
        if may_leave and _uses_nested_tensors(args[0], signature.bind(*args, **kwargs).arguments):
            with unredirected():
                return method(*args, **kwargs)
        return method(*args, **kwargs)

    kind.forward = in_place_of(method, forward)


_WITH_NESTED_PATHS = [nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder]


def keep_nested_paths() -> None:
    """Wraps their `forward`, once, to run such a call outside our scopes."""
    while not is_dynamo_compiling() and _WITH_NESTED_PATHS:
        _keep_nested_path(_WITH_NESTED_PATHS.pop())
