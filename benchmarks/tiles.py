"""Times each variant of the GPU kernels on the standard workloads, to choose the defaults by."""

import argparse
import gc
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

import unihead_ops
from benchmarks.harness import OURS, Benchmark, Contender, Pass, Settings, measure, store
from benchmarks.harness.inputs import Arguments, Offsets, leaves, pyramid
from benchmarks.harness.precompile import precompile
from unihead_ops._core import examples
from unihead_ops._core.levels import level_sizes, to_tokens
from unihead_ops._core.operator import forget_routes
from unihead_ops._measure import clocks, machine
from unihead_ops.ops.deform_attn.cuda import BLOCKS
from unihead_ops.ops.deform_conv.cuda import TILES
from unihead_ops.ops.deform_conv.op import deform_conv_levels

OFFSETS: tuple[Offsets, ...] = ("local", "scattered")
Outcome = dict[str, Any]  # It has one of "seconds", "mismatch" and "failure".


class Knob(NamedTuple):
    """A constant in `unihead_ops`, the values to try, and the pass that it matters to."""

    module: str
    name: str
    values: Sequence[Any]
    timed: Pass = "forward+backward"

    @contextmanager
    def set_to(self, value: Any) -> Iterator[None]:
        with mock.patch(f"unihead_ops.{self.module}.{self.name}", value):
            forget_routes()
            yield
        forget_routes()


class Workload(NamedTuple):
    name: str
    forward: Callable[[], Tensor]
    leaves: list[Tensor]

    @classmethod
    def of(cls, name: str, function: Callable[..., Tensor], arguments: Arguments) -> "Workload":
        return cls(name, partial(function, **arguments), leaves(arguments))


def convolutions(settings: Settings) -> Iterator[Workload]:
    make = partial(settings.inputs().deform_conv2d, channels_last=True)
    for offsets in OFFSETS:
        levels = [make(shape, offsets=offsets) for shape in pyramid(*settings.image_size)]
        for level in levels:
            name = "{}×{}, {}".format(*level["input"].shape[2:], offsets)
            yield Workload.of(name, unihead_ops.deform_conv2d, level)
        maps = {name: [level[name] for level in levels] for name in ("input", "offset", "mask")}
        joined: Arguments = {
            **{name: to_tokens(parts).detach().requires_grad_() for name, parts in maps.items()},
            **dict.fromkeys(("stride", "padding", "dilation"), (1, 1)),
            "weight": levels[0]["weight"],
            "bias": None,
            "sizes": level_sizes(maps["input"]),
        }
        yield Workload.of(f"all levels, {offsets}", deform_conv_levels, joined)


def deformable_attentions(settings: Settings) -> Iterator[Workload]:
    shapes = pyramid(*settings.image_size, levels=4)
    pixels = sum(height * width for height, width in shapes)
    # An encoder, two sizes around the density at which sorting starts, and the two decoders.
    counts = None, pixels // 4, pixels // 8, pixels // 25, pixels // 74
    for queries, offsets in product(counts, OFFSETS):
        arguments = settings.inputs().ms_deform_attn(shapes, queries, offsets)
        name = f"{arguments['attention_weights'].shape[1]} queries, {offsets}"
        yield Workload.of(name, unihead_ops.ms_deform_attn, arguments)


def axial_attentions(settings: Settings) -> Iterator[Workload]:
    for shape in pyramid(*settings.image_size, levels=2):
        arguments = settings.inputs().dual_axial_attention(shape)
        yield Workload.of("{}×{}".format(*shape), unihead_ops.dual_axial_attention, arguments)


def channel_attentions(settings: Settings) -> Iterator[Workload]:
    for shape in pyramid(*settings.image_size, levels=2):
        arguments = settings.inputs().channel_attention(shape)
        yield Workload.of("{}×{}".format(*shape), unihead_ops.channel_attention, arguments)


AXIAL_TILES = list(product((32, 64, 128), (16, 32)))
SWEEPS: Mapping[str, tuple[Callable[[Settings], Iterator[Workload]], Sequence[Knob]]] = {
    "deform_conv2d": (
        convolutions,
        [
            Knob("ops.deform_conv.cuda", "TILES", [(tile,) for tile in TILES], "forward"),
            Knob("_backends.cuda", "WORKSPACE_BYTES", [size * 2**20 for size in (24, 64, 320)]),
        ],
    ),
    "ms_deform_attn": (
        deformable_attentions,
        [
            Knob("ops.deform_attn.cuda", "BLOCKS", [(block,) for block in BLOCKS], "forward"),
            Knob("ops.deform_attn.cuda", "BLOCKS", [(block,) for block in BLOCKS]),
            Knob("ops.deform_attn.cuda", "SORT_DENSITY", [0, math.inf]),
        ],
    ),
    "dual_axial_attention": (
        axial_attentions,
        [
            Knob("ops.dual_axial_attention.triton", "FORWARD_TILE", AXIAL_TILES, "forward"),
            Knob("ops.dual_axial_attention.triton", "QUERIES_TILE", AXIAL_TILES),
            Knob("ops.dual_axial_attention.triton", "KEYS_TILE", AXIAL_TILES),
        ],
    ),
    "channel_attention": (
        channel_attentions,
        [Knob("ops.channel_attention.triton", "GRAM_PROGRAMS", [66, 264, 528])],
    ),
}


