"""The route to our op from each of torch's spellings of it."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchnnx import functional
from torchnnx._core.redirection import ACCELERATING, CORRECTING, Declined, Route, Table
from torchnnx._ops.convolution.public import ALGORITHMS
from torchnnx._routing import products, restated
from torchnnx.functional._activation import in_place_form
from torchnnx.functional._stand_in import route_through

Routes = dict[Any, Route]


def _route(name: str) -> Route:
    return getattr(functional, name).route


def _reordered(route: Route, *names: str) -> Route:
    """For a spelling whose positional arguments have these names. Only cuDNN reads its flag."""

    def reordered(args: Sequence[Any], kwargs: Mapping[str, Any], _: str = "auto") -> Any:
        named = {**dict(zip(names, args, strict=False)), **kwargs}
        return route((), {name: named[name] for name in named if not name.startswith("cudnn")})

    return reordered


def _either(first: Route, second: Route) -> Route:
    def route(args: Sequence[Any], kwargs: Mapping[str, Any], _: str = "auto") -> Any:
        ready = first(args, kwargs)
        if isinstance(ready, Declined) and not isinstance(other := second(args, kwargs), Declined):
            return other
        return ready

    return route


def _spelled(name: str, route: Route, *namespaces: Any) -> Routes:
    spaces = namespaces or (F, torch, Tensor, torch.special)
    return {getattr(space, name): route for space in spaces if hasattr(space, name)}


def _corrected() -> Routes:
    routes: Routes = {}
    for name in ("rms_norm", "scaled_dot_product_attention", "multi_head_attention_forward"):
        routes |= _spelled(name, _route(name))
    for name in ("cross_entropy", "glu", "hardsigmoid", "mish", "silu"):
        routes[getattr(F, name)] = _route(name)
    affine, running = ("weight", "bias"), ("running_mean", "running_var")
    for name, arguments in {
        "layer_norm": ("normalized_shape", *affine, "eps"),
        "group_norm": ("num_groups", *affine, "eps"),
        "batch_norm": (*affine, *running, "training", "momentum", "eps"),
        "instance_norm": (*affine, *running, "use_input_stats", "momentum", "eps"),
    }.items():
        routes[getattr(F, name)] = _route(name)
        routes[getattr(torch, name)] = _reordered(_route(name), "input", *arguments)
    for name in ("softmax", "log_softmax"):
        routes |= _spelled(name, _reordered(_route(name), "input", "dim", "dtype"))
        routes[getattr(F, name)] = _route(name)
    for function in routes.keys() & restated.ROUTES.keys():  # for the calls that our ops decline
        routes[function] = _either(routes[function], restated.ROUTES[function])
    return routes


def _threshold(input: Tensor, threshold: float, value: float, inplace: bool = False) -> Any:
    if value != 0:
        return Declined("value is not 0")
    return _route("trelu")((input, threshold, inplace), {})


def _convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: int,
    *,
    algorithm: str = "auto",
) -> Any:
    if not 3 <= input.ndim == weight.ndim <= 5:
        return Declined("there are not 1 to 3 spatial axes after a batch axis")
    if input.is_cpu and torch.is_autocast_enabled("cpu"):
        return Declined("the CPU's autocast leaves this spelling alone")
    route = _route(f"conv{'_transpose' * bool(transposed)}{weight.ndim - 2}d")
    rest = (output_padding, groups, dilation) if transposed else (dilation, groups)
    return route((input, weight, bias, stride, padding, *rest), {}, algorithm)


def _others() -> Routes:
    routes: Routes = {}
    for name in functional.__all__:
        routes |= _spelled(name, _route(name))
    for name in ("tanh", "sigmoid", "sin"):
        routes |= _spelled(name + "_", in_place_form(name))
    del routes[Tensor.unfold]  # another op of that name
    for name in ("matmul", "mm", "addmm"):
        route = route_through(getattr(products, name))
        routes |= _spelled(name, route, torch, Tensor, torch.linalg)
    return {
        **routes,
        Tensor.__matmul__: routes[torch.matmul],
        torch.special.expit: routes[torch.sigmoid],
        torch.convolution: route_through(_convolution),
        torch.constant_pad_nd: _reordered(_route("pad"), "input", "pad", "value"),
        **_spelled("threshold", route_through(_threshold)),
        **_spelled("threshold_", route_through(functools.partial(_threshold, inplace=True))),
    }


_RESTATED = restated.ROUTES | {f: restated.opened(f, lambda: CORRECTED) for f in restated.WRAPPERS}
# The part of the table whose higher derivatives stock lacks or gets wrong.
CORRECTED: Table = Table(_RESTATED | _corrected(), CORRECTING)
ON_STOCK_KERNELS = {f for f in _RESTATED if CORRECTED.routes[f] is _RESTATED[f]}
ROUTES: Routes = {**_others(), **CORRECTED.routes}
ACCELERATED = {algorithm: Table(ROUTES, ACCELERATING, algorithm) for algorithm in ALGORITHMS}
