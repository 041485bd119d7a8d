"""The derivatives are those of the call that `f` made, as autograd would give them."""

import functools
import math
import subprocess
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from support.helpers import RecordedOps, mlp, random
from support.laplacian_reference import check_laplacian, nested_laplacian, slope
from torch import func, nn
from torch.autograd.function import once_differentiable
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

import torchnnx as nx

pytestmark = pytest.mark.filterwarnings("ignore::torchnnx.LaplacianFallbackWarning")

# The slope of a function from (B, 1) to (B, 1), by each public function.
SLOPES = {
    "partials": lambda f, x: nx.partials(f, x, (0,))[0],
    "laplacian": lambda f, x: nx.laplacian(f, x).gradient,
    "divergence": lambda f, x: nx.divergence(f, x)[1],
    "batched_jacobian": nx.batched_jacobian,
    "value_and_vjp": lambda f, x: nx.value_and_vjp(f, x, torch.ones(x.shape).double())[1],
    "value_and_jvp": lambda f, x: nx.value_and_jvp(f, x, torch.ones(x.shape).double())[1],
    "taylor": lambda f, x: nx.taylor(f, x, torch.ones(x.shape).double(), 1)[1],
    "gradient_penalty": lambda f, x: nx.gradient_penalty(f, x, target=0).sqrt(),
}
IN_REVERSE = ["partials", "laplacian", "divergence", "batched_jacobian", "value_and_vjp"]
every_slope = pytest.mark.parametrize("name", SLOPES)


def number(value, **options):
    return torch.tensor(value, dtype=torch.float64, **options)


def slope_at(name, f, point):
    return SLOPES[name](f, number([[point]] * 3)).flatten()[0]


@pytest.mark.parametrize("name", [*IN_REVERSE[:4], "taylor"])
def test_a_weight_that_is_frozen_meanwhile(name):
    w = number(2.0, requires_grad=True)

    def f(x):
        w.requires_grad_(False)
        h = torch.sin(w * x)
        w.requires_grad_(True)
        return h * w

    (found,) = torch.autograd.grad(slope_at(name, f, 1).abs(), w)
    assert found.item() == pytest.approx(0.832294)


def through_numpy(tensor):
    tensor.detach().numpy()[...] += 1


WRITES = {
    "in place": lambda tensor: tensor.detach().add_(1),
    "data": lambda tensor: tensor.data.add_(1),
    "new data": lambda tensor: setattr(tensor, "data", tensor.detach() + 1),
    "numpy": through_numpy,
    "dlpack": lambda tensor: torch.from_dlpack(tensor.detach()).add_(1),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_constant_that_changes_after_its_use(write):
    mean = torch.zeros(1, dtype=torch.float64, device="cpu")

    def f(x):
        y = torch.tanh(x - mean.view(1, -1))
        WRITES[write](mean)
        return y

    assert nx.laplacian(f, torch.zeros_like(mean)[None]).gradient.item() == 1


@pytest.mark.parametrize("write", WRITES)
def test_a_tensor_that_changes_before_its_use(write):
    def f(x):
        h = x * 2
        WRITES[write](h)
        return h.sin()

    assert check_laplacian(f, random(3, 2).cpu(), reference=lambda x: (x * 2 + 1).sin())


def test_reading_through_an_alias_costs_nothing():
    def f(x):
        h = x.sin()
        return h * h.detach().numpy().sum().item() * h.data * h

    assert check_laplacian(f, random(3, 2).cpu()) == []


def test_the_points_that_change_during_the_call():
    x = random(3, 2)
    expected = -x.sin()
    assert_close(nx.laplacian(lambda z: (x.add_(1), z.sin())[1], x).laplacian, expected)


def test_indices_that_change_after_they_are_found():
    def f(x):
        largest, where = x.sin().max(1)
        where.zero_()
        return largest

    x = random(9, 3)
    assert_close(nx.laplacian(f, x).laplacian, -x.sin().amax(1))


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: lambda x: model(x)])
@pytest.mark.parametrize("records", [False, True])
def test_biases_that_change_before_the_backward_pass(wrap, records):
    model, x = mlp(2, 5, 5, 1), random(4, 2)
    parameters = [*model.parameters()][:-1]
    expected = torch.autograd.grad(nested_laplacian(model, x)[2].sum(), parameters)
    loss = nx.laplacian(wrap(model), x).laplacian.sum()
    for layer in model[::2]:
        layer.bias.data += 1
    assert_close(torch.autograd.grad(loss, parameters, create_graph=records), expected)


def negating_module_hook():
    module = nn.Tanh()
    module.register_full_backward_hook(lambda _, made, received: (-made[0],))
    return module


