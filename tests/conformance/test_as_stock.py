"""Under `accelerated()`, each of stock's calls allows what it allowed, and shows what it showed."""

import contextlib
import itertools

import pytest
import torch
from support.helpers import DEVICE, RecordedOps
from support.op_cases import pattern, patterns
from support.stock_calls import FORMULAS, every_call
from torch.autograd import forward_ad, grad
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

from torchnnx._routing.table import ROUTES

pytestmark = [every_call, pytest.mark.filterwarnings("ignore:Using padding='same'")]


def swapped(first, second):
    return lambda x: x.transpose(first, second).contiguous().transpose(first, second)


LAYOUTS = {
    "contiguous": lambda x: x,
    "channels last": lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1),
    "last axes swapped": swapped(-1, -2),
    "first axes swapped": swapped(0, 1),
    "heads split off": lambda x: swapped(1, min(2, x.ndim - 1))(x),
    "sliced": lambda x: torch.cat([x, x], -1)[..., : x.shape[-1]],
    "strided": lambda x: torch.stack([x, x], -1)[..., 0],
}


def arrangements(call):
    """Each layout for the first operand, for the others, and for all."""
    count = len(call.shapes)
    yield ("contiguous",) * count
    for name in [*LAYOUTS][1:]:
        mixed = (name, *["contiguous"] * (count - 1)), ("contiguous", *[name] * (count - 1))
        yield from [(name,) * count, *mixed * (count > 1)]


def arranged(inputs, layouts):
    pairs = zip(inputs, layouts, strict=True)
    return [LAYOUTS[name](x.clone()) if x.ndim > 1 else x.clone() for x, name in pairs]


def trained(call):
    """Each choice of the operands that require a gradient."""
    count = len(call.shapes)
    return [flags for flags in itertools.product((True, False), repeat=count) if any(flags)]


def with_flags(call, flags, dtype=torch.float64):
    inputs = [x.requires_grad_(flag) for x, flag in zip(call.inputs(dtype), flags, strict=True)]
    return inputs, [x for x in inputs if x.requires_grad]


def strides(tensor):
    return [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("requires_grad", [False, True])
def test_the_result_has_stock_s_layout(call, requires_grad, dtype):
    found = {}
    for layouts in arrangements(call):
        inputs = arranged(call.inputs(dtype, requires_grad), layouts)
        actual = strides(call.ours(*inputs))
        with contextlib.suppress(RuntimeError):  # a layout that stock refuses
            found[layouts] = actual, strides(call.stock(*inputs))
    differing = {key: pair for key, pair in found.items() if pair[0] != pair[1]}
    assert not differing, str(differing)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_the_result_has_stock_s_dtype_under_autocast(call, dtype):
    first, *parameters = call.inputs(torch.float32, requires_grad=True)
    for inputs in ([first.to(dtype), *parameters], call.inputs(dtype)):
        with torch.autocast(DEVICE, torch.bfloat16):
            try:
                expected = call.stock(*inputs)
            except RuntimeError:  # a mix of dtypes that stock refuses
                continue
            assert call.ours(*inputs).dtype == expected.dtype


def after_a_change(function, call, flags, layouts, changed, dtype):
    inputs, wanted = with_flags(call, flags, dtype)
    operands = arranged(inputs, layouts)
    result = function(*operands)
    [*operands, result][changed].mul_(-2)
    return grad(result, wanted, pattern(result))


def test_what_stock_lets_a_program_change_can_be_changed(call):
    everything, plain = (True,) * len(call.shapes), ("contiguous",) * len(call.shapes)
    ways = [(everything, layouts, torch.float64) for layouts in arrangements(call)]
    ways += [(flags, plain, torch.float64) for flags in trained(call)[1:]]
    ways += [(everything, plain, torch.float32), (everything, plain, torch.bfloat16)]
    refused = []
    for (flags, layouts, dtype), changed in itertools.product(ways, range(len(plain) + 1)):
        try:
            expected = after_a_change(call.stock, call, flags, layouts, changed, dtype)
        except RuntimeError:
            continue
        try:
            actual = after_a_change(call.ours, call, flags, layouts, changed, dtype)
        except RuntimeError:
            refused.append((changed, flags, layouts, dtype))
            continue
        if dtype is torch.float64:
            assert_close(actual, expected)
    assert not refused, str(refused)


def test_a_gradient_requires_a_gradient_where_stock_s_does(call):
    def flags_of(function, flags):
        inputs, wanted = with_flags(call, flags)
        result = function(*inputs)
        return [g.requires_grad for g in grad(result, wanted, pattern(result), create_graph=True)]

    lacking = {}
    for flags in trained(call):
        ours, stock = flags_of(call.ours, flags), flags_of(call.stock, flags)
        if any(needs and not has for has, needs in zip(ours, stock, strict=True)):
            lacking[flags] = ours, stock
    assert not lacking, str(lacking)


def test_higher_orders_pass_through_the_result_as_in_stock(call):
    def by_result(function):
        inputs, found = call.inputs(requires_grad=True), []
        result = function(*inputs)
        loss = (result * pattern(result)).sum()
        for _ in range(3):
            slopes = grad(loss, inputs, create_graph=True, materialize_grads=True)
            loss = sum((slope / 8 + pattern(slope)).sin().sum() for slope in slopes)
            loss = loss + 0 * sum(each.sum() for each in (result, *inputs))
            found += grad(loss, result, retain_graph=True)
        return found

    assert_close(by_result(call.ours), by_result(FORMULAS.get(call.name, call.stock)))


def test_a_tangent_passes_through_the_result_as_in_stock(call):
    def by_result(function, transformed):
        inputs = call.inputs(requires_grad=True)
        if transformed:
            result, tangent = torch.func.jvp(function, inputs, patterns(inputs))
        else:
            with forward_ad.dual_level():
                result = function(*map(forward_ad.make_dual, inputs, patterns(inputs)))
                tangent = forward_ad.unpack_dual(result).tangent
        return tangent, grad(tangent.sin().sum() + 0 * result.sum(), result)

    for transformed in (False, True):
        actual = by_result(call.ours, transformed)
        try:
            expected = by_result(FORMULAS.get(call.name, call.stock), transformed)
        except RuntimeError:  # stock cannot differentiate every tangent
            continue
        assert_close(actual, expected)


def test_a_sparse_cotangent(call):
    def gradients(function, is_sparse):
        inputs = call.inputs(requires_grad=True)
        result = function(*inputs)
        index = torch.zeros_like(result, dtype=torch.int64)[..., :1]
        return grad(result.gather(-1, index, sparse_grad=is_sparse).sin().sum(), inputs)

    try:
        actual = [each.to_dense() for each in gradients(call.ours, True)]
    except RuntimeError:
        with pytest.raises(RuntimeError):  # torch's reshape takes none
            gradients(call.stock, True)
    else:
        assert_close(actual, gradients(call.stock, False))


class Checking(TorchFunctionMode):
    """Asks each call's route, notes the ops that the asking runs, and leaves the call to stock."""

    def __init__(self):
        super().__init__()
        self.asked = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in ROUTES:
            with RecordedOps() as recorded:
                ROUTES[function](args, kwargs or {}, "auto")
            self.asked.append(recorded.names)
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_check_runs_no_op(call, dtype):
    inputs = call.inputs(dtype, requires_grad=True)
    lacking = contextlib.suppress(NotImplementedError)  # stock's kernel, once the check is over
    with lacking, torch.autocast(DEVICE, torch.bfloat16), Checking() as checking:
        call.stock(*inputs)
    assert checking.asked and not any(checking.asked)
