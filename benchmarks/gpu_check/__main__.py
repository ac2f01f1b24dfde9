"""`make gpu-check`: everything that needs a card, offline, with this machine's Python and torch.

It divides into three runs of nine minutes. Each builds, so the machine need keep nothing.
"""

import argparse
import signal
import sys
from pathlib import Path

import torch

from benchmarks.gpu_check.runner import PASSED, REHEARSED, ROOT, run_stages
from benchmarks.gpu_check.stages import EVERY_RUN, RUN_SECONDS, choose, stages
from benchmarks.harness import store
from tests.null_gpu.counters import is_null_gpu

RESULTS, REHEARSAL = store.COMMITTED / "gpu.json", ROOT / "build" / "gpu-rehearsal.json"


def main(argv: list[str] | None = None) -> int:
    names = ", ".join(stage.name for stage in stages(RESULTS, (0, 0)))
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="RUN_OR_STAGE", help=f"of 1, 2, 3, {names}; default all")
    add("--out", type=Path, default=REHEARSAL if is_null_gpu() else RESULTS, help="a JSON file")
    add("--seconds", type=float, help=f"for all the stages; default {RUN_SECONDS} for each run")
    add("--merge", type=Path, nargs="+", metavar="FILE", help="only add these results to --out")
    options = parser.parse_args(argv)
    results = options.out.resolve()
    if options.merge:
        if missing := [str(path) for path in options.merge if not path.is_file()]:
            parser.error(f"no such file: {', '.join(missing)}")
        for path in options.merge:
            store.merge(results, store.read(path))
        return 0
    if not torch.cuda.is_available():
        parser.error(f"the PyTorch of {sys.executable} sees no GPU")
    every_stage = stages(results, torch.cuda.get_device_capability(), is_null_gpu())
    try:
        chosen = choose(every_stage, options.names)
    except ValueError as error:
        parser.error(str(error))

    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated."))  # Ends the stage, too.
    runs = {stage.run for stage in chosen} - {EVERY_RUN}
    seconds = options.seconds or RUN_SECONDS * max(1, len(runs))
    outcomes = run_stages(chosen, seconds, results, torch.cuda.get_device_name())
    print("", *(f"{name:<20}{outcome}" for name, outcome in outcomes.items()), sep="\n")
    print(f"The results are in {results}.")
    return 0 if set(outcomes.values()) <= {PASSED, REHEARSED} else 1


if __name__ == "__main__":
    sys.exit(main())