def negating_module_pre_hook():
    module = nn.Sequential(nn.Tanh())
    module.register_full_backward_pre_hook(lambda _, received: (-received[0],))
    return module


def with_hook(register):
    def f(x):
        y = x.tanh()
        register(y)
        return y * 1

    return lambda: f


def changing_gradients(change):
    class Changes(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, cotangent):
            return change(cotangent)

    return Changes.apply


def scaled_after(factor, change):
    return lambda: lambda x: factor * changing_gradients(change)(x)


@pytest.mark.parametrize("name", IN_REVERSE)
@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (negating_module_hook, -1),
        (negating_module_pre_hook, -1),
        (with_hook(lambda y: y.register_hook(lambda g: g + 2)), 3),
        (with_hook(lambda y: y.grad_fn.register_prehook(lambda g: (-g[0],))), -1),
        (with_hook(lambda y: y.grad_fn.register_hook(lambda g, _: (3 * g[0], *g[1:]))), 3),
        (scaled_after(5, lambda g: g.clamp(-2, 2)), 2),
        (scaled_after(5e6, lambda g: g.clamp(max=1e6)), 1e6),
        (scaled_after(-5, torch.relu), 0),
        (scaled_after(1e-4, lambda g: F.hardshrink(g, 1e-3)), 0),
        (scaled_after(5, torch.sign), 1),
    ],
)
def test_what_changes_a_gradient(name, make, expected):
    assert slope_at(name, make(), 0).item() == expected


def test_looking_at_a_node_costs_nothing():
    assert check_laplacian(lambda x: x.sin() if x.grad_fn else x, random(3, 2)) == []


@pytest.mark.parametrize(
    ("owner", "attribute", "patch"),
    [
        (nn.Tanh, "forward", functools.wraps(nn.Tanh.forward)(lambda _, x: x.sin())),
        (nn.Tanh, "forward", nn.Sigmoid.forward),
        (nn.Tanh, "__call__", lambda _, x: x.sin()),
        (nn.Sequential, "forward", lambda _, x: x.sin()),
        (nn.Linear, "forward", lambda _, x: x * x),
        (torch, "tanh", torch.sin),
        (F, "silu", lambda x, inplace: x.cos()),
        (F, "linear", lambda x, weight, bias: x @ weight.T),
    ],
)
def test_a_patched_layer(monkeypatch, owner, attribute, patch):
    model = nn.Sequential(mlp(2, 2, 2), nn.SiLU())
    monkeypatch.setattr(owner, attribute, patch)
    assert check_laplacian(model, random(3, 2), [*model.parameters()]) == []


def test_a_patch_from_before_the_import():
    script = """if True:
        import torch
        torch.nn.Tanh.forward = lambda self, x: x.sin()
        import torchnnx
        model = torch.nn.Sequential(torch.nn.Tanh())
        print(torchnnx.laplacian(model, torch.ones(1, 1)).value.item())
    """
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert float(printed.stdout) == pytest.approx(math.sin(1))


def test_accelerating_a_model_is_no_patch():
    model, x = nx.accelerate(mlp(2, 3, 1)), random(3, 2)
    with RecordedOps() as recorded:
        nx.laplacian(model, x)
    assert "torchnnx::conv" not in recorded.names


