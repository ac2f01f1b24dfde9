"""`python -m benchmarks`: runs suites, prints a table, and writes JSON and a chart."""

import argparse
import os
import sys
from functools import partial
from pathlib import Path

import torch

from benchmarks.harness import Settings, measure, peers, store
from benchmarks.harness.ceilings import measure_ceilings
from benchmarks.harness.measurement import MismatchError
from benchmarks.harness.precompile import our_passes, precompile
from benchmarks.report import chart, tables
from benchmarks.report.goals import goals_for
from benchmarks.suites import SUITES, Selection
from unihead_ops._measure import machine


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}; default all")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=["cpu", "cuda"])
    add("--dtype", choices=["float32", "float16", "bfloat16"], help="default float16 on a GPU")
    add("--random", type=int, default=4, metavar="N", help="seeded random sizes for each workload")
    add("--only-random", action="store_true", help="leave out the standard workloads")
    add("--compiled", action="store_true", help="also race torch.compile of the eager peers")
    add("--precompile", type=int, default=0, metavar="N", help="processes for Triton's compiler")
    add("--threads", type=int, metavar="N", help="on the CPU; default all")
    add("--seed", type=int, default=0)
    add("--image-size", type=int, nargs=2, default=Settings.image_size, metavar=("H", "W"))
    add("--budget", type=float, default=Settings.budget, help="seconds for each contender")
    add("--match", default="", metavar="REGEX", help='run only where "workload: case" matches')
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


def main(argv: list[str] | None = None) -> int:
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
    selection = Selection(options.suites or [*SUITES], settings, options.only_random, options.match)
    precompile(partial(our_passes, selection), options.precompile)
    goals = goals_for(info, dtype)
    run |= {
        "ceilings": measure_ceilings(settings),
        "judged": bool(goals)
        and settings.image_size == Settings.image_size
        and (settings.on_gpu or on_all_threads),
    }
    title, failures = tables.title(run), []
    store.update(options.out, "runs", title, run | {"rows": []})
    for benchmark in selection:
        try:
            rows = measure(benchmark, settings)
        except MismatchError as error:
            print(error, flush=True)
            failures.append(str(error))
            name = f"{title}: {benchmark.name}"
            store.update(options.out, "mismatches", name, {"message": str(error)})
            continue
        # After each benchmark, so that a run that is cut short keeps what it has.
        store.update(options.out, "runs", title, run | {"rows": rows})
        for row in rows:
            print(tables.progress(row), flush=True)
            # Any other peer may be absent, but these were asked for.
            absent = (item for item in row["absent"].items() if item[0].startswith("compiled"))
            failures += [f"{benchmark.name}: {peer} {reason}" for peer, reason in absent]

    results = store.read(options.out)["runs"][title]
    print("\n" + tables.section(results))
    if any(row["standard"] for row in results["rows"]):
        if results["judged"]:
            print("### Goals", tables.goal_table(goals, results["rows"]), sep="\n\n")
        chart.draw(results, options.out.with_suffix(".png"))
    for failure in failures:
        print(failure, file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
