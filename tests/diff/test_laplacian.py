"""`laplacian` as a whole: what it runs, what it keeps, and the contexts that it works in."""

import gc

import pytest
import torch
from support.helpers import RecordedOps, assert_same_bits, check_derivatives, mlp, random, threads
from support.laplacian_reference import check_laplacian, nested_laplacian, with_gradients
from torch import func, nn
from torch.utils.checkpoint import checkpoint

import torchnnx
from torchnnx._kernels.backend import runs_cpu_kernels

pytestmark = pytest.mark.filterwarnings(
    "error::torchnnx.LaplacianFallbackWarning", "ignore:.*rule for torch.Tensor.lgamma as"
)


def layers(w, x):
    return torch.tanh(torch.nn.functional.linear(x.cos() * x[:, :1], w, w[0])) @ w[1]


def layers_without_rule(w, x):
    return layers(w, x).exp().lgamma()


both_paths = pytest.mark.parametrize("f", [layers, layers_without_rule])


@pytest.fixture(params=["stack", "function"])
def wrap(request):
    """A plain stack of layers has a way of its own, and the same inside a function has not."""
    return lambda model: model if request.param == "stack" else lambda x: model(x)


def test_a_known_laplacian():
    x = random(5, 3)
    value, gradient, laplacian = result = torchnnx.laplacian(
        lambda x: (x**4).sum(1), x, dims=(0, 2)
    )
    assert result._fields == ("value", "gradient", "laplacian")
    torch.testing.assert_close((value, gradient), ((x**4).sum(1), 4 * x**3))
    torch.testing.assert_close(laplacian, 12 * (x[:, 0] ** 2 + x[:, 2] ** 2))


@pytest.mark.parametrize("converted", [False, True])
def test_each_layer_is_one_kernel_each_way(converted, wrap):
    model = mlp(3, 8, 8, 2)
    model = torchnnx.convert(model) if converted else model
    assert check_laplacian(wrap(model), random(5, 3), [*model.parameters()]) == []
    with RecordedOps() as recorded:
        torchnnx.laplacian(wrap(model), random(5, 3)).laplacian.sum().backward()
    counts = {
        "torchnnx::jet_dense": 3,
        "torchnnx::jet_function": 2,
        "torchnnx::jet_function_grad": 2,
        "torchnnx::conv_filter_grad": 3,
        "torchnnx::conv_data_grad": 2,
        "aten::tanh": 0,
        "aten::addmm": 0,
        "aten::mm": 0,
    }
    if runs_cpu_kernels(random(1)):  # there a chain is one kernel in all
        counts = dict.fromkeys(counts, 0) | {
            "torchnnx::jet_stack": 1,
            "torchnnx::jet_stack_grad": 1,
        }
    assert {name: recorded.names.count(name) for name in counts} == counts


def test_the_same_bits_on_any_thread_count(wrap):
    model, x = mlp(2, 48, 48, 1, dtype=torch.float32), torch.randn(301, 2)
    runs = []
    for count in (1, 3):
        with threads(count):
            runs.append(with_gradients(torchnnx.laplacian(wrap(model), x), [*model.parameters()]))
    for first, second in zip(*runs, strict=True):
        assert_same_bits(first, second)


