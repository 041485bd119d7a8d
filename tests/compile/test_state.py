"""The next call sees a change to anything that the function has read."""

import builtins
import collections
import contextvars
import ctypes
import dataclasses
import enum
import functools
import operator
import os
import sys
import threading
import types

import numpy as np
import pytest
import torch
from support.compiled import compare, rand, replays
from support.helpers import mlp
from torch import nn
from torch.nn import functional

SCALE = 1.0
VARIABLE = contextvars.ContextVar("scale")


class Mode(enum.Enum):
    A, B = 1.5, 2.5


class Plain:
    by_class = 1.0

    @property
    def computed(self):
        return self.hidden * 2

    def __getitem__(self, key):
        return self.hidden


class Child(Plain):
    pass


class Slotted:
    __slots__ = ("value",)


class Delegating:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


@dataclasses.dataclass
class Options:
    value: float = 1.0


def helper(scale=1.0):
    return scale


def holding(holder, name="value"):
    setattr(holder, name, 1.0)
    return holder, functools.partial(setattr, holder, name)


def by_item(holder, key, read):
    return lambda: read(holder), functools.partial(operator.setitem, holder, key)


def by_attribute(holder, read, name="value"):
    holder, write = holding(holder, name)
    return lambda: read(holder), write


def by_cell(_):
    value = 1.0

    def write(new):
        nonlocal value
        value = new

    return lambda: value, write


def by_cached(_):
    read, write = by_cell(None)
    return functools.lru_cache(0)(read), write


def by_default(patch):
    return helper, lambda value: patch.setattr(helper, "__defaults__", (value,))


def by_set(_):
    members = {1.0}
    return lambda: sum(members), members.add


def by_length(_):
    items = []
    return lambda: len(items), items.append


def by_order(_):
    items = collections.OrderedDict(a=1.0, b=2.0)
    return lambda: next(iter(items.values())), lambda _: items.move_to_end(next(iter(items)))


def by_absence(_):
    holder = Plain()
    return lambda: getattr(holder, "late", 0.0), functools.partial(setattr, holder, "late")


def by_shadowing(_):
    holder = Child()
    return lambda: holder.by_class, functools.partial(setattr, holder, "by_class")


def by_class(kind, patch):
    holder = Child()
    return lambda: holder.by_class, lambda value: patch.setattr(kind, "by_class", value, False)


def by_identity(_):
    pair = [Plain(), Plain()]

    def write(_):
        pair[1] = Plain() if pair[0] is pair[1] else pair[0]

    return lambda: 1.0 + (pair[0] is pair[1]), write


def by_delegation(_):
    inner, write = holding(Plain())
    outer = Delegating(inner)
    return lambda: outer.value, write


def by_tensor_values(read):
    tensor = torch.ones(2, dtype=torch.float64)
    return lambda: read(tensor), tensor.fill_


def by_shared_array(_):
    array = np.ones(1)
    tensor = torch.from_numpy(array)
    return lambda: tensor, array.fill


def by_import(patch):
    module = types.ModuleType("made_up_settings")
    patch.setitem(sys.modules, module.__name__, module)

    def read():
        from made_up_settings import value

        return value

    return read, holding(module)[1]


def by_context(_):
    VARIABLE.set(1.0)
    return lambda: VARIABLE.get(), VARIABLE.set


def by_enum(_):
    modes = [Mode.A]
    return lambda: modes[0].value, lambda _: modes.__setitem__(0, Mode(4 - modes[0].value))


def by_environment(patch):
    patch.setenv("A_SCALE", "1")
    return lambda: float(os.getenv("A_SCALE")), lambda value: patch.setenv("A_SCALE", str(value))


class Lengthless(tuple):
    def __len__(self):
        raise NotImplementedError


def by_odd_tuple(_):
    held = Lengthless([[1.0]])
    return lambda: held[0][0], functools.partial(operator.setitem, held[0], 0)


