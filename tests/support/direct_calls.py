"""The arguments of a direct call of each op in torch.ops.torchnnx."""

import torch

from support.helpers import FLOATS
from support.strategies import some_operand
from torchnnx._ops.jet.plan import laplacian_plan

WINDOW = [6, 3, 3, 2, 1, 1, 1, 7, 6, 2, 1, 1, 0, 0]
X, Y, WEIGHT, JET = (2, 4, 6, 7), (2, 4, 3, 6), (4, 2, 3, 2), (4, 3, 5)
POOLING = {"window": WINDOW, "channels_last": False}
MEAN = {**POOLING, "include_padding": True, "divisor": 0}
POWER = {"scale": Y, **POOLING, "exponent": 1.5, "odd": True}
CONV = {**POOLING, "groups": 2, "algorithm": "auto"}
NAMED = {"name": "elu", "first": 1.0, "second": 0.0}
FUSED = {"x": X, "weight": WEIGHT, "bias": (4,), "parameter": (4,), **CONV, **NAMED}
PLAN = {"plan": laplacian_plan(2, (0, 1)).text}
FUNCTION = {"jet": JET, "derivatives": (3, 3, 5), **NAMED, "order": 0, **PLAN}
STACK = {
    **{"jet": JET, "parameters": [(2, 5), (2,), (3, 2), None], **PLAN},
    **{"names": ["tanh", ""], "firsts": [0.0, 0.0], "seconds": [0.0, 0.0]},
}
GROUPING = {
    **{"form": "standardize", "start": 1, "end": 2, "groups": 2},
    **{"across": False, "channels_last": False, "eps": 0.1},
}
SOFTMAX = {**GROUPING, "form": "softmax", "groups": 1, "eps": 0.0}
HEADS = {
    "query": X,
    "key": (2, 2, 3, 7),
    "value": (2, 1, 3, 6),
    "mask": (1, 4, 1, 3),
    "seeds": None,
}
WEIGHTING = {"scale": 0.5, "dropout": 0.0, "is_causal": True}

# A right call of each op. A tuple stands for a tensor of that shape.
CALLS = {
    "activation": {
        **{"x": X, "bias": (4,), "parameter": (4,), "m0": X, "m1": X, "m2": None, "m3": X},
        **{**NAMED, "dim": 1, "order": 1, "parameter_order": 0},
    },
    "attend": {**HEADS, **WEIGHTING},
    "attend_derivative": {
        **{**HEADS, "cotangent": (2, 4, 6, 6), "directions": [X, (2, 1, 3, 6)], **WEIGHTING},
        **{"present": [True, False, True, False], "parts": [True] * 5},
    },
    "blend": {"running": (4,), "value": (4,), "momentum": 0.1},
    "channel_add": {"x": X, "values": (4,), "dim": 1},
    "channel_broadcast": {"values": (4,), "shape": list(X), "dim": 1},
    "channel_sum": {"x": X, "dim": 1},
    "col2im": {"columns": (2, 24, 18), "window": WINDOW},
    "conv": {"x": X, "weight": WEIGHT, "bias": (4,), **CONV},
    "conv_act": FUSED,
    "conv_act_output": FUSED,
    "conv_data_grad": {"y": Y, "weight": WEIGHT, "bias": (4,), **CONV},
    "conv_filter_grad": {"x": X, "y": Y, **CONV},
    "im2col": {"x": X, "window": WINDOW},
    "jet_dense": {"jet": JET, "weight": (2, 5), "bias": (2,)},
    "jet_function": FUNCTION,
    "jet_function_grad": {**FUNCTION, "cotangent": JET},
    "jet_product": {"a": JET, "b": JET, **PLAN, "transposed": False},
    "jet_product_grad": {"a": JET, "b": JET, "cotangent": JET, **PLAN},
    "jet_stack": STACK,
    "jet_stack_grad": {
        **{"cotangent": (4, 3, 3), "jets": (4, 16, 0), **STACK},
        "wanted": [True, True, True, True, False],
    },
    "leaky_relu_with_signs": {"x": X, "slope": 0.2},
    "lpnormpool": {"x": X, **POOLING, "p": 2.5},
    "maxpool": {"x": X, **POOLING},
    "maxpool_gather": {"values": X, "winners": Y, "x": X, **POOLING},
    "maxpool_indices": {"winners": Y, **POOLING},
    "maxpool_scatter": {"values": Y, "winners": Y, "x": X, **POOLING},
    "meanpool": {"x": X, **MEAN},
    "meanpool_transpose": {"y": Y, **MEAN},
    "meanpool_transpose_anchored": {"y": Y, "anchor": (4,), **MEAN},
    "meanpool_with_anchor": {"x": X, **MEAN},
    "normalize": {"x": X, "weight": (4,), "bias": (4,), "moments": None, **GROUPING},
    "normalize_derivative": {
        **{"x": X, "weight": (4,), "bias": (4,), "statistics": (6, 2, 2), "cotangent": X},
        **{
            "directions": [X, (4,)],
            **GROUPING,
            "present": [True, True, False],
            "parts": [True] * 4,
        },
    },
    "power_gather": {"values": X, "x": X, **POWER},
    "power_scatter": {"values": Y, "x": X, **POWER},
    "refuse": {"condition": (0,), "flags": (2,), "text": "{}", "names": ["a", "b"]},
    "resample": {
        **{"x": X, "anchor": None, "mode": "reflect", "inputs": [6, 7], "outputs": [9, 5]},
        **{"lows": [1, -1], "factors": [0.0, 0.0], "align_corners": False, "value": 0.0},
        **{"transposed": False, "channels_last": False},
    },
    "scale_by_signs": {"x": X, "values": X, "signs": (64,), "slope": 0.2},
    "slope_of_result": {
        **{"y": X, "x": X, "bias": (4,), "m0": X, "m1": None, "m2": X},
        **{**NAMED, "name": "tanh", "dim": 1, "order": 1},
    },
    "softmax_slope": {"y": X, "g": X, "constant": None, **SOFTMAX},
    "softmax_slope_derivative": {
        **{"y": X, "g": X, "constant": None, "cotangent": X, "directions": [], **SOFTMAX},
        **{"present": [], "parts": [False, True, True]},
    },
    "softmax_sparing_input": {"x": X, **SOFTMAX},
    "surprise": {"x": X, "target": (2, 6, 7), "ignore_index": 1},
    "surprise_slope": {"x": X, "scales": (2, 1, 6, 7), "index": (2, 1, 6, 7)},
    "zero": {"x": X},
}
BYTES = ("winners", "signs")


def make(name, shape, dtype, choices):
    if name in ("target", "index"):
        return torch.randint(4, shape)
    if name in BYTES:
        winners = torch.randint(-3, 12, shape)
        winners.view(-1)[::5] = torch.randint(-(2**31), 2**31, shape).view(-1)[::5]
        return winners.to(dtype)
    return some_operand(choices).make(shape, dtype)


def arguments(call, choices):
    is_wide = call.keys() & {"p", "scale", "parameters", "form"}
    dtype = choices.choice(FLOATS[:2] if is_wide else FLOATS)

    def argument(name, value):
        if name in ("parameters", "directions"):
            return [argument("", each) for each in value]
        if not isinstance(value, tuple):
            return value
        return make(name, value, torch.uint8 if name in BYTES else dtype, choices)

    return {name: argument(name, value) for name, value in call.items()}
