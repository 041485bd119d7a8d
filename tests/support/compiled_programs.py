"""Runs a drawn program compiled and uncompiled, several times.

Between the calls its data change, and at times its sizes and the Python state that it reads. The
compiled part is the whole program, or else only its forward pass.
"""

import contextlib
import functools
import random
import types
import warnings
from dataclasses import replace

import torch

import torchnnx
from support.compiled import captures
from support.helpers import DEVICE
from support.op_cases import pattern
from support.programs import SPELLED, TOP_LEVEL, Program
from torchnnx._compile.state.walk import Opaque

SCALE = 1.0


@functools.cache
def takes_any_rows(case):
    (_, *rest), *others = case.shapes
    try:
        case.ours(*replace(case, shapes=((7, *rest), *others)).inputs())
    except (RuntimeError, ValueError):
        return False
    return True


def with_rows(case, rows):
    (_, *rest), *others = case.shapes
    return ((rows, *rest), *others)


class Repeatable(Program):
    """Its leaves are given, and its choices are those of a rehearsal, which has no `data`."""

    def __init__(self, seed, is_spelled, world, rows=None, data=None):
        self.draw, self.side, self.world = random.Random(seed), "ours", world
        self.cases, self.rows, self.data = TABLES[is_spelled].groups, rows, data
        self.choices = [] if data is None else list(world.choices)
        self.leaves, self.values, self.retained = [], [], []
        self.observed, self.steps = {}, []
        self.is_reentrant = self.draw.random() < 0.1 and world.is_whole
        self.branches = self.draw.random() < 0.05

    def decide(self, question):
        if self.data is None:
            self.choices.append(question())
            return self.choices[-1]
        return self.choices.pop(0)

    def shapes_of(self, case):
        may_vary = self.rows and self.decide(lambda: takes_any_rows(case))
        return with_rows(case, self.rows) if may_vary else case.shapes

    def new_leaf(self, shape, requires_grad):
        if self.data is None:
            return torch.randn(shape, dtype=torch.float64, device=DEVICE).requires_grad_(
                requires_grad
            )
        return self.data[len(self.leaves)]

    def tamed(self, value):
        world = self.world
        value = value * SCALE + world.shifts[-1]
        if self.branches and value.flatten()[0] > 0:
            value = value * torch.full((), 0.5, dtype=value.dtype)
        if world.options["drops"]:
            value = torch.nn.functional.dropout(value, 0.2)
        return 3 * world.layer(value).sin() + pattern(value, 0.3) / 7

    def watch(self, value):
        """A hook that outlives the call cannot write to the call's own objects."""
        if self.world.is_whole:
            super().watch(value)
        elif self.draw.random() < 0.05 and value.requires_grad:
            self.steps.append("scaling hook")
            value.register_hook(lambda gradient: None if gradient is None else gradient * 2)

    def scales(self, tensors):
        return [4 + each.detach().abs().max() for each in tensors]


CHANGES = [
    lambda world: globals().update(SCALE=2 - SCALE / 2),
    lambda world: world.shifts.append(0.25),
    lambda world: world.options.update(drops=not world.options["drops"]),
    lambda world: setattr(world, "layer", torch.nn.Softsign()),
    lambda world: world.layer.register_forward_hook(lambda _, __, y: y * 0.75),
]


class Cases(Opaque):
    """The table never changes, and walking it would take longer than the rest of a capture."""

    def __init__(self, cases):
        self.groups = Program(0, "ours", [], cases).cases


TABLES = {False: Cases(TOP_LEVEL), True: Cases(SPELLED)}


class Calls:
    """The calls of one program."""

    def __init__(self, seed):
        draw, self.seed = random.Random(f"calls {seed}"), seed
        self.is_spelled, self.is_whole = draw.random() < 0.5, draw.random() < 0.75
        self.change = draw.choice(CHANGES) if draw.random() < 0.1 else None
        self.rows = (7, 11, 13) if draw.random() < 0.02 else (None,) * (3 if self.change else 2)
        self.rehearsals = {}
        for rows in dict.fromkeys(self.rows):
            program = Repeatable(seed, self.is_spelled, self.new_world(), rows)
            with torchnnx.accelerated():
                program.run()
            self.rehearsals[rows] = program

    def new_world(self):
        globals().update(SCALE=1.0)
        state = {"shifts": [0.0], "options": {"drops": False}, "layer": torch.nn.Identity()}
        return types.SimpleNamespace(**state, is_whole=self.is_whole)

    def run(self, wrap):
        """The compiled function, and what each call lets its author see."""
        seed, is_spelled, world, seen = self.seed, self.is_spelled, self.new_world(), []

        @wrap
        def f(data, like):
            program = Repeatable(seed, is_spelled, world, like is not None and len(like), data)
            if world.is_whole:
                return {name: x if x is None else x.detach() for name, x in program.run().items()}
            program.forward()
            return program.values, program.draw.getstate(), program.choices, program.leaves

        for call, rows in enumerate(self.rows):
            if call == 2 and self.change:
                self.change(world)
            rehearsal = self.rehearsals[rows]
            world.choices = rehearsal.choices
            torch.manual_seed(seed + call)
            data = [torch.randn_like(x).requires_grad_(x.requires_grad) for x in rehearsal.leaves]
            observed = f(data, rows and torch.empty(rows))
            if not self.is_whole:
                rest = Repeatable(seed, is_spelled, world, rows, data)
                rest.values, state, rest.choices, rest.leaves = observed
                rest.draw.setstate(state)
                observed = rest.differentiate()
            seen.append({**observed, "next draw": torch.rand(()), **dict(enumerate(data))})
        return f, seen


@contextlib.contextmanager
def in_float64():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@in_float64()
def compare(seed):
    """Returns the warning, if the program was refused."""
    calls = Calls(seed)
    _, expected = calls.run(torchnnx.accelerated())
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", torchnnx.CompileWarning)
            compiled, actual = calls.run(torchnnx.compile)
        for call, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
            for name in got.keys() | wanted.keys():
                assert_close(got.get(name), wanted.get(name), f"call {call}, {name}")
    except (AssertionError, RuntimeError) as error:
        steps = calls.rehearsals[calls.rows[0]].steps
        raise AssertionError(f"program {seed}: {', '.join(steps)}") from error
    texts = [str(each.message) for each in caught if each.category is torchnnx.CompileWarning]
    assert texts or captures(compiled)
    return texts[0] if texts else None


def assert_close(got, wanted, name):
    assert (got is None) == (wanted is None), f"{name} is {got} for {wanted}"
    if got is not None:
        assert got.requires_grad == wanted.requires_grad, name
        scale = max(1.0, float(wanted.detach().abs().max()))
        torch.testing.assert_close(
            got, wanted, rtol=0, atol=1e-8 * scale, msg=lambda m: f"{name}: {m}"
        )
