"""Real networks, and for each a step that differentiates a derivative."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd import grad
from torch.func import functional_call

from torchnnx.bench import network_models as models
from torchnnx.bench.step import Step, gradients, slope_of


def _maml(channels: int, width: int, side: int, inner_steps: int) -> Step:
    def step(model: nn.Module, images: Tensor, labels: Tensor) -> Sequence[Tensor]:
        (support, query), adapted = images, dict[str, Tensor](model.named_parameters())
        for _ in range(inner_steps):
            loss = F.cross_entropy(functional_call(model, adapted, support), labels)
            slopes = grad(loss, [*adapted.values()], create_graph=True)
            adapted = {k: p - 0.01 * g for (k, p), g in zip(adapted.items(), slopes, strict=True)}
        return gradients(F.cross_entropy(functional_call(model, adapted, query), labels), model)

    batch = torch.randn(2, 25, channels, side, side), torch.arange(25) % 5
    return Step(models.conv4(channels, width, side, 5), step, [batch])


def _hessian_product(model: nn.Module, x: Tensor, labels: Tensor) -> Step:
    def step(model: nn.Module, x: Tensor, labels: Tensor, *vector: Tensor) -> Sequence[Tensor]:
        parameters = [*model.parameters()]
        loss = F.cross_entropy(model(x).logits.flatten(0, -2), labels)
        slopes = grad(loss, parameters, create_graph=True)
        return grad(slopes, parameters, vector, materialize_grads=True)

    return Step(model, step, [(x, labels, *map(torch.randn_like, model.parameters()))])


def _from_transformers(family: str, head: str, **options: Any) -> nn.Module:
    library = importlib.import_module("transformers")  # which takes seconds
    return getattr(library, family + head)(getattr(library, f"{family}Config")(**options))


def _classifier(family: str, **options: Any) -> Step:
    model = _from_transformers(family, "ForImageClassification", num_labels=10, **options)
    return _hessian_product(model, torch.randn(8, 3, 64, 64), torch.arange(8))


def _language_model(family: str, head: str, length: int, **options: Any) -> Step:
    special = {"bos_token_id": 0, "eos_token_id": 0}
    model = _from_transformers(family, head, vocab_size=1024, use_cache=False, **special, **options)
    tokens = torch.randint(1024, (8, length + 1))
    return _hessian_product(model, tokens[:, :-1], tokens[:, 1:].flatten())


def _gpt2() -> Step:
    sizes = {"n_positions": 128, "n_embd": 256, "n_layer": 4, "n_head": 4}
    zeros = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0)
    return _language_model("GPT2", "LMHeadModel", 128, **sizes, **zeros)


def llama(width: int = 256, depth: int = 4, length: int = 128) -> Step:
    """Its RMS norm, SwiGLU and rotary embeddings are written in elementary ops."""
    sizes = {"hidden_size": width, "intermediate_size": width * 11 // 4, "num_attention_heads": 4}
    return _language_model("Llama", "ForCausalLM", length, num_hidden_layers=depth, **sizes)


def _slopes(f: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    x = x.detach().requires_grad_()
    return slope_of(f(x), x).flatten(1)


def _wgan_gp() -> Step:
    def step(critic: nn.Module, images: Tensor) -> Sequence[Tensor]:
        real, fake = images
        penalty = (_slopes(critic, (real + fake) / 2).norm(dim=1) - 1).square().mean()
        return gradients(critic(fake).mean() - critic(real).mean() + 10 * penalty, critic)

    return Step(models.residual_critic(64, 32), step, [[torch.randn(2, 16, 3, 32, 32)]])


def _r1() -> Step:
    def step(critic: nn.Module, images: Tensor) -> Sequence[Tensor]:
        return gradients(_slopes(critic, images).square().sum(1).mean(), critic)

    return Step(models.StyleCritic(32, 64, 128, 128, 128), step, [[torch.randn(8, 3, 64, 64)]])


def _path_length() -> Step:
    def step(generator: nn.Module, latent: Tensor, noise: Tensor) -> Sequence[Tensor]:
        lengths = _slopes(lambda latent: generator(latent) * noise, latent).norm(dim=1)
        return gradients((lengths - 0.5).square().mean(), generator)

    batch = torch.randn(8, 128), torch.randn(8, 3, 64, 64) / 64
    return Step(models.StyleGenerator(128, 128, 128, 128, 64, 32), step, [batch])


def _mean_flow(model: nn.Module, *labels: Tensor) -> Step:
    def step(model: nn.Module, data: Tensor, times: Tensor, *labels: Tensor) -> Sequence[Tensor]:
        (x, noise), (start, end) = data, times[:, :, None, None, None]
        velocity = noise - x
        point, direction = (x + end * velocity, times[1]), (velocity, torch.ones_like(times[1]))
        mean, change = torch.func.jvp(lambda z, t: model(z, t, *labels).sample, point, direction)[
            :2
        ]
        target = (velocity - (end - start) * change).detach()
        return gradients((mean - target).square().mean(), model)

    batch = torch.randn(2, 8, 3, 32, 32), torch.rand(2, 8).sort(0).values, *labels
    return Step(model, step, [batch])


def _unet() -> Step:
    model = importlib.import_module("diffusers").UNet2DModel(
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


def _dit() -> Step:
    model = importlib.import_module("diffusers").DiTTransformer2DModel(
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

NETWORKS: dict[str, Callable[[], Step]] = {
    "MAML, 28 px": lambda: _maml(1, 64, 28, 5),
    "MAML, 84 px": lambda: _maml(3, 32, 84, 2),
    "HVP, ResNet-18": lambda: _classifier("ResNet", **_RESNET18),
    "HVP, MobileNetV2": lambda: _classifier("MobileNetV2", **_MOBILENET),
    "HVP, ViT-tiny": lambda: _classifier("ViT", **_VIT_TINY),
    "HVP, GPT-2": _gpt2,
    "WGAN-GP": _wgan_gp,
    "StyleGAN2, R1": _r1,
    "StyleGAN2, path length": _path_length,
    "MeanFlow, U-Net": _unet,
    "MeanFlow, DiT": _dit,
}
