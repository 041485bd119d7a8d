"""The rows that time a training step of a GAN's critic."""

import copy
import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import torchnnx
from torchnnx.bench import step
from torchnnx.bench.kernels import filling, random, row, with_cudnn_peer
from torchnnx.bench.measure import Row, Run, Trial

Critic = Callable[[Tensor], Tensor]


def _activated(*args: Any, **options: Any) -> list[nn.Module]:
    return [nn.Conv2d(*args, **options), nn.LeakyReLU(0.2)]


def _dcgan() -> list[nn.Module]:
    widths = itertools.pairwise([3, 32, 64, 128, 256])
    return [layer for a, b in widths for layer in _activated(a, b, 4, 2, 1)] + [
        nn.Conv2d(256, 1, 4)
    ]


def _vgg() -> list[nn.Module]:
    widths = itertools.pairwise([3, 32, 64, 128])
    body = [layer for a, b in widths for layer in (*_activated(a, b, 3, 1, 1), nn.MaxPool2d(2))]
    return [*body, nn.Flatten(), nn.Linear(128 * 4 * 4, 1)]


def _mobile() -> list[nn.Module]:
    layers = _activated(3, 32, 3, 2, 1)
    for width, stride in ((32, 1), (64, 2), (128, 1)):
        layers += _activated(width, width, 5, stride, 2, groups=width)
        layers += _activated(width, 2 * width, 1)
    return [*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, 1)]


CRITICS = {
    "dcgan": (_dcgan, (32, 3, 64, 64)),
    "vgg": (_vgg, (64, 3, 32, 32)),
    "mobile": (_mobile, (16, 3, 64, 64)),
}


def plain_loss(critic: Critic, x: Tensor, slope: Any) -> Tensor:
    return (critic(x) - 1).square().mean()


def _penalty_alone(critic: Critic, x: Tensor, slope: Any) -> Tensor:
    return slope(critic, x)[1].square().flatten(1).sum(1).mean()


def loss_and_penalty(critic: Critic, x: Tensor, slope: Any) -> Tensor:
    score, gradient = slope(critic, x)
    return score.mean() + 10 * (gradient.flatten(1).norm(dim=1) - 1).square().mean()


def _autograd_slope(critic: Critic, x: Tensor) -> tuple[Tensor, Tensor]:
    x = x.detach().requires_grad_()
    score = critic(x)
    return score, step.slope_of(score, x)


def _functional_slope(critic: Critic, x: Tensor) -> tuple[Tensor, Tensor]:
    """`torch.compile` cannot differentiate twice, but it can compile a `torch.func` gradient."""
    score, pullback = torch.func.vjp(critic, x)[:2]
    return score, pullback(torch.ones_like(score))[0]


def _per_sample_gradients(model: nn.Module, x: Tensor, compiled: bool) -> Run:
    parameters = {name: value.detach() for name, value in model.named_parameters()}

    def loss(parameters: dict[str, Tensor], sample: Tensor) -> Tensor:
        return (torch.func.functional_call(model, parameters, sample[None]) - 1).square().sum()

    gradients = torch.func.vmap(torch.func.grad(loss), (None, 0))
    gradients = torch.compile(gradients, dynamic=False) if compiled else gradients
    return lambda: list(gradients(parameters, x).values())


def _critic_run(loss: Any, model: nn.Module, x: Tensor, compiled: bool = False) -> Run:
    if loss is None:
        return _per_sample_gradients(model, x, compiled)
    slope = _functional_slope if compiled else _autograd_slope
    loss = torch.compile(loss, dynamic=False) if compiled else loss
    return lambda: step.gradients(loss(model, x, slope), model)


def _in_both_formats(loss: Any, model: nn.Module, x: Tensor) -> list[Run]:
    last = copy.deepcopy(model).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    pairs = [(model, x), (last, x.contiguous(memory_format=torch.channels_last))]
    return [_critic_run(loss, *pair) for pair in pairs]


def critic_step(
    name: str,
    device: torch.device,
    loss: Any,
    compile_peer: bool = False,
    dtype: torch.dtype = torch.float32,
    autocast: bool = False,
    algorithm: str = "auto",
) -> Trial:
    """Stock gets the faster of its two memory formats; ours is the contiguous model, converted."""
    layers, shape = CRITICS[name]
    # Per-sample gradients, which have no loss here, would take the model's size for each sample.
    batch = shape if loss is None else filling(shape, device)
    model, x = nn.Sequential(*layers()).to(device, dtype), random(batch, device, dtype=dtype)
    ours = torchnnx.convert(copy.deepcopy(model), algorithm=algorithm)
    # Rounding moves a few inputs across a kink, which changes their whole gradient.
    tolerance = 1e-2 if dtype is torch.float32 else 1e-9
    if autocast:  # bfloat16 moves many more
        loss, tolerance = torch.autocast(device.type, torch.bfloat16)(loss), 0.3
    trial = Trial(_critic_run(loss, ours, x), _in_both_formats(loss, model, x), tolerance=tolerance)
    if compile_peer:
        torch.compiler.reset()
        trial.peers["torch.compile"] = _critic_run(loss, model, x, compiled=True)
    return with_cudnn_peer(trial, device)


def training(name: str, loss: Any, batch: int) -> step.Step:
    def function(critic: nn.Module, x: Tensor) -> Any:
        return step.gradients(loss(critic, x, _autograd_slope), critic)

    layers, (_, *image) = CRITICS[name]
    return step.Step(nn.Sequential(*layers()), function, [[torch.randn(batch, *image)]])


def _compiled(name: str, device: torch.device, loss: Any) -> Trial:
    whole = training(name, loss, filling(CRITICS[name][1], device)[0])
    trial, ((x,),) = step.compiled(whole, device), whole.batches
    trial.stock = _in_both_formats(loss, whole.model.to(device), x.to(device))
    return trial


def compiled_rows() -> list[Row]:
    return [
        row("Critic, plain step", 1.55, _compiled, list(CRITICS), loss=plain_loss),
        row("Critic with penalty", 2.4, _compiled, list(CRITICS), loss=loss_and_penalty),
        row("Critic, R1", 3.2, _compiled, list(CRITICS), loss=_penalty_alone),
    ]


def rows(compile_peer: bool = False) -> list[Row]:
    critics = functools.partial(
        row, build=critic_step, cases=list(CRITICS), compile_peer=compile_peer
    )
    return [
        critics("plain training step", None, loss=plain_loss),
        critics("critic loss + gradient penalty", None, loss=loss_and_penalty),
        critics(
            "critic loss + gradient penalty, float64",
            2.5,
            loss=loss_and_penalty,
            dtype=torch.float64,
        ),
        critics("penalty alone (R1)", None, loss=_penalty_alone),
        critics("per-sample gradients", 1.5, loss=None),
    ]
