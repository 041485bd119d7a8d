import json
import os
import subprocess
import sys

import pytest
import torch

import torchnnx
from torchnnx.__main__ import main
from torchnnx.bench import self_check
from torchnnx.bench.measure import MismatchError, Trial, measure


def test_self_check_reports_the_build_and_the_results(capsys, monkeypatch):
    monkeypatch.setattr(self_check, "TIMED", {"16 elements": "conv"})
    main([])
    output = capsys.readouterr().out
    assert f"isa: {torchnnx.build_info()['isa']}" in output
    assert output.count(" ok\n") >= 4
    assert "16 elements (conv)" in output


def test_self_check_times_rows_that_exist(capsys):
    main(["bench", "--list"])
    names = capsys.readouterr().out.splitlines()
    assert {f"{row}/{case}" for row, case in self_check.TIMED.items()} <= set(names)


def test_self_check_fails_on_a_mismatch(monkeypatch):
    monkeypatch.setattr(torchnnx, "leaky_relu", torch.relu)
    with pytest.raises(SystemExit, match="differs from stock"):
        main([])


def test_bench_filters_rows_and_prints_json(capsys):
    main(["bench", "16 elements", "narrow/mnist", "--json", "--seconds", "0"])
    captured = capsys.readouterr()
    rows = {row["name"]: row for row in json.loads(captured.out)["rows"]}
    assert list(rows["16 elements"]["cases"]) == ["maxpool", "conv", "leaky_relu"]
    case = rows["filter gradient, narrow"]["cases"]["mnist"]
    assert case["ratio"] == case["stock"] / case["ours"]
    assert case["share_of_limit"] > 0
    assert "[5/5]" in captured.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nothing"], "no row matches"),
        (["--threads=0"], "at least 1"),
        (["--device=x"], "expected"),
    ],
)
def test_bench_names_a_bad_argument(arguments, message):
    with pytest.raises(SystemExit, match=message):
        main(["bench", *arguments])


def test_bench_refuses_to_time_a_wrong_result():
    trial = Trial(lambda: [torch.ones(3)], [lambda: [torch.full((3,), 1.01)]])
    with pytest.raises(MismatchError):
        measure(trial, 0, torch.device("cpu"))


def import_with_isa(name):
    code = (
        "import sys, torchnnx; print(torchnnx.build_info()['isa'], 'torch._dynamo' in sys.modules)"
    )
    environment = {**os.environ, "TORCHNNX_ISA": name}
    return subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True
    )


def test_the_environment_chooses_the_variant():
    narrowest = torchnnx.build_info()["supported_isas"][0]
    assert import_with_isa(narrowest).stdout.split() == [narrowest, "False"]
    assert (
        "TORCHNNX_ISA is 'mmx'; this build and processor support" in import_with_isa("mmx").stderr
    )


def test_bench_measures_host_time_and_restores_the_kernels(capsys):
    main(["bench", "host time", "--json", "--seconds", "0"])
    assert list(json.loads(capsys.readouterr().out)["host"]) == ["linear", "convolution, autocast"]
    assert torchnnx.relu(torch.tensor([-1.0, 2.0])).tolist() == [0, 2]


def test_the_gpu_rows_run_on_the_cpu_when_they_are_named(capsys):
    cases = ["bfloat16, channels-last/mnist", "penalty, autocast/mobile"]
    main(["bench", "GPU: maxpool, bfloat16/spp5", *cases, "--json", "--seconds", "0"])
    assert len(json.loads(capsys.readouterr().out)["rows"]) == 6
