"""Trains one DeepXDE model twice on the Korteweg-de Vries equation, and compares the times.

The first run has the usual residual, and the second takes its derivatives from `partials`. Nothing
else changes. Needs `pip install deepxde`; run it with DDE_BACKEND=pytorch.
"""

import argparse
import time

import deepxde as dde
import numpy as np

import torchnnx


def usual(net):
    def pde(x, u):
        u_x, u_t = dde.grad.jacobian(u, x, j=0), dde.grad.jacobian(u, x, j=1)
        u_xxx = dde.grad.hessian(u_x, x, i=0, j=0)
        return u_t + u * u_x + 0.0025 * u_xxx

    return pde


def with_partials(net):
    def pde(x, _):
        u, u_t, u_x, u_xxx = torchnnx.partials(net, x.detach(), "", "t", "x", "xxx", names="xt")
        return u_t + u * u_x + 0.0025 * u_xxx

    return pde


def train(residual, steps, points):
    """The last losses, and the seconds that training took."""
    dde.config.set_random_seed(0)
    net = dde.nn.FNN([2, 50, 50, 50, 50, 1], "tanh", "Glorot normal")
    domain = dde.geometry.GeometryXTime(dde.geometry.Interval(-1, 1), dde.geometry.TimeDomain(0, 1))
    start = dde.icbc.IC(domain, lambda x: np.cos(np.pi * x[:, :1]), lambda _, at_start: at_start)
    ends = dde.icbc.PeriodicBC(domain, 0, lambda _, on_boundary: on_boundary)
    data = dde.data.TimePDE(domain, residual(net), [start, ends], points, 64, 128)
    model = dde.Model(data, net)
    model.compile("adam", lr=1e-3)
    began = time.perf_counter()
    history, _ = model.train(iterations=steps, display_every=max(steps // 4, 1))
    return history.loss_train[-1], time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--points", type=int, default=4096)
    options = parser.parse_args()
    (_, before), (_, after) = (
        train(f, options.steps, options.points) for f in (usual, with_partials)
    )
    print(f"usual {before:.1f} s, with partials {after:.1f} s: {before / after:.1f} times as fast")


if __name__ == "__main__":
    main()
