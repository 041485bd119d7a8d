"""Ways to send the Taylor engine down a path that a small function would not take."""

import torch

from torchnnx.diff import batched, rows, sparse, tiles


def hooked(x):
    """The same numbers, with a hook, so that nested autograd does all the work."""
    h = x * 1
    h.register_hook(torch.clone)
    return h


def use_smallest_tiles(monkeypatch):
    monkeypatch.setattr(tiles, "_SMALL", 0)
    monkeypatch.setattr(tiles, "_SHARE_OF_TAPE", 0)


def use_dense_jets(monkeypatch):
    monkeypatch.setattr(sparse, "_FEWEST_DIRECTIONS", 1000)


def use_reverse_passes(monkeypatch):
    """For the batched Jacobian and Hessian."""
    monkeypatch.setattr(batched, "_FEW_CHANNELS", 0)


def forbid_testing_the_rows(monkeypatch):
    """So that the rules have to follow them."""
    monkeypatch.delattr(rows, "checked_rows")