def sweep(workload: Workload, knob: Knob, settings: Settings) -> Iterator[tuple[str, Outcome]]:
    """Times the default and then each value, unless its results differ from the default's."""

    def outcome(variant: AbstractContextManager[Any]) -> Outcome:
        try:
            expected = _results(workload)
            with variant:
                error = examples.relative_error(_results(workload), expected)
                if not error <= examples.tolerance(settings.dtype):
                    return {"mismatch": f"off by {error:.2g}"}
                return {"seconds": _seconds(workload, knob.timed, settings)}
        except Exception as failure:  # Such as a tile that needs more shared memory than there is.
            return {"failure": f"{type(failure).__name__}: {failure}"[:300]}

    yield "default", outcome(nullcontext())
    for value in knob.values:
        yield str(value), outcome(knob.set_to(value))


def _cases(operators: Sequence[str], settings: Settings) -> Iterator[tuple[str, Workload, Knob]]:
    for operator in operators:
        workloads, knobs = SWEEPS[operator]
        for workload in workloads(settings):
            for knob in knobs:
                yield f"{operator}, {workload.name}: {knob.name}, {knob.timed}", workload, knob


def _variants(operators: Sequence[str], settings: Settings) -> Iterator[clocks.Step]:
    """The steps that launch every kernel that the sweep needs."""

    def run(workload: Workload, knob: Knob, value: Any) -> None:
        with knob.set_to(value):
            _results(workload)

    for _, workload, knob in _cases(operators, settings):
        yield from (partial(run, workload, knob, value) for value in knob.values)


def _results(workload: Workload) -> list[Tensor]:
    output = workload.forward()
    gradients = torch.autograd.grad(output, workload.leaves, output.detach())
    return [output.detach(), *gradients]


def _seconds(workload: Workload, timed: Pass, settings: Settings) -> float:
    """A CUDA graph's time if there is one, since no variant changes the host's share."""
    contenders = {OURS: lambda: Contender(lambda: [workload.forward()], workload.leaves)}
    (row,) = measure(Benchmark("tiles", workload.name, contenders, OURS, [timed]), settings)
    times = row["contenders"][OURS]
    return float(times["graph_seconds"] or times["seconds"])


def run_sweeps(operators: Sequence[str], settings: Settings, out: Path) -> bool:
    """Saves each outcome as it comes, and says whether every variant gave the default's values."""
    hardware, all_agree = machine.describe(settings.device)["hardware"], True
    for name, workload, knob in _cases(operators, settings):
        print(name, flush=True)
        outcomes = {}
        for value, outcome in sweep(workload, knob, settings):
            outcomes[value] = outcome
            store.update(out, "tiles", f"{hardware}, {settings.dtype}: {name}", outcomes)
            all_agree &= "seconds" in outcome
            time = f"{1e6 * outcome['seconds']:9.1f} µs" if "seconds" in outcome else outcome
            print(f"  {time}  {value}", flush=True)
    return all_agree


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tiles", description=__doc__)
    add = parser.add_argument
    add("operators", nargs="*", help=f"of {', '.join(SWEEPS)}; default all")
    add("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    add("--precompile", type=int, default=0, metavar="N", help="processes for Triton's compiler")
    add("--out", type=Path, default=Path("build/tiles.json"), help="its other results are kept")
    options = parser.parse_args()
    if unknown := set(options.operators) - set(SWEEPS):
        parser.error(f"no operator is named {', '.join(unknown)}")
    if not torch.cuda.is_available():
        parser.error("this PyTorch sees no GPU")

    settings = Settings(torch.device("cuda"), getattr(torch, options.dtype), budget=0.02)
    operators = options.operators or [*SWEEPS]
    precompile(partial(_variants, operators, settings), options.precompile)
    gc.freeze()  # Each measurement collects, and would walk every library's objects.
    return 0 if run_sweeps(operators, settings, options.out) else 1


if __name__ == "__main__":
    sys.exit(main())
