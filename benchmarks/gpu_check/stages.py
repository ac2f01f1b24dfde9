"""The stages of the GPU check, in order of worth, and how they divide into runs."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.suites import OPERATORS

RUN_SECONDS = 540
EVERY_RUN = 0
MOST_PROCESSES = 16  # Each holds a context and its inputs on the card.
# The first-use check could otherwise put eager in the place of a kernel that is under test.
_ONLY_KERNELS = {"UNIHEAD_BACKEND": "fused"}


@dataclass(frozen=True)
class Stage:
    name: str
    run: int  # With EVERY_RUN, it is a prerequisite, without which the run stops.
    seconds: int  # Kept for it. It also gets what the stages before it have left over.
    command: Sequence[str]
    environment: Mapping[str, str] = field(default_factory=lambda: _ONLY_KERNELS)
    needs_values: bool = False  # Whether it must find mismatches on the null GPU.


def stages(results: Path, capability: tuple[int, int], is_rehearsal: bool = False) -> list[Stage]:
    python = sys.executable
    processes = min(os.cpu_count() or 1, MOST_PROCESSES)
    precompile = f"--precompile={processes}"

    def tests(name: str, seconds: int, selection: str, *more: str, tool: str = "") -> Stage:
        command = [python, "-m", "pytest", "-q", "--tb=short", "--show-capture=no", *more]
        command += ["-p", "benchmarks.gpu_check.pytest_plugin", f"--results={results}"]
        command += [f"--stage={name}", "-k", selection, "tests/nn", "tests/emulator", "tests/ops"]
        if not tool:
            return Stage(name, 1, seconds, command, needs_values=True)
        if not is_rehearsal:  # The sanitizer needs the real driver.
            checks = ["--error-exitcode=1", "--report-api-errors=no", "--print-limit=10"]
            command = ["compute-sanitizer", *tool.split(), *checks, *command]
        # With its cache on, PyTorch carves tensors out of large blocks, which hides overruns.
        environment = _ONLY_KERNELS | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        return Stage(name, 1, seconds, command, environment, needs_values=True)

    def timing(name: str, run: int, seconds: int, *arguments: str) -> Stage:
        command = [python, "-m", "benchmarks", "--device=cuda", f"--out={results}", *arguments]
        return Stage(name, run, seconds, command)

    # A rehearsal must leave the build in place alone: the null GPU is linked from it.
    destination = "--build-lib=build/gpu-rehearsal" if is_rehearsal else "--inplace"
    build = [python, "setup.py", "--quiet", "build_ext", destination]
    this_card = {"TORCH_CUDA_ARCH_LIST": "{}.{}".format(*capability)}
    tiles = [python, "-m", "benchmarks.tiles", f"--out={results}", precompile]
    on_the_card = "(cuda or survival_gpu or survival_compilers)"
    large = "(two_billion or (far_addresses and cuda))"
    memcheck, racecheck = "--tool=memcheck", "--tool=racecheck"
    cuda_only = " --kernel-name kns=unihead"
    deformable, attentions = OPERATORS[:2], OPERATORS[2:]
    compiled = "--compiled", "--random=0"
    return [
        Stage("build", EVERY_RUN, 50, build, this_card),
        Stage("load", EVERY_RUN, 10, [python, "-m", "benchmarks.gpu_check.probe"]),
        # As a user first meets the package: with the first-use check.
        Stage("self-check", 1, 60, [python, "-m", "unihead_ops"], {}, needs_values=True),
        tests("tests", 200, f"{on_the_card} and not {large}", f"-n{processes}", "--dist=worksteal"),
        tests("large", 40, large),
        tests("memcheck", 70, "cuda and (_kernels.py or wild)", tool=memcheck + cuda_only),
        tests("racecheck", 50, "cuda and (each_tile or each_block)", tool=racecheck + cuda_only),
        tests("memcheck-triton", 60, "cuda and (each_type or every_backend)", tool=memcheck),
        timing("deformable", 2, 90, *deformable),
        timing("attention", 2, 60, *attentions, "--random=2", precompile),
        timing("float32", 2, 90, *OPERATORS, "--dtype=float32", "--random=0", precompile),
        Stage("tiles", 2, 120, tiles),
        timing("tower", 2, 120, "tower", "--random=2", precompile),
        timing("detectors", 3, 130, "detectors", "drop_in", "--random=0", precompile),
        timing("compiled-attention", 3, 100, *attentions, *compiled),
        timing("compiled-tower", 3, 250, "tower", "--match=channels-last", *compiled),
    ]


def choose(every_stage: Sequence[Stage], names: Sequence[str]) -> list[Stage]:
    """The prerequisites, and the stages that are named by themselves or by their run."""
    known = {name for stage in every_stage for name in (stage.name, str(stage.run))}
    if unknown := set(names) - known:
        raise ValueError(f"no run or stage is named {', '.join(sorted(unknown))}")
    wanted = {str(EVERY_RUN), *(names or known)}
    return [stage for stage in every_stage if wanted & {stage.name, str(stage.run)}]
