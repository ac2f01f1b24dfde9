"""`make gpu-check`: everything that needs a card, offline, with this machine's Python and torch."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import store

STAGE_SECONDS = 470
ROOT = Path(__file__).parent.parent
Command = list[str]


def stages(results: Path) -> dict[str, Command]:
    folders = ["tests/ops", "tests/nn", "tests/emulator"]
    pytest = [sys.executable, "-m", "pytest", "-q", "--tb=short", *folders]
    # With its cache on, PyTorch carves tensors out of large blocks, which hides overruns.
    sanitizer = [
        "env",
        "PYTORCH_NO_CUDA_MEMORY_CACHING=1",
        "compute-sanitizer",
        "--error-exitcode=1",
    ]
    quick = "random_shapes or wild or one_pixel or layouts or each_type or _kernels.py"
    small = ["-k", f"cuda and ({quick})"]
    racy = ["-k", "cuda and (each_type or each_tile or each_block)"]
    benchmarks = [sys.executable, "-m", "benchmarks", "--device=cuda", f"--out={results}"]
    deformable = ["deform_conv2d", "ms_deform_attn"]
    attention = ["dual_axial_attention", "channel_attention"]
    return {
        "build": [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"],
        "self-check": [sys.executable, "-m", "unihead_ops"],
        "tests": [*pytest, "-n", "auto", "-k", "not two_billion and not far_addresses"],
        "large": [*pytest, "-k", "two_billion or (far_addresses and cuda)"],
        "memcheck": [*sanitizer, "--tool=memcheck", *pytest, *small],
        "racecheck": [*sanitizer, "--tool=racecheck", *pytest, *racy],
        "deformable": [*benchmarks, *deformable],
        "tiles": [sys.executable, "-m", "benchmarks.tiles"],
        "attention": [*benchmarks, *attention, "--random=2"],
        "tower": [*benchmarks, "tower", "--random=2"],
        "detectors": [*benchmarks, "detectors", "drop_in"],
        "float32": [*benchmarks, *deformable, *attention, "--dtype=float32", "--random=0"],
    }


def run(command: Command) -> dict[str, object]:
    """Runs a command, and ends it with all its children if it is out of time."""
    start = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        environment = {**os.environ, "PYTHONUNBUFFERED": "1"}
        process = subprocess.Popen(
            command, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True
        )
        try:
            outcome = "passed" if process.wait(STAGE_SECONDS) == 0 else "failed"
        except subprocess.TimeoutExpired:
            outcome = "timed out"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
        log.seek(0)
        print(log.read(), flush=True)
    return {"outcome": outcome, "seconds": round(time.monotonic() - start)}


def main() -> int:
    names = list(stages(Path()))
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"of {', '.join(names)}; default all")
    parser.add_argument("--out", type=Path, default=store.COMMITTED / "gpu.json")
    options = parser.parse_args()
    if unknown := set(options.stages) - set(names):
        parser.error(f"no stage is named {', '.join(unknown)}")
    has_gpu = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    if subprocess.run([sys.executable, "-c", has_gpu]).returncode != 0:
        parser.error(f"the PyTorch of {sys.executable} sees no GPU")

    commands, failed = stages(options.out.resolve()), []
    for name in dict.fromkeys(["build", *(options.stages or names)]):
        entry = run(commands[name])
        store.update(options.out, "checks", name, entry)
        print(f"== {name}: {entry['outcome']} in {entry['seconds']} s", flush=True)
        if entry["outcome"] != "passed":
            failed.append(name)
        if "build" in failed:
            break
    print(f"Did not pass: {', '.join(failed)}" if failed else "Every stage passed.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