def by_member(kind):
    member, write = holding(Plain())
    members = kind([member])
    return lambda: sum(each.value for each in members), write


def by_vars_of_an_item(_):
    member, write = holding(Plain())
    table = {"key": member}
    return lambda: sum(vars(table["key"]).values()), write


def by_cleared_cache(_):
    read, write = by_cell(None)
    cached = functools.cache(read)
    return lambda: cached(), lambda value: (write(value), cached.cache_clear())


def by_sys_modules(patch):
    _, write = by_import(patch)
    return lambda: sys.modules["made_up_settings"].value, write


def by_builtin(patch):
    patch.setattr(builtins, "a_scale", 1.0, raising=False)
    return lambda: a_scale, functools.partial(setattr, builtins, "a_scale")  # noqa: F821


WAYS = {
    "member": lambda _: by_member(set),
    "frozen member": lambda _: by_member(frozenset),
    "vars of an item": by_vars_of_an_item,
    "cleared cache": by_cleared_cache,
    "sys.modules": by_sys_modules,
    "format": lambda _: by_attribute(Plain(), lambda each: float("{0.value}".format(each))),  # noqa: UP030, UP032
    "builtin": by_builtin,
    "ctypes": lambda _: by_attribute(ctypes.c_double(), lambda each: each.value),
    "odd tuple": by_odd_tuple,
    "global": lambda patch: (lambda: SCALE, functools.partial(patch.setitem, globals(), "SCALE")),
    "cell": by_cell,
    "cell behind C": by_cached,
    "default": by_default,
    "list": lambda _: by_item([1.0], 0, lambda each: each[0]),
    "dict": lambda _: by_item({"a": 1.0}, "a", lambda each: each["a"]),
    "new key": lambda _: by_item({}, "a", lambda each: each.get("a", 0.0)),
    "deque": lambda _: by_item(collections.deque([1.0]), 0, sum),
    "array": lambda _: by_item(np.ones(3), 1, lambda each: float(each.sum())),
    "array as a tensor": lambda _: by_item(np.ones(1), 0, torch.from_numpy),
    "array behind a tensor": by_shared_array,
    "set": by_set,
    "length": by_length,
    "order": by_order,
    "attribute": lambda _: by_attribute(Plain(), lambda each: each.value),
    "slot": lambda _: by_attribute(Slotted(), lambda each: each.value),
    "namespace": lambda _: by_attribute(types.SimpleNamespace(), lambda each: each.value),
    "thread-local": lambda _: by_attribute(threading.local(), lambda each: each.value),
    "on a tensor": lambda _: by_attribute(torch.ones(1), lambda each: each.value),
    "on a function": lambda _: by_attribute(lambda: 0, lambda each: each.value),
    "on a module": lambda _: by_attribute(nn.Identity(), lambda each: each.value),
    "property": lambda _: by_attribute(Plain(), lambda each: each.computed, "hidden"),
    "special method": lambda _: by_attribute(Plain(), lambda each: each[0], "hidden"),
    "computed name": lambda _: by_attribute(Plain(), lambda each: getattr(each, "eulav"[::-1])),
    "vars": lambda _: by_attribute(Plain(), lambda each: sum(vars(each).values())),
    "attrgetter": lambda _: by_attribute(Plain(), operator.attrgetter("value")),
    "asdict": lambda _: by_attribute(Options(), lambda each: dataclasses.astuple(each)[0]),
    "absence": by_absence,
    "shadowing": by_shadowing,
    "class": functools.partial(by_class, Plain),
    "subclass": functools.partial(by_class, Child),
    "identity": by_identity,
    "delegation": by_delegation,
    "import": by_import,
    "context variable": by_context,
    "enum": by_enum,
    "environment": by_environment,
    "item": lambda _: by_tensor_values(lambda each: each[0].item()),
    "float": lambda _: by_tensor_values(lambda each: float(each.sum())),
    "tolist": lambda _: by_tensor_values(lambda each: sum(each.tolist())),
    "long tolist": lambda _: by_tensor_values(lambda each: sum(each.repeat(9).long().tolist())),
    "tensor of tensors": lambda _: by_tensor_values(lambda t: torch.tensor([t[0], t[1]]).sum()),
    "as a size": lambda _: by_tensor_values(lambda each: torch.ones(each[0].long()).sum()),
    "equal": lambda _: by_tensor_values(lambda t: 1 + torch.equal(t, torch.full_like(t, 2))),
    "split": lambda _: by_tensor_values(lambda t: torch.ones(5).tensor_split(t.long())[0].sum()),
    "text": lambda _: by_tensor_values(lambda each: float(f"{each[0]:.1f}")),
}


