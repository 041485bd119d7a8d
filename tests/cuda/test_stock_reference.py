import pytest
import torch
import torch.nn.functional as F
from support.activation_reference import nested_derivatives
from support.stock_reference import FORMULAS, replace_coarse_kernels


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("name", FORMULAS)
def test_the_replacements_run_and_equal_stock_s_cpu_kernels(name, inplace, monkeypatch):
    def results(x):
        return nested_derivatives(lambda x: getattr(F, name)(x.clone(), inplace), x, 1)

    x = torch.arange(-20, 21, dtype=torch.float64) / 5
    expected = results(x.cpu())
    calls, formula = [], FORMULAS[name]
    monkeypatch.setitem(FORMULAS, name, lambda x: calls.append(x) or formula(x))
    library = replace_coarse_kernels("CPU")
    try:
        on_cpu = results(x.cpu())
    finally:
        library._destroy()
    assert len(calls) == 1
    # On a GPU, conftest.py has replaced them already.
    for actual in (on_cpu, results(x)):
        torch.testing.assert_close(actual, expected, rtol=1e-15, atol=0, check_device=False)
