"""Applies differential operators to a function, in one forward pass wherever it can."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchnnx._base import internals
from torchnnx._core.kinds import total
from torchnnx._core.redirection import without_other_modes
from torchnnx._ops.jet.plan import VALUE_ALONE, Plan
from torchnnx.diff import cusps, rows
from torchnnx.diff.application import HIGHEST_NARROW_ORDER
from torchnnx.diff.arguments import Packed
from torchnnx.diff.evaluation import Evaluation
from torchnnx.diff.following import Following
from torchnnx.diff.jet import MIXES_ROWS, Jet, Rows, input_jet, is_ordinary
from torchnnx.diff.packing import Packing
from torchnnx.diff.reverse import LEAST_COST, agrees_with_jets, has_nan, replayed, reverse_cost
from torchnnx.diff.sparse import started
from torchnnx.diff.stacks import Stack, as_stack, on_our_kernels, through_stack
from torchnnx.diff.tape import Tape
from torchnnx.diff.variable import Function, Variable, differentiating

# Autograd's graph may double with each order. Beyond this order, it may have so many nodes.
_HIGH_ORDER, _MOST_NODES = 8, 100_000
# Where the graph of `f` could get a gradient wrong, a jet carries it up to so many coordinates.
# Beyond them, the rules replay `f` for reverse passes.
_FEW_COORDINATES = 32


class LaplacianFallbackWarning(UserWarning):
    """A function used ops without a forward rule, named in `ops`, and autograd stood in."""

    ops: Sequence[str] = ()


class Request(NamedTuple):
    """What a public function wants, as two ways to the same results: a jet, and autograd."""

    name: str  # of the public function
    order: int
    plan: Callable[[], Plan]
    # Gets the output's channels, a function for its value, and the plan.
    from_jet: Callable[[Tensor, Callable[[], Tensor], Plan], tuple[Tensor, ...]]
    by_autograd: Callable[[Tensor, Variable], tuple[Tensor, ...]]
    directions: Tensor | None = None  # (k, B or 1, *in): the plan's coordinates after those of x
    is_cheaper: Callable[[int], bool] | None = None  # whether jets are, for a row's outputs
    stands_in_quietly: bool = False  # where an op has no rule, reverse passes do all, unannounced
    # Given the request and what reverse mode costs in channels, a cheaper one that uses that mode.
    lighten: Callable[["Request", float], "Request | None"] | None = None
    adds_jacobian: bool = False  # from reverse passes, after the results of `from_jet`

    def prefers_jets(self, outputs: int) -> bool:
        return self.is_cheaper is None or self.is_cheaper(outputs)

    def lighter(self, cost: float) -> "Request | None":
        return None if self.lighten is None else self.lighten(self, cost)

    def start(self, x: Tensor, may_be_sparse: bool = True) -> Any:
        """A `Jet`, or the `Start` of sparse ones."""
        plan, directions = self.plan(), self.directions
        if directions is None:
            return started(x, plan) if may_be_sparse else input_jet(x, plan)
        count = len(plan) - len(directions) - 2  # of x's own coordinates that are carried
        own = torch.eye(count, x[0].numel(), dtype=x.dtype, device=x.device)
        seeds = [
            own.view(count, 1, *x.shape[1:]),
            directions.to(x.dtype),
            x.new_zeros(1, *[1] * x.ndim),
        ]
        channels = torch.cat([x[None], *[each.expand(-1, *x.shape) for each in seeds]])
        return Jet(channels, plan, Rows(len(x), -x.ndim))


def in_reverse(channels: int) -> Callable[[Request, float], Request | None]:
    """Lightens a request for first derivatives, of which a jet would have so many channels."""
    return lambda request, cost: (
        request._replace(is_cheaper=lambda _: False) if cost < channels else None
    )


def derivatives(request: Request, f: Function, x: Tensor) -> tuple[Any, ...]:
    """Each result begins with the axes of `f`'s output, and gets its structure."""
    stack = as_stack(f, x) if _takes_jets(x) and request.order <= HIGHEST_NARROW_ORDER else None
    if stack is not None and not torch.compiler.is_compiling():
        return _of_stack(request.lighter(reverse_cost(*stack)) or request, f, x, stack)
    packed = Packed(request.name, f, x.shape[0])
    complaints: list[LaplacianFallbackWarning] = []

    def body(variable: Variable) -> tuple[Tensor, ...]:
        if not variable.is_traced:
            return _from_tape(request, packed, x, variable, complaints)
        has_cusps = request.order > 1 and stack is None
        y = variable.call(lambda x: cusps.marking(packed, x) if has_cusps else packed(x))
        if stack is not None:  # which keeps its rows apart
            return request.by_autograd(y, variable)
        from torchnnx.diff.traced import checked_rows

        parts = packed.packing.parts()
        zeros = [checked_rows(request.name, t, variable.offset, request.order) for t in parts]
        return _plus(zeros, request.by_autograd(y, variable))

    results = differentiating(x, body)
    if complaints and not request.stands_in_quietly:
        warnings.warn(complaints[-1], stacklevel=3)
    return tuple([packed.packing.unpacked(result) for result in results])


