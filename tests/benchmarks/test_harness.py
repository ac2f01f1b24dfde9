import pytest
import torch

from benchmarks import document, report, store
from benchmarks.__main__ import OPERATORS, main
from benchmarks.harness import OURS, Benchmark, Contender, Settings, measure

SETTINGS = Settings(torch.device("cpu"), torch.float32, budget=0)


def scaling(factor):
    x = torch.ones(4, requires_grad=True)
    return lambda: Contender(lambda: [factor * x], [x])


def missing():
    import no_such_peer  # noqa: F401


def test_wrong_values_are_not_timed():
    with pytest.raises(AssertionError, match=r"our error is 0\.01"):
        measure(Benchmark("work", "case", {OURS: scaling(1.01), "eager": scaling(1)}), SETTINGS)


def test_a_peer_that_does_not_install_is_listed():
    contenders = {OURS: scaling(1), "eager": scaling(1), "peer": missing}
    for row in measure(Benchmark("work", "case", contenders), SETTINGS):
        assert row["absent"] == {"peer": "not installed"}
        assert list(row["contenders"]) == [OURS, "eager"]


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

    table = report.goal_table({"machine": {"device": "cpu"}, "rows": [row(1.5), row(3)]})
    assert "| channel attention | forward | eager | 2× | 1.50× to 3.00× | **missed** |" in table
    assert "| channel attention | forward+backward | any peer | 2× | – | unmeasured |" in table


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


def test_the_performance_page_shows_the_committed_results():
    assert document.PAGE.read_text(encoding="utf-8") == document.page()
