import functools

import pytest
import torch
import torch.nn.functional as F
from support.activation_reference import FORMS, prelu, prelu_module
from support.helpers import (
    FLOATS,
    RecordedOps,
    assert_same_bits,
    assert_same_derivatives,
    backend_in_use,
    check_derivatives,
    random,
    threads,
)
from torch import nn
from torch.func import grad, jacfwd, jacrev, vmap

import torchnnx
from torchnnx._kernels import backend

# Each op with the shapes of its tensors; all have four output channels on axis 1.
OPS = {
    "bias_act": (torchnnx.bias_act, lambda x, b: x + b[:, None], [(2, 4, 3), (4,)]),
    "dense": (torchnnx.dense, F.linear, [(5, 3), (4, 3), (4,)]),
    "conv": (
        functools.partial(torchnnx.conv, groups=2),
        functools.partial(F.conv1d, groups=2),
        [(2, 4, 4), (4, 2, 2), (4,)],
    ),
}
each_op = pytest.mark.parametrize("op", OPS)


def operands(op, **options):
    return [random(*shape, **options) for shape in OPS[op][2]]


def with_slopes(op):
    """The op and its reference, with the slopes of a PReLU as a last argument."""
    ours, stock, _ = OPS[op]
    return (
        lambda *tensors: ours(*tensors[:-1], activation=prelu_module(tensors[-1])),
        lambda *tensors: prelu(stock(*tensors[:-1]), tensors[-1]),
    )


@pytest.mark.parametrize("form", [form for form in FORMS if not form.parameters], ids=str)
@each_op
def test_every_name_equals_the_unfused_form(op, form):
    ours, stock, _ = OPS[op]
    fused = functools.partial(ours, activation=form.name)
    assert_same_derivatives(fused, lambda *t: form.ours(stock(*t)), operands(op))


@pytest.mark.parametrize(
    "module",
    [
        nn.LeakyReLU(0.1),
        nn.LeakyReLU(-0.3),
        nn.ReLU(inplace=True),
        nn.ReLU6(),
        nn.Hardtanh(-0.3, 0.6),
        nn.GELU("tanh"),
        nn.Softplus(2, 1),
        nn.CELU(0.4),
        torchnnx.nn.ELU(0.7),
        torchnnx.nn.Softshrink(0.2),
    ],
    ids=str,
)
@each_op
def test_a_module_is_fused_with_its_parameters(op, module):
    ours, stock, _ = OPS[op]
    fused, inputs = functools.partial(ours, activation=module), operands(op)
    assert_same_derivatives(fused, lambda *t: module(stock(*t)), inputs)
    with RecordedOps() as recorded:
        fused(*inputs)
    assert len(recorded.names) == 1


class DoubledTanh(nn.Tanh):
    def forward(self, x):
        return 2 * super().forward(x)


def hooked_tanh():
    module = nn.Tanh()
    module.register_forward_hook(lambda module, args, y: 2 * y)
    return module


@pytest.mark.parametrize("activation", [DoubledTanh(), hooked_tanh(), lambda z: 2 * z.tanh()])
@each_op
def test_subclasses_hooks_and_callables_run_as_written(op, activation):
    (ours, stock, _), inputs = OPS[op], operands(op)
    torch.testing.assert_close(ours(*inputs, activation=activation), 2 * stock(*inputs).tanh())


@pytest.mark.parametrize("name", ["glu", "rrelu"])
def test_names_that_run_unfused(name):
    inputs = operands("dense")
    torch.testing.assert_close(torchnnx.dense(*inputs, name), getattr(F, name)(F.linear(*inputs)))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("algorithm", ["im2col", "direct", "auto", "vendor"])
