"""Programs made from torch's own trace of a function, to test the runner without the capture."""

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from support.helpers import laid_out
from torchnnx._compile.backends import build

EXACT = {"rtol": 0, "atol": 0}


def whole(*shape, dtype=torch.float64, layout="contiguous"):
    """Small whole numbers, whose sums are exact in any order."""
    return laid_out(torch.randint(-2, 3, shape).to(dtype), layout)


def listed(results):
    return list(results) if isinstance(results, list | tuple) else [results]


def graph_of(function, *args, sizes_vary=False):
    mode = "symbolic" if sizes_vary else "fake"
    return make_fx(lambda *args: listed(function(*args)), tracing_mode=mode)(*args).graph


def program_of(function, *args, sizes_vary=False, backend="native"):
    return build(graph_of(function, *args, sizes_vary=sizes_vary), backend)


def parts(program, args):
    return [name for name, _, _ in program.costs(list(args))]


def kinds(program, args):
    return [name.partition("(")[0] for name in parts(program, args)]


def calls_to_torch(program, args):
    return [name for name, _, is_ours in program.costs(list(args)) if not is_ours]


def assert_replays(function, *args, program=None, is_native=True, **tolerances):
    """The results have the function's own values and strides. Returns them."""
    program = program or program_of(function, *args)
    before = [arg.clone() for arg in args]
    results, expected = program(list(args)), listed(function(*args))
    torch.testing.assert_close(results, expected, equal_nan=True, **tolerances)
    torch.testing.assert_close(list(args), before, rtol=0, atol=0, equal_nan=True)
    if is_native:
        assert [name for name in calls_to_torch(program, args) if "aten" in name] == []
    return results
