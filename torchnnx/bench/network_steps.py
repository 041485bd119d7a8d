"""Real networks, and for each a step that differentiates a derivative."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import diffusers
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.autograd import grad

from torchnnx.bench import network_models as models

Parameters = Sequence[Tensor]


class Network(NamedTuple):
    """`step(call, parameters, *inputs)` gives a tensor for each parameter.

    `call(parameters, *args)` runs the model.
    """

    model: nn.Module
    step: Callable[..., Sequence[Tensor]]
    inputs: Sequence[Tensor]

    def run(self, parameters: Parameters, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        names = [name for name, _ in self.model.named_parameters()]

        def call(values: Parameters, *args: Any, **kwargs: Any) -> Any:
            named = dict(zip(names, values, strict=True))
            return torch.func.functional_call(self.model, named, args, kwargs)

        return self.step(call, parameters, *inputs)


def _gradients(loss: Tensor, parameters: Parameters) -> Sequence[Tensor]:
    return grad(loss, parameters, materialize_grads=True)


def _maml(channels: int, width: int, side: int, inner_steps: int) -> Network:
    def step(call: Any, start: Parameters, images: Tensor, labels: Tensor) -> Sequence[Tensor]:
        (support, query), adapted = images, start
        for _ in range(inner_steps):
            loss = F.cross_entropy(call(adapted, support), labels)
            slopes = grad(loss, adapted, create_graph=True)
            adapted = [p - 0.01 * slope for p, slope in zip(adapted, slopes, strict=True)]
        return _gradients(F.cross_entropy(call(adapted, query), labels), start)

    inputs = torch.randn(2, 25, channels, side, side), torch.arange(25) % 5
    return Network(models.conv4(channels, width, side, 5), step, inputs)


def _hessian_product(model: nn.Module, x: Tensor, labels: Tensor) -> Network:
    def step(call: Any, parameters: Parameters, x: Tensor, labels: Tensor, *vector: Tensor) -> Any:
        loss = F.cross_entropy(call(parameters, x).logits.flatten(0, -2), labels)
        slopes = grad(loss, parameters, create_graph=True)
        return grad(slopes, parameters, vector, materialize_grads=True)

    return Network(model, step, (x, labels, *map(torch.randn_like, model.parameters())))


def _classifier(family: str, **options: Any) -> Network:
    config = getattr(transformers, f"{family}Config")(num_labels=10, **options)
    model = getattr(transformers, f"{family}ForImageClassification")(config)
    return _hessian_product(model, torch.randn(8, 3, 64, 64), torch.arange(8))


def _gpt2() -> Network:
    sizes = {"vocab_size": 1024, "n_positions": 128, "n_embd": 256, "n_layer": 4, "n_head": 4}
    zeros = dict.fromkeys(
        ["resid_pdrop", "embd_pdrop", "attn_pdrop", "bos_token_id", "eos_token_id"], 0
    )
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **zeros, use_cache=False))
    tokens = torch.randint(1024, (8, 129))
    return _hessian_product(model, tokens[:, :-1], tokens[:, 1:].flatten())


def _slopes(f: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    x = x.detach().requires_grad_()
    return grad(f(x).sum(), x, create_graph=True)[0].flatten(1)


def _wgan_gp() -> Network:
    def step(call: Any, parameters: Parameters, images: Tensor) -> Sequence[Tensor]:
        critic, (real, fake) = functools.partial(call, parameters), images
        penalty = (_slopes(critic, (real + fake) / 2).norm(dim=1) - 1).square().mean()
        return _gradients(critic(fake).mean() - critic(real).mean() + 10 * penalty, parameters)

    return Network(models.residual_critic(64, 32), step, [torch.randn(2, 16, 3, 32, 32)])


def _r1() -> Network:
    def step(call: Any, parameters: Parameters, images: Tensor) -> Sequence[Tensor]:
        slopes = _slopes(functools.partial(call, parameters), images)
        return _gradients(slopes.square().sum(1).mean(), parameters)

    return Network(models.StyleCritic(32, 64, 128, 128, 128), step, [torch.randn(8, 3, 64, 64)])


def _path_length() -> Network:
    def step(call: Any, parameters: Parameters, latent: Tensor, noise: Tensor) -> Sequence[Tensor]:
        lengths = _slopes(lambda latent: call(parameters, latent) * noise, latent).norm(dim=1)
        return _gradients((lengths - 0.5).square().mean(), parameters)

    inputs = torch.randn(8, 128), torch.randn(8, 3, 64, 64) / 64
    return Network(models.StyleGenerator(128, 128, 128, 128, 64, 32), step, inputs)


def _mean_flow(model: nn.Module, *labels: Tensor) -> Network:
    def step(
        call: Any, parameters: Parameters, data: Tensor, times: Tensor, *labels: Tensor
    ) -> Any:
        (x, noise), (start, end) = data, times[:, :, None, None, None]
        velocity = noise - x
        point, direction = (x + end * velocity, times[1]), (velocity, torch.ones_like(times[1]))
        mean, change = torch.func.jvp(
            lambda z, t: call(parameters, z, t, *labels).sample, point, direction
        )[:2]
        target = (velocity - (end - start) * change).detach()
        return _gradients((mean - target).square().mean(), parameters)

    inputs = torch.randn(2, 8, 3, 32, 32), torch.rand(2, 8).sort(0).values, *labels
    return Network(model, step, inputs)


def _unet() -> Network:
    model = diffusers.UNet2DModel(
        block_out_channels=(32, 64, 64),
        down_block_types=("DownBlock2D", "AttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "AttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        attention_head_dim=32,
        norm_num_groups=8,
    )
    for module in model.modules():  # stock's jvp raises on the channels-last result of attention
        if isinstance(module, nn.GroupNorm):
            module.register_forward_pre_hook(lambda _, args: args[0].contiguous())
    return _mean_flow(model)


def _dit() -> Network:
    model = diffusers.DiTTransformer2DModel(
        num_attention_heads=3, attention_head_dim=64, in_channels=3, num_layers=4, patch_size=2
    )
    return _mean_flow(model.eval(), torch.arange(8))  # in training it drops labels at random


_RESNET18 = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}
_MOBILENET = {"tf_padding": False, "classifier_dropout_prob": 0.0}
_VIT_TINY = {
    "image_size": 64,
    "hidden_size": 192,
    "num_attention_heads": 3,
    "intermediate_size": 768,
}

# How to build each, and its target.
NETWORKS: dict[str, tuple[Callable[[], Network], float]] = {
    "MAML, 28 px": (lambda: _maml(1, 64, 28, 5), 1.9),
    "MAML, 84 px": (lambda: _maml(3, 32, 84, 2), 2.1),
    "HVP, ResNet-18": (lambda: _classifier("ResNet", **_RESNET18), 1.7),
    "HVP, MobileNetV2": (lambda: _classifier("MobileNetV2", **_MOBILENET), 4.5),
    "HVP, ViT-tiny": (lambda: _classifier("ViT", **_VIT_TINY), 1.9),
    "HVP, GPT-2": (_gpt2, 1.8),
    "WGAN-GP": (_wgan_gp, 2.1),
    "StyleGAN2, R1": (_r1, 2.5),
    "StyleGAN2, path length": (_path_length, 2.5),
    "MeanFlow, U-Net": (_unet, 2),
    "MeanFlow, DiT": (_dit, 1.9),
}
