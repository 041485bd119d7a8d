"""The checks that need a GPU, most valuable stage first.

  benchmark   a smoke test, then the benchmark into figures.json; run it again to go on
  compiled    compiled steps in CUDA graphs, then a PINN's and a force field's figures
  suite       the tests, on CUDA tensors
  sanitizers  compute-sanitizer's memcheck, racecheck and synccheck

Each stage builds in place first, ends within 8 minutes, and carries on past a step that fails. It
writes STAGE.log and STAGE.json to the folder, and fails if any step did.
"""

import argparse
import itertools
import json
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from steps import Step, Steps

ROOT = Path(__file__).resolve().parents[1]
STAGE_SECONDS = 470
CORES = len(os.sched_getaffinity(0))

# Kernels that do not load are replaced by torch's ops, with a warning. No step would test them.
USES_OUR_KERNELS = """
import sys, warnings, torch, torchnnx
x = torch.ones(4, device=sys.argv[1])
print(torch.__version__, x.is_cuda and torch.cuda.get_device_properties(), torchnnx.build_info())
warnings.simplefilter("error")
assert torchnnx.relu(x).tolist() == [1] * 4
"""
SUITE = ["conformance", "cuda", "convolution", "pooling", "columns", "activation", "diff", "dropin"]
SUITE += ["normalization", "attention", "resampling"]
# By tool, selections from tests/cuda that each get a process. These ones use shared memory.
SHARING = [
    *("chunks", "channel_sums", "jet_programs and float32"),
    *(f"normalization_plans and float32 and {form}" for form in ("standardize", "log_softmax")),
]
SANITIZED = {
    "memcheck": [
        *SHARING,
        *("strips and depthwise", "tiles", "pooling_plans and float32", "placement", "dense"),
        *("20000", "normalization_plans and bfloat16", "resampling_plans"),
    ],
    "racecheck": SHARING,
    "synccheck": SHARING,
}


