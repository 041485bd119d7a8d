"""Imported only while Dynamo traces, since importing Dynamo takes seconds."""

import torch

from torchnnx.diff import rows

# It reads autograd's graph, which Dynamo cannot, but which the tracers after it can.
checked_rows = torch.compiler.allow_in_graph(rows.checked_rows)
