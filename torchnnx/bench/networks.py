"""`bench --networks`: whole steps of real networks, after `accelerate`."""

import copy
import statistics
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel

import torchnnx
from torchnnx.bench.measure import MismatchError, Run, best_times, peak_bytes
from torchnnx.bench.network_steps import NETWORKS, Network

TARGET = 2.2  # for the geometric mean
TOLERANCE = 1e-4  # of the error's norm, relative to the result's
MIB = 2**20

# Stock's fused attention has no second derivative and no jvp.
_with_math_attention = sdpa_kernel(SDPBackend.MATH)


def copied(network: Network, device: Any, dtype: torch.dtype = torch.float32) -> Network:
    inputs = [x.to(device, dtype if x.is_floating_point() else None) for x in network.inputs]
    model = nn.Module.to(copy.deepcopy(network.model), device, dtype)  # the libraries' own warn
    return Network(model, network.step, inputs)


def eager(network: Network) -> Run:
    return lambda: network.run(list(network.model.parameters()), network.inputs)


def _compiled(network: Network) -> Run:
    """Tracing the whole step first gets round `torch.compile`'s lack of a double backward."""
    torch.compiler.reset()
    parameters, inputs = list(network.model.parameters()), list(network.inputs)
    # GPT-2 branches on its positions, which are the same in every call.
    trace = make_fx(lambda p, x: network.run(p, x), _error_on_data_dependent_ops=False)
    graph = _with_math_attention(trace)(parameters, inputs)
    step = torch.compile(graph, dynamic=False)
    return torch.no_grad()(lambda: step(parameters, inputs))


def _error(results: Sequence[Tensor], exact: Sequence[Tensor]) -> float:
    actual, expected = (torch.cat([x.flatten() for x in each]) for each in (results, exact))
    return float((actual - expected).norm() / expected.norm())


def _share_in_stock_ops(run: Run) -> float:
    """Of the step's time on the host, that in stock ops which no op of ours called."""
    with torch.autograd.profiler.profile() as profile, torch.profiler.record_function("step"):
        run()

    def in_stock_ops(event: Any) -> float:
        if event.name.startswith("aten::"):
            return event.cpu_time_total
        is_kernel = event.name.startswith("torchnnx::") and event.name.islower()
        return 0 if is_kernel else sum(map(in_stock_ops, event.cpu_children))

    (step,) = [event for event in profile.function_events if event.name == "step"]
    return in_stock_ops(step) / step.cpu_time_total


def measure(name: str, seconds: float, device: torch.device, compiles: bool) -> dict[str, Any]:
    """Checks the result against float64, and then times and weighs the step."""
    torch.manual_seed(0)
    build, target = NETWORKS[name]
    network = build()
    accelerated, stock = copied(network, device), copied(network, device)
    torchnnx.accelerate(accelerated.model)
    runs = {"ours": eager(accelerated), "stock": _with_math_attention(eager(stock))}
    if compiles:
        runs["compiled"] = _compiled(stock)
    exact = _with_math_attention(eager(copied(network, device, torch.float64)))()
    errors = {side: _error(run(), exact) for side, run in runs.items()}
    # Rounding moves a few inputs across a kink, on either side.
    if not errors["ours"] <= max(TOLERANCE, 3 * errors["stock"]):
        raise MismatchError(f"relative errors of {errors}")
    times = dict(zip(runs, best_times(list(runs.values()), seconds, device), strict=True))
    return {
        "target": target,
        "ratio": times["stock"] / times["ours"],
        "seconds": times,
        "errors": errors,
        "peak_bytes": {side: peak_bytes(runs[side]) for side in ("ours", "stock")},
        "share_in_stock_ops": _share_in_stock_ops(runs["ours"]),
    }


HEADER = (
    "| Step | Target | Speed-up | Compiled stock's | Our time | In stock ops "
    "| Peak MiB, ours; stock | Error, ours; stock |\n|---|--:|--:|--:|--:|--:|--:|--:|"
)


def table_row(name: str, case: dict[str, Any]) -> str:
    times, peaks = case["seconds"], case["peak_bytes"].values()
    cells = [
        name,
        f"{case['target']:g}",
        f"**{case['ratio']:.2f}**",
        f"{times['stock'] / times['compiled']:.2f}" if "compiled" in times else "",
        f"{times['ours'] * 1e3:.0f} ms",
        f"{case['share_in_stock_ops']:.0%}",
        "; ".join(f"{peak / MIB:.0f}" for peak in peaks),
        "; ".join(f"{case['errors'][side]:.0e}" for side in ("ours", "stock")),
    ]
    return f"| {' | '.join(cells)} |"


def last_row(cases: dict[str, dict[str, Any]]) -> str:
    mean = statistics.geometric_mean(case["ratio"] for case in cases.values())
    return f"| Geometric mean | {TARGET} | **{mean:.2f}** | | | | | |"
