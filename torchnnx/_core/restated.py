"""Ops that keep stock's kernels, and take their other derivatives from a formula.

Stock gives the value, the errors, the layout and the plain backward pass. The formula is the same
function in ops whose derivatives are right, and autograd differentiates it.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling

from torchnnx._base.checks import reduction_of
from torchnnx._base.dtypes import HALVES
from torchnnx._base.internals import autocast_enabled, in_forward_mode, transforms_active
from torchnnx._base.results import written_to
from torchnnx._core import pruning
from torchnnx._core.redirection import call_unredirected
from torchnnx._core.zeros import zero

Formula = TypeVar("Formula", bound=Callable[..., Any])

# Where stock's derivatives go wrong or raise. Each includes those before it.
# With PLAIN, even the plain backward pass is wrong, and the formula always runs alone.
FORWARD, REVERSE, PLAIN = range(3)

_NAMESPACES = (torch, Tensor, torch.linalg, torch.special)
_SYNONYMS = {"A": "input", "x": "input", "self": "input", "axis": "dim", "keepdims": "keepdim"}


def mapped(change: Callable[[Any], Any], value: Any, kind: type = Tensor) -> Any:
    """Changes each tensor in a call's arguments."""
    if type(value) is dict:
        return {name: mapped(change, each, kind) for name, each in value.items()}
    if type(value) in (tuple, list):
        return type(value)([mapped(change, each, kind) for each in value])
    return change(value) if isinstance(value, kind) else value


def _several(results: Any) -> Sequence[Any]:
    return results if isinstance(results, (tuple, list)) else [results]


def _like(results: Any, parts: Sequence[Tensor]) -> Any:
    return type(results)(parts) if isinstance(results, (tuple, list)) else parts[0]


def _is_running(name: str, value: Any) -> bool:
    return name.startswith("running_") and isinstance(value, Tensor)


def _grafted(value: Tensor, carrier: Tensor | None) -> Tensor:
    """The value and layout of the first, with the derivatives of the second."""
    if carrier is None or not (value.is_floating_point() or value.is_complex()):
        return value
    carrier = carrier.where(carrier.detach().isfinite(), 0)
    return value - (carrier.detach() - carrier).to(value.dtype).reshape(value.shape)