class Gpu:
    """The stages."""

    device, tree, build_option = "cuda", "build/gpu", "-DTORCHNNX_CUDA=1"
    prefix = "torchnnx/_kernels"
    smoke_tests, compiled_tests = "tests/gpu/test_runtime.py", "tests/gpu/test_compiled.py"
    compiled_steps = ("Burgers, nested", "SchNet")
    rows: Sequence[str] = ()  # all

    def __init__(self, steps: Steps) -> None:
        self.steps = steps

    def build(self) -> None:
        configure = ["cmake", "-S", ".", "-B", self.tree, "-G", "Ninja", self.build_option]
        configure += [f"-DPython_EXECUTABLE={sys.executable}"]
        compile_all = ["cmake", "--build", self.tree, "--parallel", str(CORES), "--", "-k", "0"]
        for step in (
            Step("configure", configure, 60),
            Step("build", compile_all, 300),
            Step("install", ["cmake", "--install", self.tree, "--prefix", self.prefix], 20),
            Step("our kernels load", [sys.executable, "-c", USES_OUR_KERNELS, self.device], 60),
        ):
            self.steps.run(step)

    def benchmark(self) -> None:
        path = self.steps.folder / "figures.json"

        def cases() -> dict[str, Any]:
            return json.loads(path.read_text())["cases"] if path.exists() else {}

        if not cases():
            self.steps.run(Step("self-check", [sys.executable, "-m", "torchnnx"], 60))
            self.steps.run(self.tests(self.smoke_tests, self.smoke_tests, seconds=60))
        command = [sys.executable, "ci/gpu_figures.py", path, *self.rows, "--device", self.device]
        for attempt in itertools.count(1):  # a further process starts only if one dies
            done, name = len(cases()), f"figures, process {attempt}"
            step = Step(name, command, STAGE_SECONDS, {"PYTHONPATH": str(ROOT)})
            if self.steps.run(step) or len(cases()) == done:
                break
        for name, case in cases().items():
            if "status" in case:
                self.steps.record(name, case["status"])

    def compiled(self) -> None:
        """Inductor compiles each step, which takes most of the time."""
        self.steps.run(self.tests(self.compiled_tests, self.compiled_tests, seconds=180))
        bench = [sys.executable, "-m", "torchnnx", "bench", "--steps", "--device", self.device]
        for name in self.compiled_steps:
            self.steps.run(Step(name, [*bench, "--seconds", "0.5", name], 150))

    def suite(self) -> None:
        # A process per file, since a fault in a kernel fails all that its process does next. The
        # conformance files are the longest, and are shared among several.
        steps = [
            self.tests(file, file, *["-n", "4"] * ("conformance" in file), seconds=360)
            for file in self.test_files()
        ]
        self.steps.run_together(steps, CORES)

    def sanitizers(self) -> None:
        steps = []
        for tool, selection in self.sanitized():
            step = self.tests(f"{tool}: {selection}", "tests/cuda", "-k", selection, seconds=360)
            step.command = [*self.sanitizer(tool), *step.command]
            # Every tensor is then an allocation of its own, whose ends can be checked.
            step.environment["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
            steps.append(step)
        self.steps.run_together(steps, CORES)

    def tests(self, name: str, *arguments: str, seconds: float) -> Step:
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--maxfail=20", *arguments]
        environment = {"TORCHNNX_TEST_DEVICE": self.device, "OMP_NUM_THREADS": "1"}
        return Step(name, command, seconds, environment)

    def test_files(self) -> list[str]:
        return [str(file) for name in SUITE for file in sorted(Path("tests", name).glob("test_*"))]

    def sanitized(self) -> list[tuple[str, str]]:
        return [(tool, each) for tool, selections in SANITIZED.items() for each in selections]

    def sanitizer(self, tool: str) -> list[str]:
        options = ["--kernel-name", "kns=torchnnx", "--report-api-errors", "no"]
        return ["compute-sanitizer", "--tool", tool, *options, "--error-exitcode", "1"]


class Rehearsal(Gpu):
    """A sample of each stage without a GPU: tests on the emulator, and the benchmark on the CPU."""

    device, tree, build_option = "cpu", "build/emulate", "-DTORCHNNX_EMULATE=ON"
    prefix = "build/emulate/installed"
    smoke_tests = compiled_tests = "tests/cuda/test_stub.py"
    compiled_steps = ("Jacobian", "Burgers, nested")
    rows = ("16 elements", "GPU: bfloat16 to order 2")

    def tests(self, name: str, *arguments: str, seconds: float) -> Step:
        step = super().tests(name, *arguments, "--backend=emulated", seconds=seconds)
        step.command = ["ci/with-sanitizers", *step.command]
        return step

    def benchmark(self) -> None:
        (self.steps.folder / "figures.json").unlink(missing_ok=True)
        super().benchmark()

    def test_files(self) -> list[str]:
        files = super().test_files()
        return [files[files.index(self.smoke_tests)]]

    def sanitized(self) -> list[tuple[str, str]]:
        return [("memcheck", "channel_sums and float32 and 70")]

    def sanitizer(self, tool: str) -> list[str]:
        return []  # the emulator is built with its own


def main() -> None:
    stages = ["benchmark", "compiled", "suite", "sanitizers"]
    parser = argparse.ArgumentParser(
        "ci/gpu", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "stage",
        choices=[*stages, "rehearsal"],
        help="the rehearsal runs a sample of every stage on ci/emulate's build, without a GPU",
    )
    parser.add_argument("folder", type=Path, help="where the logs and results go")
    options = parser.parse_args()
    steps = Steps(options.folder.resolve(), options.stage, STAGE_SECONDS)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: steps.stop())
    os.chdir(ROOT)
    # Some containers set this, and float32 products would then miss every tolerance.
    os.environ.pop("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", None)
    # Containers also list every architecture here, which multiplies the build's time.
    os.environ.pop("TORCH_CUDA_ARCH_LIST", None)

    rehearses = options.stage == "rehearsal"
    target = (Rehearsal if rehearses else Gpu)(steps)
    target.build()
    for stage in stages if rehearses else [options.stage]:
        getattr(target, stage)()
    if failures := steps.failures():
        sys.exit("\n".join(["These steps did not pass:", *failures]))


if __name__ == "__main__":
    main()
