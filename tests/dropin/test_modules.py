"""Each module of `torchnnx.nn` is its stock namesake, on our kernels."""

import copy
import inspect
import io
import pickle

import pytest
import torch
from support.helpers import RecordedOps, needs_torchscript, random
from torch.testing import assert_close

import torchnnx
from torchnnx import nn

# By name: constructor arguments, keyword arguments, and the input's shape.
EXAMPLES = {
    "Linear": ((4, 3), {}, (2, 4)),
    "LazyLinear": ((3,), {"bias": False}, (2, 4)),
    "Unfold": ((2, 2, 1, (1, 2)), {}, (2, 3, 5, 6)),
    "Fold": (((5, 6), (2, 3), 2, (1, 0), (2, 1)), {}, (2, 12, 6)),
    "PReLU": ((3, -0.5), {}, (2, 3, 4)),
    "CELU": ((0.5,), {"inplace": True}, (3, 4)),
    "ELU": ((0.5,), {}, (3, 4)),
    "GELU": (("tanh",), {}, (3, 4)),
    "GLU": ((0,), {}, (4, 3)),
    "Hardtanh": ((-0.5, 2.0), {}, (3, 4)),
    "LeakyReLU": ((0.3, True), {}, (3, 4)),
    "RReLU": ((0.25, 0.25), {}, (3, 4)),
    "Softplus": ((2.0, 1.0), {}, (3, 4)),
    "Softshrink": ((0.2,), {}, (3, 4)),
    "GroupNorm": ((2, 4), {}, (2, 4, 3)),
    "LayerNorm": ((4,), {"bias": False}, (3, 4)),
    "RMSNorm": ((4,), {}, (3, 4)),
    "Softmax": ((0,), {}, (3, 4)),
    "Softmax2d": ((), {}, (3, 4, 2)),
    "LogSoftmax": ((1,), {}, (3, 4)),
    "Upsample": ((None, 1.5, "linear"), {}, (2, 3, 4)),
    "UpsamplingNearest2d": ((5,), {}, (1, 2, 3, 4)),
    "UpsamplingBilinear2d": ((None, 2), {}, (1, 2, 3, 4)),
}
for rank in (1, 2, 3):
    shape = (2, 4, *(6, 5, 7)[:rank])
    EXAMPLES[f"MaxPool{rank}d"] = ((2, 2, 1, 2), {"ceil_mode": True}, shape)
    divisor = {"divisor_override": 5} if rank == 2 else {}
    EXAMPLES[f"AvgPool{rank}d"] = ((3, 2, 1, True, False), divisor, shape)
    EXAMPLES[f"AdaptiveAvgPool{rank}d"] = ((4,), {}, shape)
    EXAMPLES[f"ConstantPad{rank}d"] = ((2, 0.5), {}, shape)
    for kind in ("Zero", "Reflection", "Replication", "Circular"):
        EXAMPLES[f"{kind}Pad{rank}d"] = (((1, 2) * rank,), {}, shape)
    for lazy, channels in (("", (4, 6)), ("Lazy", (6,))):
        tracking = {"affine": True, "track_running_stats": True}
        EXAMPLES[f"{lazy}BatchNorm{rank}d"] = (channels[:-1], {"momentum": None}, shape)
        EXAMPLES[f"{lazy}InstanceNorm{rank}d"] = (channels[:-1], tracking, shape)
        EXAMPLES[f"{lazy}Conv{rank}d"] = ((*channels, 2, 2, 1, 3, 2), {}, shape)
        EXAMPLES[f"{lazy}ConvTranspose{rank}d"] = (
            (*channels, 2, 3, 1, 2, 2),
            {"dilation": 2},
            shape,
        )

OF_SEVERAL_INPUTS = ("MultiheadAttention", "CrossEntropyLoss")
SHARED = [name for name in nn.__all__ if hasattr(torch.nn, name) and name not in OF_SEVERAL_INPUTS]
OURS_ALONE = {"Lisht": "lisht", "Logcosh": "logcosh", "Sin": "sin", "Trelu": "trelu"}


def build(namespace, name):
    args, kwargs, _ = EXAMPLES.get(name, ((), {}, None))
    return getattr(namespace, name)(*args, **kwargs).double()


def example(name):
    return 3 * random(*EXAMPLES.get(name, (None, None, (3, 4)))[2])


def outcome(module, x, *args):
    x = x.clone().requires_grad_()
    result = module(x.clone(), *args)
    return result, torch.autograd.grad(result.sin().sum(), [x, *module.parameters()])


def made_alike(make, x):
    modules = []
    for namespace in (nn, torch.nn):
        torch.manual_seed(0)
        modules.append(make(namespace))
        modules[-1](x.clone())  # gives a lazy module its parameters
    return modules


