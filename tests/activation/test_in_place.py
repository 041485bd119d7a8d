import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support.activation_reference import FORMS
from support.helpers import LAYOUTS, assert_same_derivatives, check_derivatives, laid_out, random
from torch.autograd import grad
from torch.func import jacfwd, jacrev, vmap
from torch.utils.checkpoint import checkpoint

import torchnnx

each_kind = pytest.mark.parametrize("name", ["relu", "leaky_relu", "silu"])


def saved_by(function, x):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.data_ptr()), id):
        y = function(x)
    return saved, y


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("form", FORMS, ids=str)
def test_in_place_equals_out_of_place(form, layout):
    def in_place(x):
        x = laid_out(x * 3, layout)
        assert form.ours(x, inplace=True) is x
        return x

    assert_same_derivatives(in_place, lambda x: form.ours(x * 3), [random(2, 3, 2, 3)])


@pytest.mark.gradcheck
@pytest.mark.parametrize("part", [0, slice(None), (slice(None), 1)], ids=str)
@each_kind
def test_gradcheck_on_a_view(name, part):
    def function(x):
        x = x.clone()
        getattr(torchnnx, name)(x[part], inplace=True)
        return x * x

    check_derivatives(function, [random(2, 3, requires_grad=True)])


@pytest.mark.parametrize("view", ["kept", "used and dropped", "dropped"])
@pytest.mark.parametrize("name", ["relu", "leaky_relu", "elu", "tanh", "sigmoid", "silu"])
def test_higher_orders_pass_through_a_changed_view_and_its_base_as_in_stock(name, view):
    x = random(3, 4, requires_grad=True)

    def by_results(overwrite):
        results = [x * 2]
        results.append(overwrite(results[0][1:, ::2]))
        loss = (3 * results[view != "dropped"]).sum()
        if view != "kept":
            del results[1]
        found = []
        for _ in range(2):
            loss = grad(loss, x, create_graph=True)[0].sin().sum()
            found += grad(loss + 0 * results[0].sum(), [x, *results], None, True, allow_unused=True)
        return found

    stock = getattr(torch, f"{name}_", None) or partial(getattr(F, name), inplace=True)
    ours = partial(getattr(torchnnx, name), inplace=True)
    torch.testing.assert_close(by_results(ours), by_results(stock))


@pytest.mark.parametrize("cut", [torch.Tensor.detach_, lambda x: setattr(x, "data", x.data + 1)])
def test_a_base_that_is_cut_off_later_changes_no_derivative(cut):
    x = random(3, 4, requires_grad=True)
    base = x * 2
    losses = torchnnx.tanh(base[1:], inplace=True).sum(), (x * 2)[1:].tanh().sum()
    cut(base)
    seconds = [grad(grad(loss, x, create_graph=True)[0].sum(), x) for loss in losses]
    torch.testing.assert_close(*seconds)


def test_a_changed_view_is_freed_with_its_graph():
    view = torchnnx.tanh((random(3, 4, requires_grad=True) * 2)[1:], inplace=True)
    memory = weakref.ref(view.untyped_storage())
    del view
    assert memory() is None


@pytest.mark.parametrize(
    "transform",
    [vmap, lambda f: jacfwd(jacrev(f)), lambda f: jacrev(jacfwd(f)), torch.func.functionalize],
)
@each_kind
def test_under_transforms(name, transform):
    function, x = getattr(torchnnx, name), random(2, 3)
    actual = transform(lambda x: function(x * 2, inplace=True).square())(x)
    torch.testing.assert_close(actual, transform(lambda x: function(x * 2).square())(x))


@each_kind
def test_under_checkpointing(name):
    function = getattr(torchnnx, name)

    def ours(x):
        return checkpoint(lambda x: function(x * 2, inplace=True), x, use_reentrant=False)

    assert_same_derivatives(ours, lambda x: function(x * 2), [random(9)])


def test_a_negative_slope():
    x = torch.tensor([-2.0, 0, 3], requires_grad=True)
    torchnnx.leaky_relu(x.clone(), -0.5, inplace=True).sum().backward()
    assert x.grad.tolist() == [-0.5, -0.5, 1]
    slope = torch.tensor(-0.5, requires_grad=True)
    torchnnx.leaky_relu(x.detach().clone(), slope, inplace=True).sum().backward()
    assert slope.grad == -2


@pytest.mark.parametrize(
    "function",
    [
        torchnnx.relu,
        lambda x: torchnnx.bias_act(x, torch.ones(3).double(), "relu"),
        lambda x: torchnnx.relu(x, inplace=True),
        lambda x: torchnnx.leaky_relu(x, 0.2, inplace=True),
    ],
)
def test_these_keep_only_their_output(function):
    saved, y = saved_by(function, random(2, 3, requires_grad=True).clone())
    assert saved == [y.data_ptr()]


@each_kind
def test_a_write_without_gradients_is_still_noticed(name):
    x = random(4)
    y = x * random(4, requires_grad=True)
    getattr(torchnnx, name)(x, inplace=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def inference_tensor():
    with torch.inference_mode():
        return -torch.ones(3)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.full((3,), -1.0, requires_grad=True),
        lambda: torch.full((3,), -1.0, requires_grad=True)[:2],
        lambda: (-torch.ones(2, 3, requires_grad=True)).unbind()[0],
        lambda: torch.tensor(-1.0).expand(3),
    ],
)
@each_kind
def test_a_tensor_that_may_not_be_written_is_left_unchanged(name, make):
    x = make()
    with pytest.raises(RuntimeError):
        getattr(torchnnx, name)(x, inplace=True)
    assert (x.detach() == -1).all()


def test_an_inference_tensor_is_writable_only_in_inference_mode():
    with torch.inference_mode():
        assert not torchnnx.relu(inference_tensor(), inplace=True).any()
    with pytest.raises(RuntimeError, match="nference"):
        torchnnx.relu(inference_tensor(), inplace=True)
