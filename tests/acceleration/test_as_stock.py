"""An accelerated model does what the stock model does, in company that is not ours."""

import copy
import functools
import inspect
import subprocess
import sys
from math import sqrt

import pytest
import torch
import torch.nn.functional as F
from support.helpers import needs_torchscript, random, saved_and_loaded
from support.mixed_model import is_accelerated, our_ops
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

import torchnnx as nx
from torchnnx._base.internals import function_mode_count

SWITCHES = [nx.accelerate, nx.convert, nx.accelerated()]
each_switch = pytest.mark.parametrize("switch", SWITCHES, ids=["accelerate", "convert", "scope"])


class Labelled(Tensor):
    """Its methods need an attribute that only the user's own tensors have."""

    def refuse(self, *args, **kwargs):
        return self.labels

    clone = contiguous = flatten = reshape = to = unsqueeze = detach = __getitem__ = refuse


@each_switch
@pytest.mark.parametrize(
    "layer",
    [
        *(nn.Tanh(), nn.Sigmoid(), nn.Softmax(1), nn.SiLU(inplace=True), nn.Linear(4, 2)),
        *(nn.LayerNorm(4), nn.Conv2d(2, 1, 2), nn.MaxPool2d(2), nn.ReflectionPad1d(1)),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_the_methods_of_a_subclass_are_not_called(switch, layer):
    def run(model):
        torch.manual_seed(0)
        leaf = torch.randn(2, 3, 4, requires_grad=True)
        y = model(x := (leaf * 2).as_subclass(Labelled))
        assert type(y) is Labelled
        plain = y.as_subclass(Tensor)
        return plain, y is x, torch.autograd.grad(plain.sin().sum(), leaf)

    model = switch(copy.deepcopy(layer))
    assert_close(run(model), run(layer))
    assert our_ops(lambda: run(model))


def test_a_declined_call_reaches_stock_untouched():
    seen = []

    class Watched(Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    x = random(3, requires_grad=True).as_subclass(Watched)
    for function in (torch.tanh, Tensor.sigmoid, functools.partial(F.softmax, dim=0)):
        seen.clear()
        nx.accelerated()(function)(x)
        assert seen == [getattr(function, "func", function)]


class TanhIsSin(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return (torch.sin if function is torch.tanh else function)(*args, **kwargs or {})


def test_other_modes_see_torch_s_own_functions():
    x, modes = torch.ones(1, requires_grad=True), function_mode_count()
    model, results = nx.accelerate(nn.Sequential(nn.Tanh())), []
    with TanhIsSin():
        results += [model(x), nx.accelerated()(nn.Tanh())(x), nx.accelerated()(model)(x)]
        results.append(nx.nn.Tanh()(x))
        with torch.device("cpu"):
            results.append(model(x))
        assert nx.coverage(torch.tanh, x).ours == {"sin": 1}
        assert not is_accelerated()
    with nx.accelerated(), TanhIsSin():
        results.append(model(x))
    assert [round(y.item(), 3) for y in results] == [0.841] * 6
    assert all("torchnnx" in y.grad_fn.name() for y in results)
    assert function_mode_count() == modes


class FirstOfNorm(nn.Module):
    def forward(self, s):
        return F.layer_norm(torch.stack([s, s.new_tensor(1), s.new_tensor(3)]), (3,))[0]


def third_derivative(f):
    grad = torch.func.grad
    return round(grad(grad(grad(f)))(torch.zeros((), dtype=torch.float64)).item(), 6)


def test_calling_forward_directly():
    model = nx.accelerate(FirstOfNorm())
    assert third_derivative(model.forward) == third_derivative(model) == 0.182328
    assert not our_ops(lambda: FirstOfNorm().forward(torch.zeros(())))
    assert not our_ops(lambda: nx.revert(model).forward(torch.zeros(())))


def test_a_module_s_own_hooks_are_in_the_scope():
    model, seen = nx.accelerate(nn.Identity()), []
    model.register_forward_pre_hook(lambda *_: seen.append(is_accelerated()))
    model(torch.ones(1))
    assert seen == [True]


@pytest.mark.parametrize("hooked", [False, True])
def test_a_shallow_copy_has_its_own_weights_wherever_it_is_called(hooked):
    torch.compiler.reset()
    model, x = nx.accelerate(nn.Linear(3, 2)), torch.randn(4, 3)
    if hooked:
        model.register_forward_hook(lambda *_: None)
    twin = copy.copy(model)
    twin._parameters = {name: 2 * p.detach() for name, p in model.named_parameters()}
    compiled = torch.compile(fullgraph=True, backend="eager")
    either = compiled(lambda module: module(x))
    assert_close(either(model), model(x))
    for result in (compiled(twin)(x), either(twin), twin.forward(x)):
        assert_close(result, 2 * model(x))


class Varied(nn.Module):
    def __init__(self):
        super().__init__()

    def forward(self, x, /, shift=1, *rest, scale=2, **more):
        super().extra_repr()
        return (x + shift) * scale / sqrt(x.shape[0])


@pytest.mark.parametrize("kind", [Varied, nn.MultiheadAttention, nn.ConvTranspose1d])
def test_a_wrapped_method_looks_like_the_class_s_own(kind):
    def looks(method):
        return inspect.getfullargspec(method)[:6], method.__defaults__, method.__name__

    nx.accelerate(kind() if kind is Varied else kind(2, 2, 1))
    for method in (kind.forward, getattr(nx.nn, kind.__name__, kind).forward):
        assert hasattr(method, "__wrapped__") and looks(method) == looks(inspect.unwrap(method))


def test_a_forward_with_every_kind_of_parameter():
    model, x = nx.accelerate(Varied()), torch.ones(4)
    assert model.forward(x, 2, 3, scale=4, other=5).tolist() == [6] * 4
    traced = torch.fx.symbolic_trace(model)
    assert traced(x).tolist() == model(x).tolist() == [2] * 4


def test_a_later_base_keeps_its_own_call():
    class Negating(nn.Module):
        def _call_impl(self, *args):
            return -super()._call_impl(*args)

    class Both(nn.Identity, Negating):
        pass

    nx.accelerate(nn.Identity())
    assert Both()(torch.ones(())) == nx.accelerate(Both())(torch.ones(())) == -1


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def test_other_modules_of_the_same_class_compile_to_stock_s_ops():
    torch.compiler.reset()
    nx.accelerate(nn.Sequential(nn.Linear(1, 1), Doubled(1, 1)))
    x, graphs = torch.randn(4, 3), []
    for model in (nn.Linear(3, 2), Doubled(3, 2)):
        compiled = torch.compile(model, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
        assert_close(compiled(x), model(x))
    assert ["torchnnx" in graph.code for graph in graphs] == [False, False]


@needs_torchscript
@pytest.mark.filterwarnings("ignore:`torch.jit.")
def test_torchscript_compiles_the_class_s_own_forward():
    def halved(x):
        return x / 2

    class Local(nn.Module):
        def forward(self, x):
            return halved(F.relu(x))

    model, x = nx.accelerate(nn.Sequential(nn.Linear(3, 2), Local())), torch.randn(4, 3)
    assert_close(torch.jit.script(model)(x), model(x))


@pytest.mark.parametrize("copied", [saved_and_loaded, copy.deepcopy])
@pytest.mark.parametrize("holder", [lambda module: module, nn.Sequential], ids=["root", "child"])
def test_a_graph_module_can_be_copied(copied, holder):
    model = nx.accelerate(holder(torch.fx.symbolic_trace(FirstOfNorm())))
    assert third_derivative(copied(model)) == 0.182328
    assert not our_ops(lambda: copied(nx.revert(model))(torch.zeros(())))


def test_a_pickle_is_accelerated_in_a_new_process(tmp_path):
    torch.save(nx.accelerate(nn.Tanh()), tmp_path / "model.pt")
    code = (
        "import sys, torch; model = torch.load(sys.argv[1], weights_only=False); "
        "x = torch.ones(1, requires_grad=True); results = model(x), model.forward(x); "
        "assert all('torchnnx' in y.grad_fn.name() for y in results)"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "model.pt"], check=True)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@each_switch
@pytest.mark.parametrize("given", ["padding", "padding on the left", "nested"])
@torch.no_grad()
def test_an_encoder_in_inference(switch, given):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    stock, x = nn.TransformerEncoder(layer, 2).double().eval(), random(2, 3, 8)
    padding = torch.tensor([[False, False, True], [False] * 3])

    def run(model):
        if given == "nested":
            return model(torch.nested.nested_tensor([x[0, :2], x[1]])).to_padded_tensor(0)
        return model(x, src_key_padding_mask=padding if given == "padding" else padding.flip(1))

    result = run(switch(copy.deepcopy(stock)))
    assert_close(result, run(stock))
    assert bool(result[0, 2].any()) == (given == "padding on the left")


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@each_switch
@torch.no_grad()
def test_attention_on_nested_tensors(switch):
    stock = nn.MultiheadAttention(8, 2, batch_first=True).eval()
    x = torch.nested.nested_tensor([torch.randn(2, 8), torch.randn(3, 8)])
    actual, expected = (f(x, x, x)[0] for f in (switch(copy.deepcopy(stock)), stock))
    assert_close(actual.unbind(), expected.unbind())


def test_a_partly_frozen_encoder_has_second_derivatives():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 3, 8)
    model.layers[0].requires_grad_(False)
    padding, weight = torch.eye(2, 3).flip(1) > 0, model.layers[1].self_attn.in_proj_weight
    y = nx.accelerated()(model)(x, src_key_padding_mask=padding)
    (slope,) = torch.autograd.grad(y.sin().sum(), weight, create_graph=True)
    assert torch.autograd.grad(slope.square().sum(), weight)[0].any()


def test_a_generator_is_accelerated_only_while_it_runs():
    @nx.accelerated()
    def steps():
        sent = yield is_accelerated()
        yield sent, is_accelerated()

    running = steps()
    assert next(running) and not is_accelerated()
    assert running.send(3) == (3, True) and not is_accelerated()


@pytest.mark.parametrize("switch", [nx.accelerate, nx.convert])
def test_a_traced_model_follows_its_mode_and_its_hooks(switch):
    model, x, calls = switch(nn.Sequential(nn.RReLU())), -torch.ones(100), []
    model[0].register_forward_hook(lambda *_: calls.append(None))
    traced = torch.fx.symbolic_trace(model)
    assert not torch.equal(traced(x), traced(x))
    assert_close(traced.eval()(x), nn.RReLU().eval()(x))
    assert len(calls) == 3


def test_a_script_keeps_its_module_until_it_exits(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import atexit, pickle, sys\n"
        "class Own: pass\n"
        "atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Own()))).__name__))\n"
        "print('torchnnx.bench' in sys.modules)\n"
    )
    command = [sys.executable, "-m", "torchnnx", "run", script]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["False", "Own"]
