"""`python -m benchmarks.splits`: how well each CPU kernel would fill a server, on any machine.

Each kernel splits its work for that many threads, and one thread runs and times the tasks.
"""

import argparse
import heapq
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

import unihead_ops
from benchmarks.harness.inputs import Arguments, Inputs, leaves, pyramid
from benchmarks.harness.sizes import OTHER_LAYERS
from benchmarks.report.tables import milliseconds, table
from unihead_ops._backends.libraries import Backend, cpu_backends
from unihead_ops.nn import UniHead

Loop = list[float]  # The seconds of each task of one parallel loop.
Step = Callable[[], object]
IMAGE_SIZE = 800, 1344


@dataclass(frozen=True)
class _TimingBackend(Backend):
    server_threads: int
    loops: dict[str, list[Loop]] = field(default_factory=lambda: defaultdict(list), compare=False)

    @property
    def threads(self) -> int:
        return self.server_threads

    def launch(self, kernel: str, **fields: Any) -> None:
        if loops := self.library.time_tasks(partial(super().launch, kernel, **fields)):
            self.loops[kernel] += loops


def parallel_loops(step: Step, threads: int, runs: int = 4) -> dict[str, list[Loop]]:
    """Those of each kernel that `step` launches, with each task's least time over the runs."""
    backends = [_TimingBackend(cpu_backends()[0].name, False, threads) for _ in range(runs)]
    for backend in backends:
        with unihead_ops.use_backend(backend):
            step()
    return {
        kernel: [
            [min(times) for times in zip(*repeats, strict=True)]
            for repeats in zip(*(backend.loops[kernel] for backend in backends), strict=True)
        ]
        for kernel in backends[0].loops
    }


def finish_time(loop: Loop, threads: int) -> float:
    """As the kernels deal tasks out: each to the first thread that is free."""
    free_at = [0.0] * threads
    for seconds in loop:
        heapq.heapreplace(free_at, free_at[0] + seconds)
    return max(free_at)


def workloads() -> Iterator[tuple[str, Callable[[], Step]]]:
    """Forward and backward on one image. An operator takes its largest level."""
    inputs, shapes = Inputs(torch.device("cpu"), torch.float32, 1), pyramid(*IMAGE_SIZE)

    def operator(name: str, *sizes: Any, **options: Any) -> Step:
        arguments: Arguments = getattr(inputs, name)(*sizes, **options)
        return lambda: _both_passes([getattr(unihead_ops, name)(**arguments)], leaves(arguments))

    def tower() -> Step:
        model, levels = UniHead(), [inputs.feature_map(shape, 256, True) for shape in shapes]
        return lambda: _both_passes([*chain(*model(levels))], [*levels, *model.parameters()])

    for name in ("deform_conv2d", "dual_axial_attention", "channel_attention"):
        yield name, partial(operator, name, shapes[0])
    for name in ("CenterNet", "EDVR"):
        yield (
            f"deform_conv2d, {name}",
            partial(operator, "deform_conv2d", shapes[0], **OTHER_LAYERS[name]),
        )
    yield "ms_deform_attn", partial(operator, "ms_deform_attn", shapes[:4])
    yield "dcnv3", partial(operator, "dcnv3", (IMAGE_SIZE[0] // 4, IMAGE_SIZE[1] // 4))
    yield "tower", tower


def _both_passes(outputs: list[Tensor], inputs: list[Tensor]) -> object:
    return torch.autograd.grad(outputs, inputs, outputs)


def _lines(name: str, step: Step, threads: int) -> Iterator[list[str]]:
    for kernel, loops in parallel_loops(step, threads).items():
        total = sum(map(sum, loops))
        speed_up = total / sum(finish_time(loop, threads) for loop in loops)
        tasks = len(max(loops, key=sum))
        yield [name, f"`{kernel}`", milliseconds(total), str(tasks), f"{speed_up:.0f}×"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.splits", description=__doc__)
    parser.add_argument("--threads", type=int, default=64, metavar="N")
    threads = parser.parse_args().threads
    header = "workload", "kernel", "ms on one core", "tasks of its longest loop", "at best"
    print(table(header, (x for name, build in workloads() for x in _lines(name, build(), threads))))


if __name__ == "__main__":
    main()
