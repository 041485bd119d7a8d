"""Compares a binary with the protocol that mypy checks its callers against."""

import inspect
import re


def _declared(protocol):
    """Each function's parameters, as whether they take tensors and whether they take None."""
    return {
        name: [_kind(str(each)) for each in inspect.signature(function).parameters.values()]
        for name, function in inspect.getmembers(protocol(), inspect.isroutine)
        if not name.startswith("_")
    }


def _exported(binary):
    """The same, from the signatures that pybind11 writes into docstrings."""
    return {
        name: [_kind(each) for each in re.split(r"arg\d+:", function.__doc__.split(" -> ")[0])[1:]]
        for name, function in vars(binary).items()
        if not name.startswith("_") and inspect.isbuiltin(function)
    }


def _kind(annotation):
    return "Tensor" in annotation, "None" in annotation or "Optional" in annotation


def assert_stub_describes(protocol, binary):
    assert _declared(protocol) == _exported(binary)
