"""Torch's process-wide settings are held for a call, and come back as they were."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.helpers import precision

from torchnnx._kernels import settings

cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul


def cudnn_flags():
    time.sleep(0)  # lets another thread in
    return cudnn.deterministic, cudnn.benchmark


def matmul_precision():
    time.sleep(0)
    return matmul.fp32_precision


def test_cudnn_is_repeatable_during_each_of_many_threads_calls(monkeypatch):
    monkeypatch.setattr(cudnn, "benchmark", True)
    monkeypatch.setattr(cudnn, "deterministic", False)
    with ThreadPoolExecutor(4) as pool:
        seen = set(pool.map(settings.with_repeatable_cudnn, [cudnn_flags] * 400))
    with pytest.raises(ZeroDivisionError):
        settings.with_repeatable_cudnn(lambda: 1 / 0)
    assert seen == {(True, False)} and cudnn_flags() == (False, True)


@pytest.mark.parametrize("for_matmul", ["none", "ieee", "tf32"])
@pytest.mark.parametrize("for_conv", ["ieee", "tf32"])
def test_each_product_gets_its_own_precision(for_conv, for_matmul):
    kinds = [settings.with_conv_precision, settings.with_matmul_precision] * 200
    with precision(cudnn.conv, for_conv), precision(matmul, for_matmul):
        with ThreadPoolExecutor(4) as pool:
            seen = list(pool.map(lambda held: held(matmul_precision), kinds))
        assert matmul.fp32_precision == for_matmul
    assert {each == "tf32" for each in seen[::2]} == {for_conv == "tf32"}
    assert set(seen[1::2]) == {for_matmul}


def test_an_inherited_precision_stays_inherited():
    with (
        precision(cudnn.conv, "ieee"),
        precision(matmul, "none"),
        precision(torch.backends, "tf32"),
    ):
        assert settings.with_conv_precision(matmul_precision) == "ieee"
        assert matmul.fp32_precision == "tf32"
        torch.backends.fp32_precision = "ieee"
        assert matmul.fp32_precision == "ieee"
