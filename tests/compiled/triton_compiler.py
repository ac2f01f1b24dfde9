"""Compiles the Triton kernels that a function launches, for a GPU that need not be there.

A workload is a module-level function that calls launch code on meta tensors, so it can have real
sizes. It runs in a child process, because this one may have imported Triton as an interpreter.
There a stand-in driver names the target, and each launch goes through Triton's own argument
specialisation and compiler, and stops short of running.
"""

import functools
import multiprocessing
import os
import re
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

ARCHITECTURES = (80, 90)
SHARED_MEMORY_LIMIT = 99 * 1024  # What consumer cards give one block.


@dataclass(frozen=True)
class Compiled:
    """One launch, and the machine code that it would run."""

    name: str
    key: str  # Equal for two launches exactly when they share one compilation.
    programs: int
    registers: int
    spilled_bytes: int
    shared_bytes: int
    sass: str = field(repr=False)
    ttgir: str = field(repr=False, default="")  # Triton's IR, once its loops are pipelined.

    def count(self, pattern):
        """The number of instructions whose name starts with the regular expression."""
        return len(re.findall(rf"\*/\s+(?:@!?U?P\d\s+)?(?:{pattern})", self.sass))

    @property
    def uses_tensor_cores(self):
        return self.count("HMMA|HGMMA") > 0

    @property
    def has_16_byte_loads(self):
        return self.count(r"LDG(?:STS)?[.\w]*\.128") > 0

    @property
    def has_16_byte_stores(self):
        return self.count(r"STG[.\w]*\.128") > 0

    @property
    def has_atomics(self):
        return self.count(r"ATOM|REDG?\.") > 0

    @property
    def fits(self):
        return self.spilled_bytes == 0 and self.shared_bytes <= SHARED_MEMORY_LIMIT


def compile_launches(workload, architecture, /, **arguments):
    """Every launch of `workload(**arguments)`, in order, compiled for `sm_<architecture>`."""
    return _child().submit(_compile_launches, workload, architecture, arguments).result()


@functools.cache
def _child():
    child = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with mock.patch.dict(os.environ, TRITON_INTERPRET="0"):
        child.submit(os.getpid).result()  # The process starts with its first job.
    return child


class _AbsentDriver:
    def __init__(self, architecture):
        self.architecture = architecture

    def get_current_device(self):
        return self.architecture  # Triton keeps one cache of kernels for each device.

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", self.architecture, 32)


def _compile_launches(workload, architecture, arguments):
    import triton

    triton.runtime.driver.set_active(_AbsentDriver(architecture))
    run = triton.JITFunction.run
    launches = []

    def compile_only(function, *args, grid, warmup, **kwargs):
        kernel = run(function, *args, grid=grid, warmup=True, **kwargs)
        launches.append(_describe(kernel, programs=grid[0]))

    with mock.patch.object(triton.JITFunction, "run", compile_only):
        workload(**arguments)
    return launches


def _describe(kernel, programs):
    listing = _disassemble(kernel.asm["cubin"])
    usage = {name: int(n) for name, n in re.findall(r"\b(REG|STACK|LOCAL):(\d+)", listing)}
    return Compiled(
        name=kernel.name,
        key=kernel.hash,
        programs=programs,
        registers=usage["REG"],
        spilled_bytes=usage["STACK"] + usage["LOCAL"],
        shared_bytes=kernel.metadata.shared,
        sass=listing,
        ttgir=kernel.asm["ttgir"],
    )


@functools.cache
def _disassemble(cubin):
    from triton import knobs

    tools = Path(knobs.nvidia.nvdisasm.path).parent
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [knobs.nvidia.cuobjdump.path, "--dump-resource-usage", "--dump-sass", file.name]
        environment = {**os.environ, "NVDISASM_PATH": str(tools)}
        return subprocess.check_output(command, text=True, env=environment, stderr=subprocess.PIPE)