@pytest.mark.parametrize("inputs", [2, 10])
def test_keeps_less_for_backward_than_nested_autograd(inputs, wrap):
    model, x = mlp(inputs, 32, 32, 32, 1), random(64, inputs)

    def kept_bytes(method):
        storages = {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            method(wrap(model), x)
        return sum(storage.nbytes() for storage in storages.values())

    assert kept_bytes(torchnnx.laplacian) < 0.8 * kept_bytes(nested_laplacian)


def test_jets_are_freed_without_the_cycle_collector(wrap):
    model, x = mlp(2, 7, 7, 1), random(13, 2)
    gc.collect()
    gc.disable()
    try:
        torchnnx.laplacian(wrap(model), x).laplacian.sum().backward()
        left = [each for each in gc.get_objects() if type(each) is torch.Tensor]
    finally:
        gc.enable()
    assert (4, 13, 7) not in [tensor.shape for tensor in left]


@pytest.mark.gradcheck
@both_paths
def test_finite_differences(f):
    inputs = random(2, 2, requires_grad=True), random(3, 2, requires_grad=True)
    check_derivatives(lambda w, x: tuple(torchnnx.laplacian(lambda x: f(w, x), x)), inputs)


TRANSFORMS = {
    "grad": lambda g: func.grad(lambda w, x: g(w, x).square().sum(), (0, 1)),
    "jacfwd": lambda g: func.jacfwd(g, (0, 1)),
    "hessian": lambda g: func.hessian(lambda w, x: g(w, x).square().sum()),
    "vmap_weights": lambda g: lambda w, x: func.vmap(g, (0, None))(torch.stack([w, w.T]), x),
    "vmap_points": lambda g: lambda w, x: func.vmap(g, (None, 1))(w, torch.stack([x, -x], 1)),
    "per_sample": lambda g: func.vmap(func.grad(lambda w, x: g(w, x[None])[0]), (None, 0)),
    "checkpoint": lambda g: (
        lambda w, x: torch.autograd.grad(
            checkpoint(g, w.requires_grad_(), x, use_reentrant=False).sum(), w
        )
    ),
}


@both_paths
@pytest.mark.parametrize("name", TRANSFORMS)
def test_under_a_transform(f, name):
    def ours(w, x):
        return torchnnx.laplacian(lambda x: f(w, x), x).laplacian

    def reference(w, x):
        return func.vmap(lambda row: func.hessian(lambda r: f(w, r[None])[0])(row).trace())(x)

    w, x = random(2, 2), random(3, 2)
    if name == "checkpoint":
        expected = (func.grad(lambda w: reference(w, x).sum())(w),)
    else:
        expected = TRANSFORMS[name](reference)(w, x)
    torch.testing.assert_close(TRANSFORMS[name](ours)(w, x), expected)


def test_a_stack_of_every_kind_of_layer(wrap):
    model = nn.Sequential(
        torchnnx.nn.Dense(3, 4, "gelu"),
        nn.Sequential(torchnnx.nn.Linear(4, 4, bias=False), nn.Softplus(2, 1)),
        torchnnx.nn.Dense(4, 4, torchnnx.nn.ELU(0.5)),
        torchnnx.nn.Dense(4, 4),
        nn.SiLU(inplace=True),
    ).double()
    for extra in (nn.Tanh(), nn.PReLU(4), torchnnx.nn.Dense(4, 2, torch.cos)):
        stack = nn.Sequential(model, extra).double()
        assert check_laplacian(wrap(stack), random(5, 3), [*stack.parameters()], dims=[2, 1]) == []


def test_a_stack_obeys_hooks_and_subclasses():
    class Doubled(nn.Tanh):
        def forward(self, x):
            return 2 * x.tanh()

    hooked = mlp(2, 3, 1)
    hooked[0].register_forward_hook(lambda module, args, output: output.sin())
    for model in (hooked, mlp(2, 3, 1, activation=Doubled)):
        assert check_laplacian(model, random(4, 2), [*model.parameters()]) == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_lower_precision(dtype, wrap):
    model, x = mlp(2, 8, 1, dtype=dtype), random(5, 2, dtype=dtype)
    actual = torchnnx.laplacian(wrap(model), x)
    assert {part.dtype for part in actual} == {dtype}
    expected, tolerance = nested_laplacian(model.double(), x.double()), 4 * torch.finfo(dtype).eps
    torch.testing.assert_close(tuple(actual), expected, check_dtype=False, rtol=0, atol=tolerance)


def test_autocast(wrap):
    model, x = mlp(2, 8, 1, dtype=torch.float32), torch.randn(5, 2)
    with torch.autocast(x.device.type, torch.bfloat16):
        actual = torchnnx.laplacian(wrap(model), x)
    assert actual.value.dtype == torch.bfloat16
    parameters = [*model.parameters()]
    actual, expected = (with_gradients(r, parameters) for r in (actual, nested_laplacian(model, x)))
    torch.testing.assert_close(actual, expected, check_dtype=False, rtol=0.05, atol=0.05)


def test_results_may_be_changed_in_place(wrap):
    model = nn.Sequential(mlp(2, 4, 1), nn.Tanh())
    value, _, laplacian = torchnnx.laplacian(wrap(model), random(3, 2))
    laplacian += value
    laplacian.sum().backward()
    assert model[0][0].weight.grad.abs().sum() > 0


@pytest.mark.parametrize(
    ("dims", "error"),
    [
        ([2], ValueError),
        ([-3], ValueError),
        ([0, -2], ValueError),
        ([], ValueError),
        ("x", TypeError),
        (1.0, TypeError),
        ([True], TypeError),
    ],
)
def test_bad_dims(dims, error):
    with pytest.raises(error, match=r"laplacian: .*dims"):
        torchnnx.laplacian(torch.sin, random(3, 2), dims=dims)


def test_a_transposed_output_is_refused():
    with pytest.raises(ValueError, match="batch on axis 1"):
        torchnnx.laplacian(lambda x: x.sin().T, random(3, 3))
