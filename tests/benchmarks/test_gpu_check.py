"""The GPU check's plan and its runner. `tests/null_gpu/test_rehearsal.py` runs its stages."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from filelock import FileLock

from benchmarks.gpu_check.__main__ import main
from benchmarks.gpu_check.runner import ROOT, run_stages
from benchmarks.gpu_check.stages import EVERY_RUN, Stage, choose, stages
from benchmarks.harness import store

STAGES = stages(Path("results.json"), (8, 9))
NAMED = {stage.name: stage for stage in STAGES}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "results.json"


def python(name, code, run=1, seconds=30):
    return Stage(name, run, seconds, [sys.executable, "-c", code])


def saved_outcomes(out):
    return {name: check["outcome"] for name, check in store.read(out)["checks"].items()}


def test_three_runs_of_nine_minutes_hold_every_stage_and_each_builds():
    runs = [choose(STAGES, [number]) for number in "123"]
    for run in runs:
        assert [stage.name for stage in run[:2]] == ["build", "load"]
        assert sum(stage.seconds for stage in run) <= 9 * 60
    assert [stage for run in runs for stage in run[2:]] == STAGES[2:]


def test_stages_go_in_order_of_worth_however_they_are_named():
    worth = ["tests", "memcheck", "racecheck", "deformable", "attention", "tiles", "detectors"]
    assert [stage.name for stage in choose(STAGES, worth[::-1])] == ["build", "load", *worth]
    compiles = ["--compiled" in stage.command for stage in STAGES]
    assert compiles == sorted(compiles)
    assert compiles[-1]


def test_an_unknown_stage_is_refused():
    with pytest.raises(ValueError, match="no run or stage is named 4, tile"):
        choose(STAGES, ["tile", "4", "1"])


def test_only_the_card_at_hand_is_built_for(monkeypatch, out):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "7.5;8.0")
    code = "import os; assert os.environ['TORCH_CUDA_ARCH_LIST'] == '8.9'"
    build = replace(NAMED["build"], command=python("", code).command)
    assert run_stages([build], 30, out, "a card") == {"build": "passed"}


def test_a_stage_that_fails_or_hangs_leaves_time_for_the_next(out):
    chosen = [
        python("hangs", "import time; time.sleep(600)", seconds=1),
        python("fails", "raise SystemExit('the cause')"),
        Stage("is missing", 1, 30, ["./no-such-program"]),
        python("passes", ""),
    ]
    expected = {"hangs": "timed out", "fails": "failed", "is missing": "failed", "passes": "passed"}
    assert run_stages(chosen, 91, out, "a card") == saved_outcomes(out) == expected
    assert store.read(out)["checks"]["fails"]["output"] == ["the cause"]


def test_the_deadline_ends_a_stage_with_its_children(out, tmp_path):
    lock = tmp_path / "lock"
    holder = ["flock", str(lock), "sleep", "600"]  # The sleeping child inherits the lock.
    chosen = [Stage("long", 1, 600, holder), python("next", "")]
    assert run_stages(chosen, 0.5, out, "a card") == {"long": "timed out", "next": "not reached"}
    assert lock.exists()
    FileLock(lock).acquire(timeout=10)


def test_nothing_runs_without_a_build_or_counts_from_an_earlier_check(out):
    run_stages([python("tests", "")], 30, out, "a card")
    build = python("build", "raise SystemExit(1)", EVERY_RUN)
    run_stages([build, python("tests", "")], 30, out, "a card")
    assert saved_outcomes(out) == {"build": "failed", "tests": "not reached"}


def test_outcomes_are_saved_as_they_come(out, tmp_path):
    snapshot = tmp_path / "snapshot.json"
    copying = Stage("second", 1, 30, ["cp", str(out), str(snapshot)])
    run_stages([python("first", ""), copying, python("third", "")], 90, out, "a card")
    expected = {"first": "passed", "second": "cut off", "third": "not reached"}
    assert saved_outcomes(snapshot) == expected


PLANTED_TESTS = """
import os, hypothesis, torch
ONE = torch.ones(1, dtype=torch.float64)
def test_passes(): pass
def test_mismatches(): assert 1 == 2
def test_gradient(): torch.autograd.gradcheck(lambda x: x * x.detach(), ONE.requires_grad_())
def test_group(): raise hypothesis.errors.FlakyFailure("", [AssertionError()])
def test_raises(): raise ValueError("the cause")
def test_crashes(): os._exit(1)
"""


def test_each_tests_outcome_outlives_a_crash(out, tmp_path):
    (tmp_path / "test_planted.py").write_text(PLANTED_TESTS)
    command = stages(out, (8, 9))[[*NAMED].index("large")].command
    command = [*command[: command.index("-k")], str(tmp_path / "test_planted.py")]
    assert run_stages([Stage("large", 1, 120, command)], 120, out, "a card") == {"large": "failed"}
    saved = store.read(out)["tests"]["large"]
    assert saved["passed"] == 1
    assertion, gradient, group = saved["mismatches"].values()
    assert assertion == "AssertionError: assert 1 == 2"
    assert "Jacobian mismatch" in gradient
    assert "FlakyFailure" in group
    assert list(saved["errors"].values()) == ["ValueError: the cause"]


def test_the_results_of_separate_runs_merge(out, tmp_path):
    def row(case, seconds):
        return {"work": "tower", "case": case, "pass": "forward", "seconds": seconds}

    files = tmp_path / "2.json", tmp_path / "3.json"
    rows = [row("a", 1), row("b", 1)], [row("b", 2)]
    for path, its_rows in zip(files, rows, strict=True):
        store.merge(path, {"runs": {"card": {"rows": its_rows}}, "checks": {path.stem: {}}})
    assert main(["--merge", *map(str, files), f"--out={out}"]) == 0
    runs = {"card": {"rows": [row("a", 1), row("b", 2)]}}
    assert store.read(out) == {"runs": runs, "checks": {"2": {}, "3": {}}}


@pytest.mark.slow
@pytest.mark.parametrize("name", [stage.name for stage in STAGES if "pytest" in stage.command])
def test_each_stage_selects_tests(name, out):
    command = stages(out, (8, 9), is_rehearsal=True)[[*NAMED].index(name)].command
    listing = subprocess.check_output([*command, "--collect-only"], cwd=ROOT, text=True)
    assert ("test_production_width.py" in listing) == (name == "tests")
