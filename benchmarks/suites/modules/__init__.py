"""Our modules, and those of other libraries that we swap, on random sizes."""

from collections.abc import Iterator

from benchmarks.harness import Benchmark, Settings
from benchmarks.suites.modules import own, stand_ins, swapped


def modules(settings: Settings) -> Iterator[Benchmark]:
    for kind in (
        own.convolutions,
        own.attention,
        own.samplers,
        own.transformers,
        swapped.convolutions,
        swapped.attentions,
        stand_ins.extensions,
    ):
        yield from kind(settings)
