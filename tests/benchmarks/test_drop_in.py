import pytest
import torch

from benchmarks.harness import OURS, Settings, measure
from benchmarks.suites.drop_in import drop_in
from tests.compat.checks import launched_kernels


@pytest.mark.slow
def test_only_our_contender_runs_our_kernels_and_the_two_agree():
    settings = Settings(torch.device("cpu"), torch.float32, image_size=(64, 96), budget=0.01)
    benchmarks = list(drop_in(settings))
    assert len(benchmarks) == 3
    for benchmark in benchmarks:
        for name, build in benchmark.contenders.items():
            with launched_kernels() as kernels:
                build().forward()
            assert bool(kernels) == (name == OURS)
        (row,) = measure(benchmark, settings)
        assert row["contenders"][OURS]["error"] < 1e-5
