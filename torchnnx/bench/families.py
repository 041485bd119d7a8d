"""The rows that time the norms, softmax, attention and resampling."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import grad

from torchnnx import functional
from torchnnx.bench.kernels import Op, both_passes, filling, random, row
from torchnnx.bench.measure import Row, Run, Trial
from torchnnx.bench.step import with_math_attention

IMAGES, TOKENS, SCORES = (32, 64, 28, 28), (16, 197, 384), (16, 6, 197, 197)
# The call in a namespace, the input's shape, and the number of parameters.
NORMS: dict[str, tuple[Callable[..., Tensor], tuple[int, ...], int]] = {
    "batch": (lambda s, x, w, b: s.batch_norm(x, None, None, w, b, True), IMAGES, 2),
    "group": (lambda s, x, w, b: s.group_norm(x, 8, w, b), IMAGES, 2),
    "instance": (lambda s, x, w, b: s.instance_norm(x, None, None, w, b), IMAGES, 2),
    "layer": (lambda s, x, w, b: s.layer_norm(x, w.shape, w, b), TOKENS, 2),
    "rms": (lambda s, x, w: s.rms_norm(x, w.shape, w), TOKENS, 1),
    "softmax": (lambda s, x: s.softmax(x, -1), SCORES, 0),
}
ATTENTIONS = {"8x6x197": (8, 6, 197, 64), "1x4x2048": (1, 4, 2048, 64)}
RESAMPLINGS: dict[str, Callable[..., Tensor]] = {
    "nearest": lambda s, x: s.interpolate(x, scale_factor=2),
    "bilinear": lambda s, x: s.interpolate(x, scale_factor=2, mode="bilinear"),
    "bicubic": lambda s, x: s.interpolate(x, scale_factor=2, mode="bicubic"),
    "reflect": lambda s, x: s.pad(x, (1, 1, 1, 1), "reflect"),
}


def to_order_two(ours: Op, stock: Op, *inputs: Tensor) -> Trial:
    """Forward, the gradients with `create_graph`, and their own by the inputs and the cotangent."""
    cotangent = torch.randn_like(stock(*inputs)).requires_grad_()
    directions = [torch.randn_like(each) for each in inputs]

    def run(op: Op) -> Sequence[Tensor]:
        y = op(*inputs)
        first = grad(y, inputs, cotangent, create_graph=True)
        return y, *first, *grad(first, (*inputs, cotangent), directions, materialize_grads=True)

    return Trial(functools.partial(run, ours), [functools.partial(run, stock)])


def _pushed(ours: Op, stock: Op, *inputs: Tensor) -> Trial:
    point = tuple(each.detach() for each in inputs)
    tangents = tuple(map(torch.randn_like, point))

    def run(op: Op) -> Run:
        return lambda: torch.func.jvp(op, point, tangents)

    return Trial(run(ours), [run(stock)])


def _sides(call: Callable[..., Tensor]) -> list[Op]:
    return [functools.partial(call, space) for space in (functional, F)]


def norm(
    case: tuple[str, bool], device: torch.device, passes: Any, dtype: torch.dtype = torch.float32
) -> Trial:
    name, last = case
    call, shape, count = NORMS[name]
    x = random(filling(shape, device), device, last, dtype)
    parameters = [
        random([shape[1 if shape is IMAGES else -1]], device, dtype=dtype) for _ in range(count)
    ]
    trial = passes(*_sides(call), *[each.requires_grad_() for each in (x, *parameters)])
    trial.bytes_moved = x.nbytes * (5 if passes is both_passes else 10)
    return trial


def entropy(shape: Sequence[int], device: torch.device) -> Trial:
    """A Hessian-vector product by the logits."""
    x, v = random(shape, device).requires_grad_(), random(shape, device)
    target = torch.randint(shape[1], shape[:1], device=device)

    def run(op: Op) -> Sequence[Tensor]:
        first = grad(loss := op(x, target), x, create_graph=True)
        return loss, *first, *grad(first, x, v)

    return Trial(lambda: run(functional.cross_entropy), [lambda: run(F.cross_entropy)])


def attention(
    shape: Sequence[int], device: torch.device, passes: Any, dtype: torch.dtype = torch.float32
) -> Trial:
    """Stock's fused kernels have a plain backward and no more."""
    inputs = [
        random(filling(shape, device), device, dtype=dtype).requires_grad_() for _ in range(3)
    ]
    fused = F.scaled_dot_product_attention
    stock = fused if passes is both_passes else with_math_attention(fused)
    return passes(functional.scaled_dot_product_attention, stock, *inputs)


def resampling(
    case: tuple[str, bool], device: torch.device, dtype: torch.dtype = torch.float32
) -> Trial:
    name, last = case
    ours, stock = _sides(RESAMPLINGS[name])
    x = random(filling((8, 64, 32, 32), device), device, last, dtype).requires_grad_()
    trial = both_passes(ours, stock, x)
    trial.bytes_moved = 2 * (x.nbytes + ours(x).nbytes)
    return trial


def _in_both_formats(names: Sequence[str], images: Sequence[str]) -> dict[str, tuple[str, bool]]:
    return {name: (name, False) for name in names} | {
        f"{name}, channels-last": (name, True) for name in images
    }


def rows() -> list[Row]:
    norms = _in_both_formats([*NORMS], ["batch", "group", "instance"])
    resamplings = _in_both_formats([*RESAMPLINGS], [*RESAMPLINGS])
    return [
        row("norms and softmax to order 2", 4, norm, norms, passes=to_order_two),
        row("norms and softmax, forward + backward", 1.5, norm, norms, passes=both_passes),
        row("cross_entropy to order 2", 4, entropy, {"256x49152": (256, 49152)}),
        row("attention to order 2", 2.2, attention, ATTENTIONS, passes=to_order_two),
        row("attention, jvp", 3, attention, ATTENTIONS, passes=_pushed),
        row("attention, forward + backward", 1, attention, ATTENTIONS, passes=both_passes),
        row("resampling, forward + backward", 5, resampling, resamplings),
    ]
