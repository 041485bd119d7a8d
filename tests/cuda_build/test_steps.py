"""ci/gpu keeps its results when a step fails, hangs or runs out of time."""

import json
import runpy
from pathlib import Path

import pytest
import torch

from torchnnx.bench.measure import Row

CI = Path(__file__).parents[2] / "ci"
runner = runpy.run_path(str(CI / "steps.py"))
Steps = runner["Steps"]


def shell(name, script, seconds=60):
    return runner["Step"](name, ["sh", "-c", script], seconds)


def statuses(folder):
    outcomes = json.loads((folder / "stage.json").read_text())
    return {name: outcome["status"] for name, outcome in outcomes.items()}


def test_carries_on_past_every_kind_of_failure(tmp_path):
    steps = Steps(tmp_path, "stage", 600, grace=0.1)
    failing = [
        shell("fails", "echo the reason >&2; exit 3"),
        shell("hangs", "trap '' INT; printf 'so far'; sleep 600", seconds=1),
        runner["Step"]("missing", [tmp_path / "no-program"], 60),
    ]
    steps.run_together(failing, jobs=2)
    assert steps.run(shell("passes", "echo progress >&2"))
    found = statuses(tmp_path)
    assert found.pop("missing").startswith("failed: ")
    assert found == {"fails": "failed: exit status 3", "hangs": "timed out", "passes": "passed"}
    assert len(steps.failures()) == 3
    log = (tmp_path / "stage.log").read_text()
    assert all(
        text in log for text in ("[fails] the reason", "[hangs] so far", "[passes] progress")
    )


def test_the_files_are_up_to_date_while_a_step_runs(tmp_path):
    script = (
        f"cd {tmp_path}; echo $((6 * 7)); grep -q running stage.json || exit; "
        "until grep -q '] 42$' stage.log; do sleep 0.01; done"
    )
    assert Steps(tmp_path, "stage", 600).run(shell("reads", script))


def test_the_stage_s_limit_stops_a_step_and_fails_the_rest(tmp_path):
    steps = Steps(tmp_path, "stage", 1.1, grace=0.1)
    steps.run_together([shell("long", "exec sleep 600"), shell("late", "true")], jobs=1)
    assert statuses(tmp_path) == {"long": "timed out", "late": "not run: out of time"}


@pytest.fixture
def figures(monkeypatch):
    monkeypatch.syspath_prepend(CI)
    return runpy.run_path(str(CI / "gpu_figures.py"))


def test_the_benchmark_goes_on_where_it_stopped(figures, tmp_path):
    path, built = tmp_path / "figures.json", []
    errors = {"fails": RuntimeError("wrong"), "dies": SystemExit(), "stopped": KeyboardInterrupt()}

    def case(name):
        def build(device):
            built.append(name)
            if name in errors:
                raise errors.pop(name)

        return build

    names = ["passes", *errors]
    row = Row("row", None, {name: case(name) for name in names}, lambda *_: {"ratio": 2})
    for ending in (SystemExit, KeyboardInterrupt):
        with pytest.raises(ending):
            figures["measure_rest"]([row], path, torch.device("cpu"), 0)
    figures["measure_rest"]([row], path, torch.device("cpu"), 0)
    assert built == [*names, "stopped"]
    assert [*json.loads(path.read_text())["cases"].values()] == [
        {"ratio": 2},
        {"status": "failed: RuntimeError('wrong')"},
        {"status": "the process died"},
        {"ratio": 2},
    ]


def test_the_rows_that_have_a_target_come_first(figures):
    names = [row.name for row in figures["ranked_rows"]()]
    assert len(set(names)) == len(names)
    untargeted = names.index("GPU: auto, float32")
    for part in figures["TARGETED"]:
        assert any(part in name for name in names[:untargeted]), part
