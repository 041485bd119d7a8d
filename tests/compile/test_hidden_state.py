"""What only C code reads is guarded too, and code whose work cannot be seen is refused."""

import argparse
import ctypes
import ctypes.util
import functools
import logging
import pickle
import re
import string
import sys
import types

import numpy as np
import pytest
import torch
from support.compiled import compare, rand, replays
from torch import backends
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing._internal.distributed.fake_pg import FakeStore

Namespace = types.SimpleNamespace
TEMPLATE = "{0.hidden}"

READS = {
    "==": (Namespace, lambda each: each == Namespace(hidden=2.0)),
    "in": (Namespace, lambda each: each in [Namespace(hidden=2.0)]),
    "repr": (Namespace, lambda each: "2" in f"{each}"),
    "argparse ==": (argparse.Namespace, lambda each: each == argparse.Namespace(hidden=2.0)),
    "argparse repr": (argparse.Namespace, lambda each: "2" in repr(each)),
    "template": (argparse.Namespace, lambda each: float(TEMPLATE.format(each))),
    "formatter": (
        argparse.Namespace,
        lambda each: "2" in string.Formatter().format(TEMPLATE, each),
    ),
}


@pytest.mark.parametrize("how", ["cell", "argument", "attribute", "nested"])
@pytest.mark.parametrize("name", READS)
def test_attributes_that_no_code_names(name, how):
    kind, read = READS[name]

    def scenario(wrap):
        outer = Namespace(inner=(options := kind(hidden=1.0)))
        f = {
            "cell": lambda x: x * read(options),
            "argument": lambda x, given: x * read(given),
            "attribute": lambda x: x * read(outer.inner),
            "nested": lambda x: x * ("2" in str(outer)),
        }[how]
        f = wrap(f)
        for options.hidden in (1.0, 2.0, 3.0, 2.0):
            yield f(rand(2), *[options] * (how == "argument"))

    compare(scenario, count=3)


@replays(count=1)
def test_a_namespace_that_is_only_read_by_name_may_have_a_counter(wrap):
    run = Namespace(scale=2.0, step=0)
    f = wrap(lambda x: x * run.scale)
    for run.step in range(3):
        yield f(rand(2))


@replays(count=3)
def test_a_table_by_id(wrap):
    a, b = rand(2), rand(2)
    scales = {id(a): 2.0, id(b): 3.0}
    f = wrap(lambda x: x * scales.get(id(x), 5.0))
    for x in (rand(2), a, b, rand(2), a):
        yield f(x)


@replays(count=1)
def test_ids_that_only_tell_tensors_apart(wrap):
    f = wrap(lambda *tensors: sum({id(each): each for each in tensors}.values()))
    for _ in range(3):
        yield f(x := rand(2), rand(2), x)


def test_a_module_that_the_first_call_imports(tmp_path, monkeypatch):
    (folder := tmp_path / "late_package").mkdir()
    (folder / "options.py").write_text("scale = 1.0")
    source = "def f(x):\n    from .options import scale\n    return x * scale"
    (folder / "__init__.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)

    def scenario(wrap):
        f = wrap(__import__("late_package").f)
        for scale in (2.0, 3.0):
            yield f(rand(2))
            sys.modules["late_package.options"].scale = scale
        del sys.modules["late_package"], sys.modules["late_package.options"]

    compare(scenario, count=2)


def by_function_name():
    def named():
        pass

    return lambda: len(named.__name__), lambda n: setattr(named, "__name__", "a" * n)


def by_error():
    error = ValueError(1)
    return lambda: error.args[0], lambda n: setattr(error, "args", (n,))


def by_logger():
    parent, logger = logging.getLogger("hidden"), logging.getLogger("hidden.child")
    parent.setLevel(1)
    return lambda: logger.getEffectiveLevel(), parent.setLevel


def by_late_attribute():
    module = types.ModuleType("late")

    def read():
        try:
            return module.scale
        except AttributeError:
            return 1

    return read, functools.partial(setattr, module, "scale")


@pytest.mark.parametrize("way", [by_function_name, by_error, by_logger, by_late_attribute])
def test_a_value_that_lies_in_no_namespace(way):
    def scenario(wrap):
        read, write = way()
        f = wrap(lambda x: x * read())
        for n in (2, 3, 4):
            yield f(rand(2))
            write(n)

    compare(scenario, count=3)


def by_attribute(owner, name, other=None):
    return lambda: getattr(owner, name), functools.partial(setattr, owner, name), other


SETTINGS = {
    "matmul": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "medium"),
    "threads": (torch.get_num_threads, torch.set_num_threads, 3),
    "warnings": (torch.is_warn_always_enabled, torch.set_warn_always, None),
    "flash": (backends.cuda.flash_sdp_enabled, backends.cuda.enable_flash_sdp, None),
    "fast path": (backends.mha.get_fastpath_enabled, backends.mha.set_fastpath_enabled, None),
    "benchmark": by_attribute(backends.cudnn, "benchmark"),
    "tf32": by_attribute(backends.cuda.matmul, "allow_tf32"),
    "precision": by_attribute(backends.mkldnn.conv, "fp32_precision", "bf16"),
    "einsum": by_attribute(backends.opt_einsum, "enabled"),
    "fill": by_attribute(torch.utils.deterministic, "fill_uninitialized_memory"),
}