class Restated(NamedTuple):
    """One of torch's functions. Its formula returns None for a result that has no derivative."""

    stock: Callable[..., Any]
    formula: Callable[..., Any]
    positional: Sequence[str]  # the names of stock's arguments
    accepted: Sequence[str]  # and of the formula's
    fault: int
    only: Callable[..., bool] | None  # which calls are at fault, if not all
    alone: bool  # under any transform, only the formula runs: stock fails there, or draws numbers

    def is_due(self) -> bool:
        """Whether a call that is made now could meet the fault."""
        if in_forward_mode() or (self.alone and transforms_active()):
            return True
        # A compiled backward pass cannot be differentiated.
        least = PLAIN if is_compiling() and not transforms_active() else REVERSE
        return self.fault >= least and torch.is_grad_enabled()

    def named(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any] | None:
        """The arguments for the formula, or None if this call is not its to take."""
        given = [*zip(self.positional, args, strict=False), *kwargs.items()]
        names = {name: own for name, own in _SYNONYMS.items() if name not in self.accepted}
        named = {names.get(name, name): value for name, value in given if value is not None}
        if "reduction" in self.accepted:
            older = named.pop("size_average", None), named.pop("reduce", None)
            named["reduction"] = reduction_of(named.get("reduction", "mean"), *older)
        fits = len(args) <= len(self.positional) and all(name in self.accepted for name in named)
        tensors = [x for x in named.values() if isinstance(x, Tensor)]
        sizes = [x.numel() for x in tensors if x.is_floating_point() or x.is_complex()]
        fits = fits and len(sizes) > 0 and all(size > 0 for size in sizes)
        return named if fits and (self.only is None or self.only(**named)) else None

    def by_formula(self, named: dict[str, Any]) -> Any:
        """In float32 at least, which also covers what autocast has done for stock."""
        named = mapped(lambda x: x.float() if x.dtype in HALVES else x, named)
        if not autocast_enabled():
            return self.formula(**named)
        device = next(x.device for x in named.values() if isinstance(x, Tensor))
        with torch.autocast(device.type, enabled=False):
            return self.formula(**named)

    def call(self, *args: Any, **kwargs: Any) -> Any:
        """In place of stock's function, for a caller that is not a route."""
        return call_unredirected(None, self._run_if_due, args, kwargs)  # or a scope would take it

    def _run_if_due(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        named = self.named(args, kwargs) if self.is_due() else None
        return self.stock(*args, **kwargs) if named is None else self.run(args, kwargs, named)

    def overwrite(self, args: Sequence[Any], kwargs: dict[str, Any], named: dict[str, Any]) -> Any:
        """`run`, with its result written to the input."""
        x, before = named["input"], named["input"].clone()
        return written_to(x, self.run((before, *args[1:]), kwargs, {**named, "input": before}))

    def run(self, args: Sequence[Any], kwargs: dict[str, Any], named: dict[str, Any]) -> Any:
        if named.get("inplace"):  # only activations without parameters take this
            return self.overwrite((), {}, {"input": named["input"]})
        is_plain = not (transforms_active() or in_forward_mode())
        if self.fault == PLAIN or (self.alone and not is_plain):
            return self.formula(**named)
        if is_plain:
            return self._recorded(self.stock(*args, **kwargs), named)
        values = self.stock(*mapped(Tensor.detach, args), **mapped(Tensor.detach, kwargs))
        carriers = [*_several(self.by_formula(named)), *[None] * len(_several(values))]
        return _like(values, [_grafted(y, carriers[i]) for i, y in enumerate(_several(values))])

    def _recorded(self, results: Any, named: dict[str, Any]) -> Any:
        parts, tensors = [*_several(results)], list[Tensor]()
        live = [i for i, part in enumerate(parts) if part.requires_grad]
        if not live:
            return results
        # A later call may move a norm's running statistics. Stock's node does not mind either.
        named = {name: x.data if _is_running(name, x) else x for name, x in named.items()}
        slots = mapped(lambda x: tensors.append(x) or _Slot(len(tensors) - 1), named)  # type: ignore[func-returns-value]

        def formula(point: Sequence[Tensor]) -> list[Tensor]:
            found = _several(self.by_formula(mapped(lambda at: point[at], slots, _Slot)))
            return [found[i] for i in live]

        joined = Restatement.apply(formula, len(live), *[parts[i] for i in live], *tensors)
        for i, part in zip(live, joined, strict=True):
            parts[i] = part
        return _like(results, parts)


class _Slot(int):
    """Stands for a tensor, which only autograd may keep."""


class Restatement(torch.autograd.Function):
    """Follows stock's node. It takes that node's results, and then the call's tensors."""

    @staticmethod
    def forward(ctx: Any, formula: Any, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.formula = formula
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors[count:])
        return tuple([each.detach() for each in tensors[:count]])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        start, again = 2 + len(cotangents), torch.is_grad_enabled()
        gradients: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        if not (again or in_forward_mode()):
            return None, None, *cotangents, *gradients[start:]
        wanted = [i for i, flag in enumerate(pruning.needed(ctx)[start:]) if flag]
        with torch.enable_grad():
            # The views keep the arguments apart, where one is made from another.
            point = [x.view_as(x) for x in ctx.saved_tensors]
            pairs = [
                (y, c.to(y.dtype).reshape(y.shape))
                for y, c in zip(ctx.formula(point), cotangents, strict=True)
                if c is not None and y.requires_grad
            ]
        if pairs and wanted:
            (ys, cs), inputs = zip(*pairs, strict=True), [point[i] for i in wanted]
            found = torch.autograd.grad(ys, inputs, cs, None, again, materialize_grads=True)
            for i, gradient in zip(wanted, found, strict=True):
                # A polynomial's derivatives stay on the graph when they vanish, as stock's do.
                stays = again and gradient.layout is torch.strided
                gradients[start + i] = gradient + zero(point[i]) if stays else gradient
        return tuple(gradients)


RESTATED: dict[Any, Restated] = {}


def restates(
    fault: int, *functions: Any, only: Any = None, alone: bool = False, stock: Any = None
) -> Callable[[Formula], Formula]:
    """Declares the formula of each function. A name stands for all of torch's spellings of it.

    The formula has stock's names for the arguments that it takes, and a call with any other stays
    as it is. `stock` runs in place of the function.
    """

    def declare(formula: Formula) -> Formula:
        own = [*inspect.signature(formula).parameters]
        for each in functions:
            found = (
                [getattr(s, each, None) for s in _NAMESPACES] if isinstance(each, str) else [each]
            )
            for function in filter(None, found):  # an older torch may lack one
                is_python = inspect.isfunction(function)
                names = [*inspect.signature(function).parameters] if is_python else own
                RESTATED[function] = Restated(
                    stock or function, formula, names, own, fault, only, alone
                )
        return formula

    return declare
