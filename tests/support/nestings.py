"""Derivatives of a function of one number, in every nesting of forward and reverse mode."""

import itertools

import torch
from torch import func


def assert_derivatives_in_every_nesting(f, at, expected, atol):
    """`expected` has the orders from 1 on."""
    at = torch.tensor(at, dtype=torch.float64)
    for order, value in enumerate(expected, 1):
        for transforms in itertools.product([func.jacfwd, func.jacrev], repeat=order):
            derivative = f
            for transform in transforms:
                derivative = transform(derivative)
            assert abs(derivative(at).item() - value) <= atol, [t.__name__ for t in transforms]
    result = f(at.requires_grad_())
    for value in expected:
        (result,) = torch.autograd.grad(result, at, create_graph=True)
        assert abs(result.item() - value) <= atol
