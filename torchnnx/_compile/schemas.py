"""What the compiler needs to know of an op in `torch.ops`."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from torchnnx._base import internals_capture
from torchnnx._core.op import Op

ALLOCATIONS = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")


class Signature(NamedTuple):
    names: tuple[str, ...]
    defaults: tuple[Any, ...]
    positional: int  # how many of the arguments may be given without their names
    has_results: bool
    is_view: bool
    has_effect: bool


def is_op(op: Any) -> bool:
    return isinstance(op, internals_capture.OpOverload)


@functools.cache
def name_of(op: Any) -> str:
    """Without its overload, and without its namespace if that is `aten`. Empty if it is no op."""
    return internals_capture.schema_of(op).name.removeprefix("aten::") if is_op(op) else ""


@functools.cache
def signature_of(op: Any) -> Signature:
    schema = internals_capture.schema_of(op)
    is_known = op.namespace in ("aten", "prims", "torchnnx")
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    # torch keeps a dtype, a layout or a memory format as its number, but takes that number too.
    return Signature(
        tuple([each.name for each in schema.arguments]),
        tuple([each.default_value for each in schema.arguments]),
        sum(not each.kwarg_only for each in schema.arguments),
        bool(schema.returns),
        op.is_view or name_of(op) in ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"),
        is_random or not is_known or schema.is_mutable or not schema.returns,
    )


def all_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    signature = signature_of(op)
    rest = list(zip(signature.names, signature.defaults, strict=True))[len(args) :]
    return [*args, *[kwargs.get(name, default) for name, default in rest]]


def call(op: Any, args: Sequence[Any]) -> Any:
    """Takes all the arguments by position."""
    signature = signature_of(op)
    count = signature.positional
    return op(*args[:count], **dict(zip(signature.names[count:], args[count:], strict=True)))


def _descendants(kind: Any) -> Iterator[Any]:
    for child in kind.__subclasses__():
        yield child
        yield from _descendants(child)


@functools.cache
def declaration_of(op: Any) -> Any:
    """The class that declares one of our ops, or else None."""
    named = {f"torchnnx::{kind.name}": kind for kind in _descendants(Op) if "name" in vars(kind)}
    return named.get(name_of(op))


def declared_call(op: Any, args: Sequence[Any]) -> Any:
    """A call of one of our ops as an instance of its declaration."""
    schema = declaration_of(op).schema
    return schema.make(*schema.parse(tuple(args)))
