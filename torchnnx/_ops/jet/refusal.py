"""An error that depends on numbers, as an op, so that it is raised in any transform or graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchnnx._base.internals import in_cuda_graph
from torchnnx._core.batching import mapped_first
from torchnnx._core.declare import declare
from torchnnx._core.op import Op


class Refuse(Op[Tensor], name="refuse"):
    """Raises if `condition` holds, with the flagged `names` for the braces in `text`.

    Or else gives a negative zero. Added to a result, that keeps the op in a compiled graph.
    """

    condition: Tensor
    flags: Tensor
    text: str
    names: Sequence[str]

    def allocate(self) -> Tensor:
        return self.condition.new_empty((), dtype=torch.float32)

    def fill(self, result: Tensor) -> None:
        if not in_cuda_graph(result) and self.condition.any():
            flagged = zip(self.names, self.flags.flatten().tolist(), strict=False)
            names = " or ".join(name for name, flag in flagged if flag)
            raise ValueError(self.text.replace("{}", names or "one of its ops"))
        result.fill_(-0.0)

    def batch(self, size: int, dims: Any) -> tuple[Any, int]:
        pairs = zip(self.tensors(), dims.tensors(), strict=True)
        return self.over(*[mapped_first(*pair, size).any(0) for pair in pairs]).expand(size), 0


refuse = declare(Refuse)
