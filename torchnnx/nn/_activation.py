"""The activation modules; those that are rows of the table are made from it."""

from typing import Any

from torch import Tensor, nn

from torchnnx._base.activation_table import PUBLIC_ROWS, ROWS, Row
from torchnnx._ops.activation.spec import FUSIBLE_MODULES
from torchnnx.functional._activation import FUNCTIONS, options, signature
from torchnnx.nn._drop_in import DropIn


class GLU(DropIn, nn.GLU):
    """`torch.nn.GLU`, computed by `torchnnx.glu`."""

    def _run(self, input: Tensor) -> Tensor:
        return FUNCTIONS["glu"](input, self.dim)


class PReLU(DropIn, nn.PReLU):
    """`torch.nn.PReLU`, computed by `torchnnx.leaky_relu`."""

    def _run(self, input: Tensor) -> Tensor:
        return FUNCTIONS["prelu"](input, self.weight)


class RReLU(DropIn, nn.RReLU):
    """`torch.nn.RReLU`, computed by `torchnnx.rrelu`."""

    def _run(self, input: Tensor) -> Tensor:
        return FUNCTIONS["rrelu"](input, self.lower, self.upper, self.training, self.inplace)


def _forward(row: Row) -> Any:
    function, names = FUNCTIONS[row.name], tuple(options(row))

    def forward(self: nn.Module, input: Tensor) -> Tensor:
        return function(input, **{name: getattr(self, name) for name in names})

    return forward


def _drop_in(row: Row, name: str) -> type[nn.Module]:
    stock = getattr(nn, name)
    if issubclass(stock, nn.Hardtanh):  # nn.ReLU6 is one, and obeys its bounds
        row = ROWS["hardtanh"]
    doc = f"`torch.nn.{name}`, computed by `torchnnx.{row.name}`."
    return type(name, (DropIn, stock), {"__doc__": doc, "_run": _forward(row)})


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

    def extra_repr(self: nn.Module) -> str:
        shown = [option for option in defaults if option != "inplace" or self.inplace]
        return ", ".join(f"{option}={getattr(self, option)!r}" for option in shown)

    __init__.__signature__ = constructor  # type: ignore[attr-defined]
    methods = {"__init__": __init__, "forward": _forward(row), "extra_repr": extra_repr}
    return type(name, (nn.Module,), {"__doc__": f"`torchnnx.{row.name}`: {row.doc}", **methods})


MODULES: dict[str, type[nn.Module]] = {"GLU": GLU, "PReLU": PReLU, "RReLU": RReLU}
FUSIBLE_MODULES[PReLU] = "leaky_relu"
for _name, _row in PUBLIC_ROWS.items():
    if _name == _row.name:
        _module = _drop_in(_row, _row.module) if _row.module else _without_namesake(_row)
        MODULES[_module.__name__], FUSIBLE_MODULES[_module] = _module, _name
