"""Runs stages against one deadline, and saves how each of them ended."""

import contextlib
import os
import signal
import subprocess
import threading
import time
from collections import deque
from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmarks.gpu_check.stages import EVERY_RUN, Stage
from benchmarks.harness import store
from tests.null_gpu.counters import is_null_gpu

ROOT = Path(__file__).parents[2]
PASSED = "passed"
REHEARSED = "ran to its end, with no values to check"
_LINES_KEPT = 80


def execute(stage: Stage, seconds: float) -> tuple[int | None, list[str]]:
    """A stage's exit status, or None if it ran out of time, and the last lines that it printed."""
    inherited = {name: value for name, value in os.environ.items() if name != "UNIHEAD_BACKEND"}
    try:
        process = subprocess.Popen(
            stage.command,
            cwd=ROOT,
            env={**inherited, "PYTHONUNBUFFERED": "1", **stage.environment},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,
        )
    except OSError as error:
        return 127, [str(error)]
    last_lines: deque[str] = deque(maxlen=_LINES_KEPT)

    def relay(lines: Iterable[str]) -> None:
        for line in lines:
            print(line, end="", flush=True)
            last_lines.append(line.rstrip())

    reader = threading.Thread(target=relay, args=[process.stdout], daemon=True)
    reader.start()
    status = None
    try:
        with contextlib.suppress(subprocess.TimeoutExpired):
            status = process.wait(seconds)
    finally:
        with contextlib.suppress(ProcessLookupError):  # Its children must not disturb the next.
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    reader.join(timeout=2)
    return status, list(last_lines)


def outcome_of(stage: Stage, status: int | None, output: list[str], results: Path) -> str:
    if status is None:
        return "timed out"
    if not is_null_gpu():
        return PASSED if status == 0 else "failed"
    tests = store.read(results)["tests"].get(stage.name, {})
    raised = tests.get("errors") or any(line.startswith("Traceback") for line in output)
    only_mismatches = stage.needs_values and status == 1 and not raised
    return REHEARSED if status == 0 or only_mismatches else "failed"


def run_stages(chosen: Sequence[Stage], seconds: float, results: Path, card: str) -> dict[str, str]:
    """Each stage's outcome. One that overruns is stopped in time for those after it."""
    deadline = time.monotonic() + seconds
    outcomes: dict[str, str] = {}

    def save(name: str, outcome: str, **details: object) -> None:
        outcomes[name] = outcome
        store.update(results, "checks", name, {"card": card, "outcome": outcome, **details})

    for stage in chosen:  # What an earlier check left in the file must not count for this one.
        save(stage.name, "not reached")
    for index, stage in enumerate(chosen):
        start = time.monotonic()
        if (left := deadline - start) <= 0:
            break
        # Nothing can run without a prerequisite, so nothing is kept back from one.
        kept = 0 if stage.run == EVERY_RUN else sum(later.seconds for later in chosen[index + 1 :])
        save(stage.name, "cut off")  # This stands if the machine goes away.
        status, output = execute(stage, min(left, max(stage.seconds, left - kept)))
        outcome = outcome_of(stage, status, output, results)
        went_well, took = outcome in (PASSED, REHEARSED), round(time.monotonic() - start)
        save(stage.name, outcome, seconds=took, output=[] if went_well else output)
        print(f"== {stage.name}: {outcome} ({took} s)", flush=True)
        if stage.run == EVERY_RUN and not went_well:
            break
    return outcomes
