"""Every public op has a case, and every case runs on our kernels."""

import inspect
import re

import torch
from support.op_cases import CASES, every_case, patterns, scalar

import torchnnx
from torchnnx._kernels.backend import runs_cpu_kernels

STOCK_OP = re.compile(
    r"aten::\w*(conv|pool|im2col|col2im|elu|glu|silu|mish|tanh|sigmoid|hardswish|shrink|softplus"
    r"|threshold|clamp|mm$|_norm|softmax|attention|upsample|_pad)"
)


def test_every_public_op_has_a_case():
    public = {name: getattr(torchnnx, name) for name in torchnnx.__all__}
    ops = {f for f in public.values() if inspect.isfunction(f) and "/_ops/" in inspect.getfile(f)}
    covered = {public[case.name.partition("-")[0]] for case in CASES}
    assert {op.__name__ for op in ops - covered} == set()


@every_case
def test_no_stock_op_runs_at_any_order(case):
    """By the profiler, which unlike a dispatch mode sees the path that eager calls take."""
    inputs = case.inputs(requires_grad=True)
    torch.autograd.grad(case.ours(*inputs).sum(), inputs)  # resampling makes its maps once
    with torch.autograd.profiler.profile() as profile:
        torch.func.jvp(torch.func.grad(scalar(case.ours)), inputs, patterns(inputs))
        loss = scalar(case.ours)(*inputs)
        for _ in range(4):
            gradients = torch.autograd.grad(loss, inputs, create_graph=True)
            loss = sum(gradient.square().sum() for gradient in gradients)
    names = {event.name() for event in profile.kineto_results.events()}
    assert any(name.startswith("torchnnx::") for name in names)
    stock = {name for name in names if STOCK_OP.match(name)}
    if "vendor" in case.name:
        assert "aten::_convolution" in stock
    elif runs_cpu_kernels(inputs[0]):  # the other backends call torch's matrix product
        assert stock == set()
