"""Corrects the stock CUDA kernels that are too coarse to be references.

Those of hardswish and hardsigmoid multiply by a float32 sixth even in float64. Replacing them in
the dispatcher corrects every spelling at once: functions, modules, in-place forms and transforms.
"""

import warnings

import torch

FORMULAS = {
    "hardsigmoid": lambda x: (x + 3).clamp(0, 6) / 6,
    "hardswish": lambda x: x * (x + 3).clamp(0, 6) / 6,
}


def replace_coarse_kernels(dispatch_key):
    """They stay replaced for as long as the result is kept."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name, formula in FORMULAS.items():
            library.impl(name, lambda x, f=formula: f(x.double()).to(x.dtype), dispatch_key)
            library.impl(f"{name}_", lambda x, f=formula: x.copy_(f(x.double())), dispatch_key)
    return library