@pytest.mark.parametrize("name", SHARED)
def test_is_its_namesake_on_our_kernels(name):
    ours, stock, x = getattr(nn, name), getattr(torch.nn, name), example(name)
    assert issubclass(ours, stock) and ours.__doc__ and ours.__name__ == name
    assert inspect.signature(ours) == inspect.signature(stock)
    with RecordedOps() as recorded:
        build(nn, name)(x.clone())
    assert any(op.startswith("torchnnx::") for op in recorded.names)

    ours, stock = made_alike(lambda namespace: build(namespace, name), x)
    assert type(ours) is getattr(nn, name.removeprefix("Lazy")) and repr(ours) == repr(stock)
    assert_close(ours.state_dict(), stock.state_dict())
    for module in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert type(module) is type(ours)
        assert_close(outcome(module, x), outcome(stock, x))


@pytest.mark.parametrize("name", SHARED)
def test_converts_and_reverts(name):
    module = build(torch.nn, name)
    attributes = set(vars(module))
    assert type(torchnnx.convert(module)) is getattr(nn, name)
    assert type(torchnnx.revert(module)) is getattr(torch.nn, name)
    assert set(vars(module)) == attributes


each_module = pytest.mark.parametrize("name", [name for name in SHARED if "Lazy" not in name])


@pytest.mark.filterwarnings("ignore:`torch.jit.")
@needs_torchscript
@pytest.mark.parametrize("way", ["script", "trace"])
@each_module
def test_torchscript_gets_stock_s_ops(name, way):
    model, x = torch.nn.Sequential(build(nn, name)).eval(), example(name)
    if way == "script":
        scripted = torch.jit.script(model)
    else:
        scripted = torch.jit.trace(model, x.clone(), check_trace=False)
    assert "torchnnx::" not in str(scripted.inlined_graph) and type(model[0]) is getattr(nn, name)
    file = io.BytesIO()
    torch.jit.save(scripted, file)
    assert_close(torch.jit.load(io.BytesIO(file.getvalue()))(x.clone()), model(x.clone()))


@each_module
def test_fx_gets_our_functions(name):
    model, x = torch.nn.Sequential(build(nn, name)).eval(), example(name)
    expected, traced = model(x.clone()), pickle.loads(pickle.dumps(torch.fx.symbolic_trace(model)))
    with RecordedOps() as recorded:
        assert_close(traced(x.clone()), expected)
    assert any(op.startswith("torchnnx::") for op in recorded.names)


def test_every_module_compiles_into_one_graph():
    modules = [(build(nn, name).eval(), example(name)) for name in SHARED if "Lazy" not in name]
    modules += [(getattr(nn, name)(), random(3)) for name in OURS_ALONE]
    modules.append((nn.Dense(3, 2, nn.LeakyReLU(0.1)).double(), random(3)))

    def run():
        return [module(x.clone()) for module, x in modules]

    assert_close(torch.compile(run, fullgraph=True, backend="eager")(), run())


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
@pytest.mark.parametrize("padding", [1, (2, 0), "same", "valid"])
def test_padding_modes(mode, padding):
    x = random(2, 3, 5, 6)

    def make(namespace):
        return namespace.Conv2d(3, 2, (2, 3), padding=padding, padding_mode=mode).double()

    for given in (x, x[0]):
        assert_close(*[outcome(module, given) for module in made_alike(make, x)])


@pytest.mark.parametrize("size", [(8, 7), torch.Size([2, 2, 7, 8])])
def test_output_size(size):
    x = random(2, 3, 4, 4)
    modules = made_alike(lambda namespace: namespace.ConvTranspose2d(3, 2, 3, 2, 1).double(), x)
    assert_close(*[outcome(module, x, size) for module in modules])
    assert modules[0](x, output_size=size).shape[2:] == size[-2:]


def test_return_indices():
    x = random(2, 3, 4, 6)
    assert_close(*[space.MaxPool2d(2, return_indices=True)(x) for space in (nn, torch.nn)])


def test_attributes_are_read_at_each_call():
    module, x = nn.ReLU6(), 4 * random(20)
    module.max_val = 1.0
    assert_close(module(x), x.clamp(0, 1))
    module = nn.RReLU(0.1, 0.5)
    assert not torch.equal(module(x), module(x))
    assert_close(module.eval()(x), torch.nn.functional.leaky_relu(x, 0.3))


def test_a_subclass_s_own_weight_reaches_our_kernels():
    class Standardized(nn.Conv1d):
        def forward(self, x):
            return self._conv_forward(x, self.weight - self.weight.mean(), self.bias)

    with RecordedOps() as recorded:
        Standardized(2, 2, 3)(torch.ones(1, 2, 5))
    assert "torchnnx::conv" in recorded.names


