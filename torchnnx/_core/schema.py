"""A declaration's fields as a `torch.library` schema, and its arguments in that form and back.

Our own calls pass related options as one NamedTuple, and a window as a `Window`. A schema has
neither: it lists a group's members one by one, and a window as a list of numbers.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Annotated, Any, TypeAlias

from torch import Tensor

from torchnnx._base.window import Window, window_of_numbers
from torchnnx._core.remembered import remembered

Size: TypeAlias = Annotated[int, "symbolic under torch.compile"]
TensorList: TypeAlias = Sequence[Tensor | None]

_LISTS = {TensorList: "Tensor?[]", Sequence[Tensor]: "Tensor[]"}  # only as an op's last tensors
_TENSORS: dict[Any, str] = {Tensor: "Tensor", Tensor | None: "Tensor?", **_LISTS}
_SCALARS = {int: "int", Size: "SymInt", float: "float", bool: "bool", str: "str"}
_TYPES: dict[Any, str] = {
    **_TENSORS,
    **_SCALARS,
    **{Sequence[kind]: f"{name}[]" for kind, name in _SCALARS.items()},  # type: ignore[valid-type]
    Window: "SymInt[]",
    tuple[Tensor, Tensor]: "(Tensor, Tensor)",
    list[Tensor]: "Tensor[]",
    tuple[Tensor, ...]: "Tensor[]",
}


class Schema:
    """`args` are an op's arguments with their list spread out, since autograd looks no deeper.

    `flat` are those of `torch.ops.torchnnx.<name>`.
    """

    def __init__(self, op: Any) -> None:
        fields = {field.name: field.type for field in dataclasses.fields(op)}
        self.tensor_names = tuple(name for name, kind in fields.items() if kind in _TENSORS)
        self.option_names = tuple(fields)[len(self.tensor_names) :]
        self.tensors = slice(-len(self.option_names) or None)  # of `args`
        self.options = slice(-len(self.option_names) or len(fields), None)
        names = enumerate(self.tensor_names)
        self.unsaved = [i for i, name in names if name in op.unsaved or (i == 0 and op.is_linear)]
        has_list = fields[self.tensor_names[-1]] in _LISTS
        self.list_at = len(self.tensor_names) - 1 if has_list else None
        self.make: Callable[..., Any] = op
        if self.list_at is not None:
            self.make = lambda *args: op(*self._gathered(args), *args[self.options])

        members = {name: fields[name] for name in self.tensor_names}
        self._groups: list[tuple[Any, int, int]] = []  # each option's class and place in `flat`
        for name in self.option_names:
            group: Any = None if fields[name] in _TYPES else fields[name]
            start = len(members)
            members.update({name: fields[name]} if group is None else group.__annotations__)
            self._groups.append((group, start, len(members)))
        self._windows = [i for i, kind in enumerate(members.values()) if kind is Window]
        self._options = remembered(tensors=0)(self._grouped)
        arguments = ", ".join(f"{_TYPES[kind]} {name}" for name, kind in members.items())
        self.text = f"{op.name}({arguments}) -> {_TYPES[op.allocate.__annotations__['return']]}"

    def _gathered(self, args: Sequence[Any]) -> list[Any]:
        tensors, at = list(args[self.tensors]), self.list_at
        return tensors if at is None else [*tensors[:at], tensors[at:]]

    def spread(self, fields: tuple[Any, ...]) -> tuple[Any, ...]:
        at = self.list_at
        return fields if at is None else (*fields[:at], *fields[at], *fields[at + 1 :])

    def flatten(self, args: Sequence[Any]) -> list[Any]:
        flat = self._gathered(args)
        for option, (group, _, _) in zip(args[self.options], self._groups, strict=True):
            flat.extend([option] if group is None else option)
        for i in self._windows:
            flat[i] = flat[i].numbers()
        return flat

    def parse(self, flat: tuple[Any, ...]) -> tuple[Any, ...]:
        count = len(self.tensor_names)
        return self.spread(flat[:count]) + self._options(*flat[count:])

    def _grouped(self, *options: Any) -> tuple[Any, ...]:
        flat: list[Any] = [*self.tensor_names, *options]
        for i in self._windows:
            flat[i] = window_of_numbers(flat[i])
        return tuple(
            flat[a] if group is None else group(*flat[a:b]) for group, a, b in self._groups
        )
