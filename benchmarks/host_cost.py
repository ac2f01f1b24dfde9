"""`make host-cost`: what each workload costs the host, beside its rival, on the null GPU.

Kernels take no time there, so this measures Python, PyTorch's dispatcher and our launch code.
"""

import argparse
import gc
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness import OURS, Benchmark, Settings, store
from benchmarks.harness.inputs import pyramid
from benchmarks.harness.measurement import warm_up
from benchmarks.report import host
from benchmarks.report.goals import HOST_GOALS, Row
from benchmarks.suites import detectors, operators, tower
from tests.null_gpu.counters import counting, is_null_gpu
from unihead_ops._measure import clocks, machine

SETTINGS = Settings(torch.device("cuda"), torch.float16)
LEVELS = pyramid(*SETTINGS.image_size)
MIN_ROUNDS = 7
_SECONDS_A_SAMPLE = 0.002  # A briefer call is repeated, so that reading the clock adds nothing.


def _training_step(benchmarks: Iterable[Benchmark]) -> Iterator[Benchmark]:
    return (benchmark for benchmark in benchmarks if "step" in benchmark.passes)


WORKLOADS: dict[str, Callable[[], Iterable[Benchmark]]] = {
    "tower": lambda: tower.on_levels(SETTINGS, "", LEVELS),
    "deform_conv2d": lambda: [operators.convolution(SETTINGS, "", LEVELS[:1])],
    "dual_axial_attention": lambda: [
        operators.dense_attention(SETTINGS, "dual_axial_attention", "", LEVELS[:1])
    ],
    "channel_attention": lambda: [
        operators.dense_attention(SETTINGS, "channel_attention", "", LEVELS[:1])
    ],
    "ms_deform_attn": lambda: [operators.attention(SETTINGS, "encoder", "", LEVELS[:4])],
    "gfl_unihead_r50": lambda: _training_step(detectors.gfl_unihead(SETTINGS)),
    "tsst_r50": lambda: _training_step(detectors.tsst(SETTINGS)),
}


def least_seconds(steps: Mapping[str, clocks.Step], budget: float) -> dict[str, float]:
    """Each step's least processor time, over rounds in which the steps take turns.

    The process's clock stops while other programs run, and what else they cost only ever adds.
    """

    def sample(step: clocks.Step, calls: int) -> float:
        start = time.process_time()
        for _ in range(calls):
            step()
        return (time.process_time() - start) / calls

    calls = {name: math.ceil(_SECONDS_A_SAMPLE / sample(step, 2)) for name, step in steps.items()}
    least = dict.fromkeys(steps, math.inf)
    rounds, deadline = 0, time.process_time() + budget
    while rounds < MIN_ROUNDS or time.process_time() < deadline:
        for name, step in steps.items():
            least[name] = min(least[name], sample(step, calls[name]))
        rounds += 1
    return least


def _counts(step: clocks.Step) -> dict[str, int]:
    with counting() as counts:
        step()
    return {"launches": counts.launches.total(), "waits": counts.waits.total()}


def measure(workload: str, budget: float) -> Iterator[Row]:
    """A row for each pass. No values are checked, since the null GPU computes none."""
    torch.manual_seed(SETTINGS.seed)
    names = OURS, HOST_GOALS[workload].rival
    for benchmark in WORKLOADS[workload]():
        contenders = {name: benchmark.contenders[name]() for name in names}
        for pass_name in benchmark.passes:
            steps = {name: warm_up(contenders[name], pass_name)[1] for name in names}
            gc.collect()
            gc.freeze()  # Or a full collection would walk every library's objects.
            seconds = least_seconds(steps, budget)
            costs = {name: {"seconds": seconds[name], **_counts(steps[name])} for name in names}
            yield {"work": workload, "pass": pass_name, "contenders": costs}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.host_cost", description=__doc__)
    add = parser.add_argument
    add("workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(WORKLOADS)}; default all")
    add("--budget", type=float, default=1.0, help="seconds for each row")
    add("--out", type=Path, help="a JSON file, whose other rows are kept")
    options = parser.parse_args(argv)
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"no workload is named {', '.join(unknown)}")
    if not is_null_gpu():
        parser.error("this needs the null GPU. Run `make host-cost`")

    torch.set_num_threads(1)  # Idle threads spin, and the process's clock would count them.
    info = machine.describe(torch.device("cpu"))
    info["versions"] |= machine.versions("torchvision")
    run: dict[str, Any] = {"machine": info, "card": torch.cuda.get_device_name()}
    print(host.description(run), host.table([]), sep="\n\n", flush=True)
    for workload in options.workloads or WORKLOADS:
        for row in measure(workload, options.budget):
            print(host.table([row]).splitlines()[-1], flush=True)
            if options.out:
                store.update(options.out, "host", f"{workload}, {row['pass']}", run | row)


if __name__ == "__main__":
    main()