class Replacing(TorchFunctionMode):
    """The second replacement would spoil the rule of the first."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        replacements = {torch.tanh: torch.exp, torch.Tensor.exp: torch.sin}
        return replacements.get(function, function)(*args, **(kwargs or {}))


@every_slope
def test_an_outer_mode(name):
    with Replacing():
        found = slope_at(name, nn.Sequential(nn.Tanh()), 1)
    assert found.item() == pytest.approx(math.e)


def passed_on(function):
    return functools.wraps(function)(lambda *args: function(*args))


class Cubed(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x**3

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    @passed_on
    @once_differentiable
    def backward(ctx, cotangent):
        return 3 * ctx.saved_tensors[0] ** 2 * cotangent


class Quartic(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**4

    @staticmethod
    def backward(ctx, cotangent):
        return 4 * Cubed.apply(*ctx.saved_tensors) * cotangent


@pytest.mark.parametrize("name", [*IN_REVERSE, "gradient_penalty"])
def test_once_differentiable_gives_a_slope_but_not_its_gradient(name):
    def loss(w):
        return slope_at(name, lambda x: Cubed.apply(w * x), 1)

    w = number(1.0, requires_grad=True)
    if name == "laplacian":
        with pytest.raises(RuntimeError, match="once_differentiable"):
            loss(w)
        return
    assert loss(w).item() == 3
    for gradient in (lambda w: torch.autograd.grad(loss(w), w), func.grad(loss)):
        with pytest.raises(RuntimeError, match="once_differentiable"):
            gradient(w)


def test_a_function_keeps_its_second_derivative_under_torch_compile():
    def penalty(w, function):
        return nx.gradient_penalty(lambda x: function(w * x), number([[1.0]]), target=0)

    torch.compiler.reset()
    w, compiled = number(1.0, requires_grad=True), torch.compile(penalty, backend="aot_eager")
    assert torch.autograd.grad(compiled(w, Quartic.apply), w)[0].item() == 128
    with pytest.raises(RuntimeError, match="once_differentiable"):
        torch.autograd.grad(compiled(w, Cubed.apply), w)
    torch.compiler.reset()
    with torch.no_grad():
        assert torch.compile(penalty, fullgraph=True, backend="eager")(w, Cubed.apply) == 9
        laplacian = torch.compile(nx.laplacian, backend="eager")
        assert laplacian(lambda x: Quartic.apply(x), w.view(1, 1)).laplacian == 12


def test_once_differentiable_on_the_weights_alone():
    w = number(2.0, requires_grad=True)
    penalty = nx.gradient_penalty(lambda x: Cubed.apply(w) * x, random(3, 1), target=0)
    assert torch.autograd.grad(penalty, w)[0].item() == 6 * 2**5


def test_a_second_backward_pass_that_is_once_differentiable():
    x = random(3, 1)
    assert_close(nx.laplacian(Quartic.apply, x).laplacian, 12 * x**2)
    with pytest.raises(RuntimeError, match="once_differentiable"):
        nx.partials(Quartic.apply, x, (0, 0, 0))


@every_slope
@pytest.mark.parametrize("scope", [torch.enable_grad, nx.accelerated])
def test_a_function_that_takes_its_argument_for_a_leaf(name, scope):
    def f(x):
        x.requires_grad = True
        return slope(x.requires_grad_() ** 4, x)

    with scope():
        assert slope_at(name, f, 1).item() == pytest.approx(12)


@every_slope
def test_tensors_made_in_inference_mode(name):
    def f(x):
        calls.add_(1)
        return layer(torch.cat([c * x**2, x.new_ones(3, 1) / c], 1)[:, index])

    with torch.inference_mode():
        c, calls, index = number(3.0), number(0.0), torch.tensor([0])
        layer = nn.Linear(1, 1, dtype=torch.float64)
        layer.weight.fill_(1)
        assert slope_at(name, f, 1).item() == pytest.approx(6)
    assert calls == 1


class Labelled(torch.Tensor):
    """As in PINA, its methods need its labels, which torch's own functions do not pass on."""

    @staticmethod
    def of(tensor, labels):
        labelled = tensor.as_subclass(Labelled)
        labelled.labels = labels
        return labelled

    def __getitem__(self, key):
        if isinstance(key, str):
            at = self.labels.index(key)
            return self.as_subclass(torch.Tensor)[:, at : at + 1]
        return Labelled.of(super().__getitem__(key), self.labels)

    def clone(self):
        return Labelled.of(super().clone(), self.labels)


@every_slope
def test_a_subclass_with_attributes(name):
    x = Labelled.of(number([[1.0]] * 3), ["x"])
    found = SLOPES[name](lambda p: Labelled.of(p["x"] ** 3, ["u"]), x)
    assert found.flatten()[0].item() == pytest.approx(3)


def test_columns_that_are_read_by_name():
    x = Labelled.of(number([[1.0, 2.0]] * 2, requires_grad=True), ["x", "y"])
    found = nx.laplacian(lambda p: p["x"] ** 3 * p["y"], x).laplacian
    assert found.tolist() == [[12]] * 2
    assert torch.autograd.grad(found.sum(), x)[0].tolist() == [[12, 6]] * 2
    t = Labelled.of(number([[1.0]] * 2), ["t"])
    assert nx.partials(lambda p, q: p["y"] * q["t"] ** 2, (x, t), (2, 2))[0].tolist() == [[4]] * 2


def test_other_threads_still_compile():
    runs = []

    def backend(graph, _):
        return lambda *args: (runs.append(threading.current_thread()), graph(*args))[1]

    torch.compiler.reset()
    compiled = torch.compile(lambda x: x.sin(), backend=backend)
    other = threading.Thread(target=compiled, args=(random(2),))

    def critic(x):
        other.start()
        other.join()
        return compiled(x)

    nx.gradient_penalty(critic, random(3, 2))
    assert runs == [other]
    compiled(random(2))
    with torch.compiler.set_stance("force_eager"):
        nx.gradient_penalty(compiled, random(3, 2))
        compiled(random(2))
    assert runs == [other, threading.current_thread()]
