"""torch.autograd: the functional interface, batched cotangents and dual tensors."""

import pytest
import torch
from support.op_cases import (
    assert_agrees,
    every_case,
    leaves,
    pattern,
    patterns,
    restricted,
    scalar,
)
from torch.autograd import forward_ad, functional

pytestmark = every_case


def test_value_and_gradients_to_order_three(case):
    def front_end(f, inputs):
        inputs = leaves(inputs)
        results, loss = [f(*inputs)], scalar(f)(*inputs)
        for _ in range(3):
            results.append(torch.autograd.grad(loss, inputs, create_graph=True))
            loss = sum(gradient.square().sum() for gradient in results[-1])
        return results

    assert_agrees(case, front_end)


def test_gradient_of_each_argument_alone(case):
    def front_end(f, inputs):
        results = []
        for i in range(len(inputs)):
            every = leaves(inputs)
            one = (*inputs[:i], *leaves(inputs[i : i + 1]), *inputs[i + 1 :])
            results += [torch.autograd.grad(scalar(f)(*args), args[i]) for args in (every, one)]
        return results

    assert_agrees(case, front_end)


@pytest.mark.parametrize(
    "options", [{}, {"vectorize": True}, {"vectorize": True, "strategy": "forward-mode"}], ids=str
)
def test_jacobian(case, options):
    def front_end(f, inputs, **options):
        def two_outputs(*args):
            result = f(*args)
            return torch.stack([(result * pattern(result, i)).sum() for i in range(2)])

        return functional.jacobian(*restricted(two_outputs, inputs), **options)

    assert_agrees(case, front_end, **options)


@pytest.mark.parametrize(
    "options",
    [{}, {"vectorize": True}, {"vectorize": True, "outer_jacobian_strategy": "forward-mode"}],
    ids=str,
)
def test_hessian(case, options):
    def front_end(f, inputs, **options):
        return functional.hessian(*restricted(scalar(f), inputs), **options)

    assert_agrees(case, front_end, **options)


@pytest.mark.parametrize("derivative", [functional.jacobian, functional.hessian])
@pytest.mark.parametrize("vectorize", [False, True])
def test_backward_after_create_graph(case, derivative, vectorize):
    def front_end(f, inputs):
        inputs = leaves(inputs)
        matrix = derivative(*restricted(scalar(f), inputs), create_graph=True, vectorize=vectorize)
        matrix.square().sum().backward()
        return [x.grad for x in inputs]

    assert_agrees(case, front_end)


@pytest.mark.parametrize("product", [functional.hvp, functional.vhp, functional.jvp])
def test_products(case, product):
    def front_end(f, inputs):
        inputs = leaves(inputs)
        _, result = product(scalar(f), inputs, patterns(inputs), create_graph=True)
        parts = result if isinstance(result, tuple) else (result,)
        return result, torch.autograd.grad(sum(part.square().sum() for part in parts), inputs)

    assert_agrees(case, front_end)


def test_batched_cotangents(case):
    def front_end(f, inputs):
        inputs = leaves(inputs)
        result = f(*inputs)
        cotangents = torch.stack(patterns([result] * 3))
        return torch.autograd.grad(result, inputs, cotangents, is_grads_batched=True)

    assert_agrees(case, front_end)


@pytest.mark.parametrize("grad_mode", [False, True])
def test_dual_tensors(case, grad_mode):
    def front_end(f, inputs):
        with forward_ad.dual_level(), torch.set_grad_enabled(grad_mode):
            duals = tuple(map(forward_ad.make_dual, inputs, patterns(inputs)))
            alone = [(*inputs[:i], dual, *inputs[i + 1 :]) for i, dual in enumerate(duals)]
            return [tuple(forward_ad.unpack_dual(f(*args))) for args in (duals, *alone)]

    assert_agrees(case, front_end)


def test_dual_tensors_mixed_with_backward(case):
    def front_end(f, inputs):
        inputs = leaves(inputs)
        with forward_ad.dual_level():
            loss = scalar(f)(*map(forward_ad.make_dual, inputs, patterns(inputs)))
            gradients = torch.autograd.grad(loss, inputs, retain_graph=True)
            tangents = [forward_ad.unpack_dual(x).tangent for x in (loss, *gradients)]
        return tangents, torch.autograd.grad(tangents[0], inputs)

    assert_agrees(case, front_end)


def test_dual_cotangent_for_a_graph_built_earlier(case):
    def front_end(f, inputs):
        inputs = leaves(inputs)
        result = f(*inputs)
        with forward_ad.dual_level():
            cotangent = forward_ad.make_dual(*patterns([result] * 2))
            gradients = torch.autograd.grad(result, inputs, cotangent)
            return [tuple(forward_ad.unpack_dual(gradient)) for gradient in gradients]

    assert_agrees(case, front_end)
