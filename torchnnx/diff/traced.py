"""What reads autograd's graph in compiled code: Dynamo cannot, but it can leave that to others.

Imported only while Dynamo traces, since importing Dynamo takes seconds.
"""

import torch
from torch import Tensor

from torchnnx.diff import graph, rows

checked_rows = torch.compiler.allow_in_graph(rows.checked_rows)


@torch.compiler.allow_in_graph
def _foreign_functions(y: Tensor) -> Tensor:
    """Their count, as a size, which is all that Dynamo knows of a result."""
    nodes = graph.nodes([y.grad_fn])
    return torch.empty(sum(map(graph.is_foreign_function, nodes)), device="cpu")


@torch.compiler.disable(reason="compiled, the backward of an autograd.Function has no derivatives")
def _break_the_graph() -> None:
    pass


def leave_functions_to_eager_mode(y: Tensor) -> None:
    if _foreign_functions(y).numel() > 0:
        _break_the_graph()