@pytest.mark.parametrize(("channels", "groups"), [(19, 1), (6, 6), (12, 3)])
def test_every_convolution_kernel_applies_it(channels, groups, algorithm, layout, dtype, isa):
    x = random(2, 6, 5, 11, dtype=dtype, layout=layout)
    weight, bias = (
        random(channels, 6 // groups, 3, 3, dtype=dtype) / 4,
        random(channels, dtype=dtype),
    )
    slopes, options = random(channels, dtype=dtype), {"padding": 1, "groups": groups}
    z = F.conv2d(x.double(), weight.double(), bias.double(), **options)
    close = dict.fromkeys(["rtol", "atol"], 16 * torch.finfo(dtype).eps)
    fused = functools.partial(torchnnx.conv, x, weight, bias, algorithm=algorithm, **options)

    y = fused(activation=prelu_module(slopes))
    torch.testing.assert_close(y.double(), prelu(z, slopes), **close)
    assert y.stride() == F.conv2d(x.cpu(), weight.cpu(), bias.cpu(), **options).stride()

    untracked = fused(activation="tanh")
    torch.testing.assert_close(untracked.double(), z.tanh(), **close)
    bias.requires_grad_()
    y = fused(activation="tanh")
    assert_same_bits(y, untracked)
    (gradient,) = torch.autograd.grad(y, bias, torch.ones_like(y))  # reads the pre-activation
    torch.testing.assert_close(gradient.double(), z.cosh().pow(-2).sum((0, 2, 3)), **close)


@pytest.mark.gradcheck
@pytest.mark.parametrize("activation", ["tanh", "relu", "leaky_relu"])
@pytest.mark.parametrize("op", ["dense", "conv"])
def test_gradcheck(op, activation):
    function = functools.partial(OPS[op][0], activation=activation)
    check_derivatives(function, operands(op, requires_grad=True))


@pytest.mark.gradcheck
@pytest.mark.parametrize("slopes", [1, 4])
@each_op
def test_gradcheck_with_learned_slopes(op, slopes):
    inputs = [*operands(op, requires_grad=True), random(slopes, requires_grad=True)]
    check_derivatives(with_slopes(op)[0], inputs)


@each_op
def test_order_four(op):
    ours, stock, _ = OPS[op]
    fused = functools.partial(ours, activation="sigmoid")
    assert_same_derivatives(fused, lambda *t: stock(*t).sigmoid(), operands(op), order=4)


@pytest.mark.parametrize("slopes", [1, 4])
@pytest.mark.parametrize("mapped", [(0,), (1,), (2,), (3,), (0, 3), (0, 1, 2, 3)], ids=str)
@pytest.mark.parametrize("op", ["dense", "conv"])
def test_vmap_over_any_argument(op, mapped, slopes):
    dims = tuple(-1 if i in mapped else None for i in range(4))
    shapes = [*OPS[op][2], (slopes,)]
    inputs = [random(*shape, *[3] * (i in mapped)) for i, shape in enumerate(shapes)]
    actual, expected = (
        vmap(grad(lambda *t, f=f: f(*t).sin().sum(), (0, 1, 2, 3)), dims)(*inputs)
        for f in with_slopes(op)
    )
    torch.testing.assert_close(actual, expected)


def test_a_loss_on_the_pullback_of_dense():
    def gradients(layer):
        x, weight, bias = inputs = [tensor.clone().requires_grad_() for tensor in tensors]
        z = layer(x, weight, bias)
        (pulled_back,) = torch.autograd.grad(z, x, x, create_graph=True)
        return torch.autograd.grad(z.sum() + pulled_back.sum(), inputs)

    tensors = random(4, 2), random(2, 2), random(2)
    torch.testing.assert_close(
        gradients(lambda *t: torchnnx.dense(*t, "tanh")), gradients(lambda *t: F.linear(*t).tanh())
    )


def test_the_hessian_of_an_mlp_is_the_same_in_every_mode_and_trainable():
    sizes, x = [(10, 2), (10, 10), (1, 10)], random(2)
    layers = [[random(*s, requires_grad=True), random(s[0], requires_grad=True)] for s in sizes]

    def mlp(x, layer=torchnnx.dense):
        for weight, bias in layers[:-1]:
            x = layer(x, weight, bias, "tanh")
        return torchnnx.dense(x, *layers[-1]).sum()

    def trained(outer, inner, function):
        hessian = outer(inner(function))(x)
        return hessian, torch.autograd.grad(hessian.square().sum(), [w for w, _ in layers])

    stock = functools.partial(mlp, layer=lambda x, w, b, _: F.linear(x, w, b).tanh())
    expected = trained(jacrev, jacrev, stock)
    for modes in ((jacfwd, jacrev), (jacrev, jacrev), (jacrev, jacfwd), (jacfwd, jacfwd)):
        torch.testing.assert_close(trained(*modes, mlp), expected)


@pytest.mark.parametrize("shape", [(3,), (2, 4, 3), (0, 3), (2, 0, 3), (2, 0)], ids=str)
def test_dense_takes_any_leading_axes(shape):
    inputs = [random(*shape), random(5, shape[-1]), random(5)]
    for tensor in inputs:
        tensor.requires_grad_()
    results = torchnnx.dense(*inputs, "tanh"), F.linear(*inputs).tanh()
    torch.testing.assert_close(*[(y, torch.autograd.grad(y.sum(), inputs)) for y in results])


@pytest.mark.parametrize("keeps_input", [False, True])
@pytest.mark.parametrize("slopes", [False, True])
@pytest.mark.parametrize("outputs, groups", [(16, 1), (64, 2), (1040, 1)])
@pytest.mark.parametrize("plane", [(1, 1), (5, 7), (3, 600)])
def test_whole_vectors_of_channels_have_the_unfused_bits(
    plane, outputs, groups, slopes, keeps_input, isa
):
    """Such sums go straight to memory, and are activated there in runs of any length."""
    x = random(2, 6, *plane, layout="channels_last", requires_grad=True)
    weight, bias = random(outputs, 6 // groups, 1, 1), random(outputs)
    layer = functools.partial(torchnnx.conv, groups=groups, algorithm="im2col")
    slope = random(outputs)
    activation = prelu_module(slope) if slopes else "tanh"
    apart = functools.partial(prelu, slopes=slope) if slopes else torchnnx.tanh
    with torch.set_grad_enabled(keeps_input):
        results = layer(x, weight, bias, activation=activation), apart(layer(x, weight, bias))
    assert_same_bits(*results)
    if keeps_input:
        cotangent = torch.randn_like(results[0])
        assert_same_bits(*[torch.autograd.grad(y, x, cotangent)[0] for y in results])


def test_dense_gives_a_row_the_same_bits_in_any_batch_and_on_any_thread_count():
    if backend_in_use() is not backend.cpu:
        pytest.skip("other backends multiply through torch's matmul")
    x, weight, bias = (
        random(*shape, dtype=torch.float32) for shape in ((301, 70), (45, 70), (45,))
    )
    with threads(1):
        whole = torchnnx.dense(x, weight, bias, "gelu")
    with threads(3):
        assert_same_bits(torchnnx.dense(x, weight, bias, "gelu"), whole)
    assert_same_bits(torchnnx.dense(x[7], weight, bias, "gelu"), whole[7])


@pytest.mark.parametrize("activation", ["relu", "leaky_relu", "tanh", "gelu"])
@pytest.mark.parametrize("op", ["dense", "conv"])
def test_fusing_keeps_no_more_for_backward(op, activation):
    ours, inputs = OPS[op][0], operands(op, requires_grad=True)

    def kept(function):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(saved.append, id):
            y = function()
        return len({tensor.data_ptr() for tensor in [*saved, y]})

    unfused = kept(lambda: getattr(torchnnx, activation)(ours(*inputs)))
    assert kept(lambda: ours(*inputs, activation=activation)) <= unfused


@each_op
def test_autocast(op):
    inputs = operands(op, dtype=torch.float32, requires_grad=True)
    with torch.autocast(inputs[0].device.type, torch.bfloat16):
        y = OPS[op][0](inputs[0].bfloat16(), *inputs[1:], activation=nn.PReLU())
    assert y.dtype == torch.bfloat16
    expected = F.leaky_relu(OPS[op][1](*inputs), 0.25)
    torch.testing.assert_close(y.float(), expected, rtol=0.05, atol=0.05)


@pytest.mark.parametrize(
    "activation", [None, torch.relu_, nn.ReLU(inplace=True), nn.RReLU(inplace=True)]
)
def test_bias_act_without_a_bias_leaves_its_input_alone(activation):
    x = random(3, 4)
    original = x.clone()
    torchnnx.bias_act(x, None, activation).zero_()
    assert_same_bits(x, original)
