import torch
from hypothesis import strategies as st
from support import formulas
from support.strategies import (
    assert_reproducible,
    batches,
    between,
    floats,
    for_all,
    operands,
    thread_counts,
)

import torchnnx

SIZES = st.sampled_from([2, 3, 5, 8, 9, 16, 17, 33])


def to_order_two(f, inputs, cotangent, direction):
    """The results that have a batch axis come first."""
    inputs = [each.detach().requires_grad_() for each in (*inputs, cotangent)]
    y = f(*inputs[:-1])
    first = torch.autograd.grad(y, inputs[:-1], inputs[-1], create_graph=True)
    second = torch.autograd.grad(first[0], inputs, direction, materialize_grads=True)
    return [
        each.detach() for each in (y, first[0], second[0], second[-1], *first[1:], *second[1:-1])
    ]


def check(ours, formula, inputs, batched, drawn, thread_count, cut, per_sample):
    """The first `batched` inputs have a batch axis."""
    dtype, wide = inputs[0].dtype, [each.double() for each in inputs]
    seeds = drawn[2].make(formula(*wide).shape, dtype), drawn[3].make(inputs[0].shape, dtype)

    def run(samples):
        own = [each[samples] for each in inputs[:batched]] + inputs[batched:]
        return to_order_two(ours, own, *[each[samples] for each in seeds])

    results = run(slice(None))
    exact = to_order_two(formula, wide, *[each.double() for each in seeds])
    summing = torch.finfo(torch.promote_types(dtype, torch.float32)).eps
    for actual, expected in zip(results, exact, strict=True):
        assert actual.dtype == dtype
        size = 1 + (expected.abs().max().item() if expected.numel() else 0)
        # A sum over the batch can be much smaller than its terms.
        terms = max(inputs[0].numel() / max(expected.numel(), 1), 1)
        error = size * (torch.finfo(dtype).eps + summing * (100 + 4 * terms))
        torch.testing.assert_close(actual.double(), expected, rtol=0, atol=error)
    assert_reproducible(run, results, thread_count, len(inputs[0]), cut, per_sample)


@for_all(
    name=st.sampled_from(["layer", "rms", "group", "batch", "eval", "instance", "soft", "log"]),
    batch=batches,
    sizes=st.lists(SIZES, min_size=2, max_size=3),
    axis=between(1, 3),
    dtype=floats,
    drawn=operands,
    thread_count=thread_counts,
    cut=between(0, 7),
)
def test_norms_and_softmax(name, batch, sizes, axis, dtype, drawn, thread_count, cut):
    x, axis = drawn[0].make((batch, *sizes), dtype), min(axis, len(sizes))
    shape = x.shape[axis:] if name in ("layer", "rms") else x.shape[1:2]
    weight, bias = drawn[1].make((2, *shape), dtype)
    groups = max(each for each in (1, 2, 3) if sizes[0] % each == 0)
    op = {
        "layer": lambda s, x, w, b: s.layer_norm(x, shape, w, b, 0.1),
        "rms": lambda s, x, w: s.rms_norm(x, shape, w, 0.1),
        "group": lambda s, x, w, b: s.group_norm(x, groups, w, b, 0.1),
        "batch": lambda s, x, w, b: s.batch_norm(x, None, None, w, b, True, eps=0.1),
        "eval": lambda s, x, w, b: s.batch_norm(x, bias.to(x), weight.abs().to(x), w, b, eps=0.1),
        "instance": lambda s, x, w, b: s.instance_norm(x, None, None, w, b, eps=0.1),
        "soft": lambda s, x: s.softmax(x, axis),
        "log": lambda s, x: s.log_softmax(x, axis),
    }[name]
    inputs = [x, weight, bias][: op.__code__.co_argcount - 1]
    if batch == 0:  # the formulas give the parameters NaN
        assert op(torchnnx, *inputs).shape == x.shape
        return
    ours, formula = (lambda *args, s=s: op(s, *args) for s in (torchnnx, formulas))
    # A slice of the batch may look like another memory format, which has its own order of sums.
    keeps_format = drawn[0].order != "shuffled" and drawn[0].spacing == "dense"
    check(
        ours, formula, inputs, 1, drawn, thread_count, cut, 4 * (name != "batch" and keeps_format)
    )


@for_all(
    batch=batches,
    heads=st.sampled_from([(1, 1), (2, 2), (4, 2), (3, 1)]),
    lengths=st.tuples(*[st.sampled_from([1, 2, 7, 16, 33, 64, 65, 130])] * 2),
    widths=st.tuples(SIZES, SIZES),
    mask=st.sampled_from(["", "", "causal", "boolean", "additive"]),
    dtype=floats,
    drawn=operands,
    thread_count=thread_counts,
    cut=between(0, 7),
)
def test_attention(batch, heads, lengths, widths, mask, dtype, drawn, thread_count, cut):
    query = drawn[0].make((batch, heads[0], lengths[0], widths[0]), dtype)
    key, value = (drawn[i].make((batch, heads[1], lengths[1], widths[i]), dtype) for i in range(2))
    inputs, options = [query, key, value], {"enable_gqa": True, "is_causal": mask == "causal"}
    if mask == "additive":
        inputs.append(drawn[3].make(lengths, dtype))
    elif mask == "boolean":
        options["attn_mask"] = drawn[3].make(lengths, torch.bool)
    ours, formula = (lambda *args, s=s: s.attention(*args, **options) for s in (torchnnx, formulas))
    check(ours, formula, inputs, 3, drawn, thread_count, cut, 4)
