"""A whole training step, and its trials: accelerated or compiled, beside stock."""

import copy
import functools
import gc
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from torch.autograd import grad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import torchnnx
from torchnnx._compile import backends
from torchnnx._compile.plan.program import Arena
from torchnnx.bench.measure import Run, Trial, seconds_of

Batch = Sequence[Tensor]
Function = Callable[..., Sequence[Tensor]]

# Stock's fused attention has no second derivative and no jvp.
with_math_attention = sdpa_kernel(SDPBackend.MATH)


class Step(NamedTuple):
    """`function(model, *batch)` gives the gradients. A run takes each of the batches once."""

    model: nn.Module
    function: Function
    batches: Sequence[Batch]
    without_torchnnx: Function | None = None  # what stock runs, if `function` calls our helpers
    unseen: Sequence[Batch] = ()  # further batches, each of a size of its own

    def copied(self, device: Any, dtype: torch.dtype = torch.float32) -> "Step":
        def moved(batches: Sequence[Batch]) -> list[Batch]:
            return [
                [x.to(device, dtype if x.is_floating_point() else None) for x in batch]
                for batch in batches
            ]

        model = nn.Module.to(copy.deepcopy(self.model), device, dtype)  # the libraries' own warn
        return self._replace(model=model, batches=moved(self.batches), unseen=moved(self.unseen))

    def compiled(self, **options: Any) -> "Step":
        return self._replace(function=torchnnx.compile(self.function, strict=True, **options))

    def call(self, batch: Batch) -> Sequence[Tensor]:
        return self.function(self.model, *batch)

    def run(self) -> Sequence[Tensor]:
        return [result for batch in self.batches for result in self.call(batch)]

    def stock(self) -> Run:
        step = self._replace(function=self.without_torchnnx or self.function)
        return with_math_attention(step.run)


def gradients(loss: Tensor, model: nn.Module) -> Sequence[Tensor]:
    return grad(loss, [*model.parameters()], materialize_grads=True)


def slope_of(y: Tensor, x: Tensor) -> Tensor:
    return grad(y.sum(), x, create_graph=True)[0]


def _traced(step: Step) -> Run:
    """Tracing the whole step first gets round `torch.compile`'s lack of a double backward."""
    torch.compiler.reset()
    # GPT-2 branches on its positions, which are the same in every call.
    trace = make_fx(lambda batch: step.call(batch), _error_on_data_dependent_ops=False)
    graph = torch.compile(with_math_attention(trace)(step.batches[0]), dynamic=False)
    return torch.no_grad()(lambda: graph(step.batches[0]))


def _beside_stock(ours: Step, step: Step, device: torch.device) -> Trial:
    stock, exact = step.copied(device), step.copied(device, torch.float64)

    @torch.no_grad()
    def nudge() -> None:
        for own, wide in zip(ours.model.parameters(), exact.model.parameters(), strict=True):
            wide.copy_(own.mul_(1 + 1e-3 * torch.randn_like(own)))

    return Trial(ours.run, [stock.stock()], exact=exact.stock(), nudge=nudge, shows_memory=True)


def accelerated(step: Step, device: torch.device, compile_peer: bool = False) -> Trial:
    ours = step.copied(device)
    torchnnx.accelerate(ours.model)
    trial = _beside_stock(ours, step, device)
    if compile_peer:
        trial.peers["compiled stock"] = _traced(step.copied(device))
    return trial


def _arena_bytes() -> int:
    """Compiled functions keep their arenas between calls, where no profile of a call sees them."""
    gc.collect()
    return sum(each.bytes for each in gc.get_objects() if type(each) is Arena)


def _flops(step: Step, sources: dict[backends.Program, Any]) -> int:
    """Of the products in a run's simplified graphs, so without dead and repeated work."""
    graphs = {each: backends.Program(backends.simplified(sources[each])) for each in sources}
    counter = FlopCounterMode(display=False)

    def counted(program: backends.Program, inputs: list[Any]) -> list[Any]:
        with counter:
            results = graphs[program](inputs)
        counts.append(counter.get_total_flops())
        return results

    counts: list[int] = []
    with mock.patch.object(type(next(iter(sources))), "__call__", counted):
        step.run()
    return sum(counts)


def _added_by_a_new_size(step: Step, device: torch.device) -> float:
    """The share by which the first call at a size outlasts the next ones."""

    def added(batch: Batch) -> float:
        first, *later = [seconds_of(lambda: step.call(batch), 1, device) for _ in range(3)]
        return first / statistics.mean(later) - 1

    return statistics.median(map(added, step.unseen[1:]))


def compiled(step: Step, device: torch.device) -> Trial:
    """Makes the first call. If sizes vary, then also the second, which makes them variables."""
    ours, held = step.copied(device).compiled(), _arena_bytes()
    build, sources, first_calls = backends.build, {}, []

    def noting(source: Any, *options: Any) -> backends.Program:
        sources[program := build(source, *options)] = source
        return program

    with mock.patch.object(backends, "build", noting):
        for batch in [*ours.unseen[:1], ours.batches[0]]:
            start = time.perf_counter()
            ours.call(batch)
            first_calls.append(time.perf_counter() - start)
        ours.run()
    trial = _beside_stock(ours, step, device)
    trial.held_bytes, trial.flops = _arena_bytes() - held, _flops(ours, sources)
    trial.notes["first_calls"] = first_calls
    if step.unseen:
        trial.notes["added_by_a_new_size"] = _added_by_a_new_size(ours, device)
    return trial


def cases(
    steps: dict[str, Callable[[], Step]], form: Callable[..., Trial], **options: Any
) -> dict[str, Callable[[torch.device], Trial]]:
    def trial(build: Callable[[], Step], device: torch.device) -> Trial:
        return form(build(), device, **options)

    return {name: functools.partial(trial, build) for name, build in steps.items()}
