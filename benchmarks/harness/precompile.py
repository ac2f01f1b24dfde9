"""Fills Triton's disk cache on many cores at once, since one process compiles kernel by kernel."""

import contextlib
import multiprocessing
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice

import torch

from benchmarks.harness.measurement import OURS, Benchmark, Pass, warm_up
from unihead_ops._measure.clocks import Step


def precompile(make_steps: Callable[[], Iterable[Step]], processes: int) -> None:
    """Runs each step once, in one of several new processes. `make_steps` must be picklable."""
    context = multiprocessing.get_context("spawn")
    workers = [
        context.Process(target=_run_share, args=(make_steps, index, processes))
        for index in range(processes)
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()


def _run_share(make_steps: Callable[[], Iterable[Step]], index: int, processes: int) -> None:
    torch.set_num_threads(1)
    for step in islice(make_steps(), index, None, processes):
        with contextlib.suppress(Exception):  # The timed run meets the same failure, and says so.
            step()


def our_passes(benchmarks: Iterable[Benchmark]) -> Iterator[Step]:
    """The steps that launch every kernel that our contenders need."""

    def run(benchmark: Benchmark, pass_name: Pass) -> None:
        warm_up(benchmark.contenders[OURS](), pass_name)

    return (partial(run, benchmark, name) for benchmark in benchmarks for name in benchmark.passes)
