"""Reading, loading and scoring data, start-up, and each command, on synthetic data sets."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.harness import Benchmark, Settings
from benchmarks.suites.pipeline import commands, data


def pipeline(settings: Settings) -> Iterator[Benchmark]:
    for kind in (data.opening, data.loading, data.scoring, commands.start_up, commands.commands):
        with TemporaryDirectory() as folder:
            yield from kind(settings, Path(folder))
