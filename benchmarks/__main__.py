"""`python -m benchmarks`: runs suites, prints a table, and writes JSON and a chart."""

import argparse
import gc
import importlib
import os
import re
from pathlib import Path

import torch

from benchmarks.harness import Settings, measure, peers, store
from benchmarks.harness.ceilings import measure_ceilings
from benchmarks.report import chart, tables
from unihead_ops._measure import machine
from unihead_ops._runtime.backend import INSTRUCTION_SETS

OPERATORS = ("deform_conv2d", "ms_deform_attn", "dual_axial_attention", "channel_attention")
# A suite is a function of the same name, in this module, that yields benchmarks.
SUITES = dict.fromkeys(OPERATORS, "operators") | {
    name: name for name in ("tower", "modules", "detectors", "drop_in", "parts", "pipeline")
}


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}; default all")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=["cpu", "cuda"])
    add("--dtype", choices=["float32", "float16", "bfloat16"], help="default float16 on a GPU")
    add("--random", type=int, default=4, metavar="N", help="seeded random sizes for each work")
    add("--only-random", action="store_true", help="leave out the standard workloads")
    add("--compiled", action="store_true", help="also race torch.compile of the eager peers")
    add("--threads", type=int, metavar="N", help="on the CPU; default all")
    add("--seed", type=int, default=0)
    add("--image-size", type=int, nargs=2, default=Settings.image_size, metavar=("H", "W"))
    add("--budget", type=float, default=Settings.budget, help="seconds for each contender")
    add("--match", default="", metavar="REGEX", help='run only where "work: case" matches')
    add("--out", type=Path, default=Path("build/benchmarks.json"), help="its other rows are kept")
    options = parser.parse_args(argv)
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"no suite is named {', '.join(unknown)}")
    if options.threads is not None and options.threads < 1:
        parser.error(f"--threads is {options.threads}; expected at least 1")
    return options


def use_threads(count: int | None) -> bool:
    """Sets the number of threads, and says whether that is all of them."""
    is_capped = {"OMP_NUM_THREADS", "MKL_NUM_THREADS"} & set(os.environ)
    available = (os.cpu_count() or 1) if is_capped else torch.get_num_threads()
    if count is not None:
        torch.set_num_threads(count)
    return torch.get_num_threads() >= available


def main(argv: list[str] | None = None) -> None:
    options = parse(argv)
    on_all_threads = use_threads(options.threads)
    device = torch.device(options.device)
    usual_type = "float16" if device.type == "cuda" else "float32"
    dtype = options.dtype or usual_type
    settings = Settings(
        device,
        getattr(torch, dtype),
        options.seed,
        options.random,
        tuple(options.image_size),
        options.budget,
        options.compiled,
    )
    info = machine.describe(device)
    info["versions"] |= machine.versions(*peers.DISTRIBUTIONS)
    run = {"machine": info, "dtype": dtype, "image_size": list(settings.image_size)}
    results = store.read(options.out)["runs"].get(tables.title(run), {"rows": []})
    results |= run | {
        "ceilings": measure_ceilings(settings),
        "judged": dtype == usual_type
        and settings.image_size == Settings.image_size
        and (
            settings.on_gpu or (on_all_threads and info["instruction_set"] == INSTRUCTION_SETS[0])
        ),
    }
    rows = {(row["work"], row["case"], row["pass"]): row for row in results["rows"]}

    for suite in options.suites or SUITES:
        torch.manual_seed(settings.seed)
        module = importlib.import_module(f"benchmarks.suites.{SUITES[suite]}")
        gc.collect()
        gc.freeze()  # Each measurement collects, and would walk every library's objects.
        for benchmark in getattr(module, suite)(settings):
            if options.only_random and benchmark.is_standard:
                continue
            if not re.search(options.match, f"{benchmark.work}: {benchmark.case}"):
                continue
            for row in measure(benchmark, settings):
                rows[row["work"], row["case"], row["pass"]] = row
                print(tables.progress(row), flush=True)
            # After each benchmark, so that a run that is cut short keeps what it has.
            results["rows"] = list(rows.values())
            store.update(options.out, "runs", tables.title(run), results)

    print("\n" + tables.section(results))
    if any(row["standard"] for row in rows.values()):
        chart.draw(results, options.out.with_suffix(".png"))


if __name__ == "__main__":
    main()
