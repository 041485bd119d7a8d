"""Each plan of the pooling kernels, beside the backend that is composed of torch ops."""

import math

import pytest
import torch
from support.cuda_helpers import PLACEMENTS, placed, small_integers
from support.helpers import backend_in_use

from torchnnx._base.window import make_window
from torchnnx._kernels import composed

# Kernel, stride, padding and dilation along the rows.
WINDOWS = [
    (2, 2, 0, 1),
    (2, 2, 1, 1),
    (1, 2, 0, 1),
    (3, 2, 1, 1),
    (3, 2, 0, 1),
    (3, 2, 4, 1),
    (4, 4, 0, 1),
    (3, 4, 2, 1),
    (5, 1, 2, 1),
    (3, 4, 3, 2),
    (4, 2, 5, 3),
    (2, 3, (2**35, 0), 2**35),
]


def all_results(backend, x, y, junk, window, placement):
    def run(name, like, *args):
        result = placed(torch.empty_like(like), placement)
        getattr(backend, name)(result, *args)
        return result

    winners, spiked = placed(torch.empty_like(junk), placement), placed(x.clone(), placement)
    spiked[0, 0], spiked[0, 1, ..., ::3] = -math.inf, math.nan
    results = [run("maxpool", y, winners, spiked, window), winners]
    for chosen in (winners, junk):
        results.append(run("maxpool_gather", y, x, chosen, window))
        results.append(run("maxpool_scatter", x, y, chosen, window))
        results.append(run("maxpool_indices", y.long(), chosen, window))
    for include_padding in (False, True):
        results.append(run("meanpool", y, x, window, include_padding, 0))
        results.append(run("meanpool_transpose", x, y, window, include_padding, 0))
    return results


@pytest.mark.parametrize("row", WINDOWS, ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("size", [(3, 32), (4, 11)], ids=str)
def test_plans(row, dtype, size):
    window = make_window("", size, *zip((2, 1, 1, 1), row, strict=True), ceil_mode=True)
    x, y = (small_integers(torch.empty(2, 8, *each), dtype) for each in (size, window.output))
    junk = torch.randint(math.prod(window.kernel) + 2, y.shape, dtype=torch.uint8)
    expected = all_results(composed, x, y, junk, window, "contiguous")
    for placement in PLACEMENTS:
        tensors = [placed(tensor, placement) for tensor in (x, y, junk)]
        actual = all_results(backend_in_use(), *tensors, window, placement)
        torch.testing.assert_close(actual, expected, equal_nan=True)
