import json

import pytest

from tests.core.test_selection import unbuilt  # noqa: F401
from unihead_ops._core.operator import REGISTRY
from unihead_ops._measure import clocks, self_check


@pytest.fixture(autouse=True)
def _small_and_quick(monkeypatch):
    monkeypatch.setattr(self_check, "CPU_SIZES", [6, 8, 3, 4])
    monkeypatch.setattr(clocks, "MAX_ROUNDS", 1)
    monkeypatch.setattr(clocks, "peak_bytes", lambda step, device: None)


def test_json_is_one_object_with_every_operator_on_its_kernels(capsys):
    assert self_check.main(["--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    checked = {row["operator"] for row in report["operators"]}
    assert checked >= {"deform_conv2d", "ms_deform_attn", "channel_attention", "depthwise"}
    assert all(row["backend"] != "eager" and row["speedup"] > 0 for row in report["operators"])
    assert "baseline" in report["built"]


@pytest.mark.parametrize("factor", [1.01, float("nan")])
def test_a_mismatch_fails(monkeypatch, capsys, factor):
    right = REGISTRY["deform_attn"].reference
    monkeypatch.setattr(REGISTRY["deform_attn"], "reference", lambda call: factor * right(call))
    assert self_check.main([]) == 1
    assert capsys.readouterr().out.count("MISMATCH") == 1


@pytest.mark.usefixtures("unbuilt")
@pytest.mark.filterwarnings("ignore:unihead_ops is using slow")
def test_missing_kernels_fail(capsys):
    assert self_check.main([]) == 1
    output = capsys.readouterr().out
    assert "NO KERNELS" in output
    assert " ok" not in output
