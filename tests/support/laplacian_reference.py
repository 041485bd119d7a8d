"""The Laplacian by nested autograd, and the comparison that the tests of `laplacian` share."""

import warnings

import torch

import torchnnx


def slope(y, x):
    if not y.requires_grad:
        return torch.zeros_like(x)
    return torch.autograd.grad(y.sum(), x, create_graph=True, materialize_grads=True)[0]


def nested_laplacian(f, x, dims=None):
    x = x.view_as(x) if x.requires_grad else x.detach().requires_grad_()
    y, batch = f(x.clone()), len(x)
    gradients, traces = [], []
    for column in y.reshape(batch, -1).unbind(1):
        gradient = slope(column, x).reshape(batch, -1)
        coordinates = range(gradient.shape[1]) if dims is None else dims
        gradients.append(gradient)
        traces.append(sum(slope(gradient[:, i], x).reshape(batch, -1)[:, i] for i in coordinates))
    gradient = torch.stack(gradients, 1).reshape(*y.shape, *x.shape[1:])
    return y, gradient, torch.stack(traces, 1).reshape(y.shape)


def with_gradients(results, inputs, cotangents=None):
    """The results, then the gradients of a loss that uses all of them."""
    weights = cotangents or [(1 + result / 8).cos() for result in results]
    loss = sum((result * weight).sum() for result, weight in zip(results, weights, strict=True))
    loss = loss + sum(each.sum() for each in inputs) * 0  # constant results have no graph
    gradients = torch.autograd.grad(loss, inputs, retain_graph=True, materialize_grads=True)
    return (*results, *gradients)


def check_laplacian(f, x, parameters=(), *, dims=None, reference=None):
    """Compares with nested autograd, from one seed. Returns the ops reported to lack a rule."""
    x = x.detach().requires_grad_()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.manual_seed(1)
        actual = with_gradients(torchnnx.laplacian(f, x, dims=dims), [x, *parameters])
    torch.manual_seed(1)
    expected = with_gradients(nested_laplacian(reference or f, x, dims), [x, *parameters])
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9)
    fallbacks = [w.message for w in caught if w.category is torchnnx.LaplacianFallbackWarning]
    return [op for fallback in fallbacks for op in fallback.ops]