def _of_stack(request: Request, f: Function, x: Tensor, stack: Stack) -> tuple[Tensor, ...]:
    def pulled(body: Callable[[Tensor, Variable], tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
        value = functools.partial(on_our_kernels, f)
        return differentiating(x, lambda variable: body(variable.call(value), variable))

    if not request.prefers_jets(stack.outputs):
        return pulled(request.by_autograd)
    are_rows_alike = request.directions is None or request.directions.shape[1] == 1
    jet = through_stack(f, x, functools.partial(request.start, may_be_sparse=False), are_rows_alike)
    results = request.from_jet(jet.channels, lambda: jet.channels[0].clone(), jet.plan)
    return results + (pulled(_jacobian) if request.adds_jacobian else ())


def _jacobian(y: Tensor, variable: Variable) -> tuple[Tensor, ...]:
    return (variable.jacobian(y).to(y.dtype),)


def _takes_jets(x: Tensor) -> bool:
    return is_ordinary(x) and x.numel() > 0


def _plus(zeros: Sequence[Tensor], results: Sequence[Tensor]) -> tuple[Tensor, ...]:
    zero = total(zeros)
    return tuple([result + zero.to(result.dtype) for result in results])


def _from_tape(
    request: Request,
    f: Packed,
    x: Tensor,
    variable: Variable,
    complaints: list[LaplacianFallbackWarning],
) -> tuple[Tensor, ...]:
    if request.order > _HIGH_ORDER:
        variable.graph.most_nodes = _MOST_NODES
    start = x.clone() if _takes_jets(x) else None
    lightest = None if start is None else request.lighter(LEAST_COST)
    may_replay = lightest is not None and lightest.adds_jacobian and x[0].numel() > _FEW_COORDINATES
    point = variable.point.clone() if may_replay else None  # which `f` may overwrite
    tape = Tape(variable, request.order, spares=lightest is not None)
    y = tape.run(f)
    outputs, sizes = y.shape[1:].numel(), (value.shape.numel() for value in tape.values())
    answered = functools.partial(_answered, tape, f.packing, start, y, complaints)
    with without_other_modes():
        may_choose = lightest is not None and request.prefers_jets(outputs)
        lighter = request.lighter(reverse_cost(outputs, sizes)) if may_choose else None
        if lighter is not None and agrees_with_jets(tape):
            try:
                results = answered(lighter, y)
                if not (variable.can_read_numbers() and has_nan(results)):
                    return results
            except RuntimeError as error:  # jets do not mind what `f` has overwritten
                if "modified by an inplace operation" not in str(error):
                    raise
            complaints.clear()
        if lighter is not None and point is not None:
            return answered(lighter, replayed(tape, point, y))
        return answered(request, y)


def _answered(
    tape: Tape,
    packing: Packing,
    x: Tensor | None,
    y: Tensor,
    complaints: list[LaplacianFallbackWarning],
    request: Request,
    pulled: Tensor,
) -> tuple[Tensor, ...]:
    """`x` is None if no jet can stand for it. An added Jacobian is that of `pulled`."""
    variable = tape.variable
    output, hooks, jet = None if x is None else tape.value_of(y), tape.hooks(), None
    by_jets = not hooks and request.prefers_jets(y.shape[1:].numel())
    recovers = by_jets and not request.stands_in_quietly and variable.can_read_numbers()

    def follow() -> Any:
        return Following(tape).rows_of(output, x)  # type: ignore[arg-type]

    # Where autograd is to do the work, the rules still follow the rows.
    evaluation = Evaluation(tape, recovers, follow) if by_jets else Following(tape)
    with torch.set_grad_enabled(by_jets and variable.keeps_graph):
        if x is not None and output is not None:
            with internals.without_autocast():
                start = request.start(x) if by_jets else input_jet(x, VALUE_ALONE)
                jet = evaluation.jet_of(output, start)
        if causes := hooks or evaluation.missing:
            complaints.append(_complaint(request.name, causes, jet is None or not by_jets))
        are_apart = jet is not None and (jet.rows.axis == -jet.ndim or len(y) == 1)
    if jet is not None and are_apart and by_jets:
        with torch.set_grad_enabled(variable.keeps_graph):
            results = request.from_jet(jet.channels, lambda: _exact_value(jet, y), jet.plan)
        return results + (_jacobian(pulled, variable) if request.adds_jacobian else ())
    results = request.by_autograd(y, variable)
    if are_apart and not hooks:
        return results
    suspects = [op for op, reason in evaluation.missing.items() if reason == MIXES_ROWS]
    rest = variable.offset, request.order, variable, suspects
    return _plus([rows.checked_rows(request.name, t, *rest) for t in packing.parts()], results)


def _exact_value(jet: Jet, y: Tensor) -> Tensor:
    """The numbers of `y` on the jet's graph, so that a backward pass need not take both graphs."""
    value = jet.channels[0]
    if internals.is_captured():  # a replay rounds in its own way, and can then leave `y` out
        return value.to(torch.result_type(y, value), copy=True)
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
