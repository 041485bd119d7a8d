"""Modules, threads, interrupts, memory and `coverage`."""

import copy
import gc
import inspect
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.compiled import captures, grads, rand, replays
from support.helpers import mlp, needs_torchscript, threads
from torch import nn
from torch.autograd import grad
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import torchnnx
from torchnnx._base import internals


def test_a_function_keeps_its_name_and_signature():
    @torchnnx.compile(strict=True)
    def f(x, *, scale=2):
        """Its text."""
        return x * scale

    assert (f.__name__, f.__doc__, str(inspect.signature(f))) == (
        "f",
        "Its text.",
        "(x, *, scale=2)",
    )


def test_a_module_is_compiled_in_place():
    model, x = mlp(3, 4, 2), rand(5, 3)
    keys, expected = list(model.state_dict()), model(x)
    assert torchnnx.compile(model, strict=True) is model
    assert type(model) is nn.Sequential and list(model.state_dict()) == keys
    for call in (model, model.forward):
        torch.testing.assert_close(y := call(x), expected)
        assert y.grad_fn.name() == "CompiledBackward"
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert not captures(other)
        nn.init.zeros_(other[2].weight)
        torch.testing.assert_close(other(x), other[2].bias.expand(5, 2))
        assert len(captures(other)) == 1
    shallow = copy.copy(model)
    shallow._modules = {**model._modules, "2": nn.Identity()}
    assert shallow(x).shape == (5, 4)
    assert torchnnx.revert(model)(x).grad_fn.name() == "AddmmBackward0"


@needs_torchscript
@replays()
def test_a_scripted_module(wrap):
    model = wrap(nn.Sequential(torch.jit.script(nn.Sequential(mlp(2, 3, 3), nn.Dropout()))))
    for training in (True, False, True):
        yield model.train(training)(rand(4, 2))


@pytest.mark.usefixtures("on_cpu")
def test_the_same_bits_in_each_call_and_on_any_threads():
    model, x = mlp(16, 64, 64, 1).float(), torch.randn(3000, 16, requires_grad=True)

    def step():
        (slope,) = grad(model(x).sum(), x, create_graph=True)
        return grad(slope.square().mean(), model[0].weight)[0]

    compiled = torchnnx.compile(step, strict=True)
    first = compiled()
    for count in (1, 2, 7):
        with threads(count):
            assert torch.equal(compiled(), first)
            assert torch.equal(torchnnx.compile(step)(), first)


def test_threads_call_together_from_the_first_call():
    model = mlp(3, 8, 1)
    forward = torchnnx.compile(lambda x: model(x).sin(), strict=True)
    step = torchnnx.compile(lambda x: model(x).sum().backward(), strict=True)
    points = [rand(4 + i % 3, 3, requires_grad=True) for i in range(60)]

    def slope(f, x):
        return grad(grad(f(x).sum(), x, create_graph=True)[0].square().sum(), x)

    with ThreadPoolExecutor(4) as pool:
        slopes = list(pool.map(lambda x: slope(forward, x), points))
        list(pool.map(step, [x.detach() for x in points]))
    torch.testing.assert_close(slopes, [slope(lambda x: model(x).sin(), x) for x in points])
    total = sum(model(x).sum() for x in points)
    torch.testing.assert_close(grads(model), list(grad(total, model.parameters())))


def assert_nothing_is_left(collects):
    assert internals.function_mode_count() == internals.dispatch_mode_count() == 0
    assert sys.getprofile() is None and gc.isenabled() == collects and "len" not in globals()
    assert torch.is_grad_enabled() and torch.is_autocast_cache_enabled()


@pytest.mark.parametrize("where", ["forward", "hook"])
@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_an_error_leaves_nothing_behind(error, where):
    total, weight, log, collects = (
        torch.zeros(2),
        torch.ones(2, requires_grad=True),
        [],
        gc.isenabled(),
    )

    def stop(*_):
        raise error

    def f(x, fails):
        log.append(len(x))
        y = (weight * total.add_(torch.rand(2))).sin()
        if fails:
            stop() if where == "forward" else y.register_hook(stop)
        y.sum().backward()
        log.pop()

    compiled, state = torchnnx.compile(f, strict=True), torch.get_rng_state()
    with pytest.raises(error):
        compiled(torch.ones(1), True)
    assert_nothing_is_left(collects)
    # An error is the function's own, with what came before it. An interrupt ends the capture.
    is_undone = error is KeyboardInterrupt
    assert (not log, not total.any(), torch.equal(torch.get_rng_state(), state)) == (is_undone,) * 3
    compiled(torch.ones(1), False)
    torch.testing.assert_close(weight.grad, total * total.cos())


def test_an_interrupted_replay_changes_nothing(monkeypatch):
    total = torch.zeros(2)
    f = torchnnx.compile(lambda: total.add_(torch.rand(2)), strict=True)
    before, state, program = f().clone(), torch.get_rng_state(), captures(f)[0].program

    def interrupted(inputs):
        program(inputs)
        raise KeyboardInterrupt

    monkeypatch.setattr(captures(f)[0], "program", interrupted)
    with pytest.raises(KeyboardInterrupt):
        f()
    assert torch.equal(total, before) and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("is_module", [False, True])
