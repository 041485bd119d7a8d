"""A small critic and its losses. Run as a script, it is one rank of a distributed training run."""

import datetime
import sys

import torch
from torch import distributed, nn

import torchnnx


def make_critic(inplace=False):
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1),
        nn.LeakyReLU(0.2, inplace),
        nn.MaxPool2d(2),
        nn.Conv2d(4, 4, 3, padding=1),
        nn.ReLU(inplace),
        nn.Conv2d(4, 3, 2),
        nn.LeakyReLU(0.2, inplace),
        nn.Flatten(),
        nn.Linear(12, 1),
    ).double()


def make_images(count=4):
    torch.manual_seed(1)
    return torch.randn(count, 2, 6, 6, dtype=torch.float64)


def scores_and_penalty(critic, images):
    images = images.detach().requires_grad_()
    scores = critic(images)
    (slopes,) = torch.autograd.grad(scores.sum(), images, create_graph=True)
    return scores, (slopes.flatten(1).norm(dim=1) - 1).square().mean()


def train(critic, images, penalized=True):
    optimizer = torch.optim.SGD(critic.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        scores, penalty = scores_and_penalty(critic, images) if penalized else (critic(images), 0)
        (scores.sin().mean() + penalty).backward()
        optimizer.step()
    return [parameter.detach() for parameter in critic.parameters()]


if __name__ == "__main__":
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    folder, rank = sys.argv[1], int(sys.argv[2])
    timeout = datetime.timedelta(minutes=5)
    distributed.init_process_group("gloo", f"file://{folder}/store", timeout, 2, rank)
    images, results = make_images().chunk(2)[rank], []
    for switch in (torchnnx.convert, torchnnx.accelerate):
        results.append(train(nn.parallel.DistributedDataParallel(switch(make_critic())), images))
    # FSDP has no second derivative of its own, so its loss has no penalty.
    sharded = fully_shard(torchnnx.accelerate(make_critic()), mesh=init_device_mesh("cpu", (2,)))
    results.append([each.full_tensor() for each in train(sharded, images, penalized=False)])
    torch.save(results, f"{folder}/{rank}.pt")
    distributed.destroy_process_group()
