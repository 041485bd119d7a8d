"""Whole programs behave on our ops as on stock's, to order 3."""

import pytest
from support.programs import SPELLED, TOP_LEVEL, compare

PARTS = 4


@pytest.mark.filterwarnings("ignore:Using backward.*create_graph", "ignore:Using padding='same'")
@pytest.mark.parametrize("cases", [TOP_LEVEL, SPELLED], ids=["top level", "accelerated"])
@pytest.mark.parametrize("part", range(PARTS))
def test_drawn_programs(part, cases, pytestconfig):
    first, count = pytestconfig.getoption("--first-seed"), pytestconfig.getoption("--cases")
    for seed in range(first + part * count, first + (part + 1) * count):
        compare(seed, cases)
