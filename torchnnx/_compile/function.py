"""Decides whether a call of a compiled function may be a replay at all."""

from typing import Any

import torch
from torch.autograd import forward_ad

from torchnnx._base import internals, internals_capture
from torchnnx._compile.state.walk import Opaque
from torchnnx._compile.variants import Owner, Variants
from torchnnx._core.gate import RUN, make_gate
from torchnnx._core.redirection import OBSERVING, Redirection, function_modes, unredirected
from torchnnx._routing.coverage import Counting, Coverage

# Under each of these, as under a transform, something must see the function's ops one by one.
_watchers = make_gate(
    internals.dispatch_mode_count,
    internals.saved_tensor_hooks,
    internals_capture.function_modes_disabled,
    torch.is_anomaly_enabled,
)


class CompiledFunction(Opaque):
    def __init__(self, name: str, strict: bool, backend: str, algorithm: str) -> None:
        self.owner = Owner(name, strict, backend, algorithm)
        self.variants = Variants(self.owner)

    @internals.keep_dynamo_out
    def call(self, f: Any, args: Any, kwargs: Any) -> Any:
        owner, device, counts = self.owner, None, None
        if owner.here.is_running or forward_ad._current_level >= 0 or _watchers(()) is not RUN:
            return owner.run(f, args, kwargs)
        if internals.function_mode_enabled():
            for mode in function_modes():
                if internals.sets_default_device(mode):
                    device = mode.device
                elif isinstance(mode, Counting):
                    counts = mode.counts
                elif not isinstance(mode, Redirection) or mode.table.precedence == OBSERVING:
                    return owner.run(f, args, kwargs)
            if counts is not None:
                return self._covered((f, args, kwargs, device), counts)
        return self.variants((f, args, kwargs, device))

    def _covered(self, roots: tuple[Any, ...], counts: Coverage) -> Any:
        owner, costs = self.owner, list[Any]()
        if owner.refusal and not owner.strict and not (owner.replays and self.variants.captures):
            result = owner.run(*roots)
        else:
            with unredirected():
                result = self.variants(roots, None, costs)
        for name, seconds, is_ours in costs:
            counts.add_part(name, seconds, is_ours)
        captures = sorted(self.variants.captures, key=lambda each: each.number)
        counts.captures[owner.name] = [each.cause for each in captures]
        if owner.refusal:
            counts.refusals[owner.name] = owner.refusal
        return result
