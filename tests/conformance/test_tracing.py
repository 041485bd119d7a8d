"""Front ends that run an op without data: export, meta and fake tensors, opcheck."""

import io

import pytest
import torch
from support.helpers import laid_out, random
from support.op_cases import CASES, every_case, pattern, scalar
from torch._subclasses import FakeTensorMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import torchnnx


class EveryCase(torch.nn.Module):
    def forward(self, inputs):
        return {case.name: case.ours(*inputs[case.name]) for case in CASES}


def test_export_save_and_load():
    def inputs_of(cases):
        return {case.name: case.inputs(requires_grad=True) for case in cases}

    larger = [case.enlarged() for case in CASES]
    dynamic = {
        case.name: tuple(
            {axis: torch.export.Dim.DYNAMIC for axis in range(len(old)) if old[axis] != new[axis]}
            for old, new in zip(case.shapes, other.shapes, strict=True)
        )
        for case, other in zip(CASES, larger, strict=True)
    }
    file = io.BytesIO()
    program = torch.export.export(EveryCase(), (inputs_of(CASES),), dynamic_shapes=(dynamic,))
    torch.export.save(program, file)
    file.seek(0)
    loaded = torch.export.load(file)
    assert "torchnnx.conv" in loaded.graph_module.code

    inputs = inputs_of(larger)
    results = loaded.module()(inputs)
    for case in CASES:
        args = inputs[case.name]
        actual, expected = (
            {case.name: (y, torch.autograd.grad(y, args, pattern(y)))}
            for y in (results[case.name], case.stock(*args))
        )
        torch.testing.assert_close(actual, expected)


def in_layout(case, layout):
    inputs = case.inputs()
    return [(laid_out(x, layout) if x.ndim > 2 else x).requires_grad_() for x in inputs]


def two_orders(case, inputs):
    result = case.ours(*inputs)
    cotangent = torch.ones_like(result, requires_grad=True)
    first = torch.autograd.grad(result, inputs, cotangent, create_graph=True)
    second = torch.autograd.grad(first, [cotangent, *inputs], first, materialize_grads=True)
    return result, *first, *second


@every_case
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_meta_and_fake_tensors(case, layout):
    def described(inputs):
        tensors = two_orders(case, inputs)
        return [(x.shape, x.dtype) for x in tensors], tensors[0].stride()

    inputs = in_layout(case, layout)
    expected = described(inputs)
    assert described([x.detach().to("meta").requires_grad_() for x in inputs]) == expected
    with FakeTensorMode() as mode:
        assert described([mode.from_tensor(x) for x in inputs]) == expected


class RecordedCalls(TorchDispatchMode):
    """One call of each of our ops for each arrangement of its tensors."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "torchnnx":
            arrangement = tuple(x.is_contiguous() if torch.is_tensor(x) else None for x in args)
            self.calls.setdefault(op.name(), {}).setdefault(arrangement, args)
        return op(*args, **(kwargs or {}))


@pytest.fixture(scope="module")
def calls():
    with RecordedCalls() as recorded:
        for case in CASES:
            for layout in ("channels_last", "contiguous"):
                inputs = in_layout(case, layout)
                loss = scalar(case.ours)(*inputs)
                for _ in range(3):
                    gradients = torch.autograd.grad(loss, inputs, create_graph=True)
                    loss = sum(gradient.square().sum() for gradient in gradients)
        model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Tanh()).double()
        for f in (model, lambda x: model(x).lgamma(), lambda x: model(x) * model(x).exp()):
            torchnnx.laplacian(f, random(4, 2)).laplacian.sum().backward()
        jet = random(4, 3, 5)
        torch.ops.torchnnx.jet_dense(jet, random(2, 5), random(2))  # which a stack would fuse
        x, window = random(1, 2, 6, requires_grad=True), [6, 3, 2, 2, 1, 0, 0]
        torch.ops.torchnnx.meanpool(x, window, False, True, 0).sum().backward()  # has no anchor
        torchnnx.batch_norm(random(3, 2), random(2), random(2), training=True)
        large = random(300_000, requires_grad=True)  # so that signs are kept
        torch.autograd.grad(torchnnx.leaky_relu(large), large, large, create_graph=True)
    return recorded.calls


OPS = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("torchnnx::")]


@pytest.mark.filterwarnings("ignore:laplacian. no forward rule")
@pytest.mark.parametrize("name", sorted(OPS))
def test_opcheck(name, calls):
    def as_leaf(x):
        return x.detach().requires_grad_(x.is_floating_point() and not op._schema.is_mutable)

    op = getattr(torch.ops.torchnnx, name.removeprefix("torchnnx::")).default
    first, *others = pytree.tree_map_only(torch.Tensor, as_leaf, list(calls[name].values()))
    torch.library.opcheck(op, first)
    for args in others:
        quick = ("test_schema", "test_autograd_registration", "test_faketensor")
        torch.library.opcheck(op, args, test_utils=quick)