def test_captures_are_freed_with_the_function(is_module):
    model = mlp(2, 3, 1)
    f = torchnnx.compile(model if is_module else lambda x, model=model: model(x))
    for rows in (3, 4):
        x = rand(rows, 2, requires_grad=True)
        grad(f(x).sum(), x, create_graph=True)[0].sum().backward()
    references = [weakref.ref(each) for each in (model, model[0].weight, *captures(f))]
    del f, model, x
    gc.collect()
    assert [each() for each in references] == [None] * 4


def test_a_step_keeps_no_argument_and_a_result_frees_what_it_saved():
    step, f = torchnnx.compile(lambda x: x.sin().sum()), torchnnx.compile(lambda x: x.sin().sum())
    f(rand(3, requires_grad=True)).backward()
    x, y = rand(3), rand(3, requires_grad=True) * 2
    references = [weakref.ref(each.untyped_storage()) for each in (x, y)]
    step(x), f(y.detach().requires_grad_() * 1).backward()
    loss = f(y)
    loss.backward()
    del x, y
    assert [each() for each in references] == [None, None]


def test_python_objects_do_not_pile_up_while_sizes_change():
    model = torchnnx.compile(nn.utils.spectral_norm(nn.Linear(2, 3)))

    def count_after(calls):
        for i in range(calls):
            model(torch.ones(2 + i % 150, 2)).sum().backward()
        gc.collect()
        return len(gc.get_objects())

    assert abs(count_after(450) - count_after(900)) < 300


class Swapping(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return (torch.cos if function is torch.sin else function)(*args, **(kwargs or {}))


@replays(count=4)
def test_under_other_modes(wrap):
    model = mlp(2, 3, 1)
    f = wrap(lambda x: torch.sin(model(x)) + torch.ones(1, dtype=x.dtype))
    yield f(rand(4, 2))
    for scope in (
        Swapping(),
        torchnnx.accelerated(),
        torch.device("cpu"),
        FlopCounterMode(display=False),
    ):
        with scope:
            yield f(rand(4, 2)), isinstance(scope, FlopCounterMode) and scope.get_total_flops()
    for reentrant in (False, True):
        checkpoint(f, x := rand(4, 2, requires_grad=True), use_reentrant=reentrant).sum().backward()
        yield x.grad


@pytest.mark.usefixtures("on_cpu")
def test_coverage_shows_the_captures_and_the_parts():
    model = mlp(3, 4, 1)

    @torchnnx.compile
    def step(x, scale):
        return model(x).cumprod(0) * scale

    step(rand(5, 3), 1), step(rand(6, 3), 1)
    report = torchnnx.coverage(step, rand(6, 3), 2)
    (causes,) = report.captures.values()
    assert causes[0] == "the first call" and "args[0]" in causes[1] and "args[1]" in causes[2]
    assert report.ours and any("cumprod" in name for name in report.stock)
    assert report.seconds.keys() == report.ours.keys() | report.stock.keys()
    assert min(report.seconds.values()) > 0 and "capture 3: args[1] changed" in repr(report)


def test_coverage_shows_a_refusal():
    f = torchnnx.compile(lambda x: print(x.tanh().shape))
    with pytest.warns(torchnnx.CompileWarning):
        f(rand(2))
    report = torchnnx.coverage(f, rand(2))
    assert report.ours["tanh"] == 1 and "writes output" in repr(report)


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("is_free_form", [False, True])
def test_the_pde_functions_keep_their_fused_kernels_and_no_extra_pass(is_free_form):
    model = mlp(2, 16, 16, 1)
    function = (lambda x: model(x) * x[:, :1]) if is_free_form else model

    @torchnnx.compile(strict=True)
    def step(x):
        value, _, laplacian = torchnnx.laplacian(function, x)
        return grad((laplacian + value).square().mean(), list(model.parameters()))

    for rows in (32, 48):
        step(rand(rows, 2))
        text = str(captures(step)[-1].program)
        assert "conv" not in text and "mm" not in text, text
        # A few points take the stack's own two kernels. Points that vary take a loop over tiles.
        counts = text.count("jet_stack"), text.count("tanh(")
        assert counts == ((2, 0) if rows == 32 else (0, 2)), text


@pytest.mark.usefixtures("on_cpu")
def test_a_fused_layer_stays_fused():
    f = torchnnx.compile(lambda x, w: torchnnx.conv(x, w, activation="silu"), strict=True)
    f(rand(1, 2, 5), rand(3, 2, 2, requires_grad=True))
    assert "conv_act" in str(captures(f)[0].program)


@pytest.mark.filterwarnings("error::torchnnx.CompileWarning")
def test_tracers_see_the_function():
    model, x = torchnnx.compile(mlp(2, 3, 1)), rand(4, 2)
    expected = model(x)
    for traced in (torch.fx.symbolic_trace(model), torch.export.export(model, (x,)).module()):
        torch.testing.assert_close(traced(x), expected)
    assert torchnnx.compile(torch.sin)(x.to("meta")).is_meta


def test_accelerate_leaves_a_module_compiled():
    inner = torchnnx.compile(mlp(2, 3, 1))
    torchnnx.accelerate(nn.Sequential(inner))(rand(4, 2))
    assert len(captures(inner)) == 1
