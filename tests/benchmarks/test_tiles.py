import importlib

import pytest
import torch

from benchmarks.harness import Settings
from benchmarks.tiles import SWEEPS, Knob, Workload, sweep
from tests.emulator import EmulatedBackend
from unihead_ops import use_backend
from unihead_ops.ops import _cuda

SETTINGS = Settings(torch.device("cpu"), torch.bfloat16, image_size=(16, 24), budget=0)


@pytest.mark.parametrize("operator", SWEEPS)
def test_every_workload_runs_and_every_knob_exists(operator):
    workloads, knobs = SWEEPS[operator]
    for workload in workloads(SETTINGS):
        assert torch.autograd.grad(workload.forward().sum(), workload.leaves)
    for knob in knobs:
        assert hasattr(importlib.import_module(f"unihead_ops.ops.{knob.module}"), knob.name)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs the emulator")
def test_each_value_is_timed():
    workloads, knobs = SWEEPS["ms_deform_attn"]
    with use_backend(EmulatedBackend()):
        seconds = sweep(next(workloads(SETTINGS)), knobs[-1], SETTINGS)
    assert list(seconds) == ["default", "0", "inf"]
    assert min(seconds.values()) > 0


def test_a_variant_with_other_values_is_refused():
    x = torch.ones(3, requires_grad=True)
    workload = Workload("scaling", lambda: x * _cuda.WORKSPACE_BYTES, [x])
    with pytest.raises(AssertionError, match="WORKSPACE_BYTES=1 is off by"):
        sweep(workload, Knob("_cuda", "WORKSPACE_BYTES", [1]), SETTINGS)
