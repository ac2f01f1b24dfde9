"""A suite is a function that yields benchmarks. `python -m benchmarks` runs them by name."""

import gc
import importlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from benchmarks.harness import Benchmark, Settings

OPERATORS = ("deform_conv2d", "ms_deform_attn", "dual_axial_attention", "channel_attention")
# Each suite's module, which is imported only when it runs, since it imports the suite's peers.
SUITES = dict.fromkeys(OPERATORS, "operators") | {
    name: name for name in ("tower", "modules", "detectors", "drop_in", "parts", "pipeline")
}
SUITES |= dict.fromkeys(("dcnv3", "third_party"), "third_party")


@dataclass(frozen=True)
class Selection:
    """Some suites' benchmarks. Each pass over it makes the same ones again, in any process."""

    suites: Sequence[str]
    settings: Settings
    only_random: bool = False
    match: str = ""

    def __iter__(self) -> Iterator[Benchmark]:
        for suite in self.suites:
            torch.manual_seed(self.settings.seed)
            module = importlib.import_module(f"benchmarks.suites.{SUITES[suite]}")
            gc.collect()
            gc.freeze()  # Each measurement collects, and would walk every library's objects.
            for benchmark in getattr(module, suite)(self.settings):
                is_wanted = not (self.only_random and benchmark.is_standard)
                if is_wanted and re.search(self.match, benchmark.name):
                    yield benchmark
