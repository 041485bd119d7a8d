"""RNN, GRU and LSTM, step by step.

Stock's fused kernels have no forward rule, cuDNN's no second derivative, and its cells write to
tensors that `vmap` has not mapped.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchnnx._base.internals import in_forward_mode, transforms_active
from torchnnx._core.restated import FORWARD, REVERSE, restates

State = Sequence[Tensor]  # h, and an LSTM's c
Cell = Callable[[Tensor, Tensor, State], State]  # of the products with the input and with h


def _lstm(x: Tensor, h: Tensor, state: State) -> State:
    admit, keep, new, show = (x + h).chunk(4, -1)
    c = keep.sigmoid() * state[1] + admit.sigmoid() * new.tanh()
    return show.sigmoid() * c.tanh(), c


def _gru(x: Tensor, h: Tensor, state: State) -> State:
    (x_reset, x_keep, x_new), (h_reset, h_keep, h_new) = x.chunk(3, -1), h.chunk(3, -1)
    new = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
    return [new + (x_keep + h_keep).sigmoid() * (state[0] - new)]


_CELLS: dict[str, Cell] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda x, h, _: [(x + h).tanh()],
    "rnn_relu": lambda x, h, _: [(x + h).relu()],
}


def _one_way(
    cell: Cell, x: Tensor, sizes: list[int], state: State, weights: State, is_reversed: bool
) -> tuple[Tensor, State]:
    """`x` has the rows of all steps. Each step has the first `size` sequences of the batch."""
    w_ih, w_hh, *rest = weights
    b_ih, b_hh = rest[:2] if len(rest) > 1 else (None, None)
    steps, outputs = F.linear(x, w_ih, b_ih).split(sizes), []
    for step in steps[:: -1 if is_reversed else 1]:
        size = step.shape[0]
        is_all = size == state[0].shape[0]
        live = state if is_all else [each[:size] for each in state]
        h, *c = cell(step, F.linear(live[0], w_hh, b_hh), live)
        live = [F.linear(h, rest[-1]) if len(rest) % 2 else h, *c]
        state = live if is_all else [torch.cat([a, state[i][size:]]) for i, a in enumerate(live)]
        outputs.append(live[0])
    return torch.cat(outputs[:: -1 if is_reversed else 1]), state


def _layers(
    cell: Cell,
    x: Tensor,
    sizes: list[int],
    hx: Any,
    params: State,
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
) -> tuple[Tensor, ...]:
    ways, finals = 1 + bidirectional, list[State]()
    count = len(params) // (num_layers * ways)
    for layer in range(num_layers):
        x, outputs = F.dropout(x, dropout, train) if layer else x, list[Tensor]()
        for i in range(layer * ways, (layer + 1) * ways):
            start = [each[i] for each in ([hx] if isinstance(hx, Tensor) else hx)]
            y, final = _one_way(cell, x, sizes, start, params[i * count :][:count], i % ways == 1)
            outputs, finals = [*outputs, y], [*finals, final]
        x = torch.cat(outputs, 1)
    return x, *[torch.stack(each) for each in zip(*finals, strict=True)]


def _network(
    cell: Cell,
    input: Tensor,
    hx: Any,
    params: Any,
    has_biases: Any,
    num_layers: Any,
    dropout: Any,
    train: Any,
    bidirectional: Any,
    batch_first: Any,
) -> tuple[Tensor, ...]:
    options = has_biases, num_layers, dropout, train, bidirectional
    if not isinstance(has_biases, bool):  # packed: the batch sizes come second, and the rest later
        return _layers(cell, input, hx.tolist(), params, *options, batch_first)
    x = input.transpose(0, 1) if batch_first else input
    y, *finals = _layers(cell, x.flatten(0, 1), [x.shape[1]] * x.shape[0], hx, params, *options)
    y = y.unflatten(0, x.shape[:2])
    return y.transpose(0, 1) if batch_first else y, *finals


def _is_at_fault(
    input: Tensor,
    has_biases: Any,
    num_layers: Any,
    dropout: Any,
    train: Any,
    bidirectional: Any,
    **_: Any,
) -> bool:
    """In plain reverse mode only cuDNN is, and its dropout masks cannot be drawn again."""
    if not isinstance(has_biases, bool):
        num_layers, dropout, train = dropout, train, bidirectional
    draws = train and dropout > 0 and num_layers > 1
    return transforms_active() or in_forward_mode() or (has_fused_kernels(input) and not draws)


def has_fused_kernels(input: Tensor) -> bool:
    return not input.is_cpu


def _step(
    cell: Cell,
    input: Tensor,
    hx: Any,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Any = None,
    b_hh: Any = None,
) -> Any:
    state = [hx] if isinstance(hx, Tensor) else hx
    found = cell(F.linear(input, w_ih, b_ih), F.linear(state[0], w_hh, b_hh), state)
    return found[0] if isinstance(hx, Tensor) else tuple(found)


for _name, _cell in _CELLS.items():
    restates(REVERSE, _name, only=_is_at_fault, alone=True)(functools.partial(_network, _cell))
    restates(FORWARD, _name + "_cell", alone=True)(functools.partial(_step, _cell))
