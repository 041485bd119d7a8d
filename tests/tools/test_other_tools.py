"""Tools that look up exact classes give stock's results on an accelerated model."""

import io

import backpack
import captum.attr
import curvlinops
import onnxruntime
import opacus
import peft
import pytest
import torch
from support.helpers import needs_torchscript
from support.mixed_model import our_ops
from torch import nn
from torch.testing import assert_close

import torchnnx as nx


def make_model():
    torch.manual_seed(0)
    layers = nn.Conv2d(2, 3, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(12, 5), nn.Tanh(), nn.Linear(5, 3))


def batch():
    torch.manual_seed(1)
    return torch.randn(4, 2, 6, 6), torch.tensor([0, 1, 2, 0])


def assert_as_on_stock(use):
    """`use(switch)` applies `switch` to its model."""
    assert_close(use(nx.accelerate), use(lambda model: model), rtol=1e-4, atol=1e-5)


def shifted_relu():
    model = nn.Sequential(nn.Linear(1, 1), nn.ReLU())
    nn.init.ones_(model[0].weight)
    nn.init.constant_(model[0].bias, -1)
    return nx.accelerate(model)


def test_known_answers():
    assert captum.attr.DeepLift(shifted_relu()).attribute(torch.tensor([[3.0]])).item() == 2
    model = backpack.extend(shifted_relu())
    with backpack.backpack(backpack.extensions.BatchGrad()):
        model(torch.tensor([[3.0], [2.0]])).square().sum().backward()
    assert model[0].weight.grad_batch.flatten().tolist() == [12, 4]


@pytest.mark.parametrize("method", ["DeepLift", "LRP", "IntegratedGradients", "GuidedBackprop"])
def test_captum(method):
    def use(switch):
        model = make_model()
        model[3].rule = captum.attr._utils.lrp_rules.EpsilonRule()  # LRP has none for Flatten
        return getattr(captum.attr, method)(switch(model)).attribute(batch()[0], target=1)

    assert_as_on_stock(use)


@pytest.mark.parametrize("name", ["BatchGrad", "DiagGGNExact", "DiagHessian", "KFLR"])
def test_backpack(name):
    def use(switch):
        model, (x, labels) = backpack.extend(switch(make_model())), batch()
        extension = getattr(backpack.extensions, name)()
        loss = backpack.extend(nn.CrossEntropyLoss())(model(x), labels)
        with backpack.backpack(extension):
            loss.backward()
        return [getattr(parameter, extension.savefield) for parameter in model.parameters()]

    assert_as_on_stock(use)


@pytest.mark.parametrize("before_wrapping", [True, False])
@pytest.mark.parametrize("mode", ["hooks", "functorch", "ew", "ghost"])
def test_opacus(mode, before_wrapping):
    def use(switch):
        model, (x, labels) = make_model(), batch()
        model, optimizer, *criterion, _ = opacus.PrivacyEngine().make_private(
            module=switch(model) if before_wrapping else model,
            optimizer=torch.optim.SGD(model.parameters(), lr=1),
            data_loader=torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x), 4),
            noise_multiplier=0,
            max_grad_norm=0.1,
            poisson_sampling=False,
            grad_sample_mode=mode,
        )
        model = model if before_wrapping else switch(model)
        (criterion[0] if criterion else nn.CrossEntropyLoss())(model(x), labels).backward()
        optimizer.step()
        return list(model.parameters())

    assert_as_on_stock(use)


@pytest.mark.parametrize("name", ["Hessian", "GGN", "KFAC"])
def test_curvlinops(name):
    def use(switch):
        model, operator = switch(make_model()), getattr(curvlinops, f"{name}LinearOperator")
        matrix = operator(model, nn.CrossEntropyLoss(), list(model.parameters()), [batch()])
        return matrix @ torch.randn(matrix.shape[1])

    assert_as_on_stock(use)


def test_peft():
    def use(switch):
        config = peft.LoraConfig(r=2, target_modules=["0", "4"], init_lora_weights=False)
        model, (x, _) = peft.get_peft_model(switch(make_model()), config), batch()
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        return torch.autograd.grad(model(x).square().sum(), trained), model.merge_and_unload()(x)

    assert_as_on_stock(use)


def test_quantize_dynamic():
    def use(switch):
        model = torch.ao.quantization.quantize_dynamic(switch(make_model()), {nn.Linear})
        assert type(model[4]) is torch.ao.nn.quantized.dynamic.Linear
        return model(batch()[0])

    assert_as_on_stock(use)


@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx(dynamo, tmp_path):
    model, (x, _), path = nx.accelerate(make_model()).eval(), batch(), tmp_path / "model.onnx"
    torch.onnx.export(model, (x,), path, input_names=["x"], dynamo=dynamo)
    runtime = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    assert_close(torch.from_numpy(runtime.run(None, {"x": x.numpy()})[0]), make_model()(x))
    assert our_ops(lambda: model(x))


@needs_torchscript
def test_torchscript():
    torch.jit.save(torch.jit.script(nx.accelerate(make_model())), file := io.BytesIO())
    loaded, (x, _) = torch.jit.load(io.BytesIO(file.getvalue())), batch()
    assert torch.equal(loaded(x), make_model()(x))
