"""The suites of random sizes, on tiny inputs. `measure` raises if our values are wrong."""

import re

import pytest
import torch

from benchmarks.harness import OURS, Settings, measure, measurement, peers
from benchmarks.suites.detectors import detectors
from benchmarks.suites.modules import modules
from benchmarks.suites.parts import parts
from benchmarks.suites.pipeline import pipeline
from benchmarks.suites.pipeline.commands import _benchmark, _process
from unihead_models.detectors.factory import FAMILIES

SETTINGS = Settings(torch.device("cpu"), torch.float32, random_cases=1, image_size=(64, 96))
COMMANDS = "unihead [a-z]"


@pytest.fixture(autouse=True)
def _without_clocks(monkeypatch):
    monkeypatch.setattr(measurement.clocks, "peak_bytes", lambda *_: None)
    monkeypatch.setattr(measurement.clocks, "median_seconds", lambda s, *_: dict.fromkeys(s, 1.0))


def works_of(suite, match=""):
    """Runs the suite's random cases, and checks that no installed peer fails or disagrees."""
    works = set()
    for benchmark in suite(SETTINGS):
        if not benchmark.is_standard and re.match(match, benchmark.work):
            for row in measure(benchmark, SETTINGS):
                works.add(row["work"])
                assert set(row["absent"].values()) <= {"not installed"}, row
                for name, result in row["contenders"].items():
                    has_own_rule = (row["work"], name) == ("max-IoU assigner", "torchvision")
                    assert has_own_rule or (result["error"] or 0) < 1e-3, (name, row)
    return works


@pytest.mark.filterwarnings("ignore:You'd better set embed_dim")
def test_modules():
    assert len(works_of(modules)) == 24


def test_parts():
    assert len(works_of(parts)) == 18


def test_data_and_start_up():
    assert len(works_of(pipeline, f"(?!{COMMANDS})")) == 10


@pytest.mark.slow
def test_commands():
    assert len(works_of(pipeline, COMMANDS)) == 6


@pytest.mark.slow
def test_detectors():
    assert len(works_of(detectors)) == len(FAMILIES)


def test_a_command_that_fails_is_not_timed():
    failing = _benchmark("work", "case", {OURS: lambda: _process(["-c", "exit('no luck')"])})
    with pytest.raises(RuntimeError, match="failed:\nno luck"):
        measure(failing, SETTINGS)


@pytest.mark.skipif(peers._mmcv_is_compiled(), reason="mmcv has its own kernels")
def test_our_stand_in_is_never_raced_as_mmcv():
    peers.prepare_mmcv()
    with pytest.raises(ModuleNotFoundError):
        peers.CONVOLUTIONS["mmcv"]()
