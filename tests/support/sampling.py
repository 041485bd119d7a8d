"""Which cases of a sweep an everyday run keeps. A full run keeps them all."""

import collections
import hashlib
import math
import os

# ci/nightly sets it. A test that draws its cases reads this to choose how many.
FULL = os.environ.get("TORCHNNX_TEST_FULL", "") not in ("", "0")

# ci/setup sets it to the commit, so that each commit tries other cases, and a rerun the same ones.
SEED = os.environ.get("TORCHNNX_TEST_SEED", "")

# Of the cases that run on the CPU variant in use, the share that runs on each other one.
SHARE_ON_OTHER_VARIANTS = 1 / 6


def _parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def _varied_first(cases):
    """A shuffle by the seed, in which the cases that bring a parameter's value in come first."""
    seen, varied, repeats = set(), [], []
    for case in sorted(
        cases, key=lambda case: hashlib.sha256(f"{SEED}{case.nodeid}".encode()).digest()
    ):
        values = {(name, id(value)) for name, value in _parameters(case).items()}
        (repeats if values <= seen else varied).append(case)
        seen |= values
    return varied + repeats


def sample(items, share, isa_in_use):
    """The cases to run: `share` of each test's on each variant, and at least one."""
    sweeps = collections.defaultdict(list)
    for item in items:
        test = item.nodeid.partition("[")[0]
        sweeps[test, _parameters(item).get("isa", isa_in_use)].append(item)
    kept = set()
    for (_, isa), cases in sweeps.items():
        wanted = share * (1 if isa == isa_in_use else SHARE_ON_OTHER_VARIANTS)
        kept.update(_varied_first(cases)[: math.ceil(wanted * len(cases))])
    return kept
