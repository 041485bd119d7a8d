"""The activation functions, one for each row of the table, and `bias_act`."""

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchnnx._base.activation_table import PUBLIC_ROWS, ROWS, Formula, Row, Spec
from torchnnx._base.checks import check_tensor, choice, describe, flag, integer
from torchnnx._base.dtypes import FLOATS, INTEGERS
from torchnnx._base.internals import PLAIN_TYPES, is_captured
from torchnnx._base.results import written_to
from torchnnx._core.gate import DISPATCH, is_plain, way
from torchnnx._core.remembered import remembered
from torchnnx._core.stock import leaves_to_stock, mended
from torchnnx._ops.activation import stock
from torchnnx._ops.activation.channels import channel_add
from torchnnx._ops.activation.pointwise import apply, at, overwrite
from torchnnx._ops.activation.signs import CACHED_BYTES, leaky_relu_with_signs
from torchnnx._ops.activation.spec import as_companion, fusible_spec, make_spec, parameter_value

Activation = str | Callable[[Tensor], Tensor] | None


@remembered(tensors=1)
def checked_activation(
    x: Tensor, name: str, values: Sequence[Any], function: str
) -> tuple[Spec, bool]:
    """The activation, and whether its derivatives had better read signs than x."""
    row = ROWS[name]
    check_tensor(function, "x", x, FLOATS if row.integers is None else FLOATS + INTEGERS)
    spec = make_spec(function, row, values, x)
    has_bytes = type(x) in PLAIN_TYPES and not torch.compiler.is_compiling()
    has_bytes = has_bytes and type(x.numel()) is int  # a captured size may be a variable
    is_leaky = name == "leaky_relu" and spec.parameter is None
    return spec, is_leaky and has_bytes and x.nbytes > CACHED_BYTES


def _in_place(spec: Spec, x: Tensor) -> Tensor:
    fits = spec.parameter is None and is_plain(x) and 0 not in x.stride()
    if fits and (not x.is_inference() or torch.is_inference_mode_enabled()):
        return overwrite(spec.in_place(), x)
    return written_to(x, apply(spec, x.clone()))


def activate(
    name: str, x: Tensor, values: Sequence[Any] = (), inplace: bool = False, function: str = ""
) -> Tensor:
    """Applies the row `name` with its parameters in order. Errors name `function`, or the row."""
    spec, by_signs = checked_activation(x, name, values, function or name)
    bounds = ROWS[name].integers
    inplace = inplace is not False and flag(function or name, "inplace", inplace)
    if bounds is not None and x.dtype in INTEGERS:
        return x.clamp_(*bounds) if inplace else x.clamp(*bounds)
    if leaves_to_stock(x) and stock.has(spec):
        return stock.apply(spec, x, inplace)
    if inplace:
        return _in_place(spec, x)
    if by_signs and x.requires_grad and torch.is_grad_enabled():
        return leaky_relu_with_signs(x, spec.formula.first)
    return apply(spec, x)


def _public_function(row: Row) -> Callable[..., Tensor]:
    name = row.name

    def without_parameters(x: Tensor, *, inplace: bool = False) -> Tensor:
        return activate(name, x, (), inplace)

    def with_one(x: Tensor, first: Any, *, inplace: bool = False) -> Tensor:
        return activate(name, x, (first,), inplace)

    def with_two(x: Tensor, first: Any, second: Any, *, inplace: bool = False) -> Tensor:
        return activate(name, x, (first, second), inplace)

    # Renaming the arguments in the code gives real keywords, at no cost per call.
    template: Any = (without_parameters, with_one, with_two)[len(row.defaults)]
    defaults = dict(row.defaults)
    code = template.__code__.replace(co_name=name, co_varnames=("x", *defaults, "inplace"))
    function = types.FunctionType(
        code, globals(), name, (*defaults.values(),), template.__closure__
    )
    function.__qualname__, function.__kwdefaults__ = name, template.__kwdefaults__
    function.__annotations__ = {"x": Tensor, "inplace": bool, "return": Tensor}
    function.__doc__ = row.doc
    if row.learns:
        function.__doc__ += (
            f"\n\n`{row.defaults[0][0]}` may be a tensor of one element, or of one per channel "
            "on axis 1, which then gets its gradient."
        )
    return function


def _axis(function: str, x: Tensor, dim: int) -> int:
    dim = integer(function, "dim", dim)
    if not -x.ndim <= dim < x.ndim:
        raise ValueError(
            f"{function}: dim is {dim} but x has shape {tuple(x.shape)}; expected one of its axes"
        )
    return dim % x.ndim


def halved_axis(x: Tensor, dim: int) -> int:
    check_tensor("glu", "x", x)
    dim = _axis("glu", x, dim)
    if x.shape[dim] % 2 != 0:
        raise ValueError(f"glu: x has size {x.shape[dim]} along dim {dim}; expected an even size")
    return dim


