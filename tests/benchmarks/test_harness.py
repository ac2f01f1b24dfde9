import os

import pytest
import torch

from benchmarks.__main__ import main, use_threads
from benchmarks.harness import OURS, Benchmark, Contender, Settings, measure, store
from benchmarks.report import tables
from benchmarks.report.goals import GOALS
from benchmarks.suites import OPERATORS, Selection

SETTINGS = Settings(torch.device("cpu"), torch.float32, budget=0)


def scaling(factor):
    x = torch.ones(4, requires_grad=True)
    return lambda: Contender(lambda: [factor * x], [x])


def missing():
    import no_such_peer  # noqa: F401


def test_wrong_values_are_not_timed():
    with pytest.raises(AssertionError, match=r"our error is 0\.01"):
        measure(Benchmark("work", "case", {OURS: scaling(1.01), "eager": scaling(1)}), SETTINGS)


def run_instead_of_the_suites(monkeypatch, out, *benchmarks):
    monkeypatch.setattr(Selection, "__iter__", lambda _: iter(benchmarks))
    ceilings = {"flops_per_second": 1.0, "bytes_per_second": 1.0}
    monkeypatch.setattr("benchmarks.__main__.measure_ceilings", lambda _: ceilings)
    return main(["--device=cpu", "--budget=0", f"--out={out}"])


def doubling(case, ours=2, **more):
    contenders = {OURS: scaling(ours), "eager": scaling(2), **more}
    return Benchmark("doubling", case, contenders, passes=("forward",), is_standard=False)


def saved_cases(out):
    (run,) = store.read(out)["runs"].values()
    return [row["case"] for row in run["rows"]]


def test_a_mismatch_is_saved_and_the_run_goes_on(monkeypatch, tmp_path):
    out = tmp_path / "results.json"
    assert run_instead_of_the_suites(monkeypatch, out, doubling("wrong", 3), doubling("right")) == 1
    (mismatch,) = store.read(out)["mismatches"].values()
    assert mismatch == {"message": "doubling: wrong: our error is 0.5"}
    assert saved_cases(out) == ["right"]


def test_a_run_that_is_cut_short_keeps_its_rows(monkeypatch, tmp_path):
    def interrupt():
        raise KeyboardInterrupt

    out = tmp_path / "results.json"
    with pytest.raises(KeyboardInterrupt):
        run_instead_of_the_suites(monkeypatch, out, doubling("first"), doubling("", peer=interrupt))
    assert saved_cases(out) == ["first"]


def test_a_compiled_rival_that_cannot_run_fails_the_run(monkeypatch, tmp_path):
    out = tmp_path / "results.json"
    assert run_instead_of_the_suites(monkeypatch, out, doubling("case", peer=missing)) == 0
    assert run_instead_of_the_suites(monkeypatch, out, doubling("case", compiled=missing)) == 1


def test_a_peer_that_does_not_install_is_listed():
    contenders = {OURS: scaling(1), "eager": scaling(1), "peer": missing}
    for row in measure(Benchmark("work", "case", contenders), SETTINGS):
        assert row["absent"] == {"peer": "not installed"}
        assert list(row["contenders"]) == [OURS, "eager"]


def test_a_depthwise_convolutions_backward_pass_counts_twice_its_forward():
    x, weight = (torch.ones(shape, requires_grad=True) for shape in ((1, 8, 7, 7), (8, 1, 3, 3)))
    contender = Contender(lambda: [torch.conv2d(x, weight, groups=8)], [x, weight])
    rows = measure(Benchmark("work", "case", {OURS: lambda: contender}, OURS), SETTINGS)
    assert [row["flops"] for row in rows] == [2 * 8 * 25 * 9, 3 * 2 * 8 * 25 * 9]


def test_a_goal_is_judged_by_its_worst_case_and_needs_a_peer():
    def row(seconds):
        contenders = {
            OURS: {"seconds": 1, "peer": False},
            "eager": {"seconds": seconds, "peer": True},
        }
        return {
            "work": "channel attention",
            "pass": "forward",
            "standard": True,
            "contenders": contenders,
        }

    table = tables.goal_table(GOALS["avx2"], [row(1.5), row(3)])
    assert "| channel attention | forward | eager | 3× | 1.50× to 3.00× | **missed** |" in table
    assert "| channel attention | forward+backward | eager | 3× | – | unmeasured |" in table


def test_suites_run_and_their_peers_agree(tmp_path):
    out = tmp_path / "results.json"
    options = [
        "--device=cpu",
        "--random=1",
        "--budget=0",
        "--image-size",
        "32",
        "48",
        f"--out={out}",
    ]
    one_case_each = "2×3, local, NCHW|encoder: local|attention: |tower: pyramid, N"
    main([*OPERATORS, "tower", *options, f"--match={one_case_each}"])
    (run,) = store.read(out)["runs"].values()
    rows = run["rows"]
    errors = {
        name: max(r["contenders"][name]["error"] for r in rows if name in r["contenders"])
        for name in ("torchvision", "grid_sample", "SDPA", "eager + torchvision", "ONNX Runtime")
    }
    assert max(errors.values()) < 1e-4, errors
    assert out.with_suffix(".png").read_bytes().startswith(b"\x89PNG")


@pytest.fixture
def _restore_threads():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


@pytest.mark.usefixtures("_restore_threads")
def test_only_all_threads_are_judged(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert [use_threads(count) for count in (1, None, 2)] == [False, False, True]
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    assert [use_threads(count) for count in (None, 1)] == [True, False]


@pytest.mark.usefixtures("_restore_threads")
def test_random_rows_render_alone_and_those_with_no_peer_stand_apart(tmp_path):
    out = tmp_path / "results.json"
    options = ["--only-random", "--threads=1", "--random=1", "--budget=0", f"--out={out}"]
    main(["channel_attention", "--device=cpu", "--image-size", "32", "48", *options])
    (run,) = store.read(out)["runs"].values()
    assert [row["standard"] for row in run["rows"]] == [False, False]

    alone = Benchmark("alone", "case", {OURS: scaling(1)}, OURS, ("forward",), is_standard=False)
    run["rows"] += measure(alone, SETTINGS)
    for row in run["rows"]:
        row["contenders"][OURS]["seconds"] = 2.0
    top, worst, peerless = tables.section(run).split("### ")
    assert ", 1 thread, " in top
    assert "The worst 2 of 2 " in worst
    assert "alone" not in worst
    assert "| alone | case | 2,000 | – |" in peerless
