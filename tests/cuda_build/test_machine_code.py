"""What nvcc made of the kernels, in the module that ci/cuda builds. Counts are of sm_90 code."""

import importlib.metadata
import os
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest

BUILD = Path(__file__).parents[2] / "build" / "cuda"
# Beyond order 4, an activation's coefficients are an array that the order indexes.
ANY_ORDER = r"apply_pointwise<.*, -1>"


class Kernel(NamedTuple):
    name: str
    registers: int
    stack: int
    opcodes: list

    def count(self, pattern):
        return sum(bool(re.match(pattern, opcode)) for opcode in self.opcodes)


def output_of(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, check=True, **options).stdout


def folder_of(tool):
    (file,) = [f for f in importlib.metadata.files(f"nvidia-cuda-{tool}") if f.name == tool]
    return str(file.locate().parent)


@pytest.fixture(scope="module")
def kernels():
    (module,) = BUILD.glob("_cuda.*.so")
    path = os.pathsep.join([folder_of("cuobjdump"), folder_of("nvdisasm")])
    usage, code = (
        output_of("cuobjdump", option, module, env={"PATH": path})
        for option in ("-res-usage", "-sass")
    )
    opcodes = {
        text.split(None, 1)[0]: re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@\S+ )?([A-Z][\w.]*)", text)
        for text in code.split("Function : ")[1:]
    }
    found = re.findall(r"Function (\S+):\s+REG:(\d+) STACK:(\d+)", usage)
    names = output_of("c++filt", "-p", *[symbol for symbol, _, _ in found]).splitlines()
    assert len(found) == len(opcodes) > 400
    return [
        Kernel(
            re.sub(r"(\w+|\(anonymous namespace\))::", "", name),
            int(registers),
            int(stack),
            [opcode for opcode in opcodes[symbol] if opcode != "NOP"],
        )
        for name, (symbol, registers, stack) in zip(names, found, strict=True)
    ]


def named(kernels, pattern):
    matching = [kernel for kernel in kernels if re.match(pattern, kernel.name)]
    assert matching, f"no kernel is called {pattern}"
    return matching


def test_no_atomics(kernels):
    assert [kernel.name for kernel in kernels if kernel.count(r"(ATOM[GS]?|REDG?)\b")] == []


def test_no_local_memory(kernels):
    using = [kernel for kernel in kernels if kernel.stack or kernel.count("LDL|STL")]
    assert [kernel.name for kernel in using if not re.match(ANY_ORDER, kernel.name)] == []


@pytest.mark.parametrize(
    ("pattern", "ceiling"),
    [
        (r"(?!correlate_tiles<\w+, 5, 1>)", 128),  # two blocks to a multiprocessor
        (r"correlate_tiles<\w+, 5, 1>", 168),
        (r"filter_tiles<float, 3", 80),
        (r"apply_definition|finish_sums|copy_taps|sum_taps|gather_winners", 64),
    ],
)
def test_register_ceilings(kernels, pattern, ceiling):
    assert [kernel.name for kernel in named(kernels, pattern) if kernel.registers > ceiling] == []


@pytest.mark.parametrize(
    "pattern",
    [
        r"apply_definition",
        r"apply_pointwise<\w+, \w+, [0-4]>",
        r"filter_tiles<float, \d, 4>",
        r"run_program<(float, 4|double, 2)>",
    ],
)
def test_packed_kernels_load_and_store_128_bits(kernels, pattern):
    for kernel in named(kernels, pattern):
        assert kernel.count(r"LDG.*\.128") and kernel.count(r"STG.*\.128"), kernel.name


@pytest.mark.parametrize(
    "family",
    [
        *("find_maxima", "average", "scatter_to_winners", "gather_winners", "sum_channels"),
        *("apply_filters", "correlate", "correlate_tiles", "copy_taps", "sum_taps", "finish_sums"),
        *("run_program", "resample_packs"),
    ],
)
def test_each_family_has_a_form_with_128_bit_accesses(kernels, family):
    assert any(kernel.count(r"(LDG|STG).*\.128") for kernel in named(kernels, f"{family}<"))


def test_a_third_of_the_depthwise_kernel_is_multiply_adds(kernels):
    (kernel,) = named(kernels, "filter_tiles<float, 3, 4>")
    assert 3 * kernel.count("FFMA") >= len(kernel.opcodes)


def test_leaky_relu_takes_at_most_12_instructions_per_element(kernels):
    for kernel in named(kernels, r"apply_definition<LeakyRelu, \d, float>"):
        assert len(kernel.opcodes) <= 12 * 4 * kernel.count(r"STG.*\.128")
