"""Where acceleration begins and ends, and what it leaves on a model."""

import copy
import gc
import pickle
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.critic import make_images
from support.helpers import needs_torchscript, random, saved_and_loaded
from support.mixed_model import is_accelerated, make_mixed, our_ops
from torch import nn
from torch.testing import assert_close

import torchnnx as nx
from torchnnx.__main__ import main
from torchnnx._base.internals import function_mode_count

MIXED_OPS = {"conv", "conv_data_grad", "normalize", "activation", "maxpool", "attend"}


class Calls(nn.Module):
    def forward(self, call):
        return call()


def test_every_call_is_reached_and_nothing_else_changes():
    stock, model, x = make_mixed(), make_mixed(), make_images()
    assert nx.accelerate(model) is model
    assert our_ops(lambda: model(x)) == MIXED_OPS
    assert our_ops(lambda: model.conv(x)) == {"conv"}
    assert not our_ops(lambda: stock(x))
    assert_close(model(x), stock(x))
    assert [*map(type, model.modules())] == [*map(type, stock.modules())]
    assert_close(model.state_dict(), stock.state_dict())


@pytest.mark.parametrize("training", [True, False])
def test_transformer_layers_leave_their_fused_paths(training):
    stock = nn.Transformer(8, 2, 1, 1, 16, dropout=0, batch_first=True).train(training)
    model, x = nx.accelerate(copy.deepcopy(stock)), torch.randn(2, 3, 8)
    with torch.no_grad():
        assert our_ops(lambda: model.encoder(x)) == {"conv", "attend", "normalize", "activation"}
        assert_close(model(x, x), stock(x, x))


def test_twice_changes_nothing_and_revert_undoes_it():
    model, before = make_mixed(), [set(vars(each)) for each in make_mixed().modules()]
    once = len(pickle.dumps(nx.accelerate(model)))
    assert len(pickle.dumps(nx.accelerate(model))) == once
    nx.revert(nx.convert(model))
    assert [set(vars(each)) for each in model.modules()] == before
    assert not our_ops(lambda: model(make_images()))


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_an_exception_leaves_nothing_behind(error):
    def fail():
        raise error

    model, modes = nx.accelerate(Calls()), function_mode_count()
    for call in (lambda: model(lambda: model(fail)), nx.accelerated()(lambda: model(fail))):
        with pytest.raises(error):
            call()
        assert function_mode_count() == modes and not is_accelerated()


def test_nested_scopes_and_other_threads():
    with ThreadPoolExecutor(1) as other, nx.accelerated():
        with nx.accelerated(), nx.accelerated(algorithm="direct"):
            assert is_accelerated()
        assert is_accelerated() and not other.submit(is_accelerated).result()
    assert not is_accelerated()
    assert nx.accelerate(Calls())(is_accelerated)


def shallow_copy(model):
    """As DataParallel and meta-learning libraries make."""
    twin = copy.copy(model)
    twin._parameters = {name: p.detach().clone() for name, p in model._parameters.items()}
    return twin


@pytest.mark.parametrize(
    "copied", [copy.deepcopy, saved_and_loaded, shallow_copy, lambda m: copy.deepcopy(copy.copy(m))]
)
def test_a_copy_is_accelerated_and_uses_its_own_weights(copied):
    model, x = nx.accelerate(nn.Linear(3, 2)), torch.randn(4, 3)
    twin = copied(model)
    nn.init.zeros_(twin.weight)
    assert our_ops(lambda: twin(x)) == {"conv"}
    assert torch.equal(twin(x), twin.bias.expand(4, 2)) and not torch.equal(twin(x), model(x))


def test_a_model_is_freed_without_the_collector():
    gc.disable()
    try:
        model = nx.accelerate(nn.Linear(3, 2))
        model(torch.randn(3))
        alive = weakref.ref(model)
        del model
        assert alive() is None
    finally:
        gc.enable()


def test_hooks_and_lazy_layers():
    model, seen = nx.accelerate(nn.Sequential(nn.LazyLinear(2))), []
    model[0].register_forward_hook(lambda module, args, y: seen.append(y.grad_fn.name()))
    model(torch.randn(4, 3))
    assert seen == ["torchnnx::ConvBackward"] and type(model[0]) is nn.Linear


def test_coverage():
    model, calls = nx.accelerate(make_mixed()), []
    nx.convert(model.last)

    def step(x, *, scale):
        calls.append(scale)
        (nx.tanh(model(x)) * scale).sum().backward()

    report = nx.coverage(step, make_images(), scale=2)
    assert calls == [2] and not is_accelerated()
    assert dict(report.ours) == dict.fromkeys(
        [
            *("conv2d", "group_norm", "relu", "max_pool2d", "multi_head_attention_forward"),
            *("matmul", "gelu", "tanh", "linear", "activation"),
        ],
        1,
    )
    assert report.stock["sum"] == 2 and "shape" not in report.stock
    rows = {line.split()[0]: line for line in str(report).splitlines()}
    assert "thread count" in rows["sum"] and "thread count" in rows["sub"]
    assert [why for name, why in report.reasons if name == "mul"] == ["torchnnx has no such op"]
    assert rows["gelu"].split()[1::3] == ["1", "torchnnx"]


def test_coverage_is_sorted_by_time_and_folds_what_costs_nothing():
    report = nx.coverage(lambda x: x.relu().t().float().cos().exp().det(), torch.rand(3, 3))
    assert report.times.keys() == {("relu", ""), *report.reasons}
    assert all(each > 0 for each in report.times.values())
    times = {"relu": 20, "t": 5, "float": 4, "cos": 30, "exp": 0.75, "det": 40.25}
    report.times = {key: times[key[0]] / 1000 for key in report.times}
    assert str(report).splitlines() == [
        "op      calls        ms   share  runs on   why",
        "det         1    40.250     40%  stock     torchnnx only mends its higher derivatives",
        "cos         1    30.000     30%  stock     torchnnx has no such op",
        "relu        1    20.000     20%  torchnnx",
        "others      3     9.750     10%  stock     views, or under 1% each: t, float, exp",
    ]


@needs_torchscript
def test_coverage_says_when_torchscript_hides_calls():
    module, function = torch.jit.script(nn.Tanh()), torch.jit.trace(torch.sin, random(2))
    before = vars(torch.ScriptMethod)["__call__"]
    report = nx.coverage(lambda x: function(module(x)), random(2))
    assert report.stock == {"TorchScript": 2} and "hides the calls" in str(report)
    assert vars(torch.ScriptMethod)["__call__"] is before


def test_running_a_script(tmp_path):
    (tmp_path / "beside.py").write_text("import torch\nx = torch.ones(1, requires_grad=True)")
    (script := tmp_path / "script.py").write_text(
        "import sys, beside\n"
        "print(__name__, sys.argv, type(beside.x.tanh().grad_fn).__name__)\n"
        "sys.exit(3)"
    )
    command = [sys.executable, "-m", "torchnnx", "run", str(script), "--help", "--", "-x"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 3
    assert done.stdout == f"__main__ {command[4:]} torchnnx::ActivationBackward\n"


def test_a_script_that_is_not_there(capsys):
    with pytest.raises(SystemExit):
        main(["run", "absent.py"])
    assert "there is no file absent.py" in capsys.readouterr().err


def test_bad_arguments():
    with pytest.raises(TypeError, match="accelerate: model must be"):
        nx.accelerate(random(2))
    with pytest.raises(TypeError, match="coverage: f must be callable"):
        nx.coverage(random(2))
