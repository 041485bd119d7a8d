"""The activations, and their channel sum, in torch's ops."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchnnx._base.activation_table import ROWS
from torchnnx._base.dtypes import widened
from torchnnx._base.layout import along
from torchnnx._kernels.composed.activation_formulas import BY_PARAMETER, FORMULAS


def _widest(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_mps else tensor.double()


def activation(
    result: Tensor,
    x: Tensor,
    bias: Tensor | None,
    parameter: Tensor | None,
    multipliers: Sequence[Tensor | None],
    name: str,
    first: float,
    second: float,
    dim: int,
    order: int,
    parameter_order: int,
) -> None:
    z = widened(x) if bias is None else widened(x) + along(bias, dim, x.ndim)
    # A kink has to lie where it does in the dtype that the kernels compute in.
    p = z.new_full((), first) if parameter is None else along(parameter, dim, x.ndim)
    second = torch.tensor(second, dtype=z.dtype, device="cpu").item()
    if parameter_order > 0:
        derivative = BY_PARAMETER[name](parameter_order, order, _widest(z), _widest(p))
    else:
        derivative = FORMULAS[name](order, _widest(z), _widest(p), second)
    product = derivative
    for multiplier in multipliers:
        product = product if multiplier is None else product * multiplier
    masks = order > 0 and name in ROWS and ROWS[name].degree <= 2 and not ROWS[name].learns
    result.copy_(product.masked_fill(derivative == 0, 0) if masks else product)


def channel_sum(result: Tensor, x: Tensor, dim: int) -> None:
    result.copy_(_widest(x).movedim(dim, 0).unsqueeze(-1).flatten(1).sum(1))
