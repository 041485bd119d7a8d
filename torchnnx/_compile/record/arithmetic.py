"""Symbolic sizes, which are SymPy's expressions, as Python's operators."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from torchnnx._compile.errors import Refusal

_OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
    "And": operator.and_,
    "Or": operator.or_,
    "Not": torch.sym_not,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
    "Abs": operator.abs,
    "ToFloat": torch.sym_float,
    "TruncToInt": math.trunc,
    "RoundToInt": round,
    "Identity": operator.pos,
    "OpaqueUnaryFn_sqrt": math.sqrt,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), operator.truediv),
    **dict.fromkeys(("Pow", "FloatPow", "PowByNatural"), operator.pow),
    **dict.fromkeys(("floor", "FloorToInt"), math.floor),
    **dict.fromkeys(("ceiling", "CeilToInt"), math.ceil),
}


def worked_out(expression: Any, symbol: Callable[[Any], Any], apply: Callable[..., Any]) -> Any:
    """`symbol` gives each symbol's value, and `apply(operator, *operands)` each result."""
    name = type(expression).__name__
    if expression.is_Symbol:
        return symbol(expression)
    if name in ("BooleanTrue", "BooleanFalse"):
        return bool(expression)
    if expression.is_Number:
        return int(expression) if expression.is_Integer else float(expression)
    if name == "Piecewise":
        (value, condition), *others = expression.args
        if not others:
            return worked_out(value, symbol, apply)
        parts = condition, value, type(expression)(*others)
        return apply(torch.sym_ite, *[worked_out(each, symbol, apply) for each in parts])
    if name not in _OPERATORS:
        raise Refusal(f"it computes {name} of a size")
    operands, function = (
        [worked_out(each, symbol, apply) for each in expression.args],
        _OPERATORS[name],
    )
    if len(operands) == 1:
        return apply(function, *operands)
    return functools.reduce(functools.partial(apply, function), operands)
