"""`torchnnx.functional` accepts what `torch.nn.functional` does, with the same result."""

import inspect
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.helpers import DEVICE, RecordedOps, random
from torch.testing import assert_close

import torchnnx
from torchnnx import functional

SHARED = [name for name in functional.__all__ if hasattr(F, name)]
ACTIVATIONS = {
    "celu": [(0.5,), (-2.0,)],
    "elu": [(0.7,), (-0.7,)],
    "glu": [(1,), (-2,)],
    "hardtanh": [(-0.3, 0.6), (0, 0)],
    "leaky_relu": [(0.2,), (2,), (np.float32(0.5),), (torch.tensor(0.25, device="cpu"),)],
    "rrelu": [(0.1, 0.4), (0.1, 0.4, False)],
    "softplus": [(2,), (2, 1), (-2, 1), (0.5, -1), (1, float("inf"))],
    "softshrink": [(0.2,), (0,)],
    **dict.fromkeys(
        [
            "gelu",
            "hardsigmoid",
            "hardswish",
            "logsigmoid",
            "mish",
            "relu",
            "relu6",
            "selu",
            "sigmoid",
            "silu",
            "softsign",
            "tanh",
            "tanhshrink",
        ],
        (),
    ),
}
# The shapes of the tensors, and the further arguments.
FAMILIES = {
    "batch_norm": ([(3, 4, 2)], None, None, None, None, True),
    "cross_entropy": ([(3, 4), (3, 4)],),
    "group_norm": ([(3, 4, 2)], 2),
    "instance_norm": ([(3, 4, 5)],),
    "interpolate": ([(1, 2, 3, 4)], None, (2, 1.5), "bilinear"),
    "layer_norm": ([(3, 4)], [4], None, None, 0.1),
    "log_softmax": ([(3, 4)], 0),
    "pad": ([(3, 4)], [1, 2], "replicate"),
    "rms_norm": ([(3, 4)], (4,)),
    "scaled_dot_product_attention": ([(2, 3, 4)] * 3, None, 0.0, True),
    "softmax": ([(3, 4)], 1, 3, torch.float64),
}


def outcome(module, name, shapes, args, kwargs, dtype=torch.float64):
    torch.manual_seed(0)
    inputs = [random(*shape, dtype=dtype, requires_grad=True) for shape in shapes]
    copies = [4 * inputs[0], *inputs[1:]]  # wide enough to reach every kink
    result = getattr(module, name)(*copies, *args, **kwargs)
    values = result[0] if isinstance(result, tuple) else result
    gradients = torch.autograd.grad(values.sin().sum(), inputs)
    return result, values.stride(), result is copies[0], copies, gradients


def assert_as_stock(name, shapes, *args, on_our_kernels=True, **kwargs):
    with RecordedOps() as recorded:
        outcome(functional, name, shapes, args, kwargs)
    assert any(op.startswith("torchnnx::") for op in recorded.names) or not on_our_kernels
    actual, expected = (outcome(module, name, shapes, args, kwargs) for module in (functional, F))
    rtol = 1e-7 if name == "hardsigmoid" else 1e-11  # stock's slope is 1/6 in float32
    assert_close(actual, expected, rtol=rtol, atol=1e-12)


