"""Applies differential operators to a function, in one forward pass wherever it can."""

import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchnnx._base import internals
from torchnnx._core.redirection import without_other_modes
from torchnnx._ops.jet.plan import VALUE, Plan
from torchnnx.diff import rows
from torchnnx.diff.checks import checked_output
from torchnnx.diff.environment import undressed
from torchnnx.diff.evaluation import Evaluation
from torchnnx.diff.jet import MIXES_ROWS, Jet, input_jet, is_ordinary
from torchnnx.diff.stacks import stack_outputs, through_stack
from torchnnx.diff.tape import Tape
from torchnnx.diff.variable import Function, Variable, differentiating

# Autograd's graph may double with each order. Beyond this order, it may have so many nodes.
_HIGH_ORDER, _MOST_NODES = 8, 100_000


class LaplacianFallbackWarning(UserWarning):
    """A function used ops without a forward rule, named in `ops`, and autograd stood in."""

    ops: Sequence[str] = ()


class Request(NamedTuple):
    """There are two ways to the same results."""

    name: str  # of the public function
    order: int
    plan: Callable[[], Plan]
    from_jet: Callable[[Tensor, Callable[[], Tensor], Plan], tuple[Tensor, ...]]
    by_autograd: Callable[[Tensor, Variable], tuple[Tensor, ...]]
    # If given, jets are used only where this holds for a row's count of outputs and every op has a
    # rule, and there is no warning.
    is_cheaper: Callable[[int], bool] | None = None

    def prefers_jets(self, outputs: int) -> bool:
        return self.is_cheaper is None or self.is_cheaper(outputs)


def derivatives(request: Request, f: Function, x: Tensor) -> tuple[Tensor, ...]:
    """`from_jet` gets the output's channels, a function for its value, and the plan."""
    outputs = stack_outputs(f, x) if _takes_jets(x) else None
    if outputs is not None and request.prefers_jets(outputs) and not torch.compiler.is_compiling():
        jet = through_stack(f, input_jet(x, request.plan()))
        return request.from_jet(jet.channels, lambda: jet.channels[0].clone(), jet.plan)
    complaints: list[LaplacianFallbackWarning] = []

    def body(variable: Variable) -> tuple[Tensor, ...]:
        if not variable.is_traced and outputs is None:
            return _from_tape(request, f, x, variable, complaints)
        y = checked_output(request.name, "f", variable.call(f), x.shape[0])
        if outputs is not None:  # a stack keeps its rows apart
            return request.by_autograd(y, variable)
        from torchnnx.diff.traced import checked_rows

        zero = checked_rows(request.name, y, variable.offset, request.order)
        return _plus(zero, request.by_autograd(y, variable))

    results = differentiating(x, body)
    if complaints and request.is_cheaper is None:
        warnings.warn(complaints[0], stacklevel=3)
    return results


def _takes_jets(x: Tensor) -> bool:
    return is_ordinary(x) and x.numel() > 0


def _plus(zero: Tensor, results: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return tuple([result + zero.to(result.dtype) for result in results])


def _from_tape(
    request: Request,
    f: Function,
    x: Tensor,
    variable: Variable,
    complaints: list[LaplacianFallbackWarning],
) -> tuple[Tensor, ...]:
    if request.order > _HIGH_ORDER:
        variable.graph.most_nodes = _MOST_NODES
    start, tape = undressed(x).clone(), Tape(variable)
    y = checked_output(request.name, "f", tape.run(f), x.shape[0])
    with without_other_modes():
        output, hooks, jet = tape.value_of(y) if _takes_jets(x) else None, tape.hooks(), None
        # Where autograd is to do the work, a jet of the value alone still follows the rows.
        by_jets = not hooks and request.prefers_jets(y.shape[1:].numel())
        recovers = by_jets and request.is_cheaper is None and variable.can_read_numbers()
        evaluation = Evaluation(tape, recovers)
        with torch.set_grad_enabled(by_jets and variable.keeps_graph):
            if output is not None:
                plan = request.plan() if by_jets else Plan([VALUE])
                with internals.without_autocast():
                    jet = evaluation.jet_of(output, input_jet(start, plan))
            if causes := hooks or evaluation.missing:
                complaints.append(_complaint(request.name, causes, jet is None or not by_jets))
            are_apart = jet is not None and (jet.rows.axis == -jet.ndim or len(x) == 1)
            if jet is not None and are_apart and by_jets:
                return request.from_jet(jet.channels, lambda: _exact_value(jet, y), jet.plan)
        results = request.by_autograd(y, variable)
        if are_apart and not hooks:
            return results
        suspects = [op for op, reason in evaluation.missing.items() if reason == MIXES_ROWS]
        zero = rows.checked_rows(
            request.name, y, variable.offset, request.order, variable, suspects
        )
        return _plus(zero, results)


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
