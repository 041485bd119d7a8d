"""A converted model goes on working with everything that was attached to it."""

import copy
import warnings

import pytest
import torch
from support.critic import make_critic, make_images, train
from support.helpers import RecordedOps, random, saved_and_loaded
from torch import func, nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing import assert_close

import torchnnx
from torchnnx import convert, revert


def ops_of(model, *inputs):
    with RecordedOps() as recorded:
        model(*inputs)
    return set(recorded.names)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("algorithm", ["auto", "im2col", "direct", "vendor"])
def test_trains_like_the_original(algorithm, inplace):
    ours = convert(make_critic(inplace), algorithm=algorithm)
    assert_close(train(ours, make_images()), train(make_critic(inplace), make_images()))


def test_the_algorithm_reaches_the_kernel_and_survives_copying():
    def algorithm_of(layer):
        program = torch.fx.experimental.proxy_tensor.make_fx(layer)(torch.ones(1, 1, 3))
        (node,) = [node for node in program.graph.nodes if "torchnnx" in str(node.target)]
        return next(arg for arg in node.args if isinstance(arg, str))

    for layer in (nn.Conv1d(1, 1, 2), nn.ConvTranspose1d(1, 1, 2)):
        assert algorithm_of(saved_and_loaded(convert(layer, algorithm="direct"))) == "direct"
        assert algorithm_of(convert(layer)) == "auto"


def test_keeps_objects_hooks_optimizer_and_checkpoints():
    def run(switch):
        model, seen = make_critic(), []
        model[3].register_forward_hook(lambda _, __, result: 2 * result)
        model[0].weight.register_hook(seen.append)
        model[5].register_full_backward_hook(lambda _, __, outputs: seen.append(outputs[0]))
        optimizer = torch.optim.Adam(model.parameters())
        for step in (lambda model: model, switch, revert):
            before = [*model.modules(), *model.parameters()]
            assert step(model) is model
            assert list(map(id, before)) == list(map(id, [*model.modules(), *model.parameters()]))
            model(make_images()).sin().sum().backward()
            optimizer.step()
            make_critic().load_state_dict(model.state_dict())
            model.load_state_dict(revert(copy.deepcopy(model)).state_dict())
        return seen, model.state_dict()

    assert_close(run(convert), run(lambda model: model))


def test_tied_weights_and_shared_modules():
    first, second = nn.Linear(3, 3), nn.Linear(3, 3)
    second.weight = first.weight
    for model in (
        convert(nn.Sequential(first, second, first)),
        saved_and_loaded(nn.Sequential(first, second, first)),
    ):
        assert model[0] is model[2] and model[0].weight is model[1].weight
        assert {type(layer) for layer in model} == {torchnnx.nn.Linear}


def test_subclasses_are_left_alone():
    class Mine(nn.Conv2d):
        pass

    class MineOnOurs(torchnnx.nn.ReLU):
        pass

    model = nn.Sequential(Mine(1, 1, 1), MineOnOurs(), parametrizations.weight_norm(Mine(1, 1, 1)))
    before = [type(layer) for layer in model]
    assert [type(layer) for layer in convert(model)] == before
    assert [type(layer) for layer in revert(model)] == before


def hook_weight_norm(layer):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        return nn.utils.weight_norm(layer)


@pytest.mark.parametrize("convert_first", [False, True])
@pytest.mark.parametrize(
    "reparametrize",
    [
        parametrizations.spectral_norm,
        parametrizations.weight_norm,
        nn.utils.spectral_norm,
        hook_weight_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    ],
)
def test_reparametrized_layers(reparametrize, convert_first):
    def make(before, after):
        model = before(make_critic())
        for i in (0, 3, 8):
            reparametrize(model[i])
        return after(model)

    def same(model):
        return model

    ours, stock = make(convert, same) if convert_first else make(same, convert), make(same, same)
    assert_close(train(ours, make_images()), train(stock, make_images()))
    assert_close(ours.state_dict(), stock.state_dict())
    assert not {"aten::convolution", "aten::addmm"} & ops_of(ours.eval(), make_images())
    assert not any(op.startswith("torchnnx") for op in ops_of(revert(ours), make_images()))
    assert_close(ours(make_images()), stock.eval()(make_images()))


def test_a_parametrized_layer_can_be_copied_and_unparametrized():
    layer, x = parametrizations.spectral_norm(nn.ConvTranspose1d(2, 3, 2)).eval(), torch.ones(2, 4)
    earlier_copy = copy.deepcopy(layer)
    later_copy = copy.deepcopy(convert(layer))
    assert not isinstance(earlier_copy, torchnnx.nn.ConvTranspose1d)
    assert isinstance(later_copy, torchnnx.nn.ConvTranspose1d)
    with parametrize.cached():
        assert_close(later_copy(x), earlier_copy(x))
    parametrize.remove_parametrizations(layer, "weight")
    assert type(layer) is torchnnx.nn.ConvTranspose1d
    assert_close(layer(x), earlier_copy(x))


def test_lazy_layers_become_ours():
    model = convert(nn.Sequential(nn.LazyConv1d(2, 3), nn.LazyLinear(4)), algorithm="direct")
    assert not {"aten::convolution", "aten::addmm"} & ops_of(model, torch.ones(1, 3, 5))
    assert [type(layer) for layer in model] == [torchnnx.nn.Conv1d, torchnnx.nn.Linear]
    assert model[0].algorithm == "direct"


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("hooked", [False, True], ids=["fast path", "nested tensors in Linear"])
def test_a_transformer(training, hooked):
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, nn.GELU(), batch_first=True)
    stock = nn.TransformerEncoder(layer, 2).double().train(training)
    if hooked:
        stock.layers[0].linear1.register_forward_hook(lambda *_: None)
    ours, x = convert(copy.deepcopy(stock)), random(2, 3, 8)
    padding = torch.tensor([[False, False, True], [False] * 3])
    with torch.set_grad_enabled(training):
        assert_close(*[model(x, src_key_padding_mask=padding) for model in (ours, stock)])


def test_per_sample_gradients_and_ensembles_of_a_model():
    def run(model):
        parameters, images = dict(model.named_parameters()), make_images()
        members = {name: torch.stack([p, p.sin(), -p]) for name, p in parameters.items()}

        def loss(parameters, images):
            return func.functional_call(model, parameters, images).sin().sum()

        per_sample = func.vmap(func.grad(loss), (None, 0))(parameters, images.unsqueeze(1))
        return per_sample, func.vmap(func.grad(loss), (0, None))(members, images)

    assert_close(run(convert(make_critic(inplace=True))), run(make_critic(inplace=True)))


def test_saves_no_more_for_backward_than_the_original():
    def saved_bytes(model):
        storages = {}

        def pack(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            kept = model(make_images())
        assert kept.requires_grad
        return sum(storages.values())

    for inplace in (False, True):
        assert saved_bytes(convert(make_critic(inplace))) <= saved_bytes(make_critic(inplace))


def test_bad_arguments_change_nothing():
    model = make_critic()
    with pytest.raises(ValueError, match="convert: algorithm must be one of"):
        convert(model, algorithm="fast")
    assert type(model[0]) is nn.Conv2d
    for function in (convert, revert):
        with pytest.raises(
            TypeError, match=f"{function.__name__}: model must be a torch.nn.Module"
        ):
            function([model])
