"""One rank of a distributed run that trains a compiled critic, in three ways."""

import datetime
import sys

import pytest
import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

import torchnnx
from support.compiled import captures
from support.critic import make_critic, make_images, train

folder, rank = sys.argv[1], int(sys.argv[2])
distributed.init_process_group(
    "gloo", f"file://{folder}/store", datetime.timedelta(minutes=5), 2, rank
)
images, compile = make_images().chunk(2)[rank], torchnnx.compile(strict=True)

models = [
    DistributedDataParallel(compile(make_critic())),
    compile(DistributedDataParallel(make_critic())),
]
results = [train(model, images) for model in models]
assert [len(captures(model.module)) for model in models] == [1, 1]

wrapped = DistributedDataParallel(make_critic())
called = torchnnx.compile(lambda x: wrapped(x))
called.parameters = wrapped.parameters
with pytest.warns(torchnnx.CompileWarning, match="DistributedDataParallel"):
    results.append(train(called, images))

torch.save(results, f"{folder}/{rank}.pt")
distributed.destroy_process_group()