def test_importing_is_enough_and_leaves_dynamo_alone():
    code = (
        "import sys, torch, torchnnx; x = torch.ones(1, 1, 4, requires_grad=True); "
        "model = torchnnx.convert(torch.nn.Conv1d(1, 1, 2)); "
        "torchnnx.nn.Tanh()(torchnnx.functional.max_pool1d(model(x), 2)).sum().backward(); "
        "assert 'torch._dynamo' not in sys.modules and 'sympy' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("name", SHARED)
def test_signatures_are_stock_s(name):
    def described(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    ours, stock = getattr(functional, name), getattr(F, name)
    assert ours.__doc__ and pickle.loads(pickle.dumps(ours)) is ours
    if name.startswith("max_pool"):  # stock's hide behind a dispatcher
        assert described(ours) == described(F.max_pool2d_with_indices)
    elif name == "scaled_dot_product_attention":  # its docstring leaves the star out
        assert described(ours) == described(torchnnx.attention)
    elif inspect.isfunction(stock):
        assert described(ours) == described(stock)
    else:  # a builtin, whose signature heads its docstring
        written = stock.__doc__.strip().partition("(")[2].partition(")")[0]
        assert described(ours) == described(eval(f"lambda {written}: None"))


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("batch", [(), (0,), (2,)], ids=["unbatched", "empty", "batched"])
def test_windows_take_every_form_of_argument(rank, batch):
    x, weight = (*batch, 4, *(6, 7, 5)[:rank]), (4, 2, *(3, 2, 2)[:rank])
    max_pool, avg_pool = f"max_pool{rank}d", f"avg_pool{rank}d"
    for pool in (max_pool, f"{max_pool}_with_indices", avg_pool):
        assert_as_stock(pool, [x], 2)
        assert_as_stock(pool, [x], (3,), [2], (1,), ceil_mode=True)
        assert_as_stock(pool, [x], kernel_size=torch.Size((2, 3, 2)[:rank]), stride=[])
        assert_as_stock(pool, [x], np.int64(2), (), np.int32(1))
    assert_as_stock(max_pool, [x], 2, 1, 1, (2,), True, True)
    assert_as_stock(avg_pool, [x], 3, 2, 1, True, False)
    if rank > 1:
        assert_as_stock(avg_pool, [x], 3, 2, 1, True, divisor_override=-5)
    conv, transpose = f"conv{rank}d", f"conv_transpose{rank}d"
    assert_as_stock(conv, [x, weight, (4,)], (2,), [1], (2,), 2)
    assert_as_stock(conv, [x, weight], padding="same", dilation=2, groups=2)
    assert_as_stock(conv, [x, weight], None, 2, "valid", groups=2)
    assert_as_stock(transpose, [x, weight, (4,)], (2,), [1], (1,), 2, (2,))
    assert_as_stock(transpose, [x, weight], stride=3, output_padding=2)


@pytest.mark.parametrize("batch", [(), (2,)])
def test_unfold_and_fold(batch):
    assert_as_stock("unfold", [(*batch, 3, 5, 6)], 2)
    assert_as_stock("unfold", [(*batch, 3, 5, 6)], (2, 3), 2, [1, 0], (2, 1))
    assert_as_stock("fold", [(*batch, 8, 9)], 4, 2)
    assert_as_stock("fold", [(*batch, 12, 6)], (5, 6), (2, 3), 2, [1, 0], (2, 1))


def test_indices_feed_max_unpool():
    x = random(2, 3, 7, 6)
    actual, expected = (
        F.max_unpool2d(*module.max_pool2d(x, 2, return_indices=True), 2, output_size=(7, 6))
        for module in (functional, F)
    )
    assert_close(actual, expected)


@pytest.mark.parametrize("x", [(3,), (0, 3), (4, 3), (2, 4, 3)], ids=str)
def test_linear(x):
    assert_as_stock("linear", [x, (5, 3), (5,)])
    assert_as_stock("linear", [x, (5, 3)], bias=None)
    for rare in ([(3,)], [(5, 3), ()], [(5, 3), (1,)]):
        assert_as_stock("linear", [x, *rare], on_our_kernels=False)


@pytest.mark.parametrize(
    "shapes", [[(2, 3, 4), (3,)], [(2, 3), (1,)], [(5,), (1,)], [(), (1,)], [(2, 3), ()]], ids=str
)
def test_prelu(shapes):
    assert_as_stock("prelu", shapes)


@pytest.mark.parametrize("name", FAMILIES)
def test_norms_attention_and_resampling(name):
    assert_as_stock(name, *FAMILIES[name])


def test_every_other_name_is_stock_s():
    assert functional.nll_loss is F.nll_loss and functional.dropout is F.dropout
    assert not hasattr(functional, "cross_entrophy")


def test_every_activation_of_stock_s_is_listed_here():
    others = ("conv", "max_pool", "avg_pool", "unfold", "fold", "linear", "prelu", "adaptive")
    others += (*FAMILIES, "multi_head_attention_forward")
    assert {name.rstrip("_") for name in SHARED if not name.startswith(others)} == set(ACTIVATIONS)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(name):
    shapes, names = [(3, 4, 6)], list(inspect.signature(getattr(functional, name)).parameters)[1:]
    for args in [(), *ACTIVATIONS[name]]:
        assert_as_stock(name, shapes, *args)
        assert_as_stock(name, shapes, **dict(zip(names, args, strict=False)))
        if "inplace" in names and not any(arg < 0 for arg in args if name != "hardtanh"):
            assert_as_stock(name, shapes, *args, inplace=True)
            if hasattr(F, name + "_"):
                assert_as_stock(name + "_", shapes, *args)
    if name != "glu":
        assert_as_stock(name, [()])
    x = random(2, 4)
    assert_close(getattr(functional, name)(input=x), getattr(F, name)(input=x))


def test_further_forms_of_activations():
    assert_as_stock("gelu", [(3, 4)], approximate="tanh")
    assert_as_stock("relu", [(3, 4)], True)
    assert_as_stock("hardtanh", [(3, 4)], -2, 2, True)
    assert_as_stock("rrelu", [(3, 4)], 0.25, 0.25, True, True)


def test_in_place_on_a_leaf_raises_as_in_stock():
    x = random(4, requires_grad=True)
    before = x.detach().clone()
    for function in (functional.relu, functional.silu):
        with pytest.raises(RuntimeError, match="leaf Variable"):
            function(x, inplace=True)
        with pytest.raises(RuntimeError, match="leaf Variable"):
            function(x[1:], inplace=True)
    assert_close(x.detach(), before)


def test_other_dtypes_and_layouts_go_to_stock():
    counts, real = torch.arange(-8, 8).reshape(1, 1, 4, 4), random(4, 4)
    waves = torch.complex(random(1, 1, 4, 4), random(1, 1, 4, 4))
    nested = torch.nested.nested_tensor([real[:2], real], layout=torch.jagged)
    for name, *args in [
        ("tanh", counts),
        ("sigmoid", counts > 0),
        ("hardtanh", counts, -2, 3),
        ("relu", counts),
        ("tanh", waves),
        ("conv2d", waves, waves),
        ("linear", waves, waves[0, 0]),
        ("unfold", waves, 2),
        ("relu", real.to_sparse()),
        ("linear", real, real.to_sparse()),
    ]:
        assert_close(getattr(functional, name)(*args), getattr(F, name)(*args))
    assert_close(functional.linear(nested, real).values(), F.linear(nested, real).values())
    with pytest.raises(RuntimeError, match="not implemented for 'Long'"):
        functional.gelu(counts)


def test_a_subclass_that_redefines_stock_s_function_keeps_its_meaning():
    class Doubling(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            result = super().__torch_function__(function, types, args, kwargs or {})
            return 2 * result if function is F.linear else result

    x, weight = random(2, 3), random(4, 3)
    assert_close(functional.linear(x, weight.as_subclass(Doubling)), 2 * F.linear(x, weight))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_gives_stock_s_dtypes(dtype):
    def draw(*shape):  # values whose products and sums are exact in bfloat16
        return torch.randint(-1, 2, shape).to(dtype)

    calls = [(name, draw(2, 4)) for name in ACTIVATIONS]
    calls += [("prelu", draw(2, 4), draw(4).float()), ("linear", draw(2, 4), draw(3, 4).float())]
    calls += [("unfold", draw(2, 4, 4), 2), ("fold", draw(4, 9), 4, 2)]
    for rank in (1, 2, 3):
        x = draw(2, 2, *[4] * rank)
        calls += [(name, x, 2) for name in SHARED if f"pool{rank}d" in name]
        calls += [("pad", x, (1, 0) * rank, mode) for mode in ("constant", "reflect", "replicate")]
        calls += [(f"adaptive_avg_pool{rank}d", x, 1), ("interpolate", x, 8), ("softmax", x, 1)]
        calls += [(f"{name}{rank}d", x, x.float()) for name in ("conv", "conv_transpose")]
    with torch.autocast(DEVICE, torch.bfloat16):
        for name, *args in calls:
            actual, expected = (getattr(module, name)(*args) for module in (functional, F))
            assert_close(actual, expected, msg=lambda m, n=name: f"{n}: {m}")


@pytest.mark.parametrize(
    ("name", "args", "error", "message"),
    [
        ("conv2d", [(1, 3, 5, 5), (4, 2, 3, 3)], ValueError, "input has 3 channels; expected 2"),
        ("conv2d", [(1, 3, 5), (4, 3, 3)], ValueError, r"weight has shape \(4, 3, 3\)"),
        ("max_pool2d", [(1, 1, 4, 4, 4), 2], ValueError, "input has shape .* 3 or 4 axes"),
        ("avg_pool1d", [(1, 1, 4), 0], ValueError, "kernel_size must be at least 1"),
        ("max_pool1d", [(1, 1, 4), 1.5], TypeError, "kernel_size must be an int"),
        ("linear", [(2, 3), (4, 5)], ValueError, r"\(4, 5\)"),
        ("relu", ["text"], TypeError, "input must be a torch.Tensor"),
        ("lisht", ["text"], TypeError, "must be a torch.Tensor"),
        ("relu", [(2,), False, 1], TypeError, "argument"),
        ("elu", [(2,), "big"], TypeError, "alpha"),
    ],
)
def test_a_call_that_stock_refuses_too_gets_our_error(name, args, error, message):
    args = [random(*arg) if isinstance(arg, tuple) else arg for arg in args]
    with pytest.raises(error, match=f"^{name}: .*{message}"):
        getattr(functional, name)(*args)


def test_activations_that_stock_lacks_are_here_too():
    x = random(3, 4)
    for name in ("lisht", "logcosh", "sin", "trelu"):
        assert_close(getattr(functional, name)(x), getattr(torchnnx, name)(x))
