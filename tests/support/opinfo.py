"""Runs torch's table of ops and their samples through `compile`, beside `accelerated()`.

    python -m support.opinfo PART PARTS SAMPLES [NAME ...]

It is a program of its own, because importing the table freezes torch's global flags.
"""

import collections
import random
import sys
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import torchnnx

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.bool]
DTYPES += [torch.float16, torch.complex128]
# Relative to a result's largest value, and at least to 1, the size of the samples: a small value
# may be a difference, as the gradient of `normalize` along an axis of one element is.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2, torch.complex64: 1e-4}


def is_real(x):
    return isinstance(x, torch.Tensor) and (x.is_floating_point() or x.is_complex())


def step_of(op, sample, differentiates):
    """A function of the sample's tensors, and those tensors."""
    leaves, structure = tree_flatten((sample.input, sample.args, sample.kwargs))
    function, places = op.op, [i for i, x in enumerate(leaves) if isinstance(x, torch.Tensor)]

    def step(*tensors):
        given = dict(zip(places, tensors, strict=True))
        x, args, kwargs = tree_unflatten(
            [given.get(*each) for each in enumerate(leaves)], structure
        )
        results = tree_leaves(function(x, *args, **kwargs))
        outputs = [y for y in results if is_real(y) and y.requires_grad]
        if not (differentiates and outputs):
            return results
        inputs, cotangents = [x for x in tensors if x.requires_grad], [y.detach() for y in outputs]
        return [*results, *torch.autograd.grad(outputs, inputs, cotangents, allow_unused=True)]

    return step, [leaves[i] for i in places]


def outcome(step, tensors, scale):
    """The results and the arguments afterwards, and then the generator's next number."""
    tensors = [
        (x.detach() * scale if is_real(x) else x.clone()).requires_grad_(x.requires_grad)
        for x in tensors
    ]
    torch.manual_seed(0)
    return [*step(*tensors), *tensors, torch.rand(1)]


def compare(results, expected, dtype, has_values):
    assert len(results) == len(expected)
    for result, each in zip(results, expected, strict=True):
        if isinstance(each, torch.Tensor) and not has_values:
            assert (result.shape, result.dtype) == (each.shape, each.dtype)
        elif is_real(each) and each.layout is torch.strided and each.numel():
            share = max(TOLERANCES.get(each.dtype, 1e-10), TOLERANCES.get(dtype, 0))
            size = each.detach().to(torch.complex128).abs().nan_to_num(0, 0, 0).max().item()
            close = {"rtol": share, "atol": share * max(size, 1), "equal_nan": True}
            torch.testing.assert_close(result, each, **close)
            assert result.requires_grad == each.requires_grad
        elif isinstance(each, torch.Tensor | int | float):
            torch.testing.assert_close(result, each, equal_nan=True)
        else:
            assert result == each


def check(op, sample, dtype, differentiates):
    """Says whether the sample was replayed."""
    step, tensors = step_of(op, sample, differentiates)
    compiled = torchnnx.compile(step)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for scale in (1, 0.75):
            try:
                expected = outcome(torchnnx.accelerated()(step), tensors, scale)
            except Exception:
                return "raises uncompiled"
            compare(outcome(compiled, tensors, scale), expected, dtype, "empty" not in op.name)
    is_refused = any(each.category is torchnnx.CompileWarning for each in caught)
    return "refused" if is_refused else "replayed"


def main(part, parts, count, names):
    warnings.simplefilter("ignore")
    counts = collections.Counter()
    for op in [op for op in op_db[part::parts] if not names or op.name in names]:
        draw = random.Random(op.full_name)
        for dtype in [dtype for dtype in DTYPES if op.supports_dtype(dtype, "cpu")]:
            differentiates = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
            samples = list(op.sample_inputs("cpu", dtype, requires_grad=differentiates))
            wanted = count if dtype is torch.float64 else max(count // 4, 1)
            for i in draw.sample(range(len(samples)), min(wanted, len(samples))):
                try:
                    counts[check(op, samples[i], dtype, differentiates)] += 1
                except Exception as error:
                    counts["failed"] += 1
                    message = " ".join(str(error).split())[:300]
                    print(f"{op.full_name}, {dtype}, {i}: {type(error).__name__}: {message}")
    print(dict(counts))
    return bool(counts["failed"] or counts["replayed"] <= counts["refused"])


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:4]), sys.argv[4:]))
