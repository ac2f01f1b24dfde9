"""The commands that measure a card, or its host, run to their end on the null GPU."""

import subprocess
import sys
from dataclasses import replace
from unittest import mock

import pytest

from benchmarks import host_cost, tiles
from benchmarks.gpu_check import __main__ as gpu_check
from benchmarks.gpu_check.runner import REHEARSED, ROOT
from benchmarks.gpu_check.stages import stages
from benchmarks.harness import OURS, store
from benchmarks.report.goals import HOST_GOALS
from tests.null_gpu import call, environment
from tests.null_gpu.counters import counting

# One stage of each kind, narrowed to what needs no compiler.
NARROWED = {
    "load": [],
    "racecheck": ["-k", "cuda and each_block"],
    "deformable": ["--match=300 queries, local", "--random=0", "--budget=0"],
    "tiles": ["ms_deform_attn", "--precompile=0"],
}


def check_narrowly(out):
    def narrowed(*arguments):
        chosen = (stage for stage in stages(*arguments) if stage.name in NARROWED)
        return [replace(s, command=[*s.command, *NARROWED[s.name]]) for s in chosen]

    with mock.patch.object(gpu_check, "stages", narrowed):
        return gpu_check.main([f"--out={out}"])


def test_a_stage_of_each_kind_saves_its_results(tmp_path):
    status = call(check_narrowly, tmp_path / "gpu.json")
    saved = store.read(tmp_path / "gpu.json")
    outcomes = {name: check["outcome"] for name, check in saved["checks"].items()}
    assert (status, outcomes) == (0, dict.fromkeys(NARROWED, REHEARSED)), saved["checks"]
    tests = saved["tests"]["racecheck"]
    assert tests["passed"] or tests["mismatches"]
    (run,) = saved["runs"].values()
    assert [row["pass"] for row in run["rows"]] == ["forward", "forward+backward"]
    assert all(row["contenders"][OURS]["graph_seconds"] for row in run["rows"])
    assert saved["tiles"]


@pytest.mark.slow
@pytest.mark.parametrize("run", "123")
def test_a_whole_run(run, tmp_path):
    options = [run, "--seconds=7200", f"--out={tmp_path / 'gpu.json'}"]
    command = [sys.executable, "-m", "benchmarks.gpu_check", *options]
    subprocess.run(command, cwd=ROOT, env=environment(), check=True)


def kernels_for_each_tile():
    workloads, (knob, *_) = tiles.SWEEPS["deform_conv2d"]
    workload, kernels = next(workloads(host_cost.SETTINGS)), []
    workload.forward()
    for value in knob.values:
        with knob.set_to(value), counting() as counts:
            workload.forward()
        kernels.append(frozenset(counts.launches))
    return kernels


def test_the_sweep_reaches_each_tile_after_the_default_has_run():
    kernels = call(kernels_for_each_tile)
    assert len(set(kernels)) == len(kernels) > 1


def test_every_host_goal_has_a_workload():
    assert host_cost.WORKLOADS.keys() == HOST_GOALS.keys()


def test_host_cost_measures_a_named_workload_beside_its_rival(tmp_path):
    out = tmp_path / "host.json"
    call(host_cost.main, ["ms_deform_attn", "--budget=0", f"--out={out}"])
    rows = store.read(out)["host"]
    assert list(rows) == ["ms_deform_attn, forward", "ms_deform_attn, forward+backward"]
    for row in rows.values():
        ours, rival = row["contenders"][OURS], row["contenders"]["grid_sample"]
        assert 0 < ours["launches"] < rival["launches"]
        assert ours["waits"] == 0
        assert min(ours["seconds"], rival["seconds"]) > 0