@pytest.mark.parametrize("name", WAYS)
def test_a_change_is_seen(name):
    def scenario(wrap):
        with pytest.MonkeyPatch.context() as patch:
            read, write = WAYS[name](patch)
            f = wrap(lambda x: x * read())
            for value in (2.0, 3.0, 2.0):
                yield f(rand(2)), f(rand(2))
                write(value)
            yield f(rand(2))

    compare(scenario)


@replays(count=7)
def test_arguments_that_are_equal_but_not_alike(wrap):
    f = wrap(lambda x, value: (x * value, 1 / (x * value)))
    for value in (0, 0.0, -0.0, False, 0j, float("nan"), np.float64(0)) * 2:
        yield f(torch.ones(2, dtype=torch.long), value)


@replays(count=2)
def test_one_tensor_as_two_arguments(wrap):
    f = wrap(lambda a, b: torch.autograd.grad((a * b.sin()).sum(), a))
    x, y = rand(2, requires_grad=True), rand(2, requires_grad=True)
    yield f(x, y), f(x, x), f(y, x), f(y, y)


@replays()
def test_an_argument_that_was_a_view_of_another(wrap):
    f = wrap(lambda x, row: x[0] * 2 + row)
    x = rand(2, 3)
    yield f(x, x[0]), f(x, x[1]), f(x, rand(3))


@replays(count=1)
def test_what_is_not_read_may_change_freely(wrap):
    class Trainer:
        def __init__(self):
            self.model, self.steps, self.results = mlp(2, 3, 1), 0, []

        @wrap
        def loss(self, batch, transform):
            return transform(self.model(batch.value)).sum()

    trainer = Trainer()
    for _ in range(20):
        shift = rand(1)
        trainer.results.append(trainer.loss(Options(rand(4, 2)), lambda y, shift=shift: y + shift))
        trainer.steps += 1
    yield trainer.results


@replays(count=2)
def test_the_default_dtype(wrap):
    f = wrap(lambda: torch.ones(2) / 3)
    try:
        for dtype in (torch.float64, torch.float32) * 2:
            torch.set_default_dtype(dtype)
            yield f()
    finally:
        torch.set_default_dtype(torch.float32)


@replays(count=2)
def test_each_way_of_a_branch_is_captured_once(wrap):
    total = rand(3)

    @wrap
    def f(x):
        total.add_(torch.rand(3))
        return total.mul_(2) if x.relu().sum() else x - torch.rand(3)

    for sign in (1, -1, -1, 1, -1, 1, 1):
        yield f(sign * rand(3).abs()), total


@replays(count=1)
def test_one_hot_does_not_branch(wrap):
    f = wrap(lambda x: functional.one_hot(x, 50))
    for _ in range(3):
        yield f(torch.randint(50, (2, 3)))


@pytest.mark.parametrize("cache", [functools.cache, functools.lru_cache])
def test_what_a_cache_holds(cache):
    def scenario(wrap):
        table, options = cache(lambda: torch.arange(3.0).double()), cache(lambda: Options())
        f = wrap(lambda x: x * table() + options().value)
        for value in (2.0, 2.0, 3.0, 3.0):
            yield f(rand(3))
            table().add_(1)
            options().value = value

    compare(scenario, count=2)
