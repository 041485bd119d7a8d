"""Models of `transformers` are captured, with their masks, caches and classes of output."""

import pytest
import torch
import transformers
from support.compiled import captures

import torchnnx as nx


def language_model():
    return transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")


def tokens(length):
    ids = torch.randint(1000, (2, length))
    mask = (torch.arange(length) < torch.tensor([[length], [length - 2]])).long()
    return {"input_ids": ids, "attention_mask": mask, "labels": ids}


def vision_model():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "image_size": 16, "patch_size": 4}
    config = transformers.ViTConfig(num_hidden_layers=2, num_attention_heads=2, **sizes)
    return transformers.ViTForImageClassification(config)


def images(count):
    return {"pixel_values": torch.randn(count, 3, 16, 16), "labels": torch.randint(2, (count,))}


MODELS = pytest.mark.parametrize(
    ("make", "batch"), [(language_model, tokens), (vision_model, images)]
)


def assert_near(actual, expected):
    assert (actual - expected).norm() <= 1e-3 * expected.norm()


@MODELS
def test_a_hessian_vector_product(make, batch):
    model = make().train()
    weights = [each for each in model.parameters() if each.ndim == 1]

    def product(inputs):
        gradients = torch.autograd.grad(model(**inputs).loss, weights, create_graph=True)
        along = sum((g * w.detach()).sum() for g, w in zip(gradients, weights, strict=True))
        return torch.cat(torch.autograd.grad(along, weights, materialize_grads=True))

    compiled = nx.compile(product, strict=True)
    for size in (6, 6, 9, 7):
        inputs, results = batch(size), []
        for f in (compiled, nx.accelerated()(product)):
            torch.manual_seed(size)
            results.append(f(inputs))
        assert_near(*results)
    assert len(captures(compiled)) == 2, [each.cause for each in captures(compiled)]


@MODELS
def test_a_compiled_model(make, batch):
    model = make().eval()
    weight, batches = next(model.parameters()), [batch(5) for _ in range(3)]
    expected = [model(**each) for each in batches]
    nx.compile(model, strict=True)
    for inputs, wanted in zip(batches, expected, strict=True):
        output = model(**inputs)
        assert type(output) is type(wanted) and output.keys() == wanted.keys()
        assert_near(output.logits, wanted.logits)
        assert_near(*[torch.autograd.grad(each.loss, weight)[0] for each in (output, wanted)])
    assert len(captures(model)) == 1, [each.cause for each in captures(model)]
