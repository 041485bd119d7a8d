import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.direct_calls import CALLS, arguments
from support.helpers import assert_same_bits, threads
from support.worker_data import Gradients
from torch.utils.data import DataLoader

from torchnnx._kernels import backend

pytestmark = pytest.mark.usefixtures("cpu_kernels")


def assert_all_same_bits(actual, expected):
    for samples in zip(actual, expected, strict=True):
        for pair in zip(*samples, strict=True):
            assert_same_bits(*pair)


@pytest.mark.parametrize("kernel_threads", [1, 2])
def test_several_python_threads_at_once(kernel_threads):
    data, indices = Gradients(), [*range(8)] * 6
    with threads(kernel_threads):
        expected = [data[index] for index in indices[:8]] * 6
        with ThreadPoolExecutor(6) as pool:
            assert_all_same_bits(pool.map(data.__getitem__, indices), expected)


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork")
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_data_loader_workers(start):
    data = Gradients()
    with threads(2):  # the parent's own threads are running when it forks
        expected = [data[index] for index in range(len(data))]
        options = {"num_workers": 2, "multiprocessing_context": start, "timeout": 300}
        assert_all_same_bits(DataLoader(data, batch_size=None, **options), expected)


def calls_of_the_binary(monkeypatch):
    """For each of its functions, arguments that it accepts."""
    calls = {}

    class Recorder:
        def __getattr__(self, name):
            return lambda *args: calls.setdefault(name, args)

    monkeypatch.setitem(backend.by_device, "cpu", Recorder())
    for name, call in CALLS.items():
        getattr(torch.ops.torchnnx, name)(**arguments(call, random.Random(0)))
    return calls


def lets_another_thread_run(function, args):
    ready, ran = threading.Event(), []
    other = threading.Thread(target=lambda: ran.append(ready.wait()))
    other.start()
    ready.set()
    for _ in range(1_000_000):
        function(*args)
        if ran:
            break
    answer = bool(ran)
    other.join()
    return answer


def test_every_kernel_releases_the_gil(monkeypatch):
    calls, interval = calls_of_the_binary(monkeypatch), sys.getswitchinterval()
    assert len(calls) >= 19
    sys.setswitchinterval(1000)  # Python no longer takes the lock away from a thread
    try:
        assert not lets_another_thread_run(torch.get_num_threads, ())
        for name, args in calls.items():
            assert lets_another_thread_run(getattr(backend.cpu, name), args), name
    finally:
        sys.setswitchinterval(interval)
