"""Drawn programs do the same compiled, over calls with new data, sizes and Python state."""

import pytest
from support.compiled_programs import compare

PARTS = 4


@pytest.mark.filterwarnings("ignore:Using backward.*create_graph", "ignore:Using padding='same'")
@pytest.mark.parametrize("part", range(PARTS))
def test_drawn_programs(part, pytestconfig):
    first, count = (
        pytestconfig.getoption("--first-seed"),
        -(-pytestconfig.getoption("--cases") // PARTS),
    )
    for seed in range(first + part * count, first + (part + 1) * count):
        refusal = compare(seed)
        assert refusal is None, f"program {seed}: {refusal}"