def glu(x: Tensor, dim: int = -1) -> Tensor:
    """a * sigmoid(b), where a and b are the two halves of `x` along `dim`."""
    dim = halved_axis(x, dim)
    if leaves_to_stock(x):
        return mended(torch.nn.functional.glu)(x, dim)
    # The backward of a split joins the halves, where that of two slices would pad each and add.
    gain, gate = x.split_with_sizes([x.shape[dim] // 2] * 2, dim)
    return at(gate, Formula("sigmoid")).along((gain,))


def _random_slopes(x: Tensor, lower: float, upper: float) -> Tensor:
    """Stock draws a slope per element, but on the CPU a float64 for each one that needs it."""
    if not x.is_cpu:
        return torch.where(x > 0, 1, torch.empty_like(x).uniform_(lower, upper))
    negative = x <= 0
    count = int(negative.sum()) if way((x,)) is not DISPATCH else x.shape[0]
    if way((x,), past_watchers=True) is not DISPATCH and is_captured():
        count = negative.nonzero().shape[0]  # as a size, it may vary between replays
    draws = x.new_empty(count, dtype=torch.float64).uniform_(lower, upper)
    return torch.cat((draws.new_ones(1), draws))[negative.cumsum(0) * negative].to(x.dtype)


def slope_bounds(x: Tensor, lower: float, upper: float) -> tuple[float, float]:
    check_tensor("rrelu", "x", x)
    lower = parameter_value("rrelu", "lower", lower)
    upper = parameter_value("rrelu", "upper", upper)
    if not -torch.inf < lower <= upper < torch.inf:
        raise ValueError(f"rrelu: got {lower=}, {upper=}; expected finite lower <= upper")
    return lower, upper


def rrelu(
    x: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    *,
    inplace: bool = False,
) -> Tensor:
    """`leaky_relu` with slopes drawn from [lower, upper] in training, and their mean otherwise."""
    lower, upper = slope_bounds(x, lower, upper)
    inplace = flag("rrelu", "inplace", inplace)
    if not flag("rrelu", "training", training):
        x = x if inplace else x.contiguous()  # stock's result is contiguous in both modes
        return activate("leaky_relu", x, ((lower + upper) / 2,), inplace, "rrelu")
    point = (x.clone() if inplace else x).contiguous()
    slopes = _random_slopes(point.detach().flatten(), lower, upper).view(x.shape)
    y = at(point, Formula("leaky_relu", 1.0)).along((slopes,))
    return written_to(x, y) if inplace else y


FUNCTIONS: dict[str, Callable[..., Tensor]] = {"glu": glu, "rrelu": rrelu}
for _name, _row in PUBLIC_ROWS.items():
    FUNCTIONS[_name] = FUNCTIONS.get(_row.name) or _public_function(_row)


def check_activation(function: str, activation: Activation) -> None:
    if isinstance(activation, str):
        choice(function, "activation", activation, FUNCTIONS)
    elif activation is not None and (not callable(activation) or isinstance(activation, type)):
        raise TypeError(
            f"{function}: activation must be a name, a module instance, a function or None, "
            f"got {describe(activation)}"
        )


def resolve(
    function: str, activation: Activation, x: Tensor, channels: int
) -> tuple[Spec | None, Callable[[Tensor], Tensor] | None]:
    """An `activation` argument as what a kernel can fuse, or else what to call afterwards."""
    if activation is None:
        return None, None
    spec = fusible_spec(function, activation, x, channels)
    if spec is not None and leaves_to_stock(x) and stock.has(spec):
        return None, functools.partial(stock.apply, spec)
    if spec is not None:
        return spec, None
    check_activation(function, activation)
    return None, FUNCTIONS[activation] if isinstance(activation, str) else activation


def bias_act(
    x: Tensor, bias: Tensor | None = None, activation: Activation = None, *, dim: int = 1
) -> Tensor:
    """activation(x + bias) in one pass, where `bias` has one element per entry of axis `dim`.

    `activation` is a name such as "tanh", an activation module, or any other callable.
    """
    function = "bias_act"
    check_tensor(function, "x", x)
    channels = 1
    if bias is not None or x.ndim > 1 or integer(function, "dim", dim) != 1:
        dim = _axis(function, x, dim)
        channels = x.shape[dim]
    if bias is not None:
        bias = as_companion(function, "bias", bias, x)
        if bias.ndim != 1 or bias.shape[0] != channels:
            raise ValueError(
                f"{function}: bias has shape {tuple(bias.shape)}; expected ({channels},), the size "
                f"of x along dim {dim}"
            )
    spec, afterwards = resolve(function, activation, x, channels)
    if spec is not None:
        return apply(spec, x, bias, dim)
    # A copy, as with a bias: `afterwards`, or the caller, may write to it.
    z = x.clone() if bias is None else channel_add(x, bias, dim)
    return z if afterwards is None else afterwards(z)
