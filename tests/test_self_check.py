import json

import pytest

import unihead_ops
from unihead_ops import __main__ as self_check
from unihead_ops._measure import clocks


@pytest.fixture(autouse=True)
def _small_and_quick(monkeypatch):
    monkeypatch.setattr(self_check, "pyramid", lambda *_, levels: [(6, 8), (3, 4)])
    monkeypatch.setattr(clocks, "MAX_ROUNDS", 3)


def test_json_is_one_object_with_every_operator_on_its_kernels(capsys):
    assert self_check.main(["--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [row["operator"] for row in report["operators"]] == list(self_check.GPU_KERNELS)
    assert all(row["backend"] != "eager" and row["speedup"] > 0 for row in report["operators"])
    assert "baseline" in report["built"]


@pytest.mark.parametrize("factor", [1.01, float("nan")])
def test_a_mismatch_fails(monkeypatch, capsys, factor):
    right = unihead_ops.channel_attention
    monkeypatch.setattr(unihead_ops, "channel_attention", lambda **given: factor * right(**given))
    assert self_check.main([]) == 1
    assert capsys.readouterr().out.count("MISMATCH") == 1
