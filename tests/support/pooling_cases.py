"""Windows that the pooling and im2col tests share: (spatial size, options)."""

import pytest


def _cases(table):
    return [pytest.param(size, options, id=name) for name, (size, options) in table.items()]


def _window(kernel_size, stride, padding=0, dilation=1):
    return {"kernel_size": kernel_size, "stride": stride, "padding": padding, "dilation": dilation}


SMALL = _cases(
    {
        "1d": ((9,), _window(2, 2)),
        "1d-overlapping": ((11,), _window(4, 1, 2)),
        "1d-gaps": ((13,), _window(2, 5, 1)),
        "1d-dilated": ((17,), _window(3, 4, "same", 6)),
        "2d": ((6, 7), _window(2, 2)),
        "2d-overlapping": ((7, 8), _window(3, 2, 1)),
        "2d-uneven": ((5, 9), _window((2, 3), (1, 3), ((0, 1), (2, 0)), (2, 1))),
        "2d-separable": ((7, 6), _window(5, 1, "same")),
        "2d-beyond-the-input": ((3, 2), _window((5, 4), (1, 2), ((6, 5), (1, 7)))),
        "2d-global": ((7, 7), _window(7, 7, "valid")),
        "3d": ((4, 5, 4), _window(2, 2)),
        "3d-separable": ((4, 5, 4), _window((3, 4, 3), 1, 1, (1, 1, 2))),
        "3d-flat-window": ((3, 5, 6), _window((4, 1, 5), (1, 2, 1), (2, 0, 2))),
    }
)

# Around the limit of one-byte winners.
MANY_TAPS = _cases(
    {
        "255-taps": ((17, 18), _window((15, 17), 1, (0, 1))),
        "256-taps": ((17, 18), _window(16, 1, 1)),
        "1100-taps": ((1200,), _window(1100, 60)),
    }
)

# With a few planes, these are cut into several boxes along one axis or more.
LARGE = _cases(
    {
        "long": ((40001,), _window(3, 2, 1)),
        "tall": ((301, 97), _window(3, 2, 1, (2, 1))),
        "wide": ((9, 2300), _window((3, 2), (1, 2), "same")),
        "deep": ((23, 30, 31), _window(2, 2, 1)),
        "large-window": ((90, 70), _window((7, 5), (2, 1), 2)),
    }
)
