"""Partial derivatives by nested autograd, and the comparison that the tests of `partials` share."""

import warnings

import torch

import torchnnx
from support.laplacian_reference import slope, with_gradients


def nested_partials(f, x, *terms):
    """Terms are tuples, or dicts from them to coefficients."""
    x = x.view_as(x) if x.requires_grad else x.detach().requires_grad_()
    y, known = f(x.clone()), {}
    columns = y.reshape(len(x), -1).unbind(1)

    def partial(output, term):
        if not term:
            return columns[output]
        if (output, term[:-1]) not in known:
            known[output, term[:-1]] = slope(partial(output, term[:-1]), x).reshape(len(x), -1)
        return known[output, term[:-1]][:, term[-1]]

    def total(output, term):
        pairs = term.items() if isinstance(term, dict) else [(term, 1)]
        return sum(weight * partial(output, each) for each, weight in pairs)

    outputs = range(len(columns))
    return [torch.stack([total(i, term) for i in outputs], 1).reshape(y.shape) for term in terms]


def check_partials(f, x, parameters, *terms, reference=None, tolerance=1e-9):
    """Compares results and gradients, from one seed. Returns the ops reported to lack a rule."""
    x = x.detach().requires_grad_()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.manual_seed(1)
        actual = torchnnx.partials(f, x, *terms)
    torch.manual_seed(1)
    expected = nested_partials(reference or f, x, *terms)
    cotangents = [torch.randn_like(each) for each in expected]
    for pair in zip(
        *[with_gradients(each, [x, *parameters], cotangents) for each in (actual, expected)],
        strict=True,
    ):
        size = max(1, pair[1].abs().max().item())
        torch.testing.assert_close(*pair, rtol=tolerance, atol=tolerance * size)
    fallbacks = [w.message for w in caught if w.category is torchnnx.LaplacianFallbackWarning]
    return [op for fallback in fallbacks for op in fallback.ops]
