"""Reading, augmenting, predicting, scoring, start-up and each command, on synthetic data."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.harness import Benchmark, Settings
from benchmarks.suites.pipeline import augmenting, commands, data, predicting


def pipeline(settings: Settings) -> Iterator[Benchmark]:
    for kind in (
        data.opening,
        data.loading,
        augmenting.augmenting,
        data.scoring,
        predicting.lists,
        predicting.videos,
        commands.start_up,
        commands.commands,
    ):
        with TemporaryDirectory() as folder:
            yield from kind(settings, Path(folder))
