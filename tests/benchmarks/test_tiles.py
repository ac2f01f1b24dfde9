import importlib

import pytest
import torch

from benchmarks.harness import Settings, store
from benchmarks.tiles import SWEEPS, Workload, run_sweeps, sweep
from tests.emulator import EmulatedBackend
from unihead_ops import use_backend

SETTINGS = Settings(torch.device("cpu"), torch.bfloat16, image_size=(16, 24), budget=0)


@pytest.mark.parametrize("operator", SWEEPS)
def test_every_workload_runs_and_every_knob_exists(operator):
    workloads, knobs = SWEEPS[operator]
    for workload in workloads(SETTINGS):
        assert torch.autograd.grad(workload.forward().sum(), workload.leaves)
    for knob in knobs:
        assert hasattr(importlib.import_module(f"unihead_ops.{knob.module}"), knob.name)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs the emulator")
def test_each_value_is_timed():
    workloads, knobs = SWEEPS["ms_deform_attn"]
    with use_backend(EmulatedBackend()):
        outcomes = dict(sweep(next(workloads(SETTINGS)), knobs[-1], SETTINGS))
    assert list(outcomes) == ["default", "0", "inf"]
    assert min(outcome["seconds"] for outcome in outcomes.values()) > 0


def test_every_outcome_is_saved_as_it_comes_and_none_ends_the_sweep(monkeypatch, tmp_path):
    out, x = tmp_path / "tiles.json", torch.ones(3, requires_grad=True)
    knob = SWEEPS["deform_conv2d"][1][-1]._replace(values=["wrong", "raises", "right", "cut off"])
    module = importlib.import_module(f"unihead_ops.{knob.module}")

    def forward():
        value = getattr(module, knob.name)
        if value in ("raises", "cut off"):
            raise RuntimeError("too large") if value == "raises" else KeyboardInterrupt
        return x * (2 if value == "wrong" else 1)

    workloads = [Workload("NaN", lambda: x * torch.nan, [x]), Workload("scaling", forward, [x])]
    monkeypatch.setitem(SWEEPS, "planted", (lambda _: workloads, [knob]))
    with pytest.raises(KeyboardInterrupt):
        run_sweeps(["planted"], SETTINGS, out)
    always_wrong, outcomes = store.read(out)["tiles"].values()
    assert list(always_wrong.values()) == [{"mismatch": "off by nan"}] * 5
    assert list(outcomes) == ["default", "wrong", "raises", "right"]
    assert outcomes["wrong"] == {"mismatch": "off by 3"}
    assert outcomes["raises"] == {"failure": "RuntimeError: too large"}
    assert outcomes["right"]["seconds"] > 0

    workloads.pop()
    assert not run_sweeps(["planted"], SETTINGS, out)
