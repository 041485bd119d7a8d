"""Our own ops run from a plan, without Python, and as they do eagerly."""

import pytest
import torch
from support.graphs import listed, program_of
from support.helpers import laid_out
from support.op_cases import CASES

import torchnnx
from torchnnx._compile.plan import recording

pytestmark = pytest.mark.usefixtures("on_cpu")


def to_second_order(function):
    def step(*args):
        args = [arg.detach().requires_grad_() for arg in args]
        results = listed(function(*args))[:1]
        for _ in range(2):
            loss = sum(each.square().sum() for each in results[-len(args) :])
            results += torch.autograd.grad(loss, args, create_graph=True, materialize_grads=True)
        return results

    return step


@pytest.fixture
def through_python(monkeypatch):
    """The ops that could not be recorded."""
    found, run = set(), recording._through_python
    monkeypatch.setattr(
        recording, "_through_python", lambda op, *rest: (found.add(op), run(op, *rest))
    )
    return found


@pytest.mark.parametrize("layout", ["contiguous", "strided"])
@pytest.mark.parametrize(
    "case", [case for case in CASES if "inplace" not in case.name], ids=lambda case: case.name
)
def test_every_op_to_second_order_at_other_addresses(case, layout, through_python):
    step = to_second_order(case.ours)
    program = program_of(step, *[laid_out(x, layout) for x in case.inputs()])
    inputs = [[laid_out(x, layout) for x in case.inputs(seed=seed)] for seed in (1, 2)]
    results = [program(args) for args in inputs]
    torch.testing.assert_close(results, [step(*args) for args in inputs])
    assert not through_python or "vendor" in case.name


def test_an_op_that_needs_torch_runs_through_python(through_python):
    def function(x, weight):
        return torchnnx.conv(x * 2, weight, algorithm="vendor") + 1

    args = [torch.randn(2, 3, 6, 6), torch.randn(4, 3, 3, 3)]
    torch.testing.assert_close(program_of(function, *args)(args), [function(*args)])
    assert through_python == {torch.ops.torchnnx.conv.default}
