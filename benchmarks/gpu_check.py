"""`make gpu-check`: everything that needs a card, offline, with this machine's Python and torch."""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.harness import store

STAGE_SECONDS = 470
ROOT = Path(__file__).parent.parent
PYTHON = sys.executable
Command = list[str]

# Without these, the later stages would test and time the eager form.
PREREQUISITES: dict[str, Command] = {
    "build": [PYTHON, "setup.py", "--quiet", "build_ext", "--inplace"],
    "load": [
        PYTHON,
        "-c",
        "import sys, torch; from unihead_ops._runtime.backend import why_unavailable as why;"
        "gpu = torch.device('cuda:0'); sys.exit(why(gpu, 'cuda') or why(gpu, 'triton'))",
    ],
}


def stages(results: Path) -> dict[str, Command]:
    def pytest(selection: str, *more: str) -> Command:
        # After an illegal address, every later test of that process fails too.
        options = ["-q", "--tb=short", "--show-capture=no", "--maxfail=15", "-k", selection]
        return [PYTHON, "-m", "pytest", *options, *more, "tests/emulator", "tests/ops", "tests/nn"]

    def sanitizer(tool: str, *kernels: str) -> Command:
        # With its cache on, PyTorch carves tensors out of large blocks, which hides overruns.
        options = [f"--tool={tool}", "--error-exitcode=1", "--report-api-errors=no", *kernels]
        return ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer", *options]

    ours = "--kernel-name", "kns=unihead"
    large = "two_billion or far_addresses"
    benchmarks = [PYTHON, "-m", "benchmarks", "--device=cuda", f"--out={results}"]
    deformable = ["deform_conv2d", "ms_deform_attn"]
    attention = ["dual_axial_attention", "channel_attention"]
    return {
        "self-check": [PYTHON, "-m", "unihead_ops"],
        "tests": pytest(
            f"(cuda or survival_gpu or survival_compilers) and not ({large})", "-nauto"
        ),
        "deformable": [*benchmarks, *deformable],
        "attention": [*benchmarks, *attention, "--random=2"],
        "tiles": [PYTHON, "-m", "benchmarks.tiles"],
        "tower": [*benchmarks, "tower", "--random=2"],
        "detectors": [*benchmarks, "detectors", "drop_in", "--random=0"],
        "float32": [*benchmarks, *deformable, *attention, "--dtype=float32", "--random=0"],
        "large": pytest("two_billion or (far_addresses and cuda)"),
        "memcheck": sanitizer("memcheck", *ours) + pytest("cuda and (_kernels.py or wild)"),
        "racecheck": sanitizer("racecheck", *ours) + pytest("cuda and (each_tile or each_block)"),
        "memcheck-triton": sanitizer("memcheck") + pytest("cuda and (each_type or every_backend)"),
    }


def run(command: Command, seconds: float) -> str:
    """Runs a command, and ends it with all its children if it is out of time."""
    environment = {**os.environ, "PYTHONUNBUFFERED": "1"}
    process = subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True)
    try:
        return "passed" if process.wait(seconds) == 0 else "failed"
    except subprocess.TimeoutExpired:
        return "timed out"
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)


def main(argv: list[str] | None = None) -> int:
    names = list(stages(Path()))
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"of {', '.join(names)}; default all")
    parser.add_argument("--out", type=Path, default=store.COMMITTED / "gpu.json")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="for all the stages")
    options = parser.parse_args(argv)
    if unknown := set(options.stages) - set(names):
        parser.error(f"no stage is named {', '.join(unknown)}")
    deadline = time.monotonic() + options.seconds
    has_gpu = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    if subprocess.run([PYTHON, "-c", has_gpu]).returncode != 0:
        parser.error(f"the PyTorch of {PYTHON} sees no GPU")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated."))  # So that `run` cleans up.

    commands = PREREQUISITES | stages(options.out.resolve())
    remaining = [*PREREQUISITES, *dict.fromkeys(options.stages or names)]
    for name in list(remaining):
        if (start := time.monotonic()) >= deadline:
            break
        outcome = run(commands[name], min(STAGE_SECONDS, deadline - start))
        seconds = round(time.monotonic() - start)
        store.update(options.out, "checks", name, {"outcome": outcome, "seconds": seconds})
        print(f"== {name}: {outcome} in {seconds} s", flush=True)
        if outcome == "passed":
            remaining.remove(name)
        elif name in PREREQUISITES:
            break
    print(f"Failed or not reached: {', '.join(remaining)}" if remaining else "Every stage passed.")
    return 1 if remaining else 0


if __name__ == "__main__":
    sys.exit(main())
