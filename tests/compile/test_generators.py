"""A draw from Python's or NumPy's generators is noticed, even if it leaves them as they were."""

import copy
import random

import numpy as np
import pytest
import torch
from support.compiled import compare, rand, replays


def peeking(get, draw, put):
    def peek():
        state, number = get(), draw()
        put(state)
        return number

    return peek, draw


def by_module():
    def peek():
        state, number = np.random.get_state(), np.random.rand()
        np.random.set_state(state)
        return number

    return peek, np.random.rand


def by_methods():
    own = random.Random(1)

    def peek():
        state, number = own.getstate(), own.random()
        own.setstate(state)
        return number

    return peek, own.random


def by_bit_generator():
    own = np.random.default_rng(1)

    def peek():
        state, number = own.bit_generator.state, own.random()
        own.bit_generator.state = state
        return number

    return peek, own.random


def by_state_alone():
    bits = np.random.PCG64(1)
    return lambda: bits.state["state"]["state"] % 1000, bits.random_raw


PEEKS = {
    "module": by_module,
    "methods": by_methods,
    "bit generator": by_bit_generator,
    "state alone": by_state_alone,
    "NumPy's functions": lambda: peeking(np.random.get_state, np.random.rand, np.random.set_state),
    "Python's functions": lambda: peeking(random.getstate, random.random, random.setstate),
    "position": lambda: (
        lambda: np.random.get_bit_generator().state["state"]["pos"],
        np.random.rand,
    ),
}


@pytest.mark.parametrize("name", PEEKS)
def test_a_state_that_is_read_is_guarded(name):
    def scenario(wrap):
        random.seed(0), np.random.seed(0)
        peek, draw = PEEKS[name]()
        f = wrap(lambda x: x * peek())
        for _ in range(3):
            yield f(rand(2)), f(rand(2)), draw()

    compare(scenario, count=3)


@pytest.mark.parametrize("module", [np.random, random])
@pytest.mark.parametrize("is_renamed", [False, True])
def test_a_seed_that_happens_to_leave_the_state_as_it_was(module, is_renamed):
    def scenario(wrap):
        start, draw = module.seed, module.random

        def by_name(x):
            module.seed(0)
            return x * module.random()

        def renamed(x):
            start(0)
            return x * draw()

        f = wrap(seeded := renamed if is_renamed else by_name)
        yield seeded(1.0), f(rand(2)), draw(), f(rand(2)), draw()

    compare(scenario, refusal="random numbers")


NEW = {
    "spawned": (lambda: np.random.default_rng(1), lambda parent: parent.spawn(1)[0].random()),
    "spawned seeds": (
        lambda: np.random.SeedSequence(1),
        lambda parent: np.random.default_rng(parent.spawn(1)[0]).random(),
    ),
    "copied": (lambda: random.Random(1), lambda parent: copy.copy(parent).random()),
    "unseeded": (object, lambda _: 0 * random.Random().random()),
}


@pytest.mark.parametrize("name", NEW)
def test_a_new_generator_that_may_differ_in_each_call(name):
    def scenario(wrap):
        make, draw = NEW[name]
        f, parent = wrap(lambda x, parent: x * draw(parent)), make()
        for _ in range(3):
            yield f(rand(2), parent)

    compare(scenario, refusal="random numbers")


@replays(count=1)
def test_generators_that_it_leaves_alone_or_makes_from_a_seed(wrap):
    own = np.random.default_rng(1)

    @wrap
    def f(x, is_noisy):
        noise = own.random() + np.random.rand() + random.random() if is_noisy else 0
        return x * random.Random(2).random() + noise

    for _ in range(3):
        own.random(), np.random.rand(), random.random()
        yield f(rand(2), False)


def test_a_hook_that_seeds_and_draws_in_a_recorded_pass():
    scale = rand(3)

    def noisy(gradient):
        np.random.seed(0)
        return gradient * scale * np.random.rand()

    def scenario(wrap):
        @wrap
        def f(x):
            (y := x.exp()).register_hook(noisy)
            return y.sin().sum()

        np.random.seed(1)
        x = rand(3, requires_grad=True)
        yield torch.autograd.grad(f(x), x, create_graph=True), np.random.rand()

    compare(scenario, refusal="NumPy's random numbers")