@pytest.fixture
def setting(request):
    get, put, other = SETTINGS[request.param]
    first = get()
    with backends.__allow_nonbracketed_mutation():
        yield get, put, first, (not first) if other is None else other
        put(first)


@pytest.mark.parametrize("setting", SETTINGS, indirect=True)
def test_a_setting_that_is_asked_for(setting):
    get, put, first, other = setting

    def scenario(wrap):
        f = wrap(lambda x: x * (get() == first))
        for value in (first, other, first):
            put(value)
            yield f(rand(2))

    compare(scenario, count=2)


@pytest.mark.parametrize("setting", ["threads", "flash", "benchmark", "precision"], indirect=True)
def test_a_setting_that_is_left_changed(setting):
    get, put, first, other = setting

    def scenario(wrap):
        f = wrap(lambda x: (x * (get() == first), put(other)))
        for value in (other, first, first):
            put(value)
            yield f(rand(2)), get()

    compare(scenario, refusal="it changes torch's setting")


@replays(count=1)
def test_a_setting_for_a_scope(wrap):
    @wrap
    def f(x):
        with sdpa_kernel(SDPBackend.MATH), backends.cudnn.flags(benchmark=True):
            return x * backends.cudnn.benchmark + backends.cuda.flash_sdp_enabled()

    yield f(rand(2)), f(rand(2))


@replays(count=2)
def test_a_process_group_that_starts_later(wrap):
    group = torch.distributed
    f = wrap(lambda x: x / (1 + group.get_world_size() if group.is_initialized() else 1))
    yield f(rand(2))
    group.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        yield f(rand(2))
    finally:
        group.destroy_process_group()


def with_history(index):
    leaf = rand(2, 2, requires_grad=True)
    return [leaf.sin()[0], leaf[0].cos(), leaf.unbind()[1]][index]


QUESTIONS = {
    "class": (lambda x: "Cos" in type(x.grad_fn).__name__, "through a grad_fn"),
    "edges": (lambda x: "Cos" in x.exp().grad_fn.next_functions[0][0].name(), "through a grad_fn"),
    "base": (lambda x: x._base is None, "_base"),
    "base of a view": (lambda x: x[:1]._base.ndim, "_base"),
    "is a view": (lambda x: x._is_view(), "_is_view"),
    "output": (lambda x: x.output_nr, "output_nr"),
    "has a history": (lambda x: x.grad_fn is not None and (2 if x.grad_fn else 3), None),
}


@pytest.mark.parametrize("name", QUESTIONS)
def test_a_question_about_a_history(name):
    question, refusal = QUESTIONS[name]

    def scenario(wrap):
        f = wrap(lambda x: x * question(x))
        for index in (1, 0, 2):
            yield f(with_history(index))

    compare(scenario, refusal=refusal)


@replays(count=2)
def test_a_rare_flag(wrap):
    f = wrap(lambda x: x * x.is_shared())
    yield f(rand(2)), f(rand(2).share_memory_()), f(rand(2))


@replays(count=2)
def test_the_dtype_of_a_gradient(wrap):
    weight = rand(2, requires_grad=True)
    f = wrap(lambda: torch.autograd.grad(weight.sin().sum(), weight))
    for weight.grad_dtype in (torch.float64, torch.float32):
        yield f()


LIBC = ctypes.CDLL(ctypes.util.find_library("c"))


def cython_function():
    return pytest.importorskip("scipy.special.cython_special").binom


UNSEEN = {
    "library": lambda: lambda: LIBC.abs(-2),
    "pointer": lambda: functools.partial(LIBC["abs"], -2),
    "new library": lambda: lambda: ctypes.CDLL(None).abs(-2),
    "Cython": lambda: functools.partial(cython_function(), 4.0, 2.0),
    "pickle": lambda: lambda: len(pickle.dumps(TEMPLATE)),
}


@pytest.mark.parametrize("name", UNSEEN)
def test_code_whose_work_cannot_be_seen(name):
    def scenario(wrap):
        call = UNSEEN[name]()
        f = wrap(lambda x: x * call())
        yield f(rand(2)), f(rand(2))

    assert re.search("cannot be seen|pickles", compare(scenario, refusal=__file__))


@replays(count=1)
def test_numpy_on_constants(wrap):
    @wrap
    def f(x):
        weights = np.polynomial.legendre.leggauss(2)[1] * np.random.default_rng(0).normal()
        return x * torch.from_numpy(weights) * np.sqrt(2 * np.pi) * np.linalg.det(np.eye(2))

    yield f(rand(2)), f(rand(2))


@replays(count=2)
def test_a_class_that_keeps_a_descriptor_for_its_module(wrap):
    class Proxy:
        __module__ = property(lambda self: "wrapped")
        scale = 2

    proxy = Proxy()
    f = wrap(lambda x: x * proxy.scale)
    for scale in (2, 2, 3):
        Proxy.scale = scale
        yield f(rand(2))
