"""A module for each row of the table of activations, including those that stock lacks."""

from typing import Any

from torch import Tensor, nn

from torchnnx._base.activation_table import PUBLIC_ROWS, Row
from torchnnx._ops.activation.spec import FUSIBLE_MODULES
from torchnnx.functional._activation import options, signature
from torchnnx.functional._stand_in import FUNCTIONS
from torchnnx.nn._drop_in import MODULES as DROP_INS


def _without_namesake(row: Row) -> type[nn.Module]:
    name, defaults = row.name.title().replace("_", ""), options(row)
    constructor = signature(defaults, "self")

    def __init__(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        nn.Module.__init__(self)
        try:
            given = constructor.bind(self, *args, **kwargs).arguments
        except TypeError as error:
            raise TypeError(f"{name}: {error}; expected at most {list(defaults)}") from None
        for option, default in defaults.items():
            setattr(self, option, given.get(option, default))

    def forward(self: nn.Module, input: Tensor) -> Tensor:
        return FUNCTIONS[row.name](input, **{option: getattr(self, option) for option in defaults})

    def extra_repr(self: nn.Module) -> str:
        shown = [option for option in defaults if option != "inplace" or self.inplace]
        return ", ".join(f"{option}={getattr(self, option)!r}" for option in shown)

    __init__.__signature__ = constructor  # type: ignore[attr-defined]
    methods = {"__init__": __init__, "forward": forward, "extra_repr": extra_repr}
    return type(name, (nn.Module,), {"__doc__": f"`torchnnx.{row.name}`: {row.doc}", **methods})


MODULES: dict[str, type[nn.Module]] = {}
for _name, _row in PUBLIC_ROWS.items():
    if _name == _row.name:
        _module = DROP_INS[_row.module] if _row.module else _without_namesake(_row)
        MODULES[_module.__name__], FUSIBLE_MODULES[_module] = _module, _name
FUSIBLE_MODULES[DROP_INS["PReLU"]] = "leaky_relu"
