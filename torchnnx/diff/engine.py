"""Applies differential operators to a function, in one forward pass wherever it can."""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchnnx._base import internals
from torchnnx._ops.jet.plan import Plan
from torchnnx.diff.checks import checked_output
from torchnnx.diff.environment import called
from torchnnx.diff.evaluation import Evaluation
from torchnnx.diff.jet import Jet, input_jet, is_ordinary
from torchnnx.diff.stacks import stack_outputs, through_stack
from torchnnx.diff.tape import Tape
from torchnnx.diff.variable import Function, Variable, differentiating


class LaplacianFallbackWarning(UserWarning):
    """A function used ops without a forward rule, named in `ops`, and autograd stood in."""

    ops: Sequence[str] = ()


class Request(NamedTuple):
    """There are two ways to the same results."""

    name: str  # of the public function
    plan: Callable[[], Plan]
    from_jet: Callable[[Tensor, Callable[[], Tensor], Plan], tuple[Tensor, ...]]
    by_autograd: Callable[[Tensor, Variable], tuple[Tensor, ...]]
    # If given, jets are used only where this holds for a row's count of outputs and every op has a
    # rule, and there is no warning.
    is_cheaper: Callable[[int], bool] | None = None


def derivatives(request: Request, f: Function, x: Tensor) -> tuple[Tensor, ...]:
    """`from_jet` gets the output's channels, a function for its value, and the plan."""
    if torch.compiler.is_compiling() or x.numel() == 0 or not is_ordinary(x):
        return by_autograd(request, f, x)
    outputs = stack_outputs(f, x)
    if outputs is not None and (request.is_cheaper is None or request.is_cheaper(outputs)):
        jet = through_stack(f, input_jet(x, request.plan()))
        return request.from_jet(jet.channels, lambda: jet.channels[0].clone(), jet.plan)
    complaints: list[LaplacianFallbackWarning] = []
    results = differentiating(x, lambda variable: _from_tape(request, f, variable, complaints))
    if complaints and request.is_cheaper is None:
        warnings.warn(complaints[0], stacklevel=3)
    return results


def by_autograd(request: Request, f: Function, x: Tensor) -> tuple[Tensor, ...]:
    def body(variable: Variable) -> tuple[Tensor, ...]:
        y = checked_output(request.name, "f", called(f, variable.point()), x.shape[0])
        return request.by_autograd(y, variable)

    return differentiating(x, body)


def _can_read_numbers(variable: Variable) -> bool:
    """An op without a rule is probed for its rows, which no tracer or transform could follow."""
    x = variable.x
    if x.is_meta or (x.is_cuda and torch.cuda.is_current_stream_capturing()):
        return False
    return variable.eager and not internals.in_dual_level() and not internals.dispatch_mode_count()


def _from_tape(
    request: Request, f: Function, variable: Variable, complaints: list[LaplacianFallbackWarning]
) -> tuple[Tensor, ...]:
    x, tape, is_optional = variable.x, Tape(variable.point()), request.is_cheaper is not None
    y = checked_output(request.name, "f", tape.run(f), len(x))
    output = tape.value_of(y)
    if output is None or (request.is_cheaper and not request.is_cheaper(y.shape[1:].numel())):
        return request.by_autograd(y, variable)
    if tape.untraceable is not None:
        missing = {tape.untraceable: "it may change a value or a gradient unseen"}
        complaints.append(_complaint(request.name, missing, True))
        return request.by_autograd(y, variable)

    evaluation = Evaluation(tape, not is_optional and _can_read_numbers(variable))
    with contextlib.nullcontext() if variable.keeps_graph else torch.no_grad():
        with internals.without_autocast():
            jet = evaluation.jet_of(output, input_jet(x, request.plan()))
        if evaluation.missing:
            complaints.append(_complaint(request.name, evaluation.missing, jet is None))
        if jet is not None and (jet.rows.axis == -jet.ndim or len(x) == 1):
            return request.from_jet(jet.channels, lambda: _exact_value(jet, y), jet.plan)
    if jet is not None and not is_optional:
        raise ValueError(
            f"{request.name}: f returned shape {tuple(y.shape)} with the batch on axis "
            f"{jet.ndim + jet.rows.axis}; expected the batch axis first"
        )
    return request.by_autograd(y, variable)


def _exact_value(jet: Jet, y: Tensor) -> Tensor:
    """The numbers of `y` on the jet's graph, so that a backward pass need not take both graphs."""
    value = jet.channels[0]
    return y.detach() - (value.detach() - value).nan_to_num()


def _complaint(name: str, missing: dict[str, str], whole: bool) -> LaplacianFallbackWarning:
    causes = ", ".join(f"{op} as f uses it ({reason})" for op, reason in missing.items())
    part = "all of f" if whole else "that part of f"
    warning = LaplacianFallbackWarning(
        f"{name}: no forward rule for {causes}; nested autograd differentiates {part}, "
        "which is slower"
    )
    warning.ops = tuple(missing)
    return warning
