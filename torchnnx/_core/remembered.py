"""Checks that run once for each kind of call: on small tensors they take longer than the kernel."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.compiler import is_dynamo_compiling

from torchnnx._base.internals import autocast_enabled, transforms_active
from torchnnx._kernels.backend import signature

Check = TypeVar("Check", bound=Callable[..., Any])

_MOST_KINDS = 4096
_UNKNOWN = object()


def _autocast_state() -> list[tuple[str, str]]:
    devices = filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps", "xpu"))
    return [(device, str(torch.get_autocast_dtype(device))) for device in devices]


def remembered(tensors: int) -> Callable[[Check], Check]:
    """For a function whose first arguments are so many optional tensors, and whose result holds
    none of them and depends only on their dtypes, devices, shapes and strides, and on the rest.
    """

    def decorate(check: Check) -> Check:
        results: dict[bytes | None, Any] = {}

        @functools.wraps(check)
        def recall(*args: Any) -> Any:
            # A transform's tensors have no signature.
            if is_dynamo_compiling() or (tensors and transforms_active()):
                return check(*args)
            # Autocast relaxes the checks.
            key = signature((*args, *_autocast_state()) if autocast_enabled() else args, tensors)
            result = results.get(key, _UNKNOWN)
            if result is _UNKNOWN:
                result = check(*args)
                if len(results) >= _MOST_KINDS:
                    results.clear()
                if key is not None and not torch.jit.is_tracing():  # where sizes are tensors
                    results[key] = result
            return result

        return cast(Check, recall)

    return decorate