@pytest.mark.parametrize("name", OURS_ALONE)
def test_activations_that_stock_lacks(name):
    module, x = pickle.loads(pickle.dumps(getattr(nn, name)())), random(3, 4)
    assert_close(module(x), getattr(torchnnx, OURS_ALONE[name])(x))
    assert torchnnx.revert(module) is module and type(module).__doc__


def test_their_parameters_are_constructor_arguments():
    x = random(3, 4)
    for module in (nn.Trelu(0.25), nn.Trelu(theta=0.25)):
        assert_close(module(x), torchnnx.trelu(x, 0.25))
        assert repr(module) == "Trelu(theta=0.25)"
    with pytest.raises(TypeError, match=r"Trelu.*alpha"):
        nn.Trelu(alpha=1)


@pytest.mark.parametrize(
    ("activation", "reference"),
    [
        (None, lambda x: x),
        ("tanh", torch.tanh),
        (torch.nn.LeakyReLU(0.1), torch.nn.LeakyReLU(0.1)),
        (nn.Softplus(2, 1), torch.nn.Softplus(2, 1)),
        (nn.Trelu(0.25), torch.nn.Threshold(0.25, 0)),
        (torch.exp, torch.exp),
    ],
)
def test_dense(activation, reference):
    dense, x = nn.Dense(10, 20, activation).double(), random(2, 3, 10)
    linear = torch.nn.Linear(10, 20).double()
    linear.load_state_dict(dense.state_dict())
    assert_close(pickle.loads(pickle.dumps(dense))(x), reference(linear(x)))
    assert_close(torch.fx.symbolic_trace(dense)(x), reference(linear(x)))
    assert type(torchnnx.revert(dense)) is nn.Dense


def test_dense_trains_its_activation_s_parameters():
    dense, x = nn.Dense(3, 4, nn.PReLU(4), bias=False).double(), random(5, 3)
    assert list(dense.state_dict()) == ["weight", "activation.weight"]
    stock = torch.nn.Sequential(torch.nn.Linear(3, 4, False), torch.nn.PReLU(4)).double()
    stock[0].weight = dense.weight
    assert_close(outcome(dense, x), outcome(stock, x))


def test_dense_refuses_an_unknown_activation_at_once():
    with pytest.raises(ValueError, match=r"Dense: activation .*'tanj'"):
        nn.Dense(2, 2, "tanj")
    with pytest.raises(TypeError, match="Dense: activation"):
        nn.Dense(2, 2, False)


@pytest.mark.parametrize("options", [{}, {"kdim": 3, "vdim": 3}, {"add_bias_kv": True}], ids=str)
@pytest.mark.parametrize("need_weights", [False, True])
def test_multihead_attention(options, need_weights):
    stock = torch.nn.MultiheadAttention(4, 2, batch_first=True, **options).double()
    ours, x, memory = (
        torchnnx.convert(copy.deepcopy(stock)),
        random(2, 3, 4),
        random(2, 5, stock.kdim),
    )
    hidden = torch.arange(5) > torch.tensor([[2], [4]])

    def run(module):
        results = module(x, memory, memory, hidden, need_weights)
        return results, torch.autograd.grad(results[0].sin().sum(), [*module.parameters()])

    with RecordedOps() as recorded:
        assert_close(run(ours), run(stock))
    assert f"torchnnx::{'softmax_sparing_input' if need_weights else 'attend'}" in recorded.names
    assert type(ours) is nn.MultiheadAttention


class SelfAttention(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = torch.nn.MultiheadAttention(4, 2, batch_first=True)

    def forward(self, x):
        return self.heads(x, x, x, need_weights=False)[0]


@pytest.mark.filterwarnings("ignore:`torch.jit.")
@pytest.mark.parametrize(
    "way", ["eager", "pickled", "fx", "compiled", pytest.param("scripted", marks=needs_torchscript)]
)
@torch.no_grad()
def test_multihead_attention_in_inference(way):
    stock, x = SelfAttention().eval(), torch.randn(2, 3, 4)
    ours = {
        "eager": lambda model: model,
        "pickled": lambda model: pickle.loads(pickle.dumps(model)),
        "fx": torch.fx.symbolic_trace,
        "compiled": torch.compile(fullgraph=True, backend="eager"),
        "scripted": lambda model: torch.jit.script(model),
    }[way](torchnnx.convert(copy.deepcopy(stock)))
    with torch.autograd.profiler.profile() as profile:
        assert_close(ours(x), stock(x))
    names = {event.name for event in profile.function_events}
    assert ("torchnnx::attend" in names) == (way != "scripted")
