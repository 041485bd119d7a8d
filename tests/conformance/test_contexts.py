"""Modes, hooks, mutation and tensors that are not what they seem."""

import pytest
import torch
from support.helpers import DEVICE
from support.op_cases import assert_agrees, every_case, in_reverse_mode, leaves, pattern, scalar
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint

pytestmark = every_case


def two_orders(f, inputs):
    result = f(*inputs)
    loss = scalar(lambda: result)()
    first = torch.autograd.grad(loss, inputs, create_graph=True)
    return result, first, torch.autograd.grad(sum(g.square().sum() for g in first), inputs)


def assert_as_in_plain_stock(case, actual):
    torch.testing.assert_close(actual, two_orders(case.stock, case.inputs(requires_grad=True)))


def test_autocast(case):
    def run(f, dtype):
        inputs = case.inputs(dtype, requires_grad=True)
        with torch.autocast(DEVICE, torch.bfloat16):
            result = f(*inputs)
        return result, *torch.autograd.grad(result, inputs, pattern(result))

    for actual, expected in zip(
        *(run(f, torch.float32) for f in (case.ours, case.stock)), strict=True
    ):
        bfloat16_rounding = 2**-6 * expected.abs().max().item()
        torch.testing.assert_close(actual, expected, rtol=0, atol=bfloat16_rounding)
    torch.testing.assert_close(run(case.ours, torch.float64), run(case.stock, torch.float64))


def test_backward_inside_autocast_keeps_the_forward_pass_s_dtype(case):
    inputs = case.inputs(torch.float32, requires_grad=True)
    result = case.ours(*inputs)
    expected = torch.autograd.grad(result, inputs, pattern(result), retain_graph=True)
    with torch.autocast(DEVICE, torch.bfloat16):
        actual = torch.autograd.grad(result, inputs, pattern(result))
    torch.testing.assert_close(actual, expected)


def test_inference_mode(case):
    parameters = case.inputs(requires_grad=True)
    with torch.inference_mode():
        made_inside = case.inputs()
        results = [case.ours(*parameters), case.ours(*made_inside)]
    assert all(result.is_inference() and not result.requires_grad for result in results)
    for result in (*results, case.ours(*made_inside)):
        torch.testing.assert_close(result, case.stock(*case.inputs()))


def test_checkpointing(case):
    def checkpointed(*inputs):
        return checkpoint(case.ours, *inputs, use_reentrant=False)

    assert_as_in_plain_stock(case, two_orders(checkpointed, case.inputs(requires_grad=True)))


def test_reentrant_checkpointing(case):
    def front_end(f, inputs):
        inputs = leaves(inputs)
        checkpoint(scalar(f), *inputs, use_reentrant=True).backward()
        return [x.grad for x in inputs]

    assert_agrees(case, front_end)


def test_saved_tensor_hooks(case):
    def pack(tensor):
        return tensor.tolist(), tensor.dtype, tensor.device, tensor.shape

    def unpack(packed):
        return torch.tensor(packed[0], dtype=packed[1], device=packed[2]).reshape(packed[3])

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        actual = two_orders(case.ours, case.inputs(requires_grad=True))
    assert_as_in_plain_stock(case, actual)


@pytest.mark.filterwarnings("ignore:Anomaly Detection", "ignore:Error detected in")
def test_anomaly_mode(case):
    inputs = case.inputs(requires_grad=True)
    with torch.autograd.detect_anomaly():
        actual = two_orders(case.ours, inputs)
        result = case.ours(*inputs)
        with pytest.raises(RuntimeError, match="returned nan values"):
            result.backward(torch.full_like(result, torch.nan))
    assert_as_in_plain_stock(case, actual)


@pytest.mark.parametrize("dispatched", [False, True])
def test_changing_a_tensor_afterwards_is_harmless_or_raises(case, dispatched):
    def gradients(f, changed):
        inputs = case.inputs(requires_grad=True)
        copies = [x.clone() for x in inputs]
        with torch.autograd.forward_ad.dual_level() if dispatched else torch.enable_grad():
            result = f(*copies)
        loss = scalar(lambda: result)()
        if changed is not None:
            [*copies, result][changed].mul_(-2)
        return torch.autograd.grad(loss, inputs)

    expected = gradients(case.stock, None)
    for changed in range(len(case.shapes) + 1):
        try:
            torch.testing.assert_close(gradients(case.ours, changed), expected)
        except RuntimeError as error:  # torch has other words for the halves that glu splits off
            words = "modified inplace" if case.name == "glu" else "modified by an inplace operation"
            assert words in str(error)


def test_the_result_can_be_changed_in_place_where_stock_s_can(case):
    def gradients(f):
        inputs = case.inputs(requires_grad=True)
        return torch.autograd.grad(f(*inputs).mul_(3).cos().sum(), inputs)

    case = in_reverse_mode(case)
    if len(case.shapes) in case.free_to_change((True,) * len(case.shapes)):
        torch.testing.assert_close(gradients(case.ours), gradients(case.stock))
    else:  # a change is noticed, or else harmless: the test above
        with pytest.raises(RuntimeError, match="inplace"):
            gradients(case.stock)


class Tagged(torch.Tensor):
    """A subclass of the `__torch_function__` kind."""


class Wrapper(torch.Tensor):
    """A subclass of the `__torch_dispatch__` kind, with no memory of its own."""

    def __new__(cls, inner):
        options = {"strides": inner.stride(), "dtype": inner.dtype, "device": inner.device}
        options["storage_offset"] = inner.storage_offset()
        wrapper = cls._make_wrapper_subclass(cls, inner.shape, **options)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        args, kwargs = pytree.tree_map_only(cls, lambda x: x.inner, (args, kwargs or {}))
        return pytree.tree_map_only(torch.Tensor, cls, op(*args, **kwargs))


def unwrapped(x):
    return x.inner if isinstance(x, Wrapper) else x.as_subclass(torch.Tensor)


@pytest.mark.parametrize(
    "wrap", [lambda x: x.as_subclass(Tagged), Wrapper], ids=["function", "dispatch"]
)
def test_tensor_subclasses(case, wrap):
    inputs = [wrap(x).requires_grad_() for x in case.inputs()]
    actual = two_orders(case.ours, inputs)
    assert type(actual[0]) is type(inputs[0])
    assert_as_in_plain_stock(case, pytree.tree_map(unwrapped, actual))


def test_lazily_negated_and_immutable_zero_tensors(case):
    def front_end(f, inputs):
        inputs = leaves(inputs)
        result = f(*[torch._neg_view(-x) for x in inputs])
        zeros = torch._efficientzerotensor(result.shape, dtype=result.dtype, device=result.device)
        gradients = [
            torch.autograd.grad(result, inputs, cotangent, retain_graph=True)
            for cotangent in (torch._neg_view(pattern(result)), zeros)
        ]
        return result, gradients

    assert_agrees(case, front_end)


def test_a_saved_tensor_hook_that_unpacks_a_subclass(case):
    inputs = leaves(case.inputs())
    expected = torch.autograd.grad(scalar(case.ours)(*inputs), inputs)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, Wrapper):
        result = case.ours(*inputs)
    actual = torch.autograd.grad(scalar(lambda: result)(), inputs)
    torch.testing.assert_close([unwrapped(each) for each in actual], expected)
