"""The compiled libraries, and what each needs from the machine."""

import filecmp
import functools
import importlib
import importlib.machinery
import importlib.util
import math
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

import torch

from unihead_ops import _kernels
from unihead_ops._core import plans
from unihead_ops._core.torch_private import current_gpu, current_stream

Kind = Literal["cpu", "cuda", "triton"]
PACKAGE = Path(__file__).parents[1]

# Best first. A processor that has one of these has those after it.
INSTRUCTION_SETS = ("avx512", "avx2", "baseline")


@dataclass(frozen=True)
class Backend:
    """One set of kernels. With `is_gpu`, operators take their CUDA or Triton launch code."""

    name: str
    is_gpu: bool

    @property
    def library(self) -> ModuleType:
        return _import_kernels(self.name)

    @property
    def threads(self) -> int:
        """How many a CPU kernel splits its work for."""
        return torch.get_num_threads()

    def parts_for(self, tasks: int, most: int) -> int:
        """Into how many parts to cut each of `tasks`, so that all threads are equally busy."""
        threads = self.threads
        return max(1, min(most, threads // math.gcd(threads, tasks), -(-4 * threads // tasks)))

    def launch(self, kernel: str, **fields: Any) -> None:
        """Runs a compiled kernel, whose parameter struct is filled from `fields`.

        The first field must be a tensor. On a GPU, the kernel runs on its device's current stream.
        """
        run = getattr(self.library, kernel)
        gpu = next(iter(fields.values())).get_device()
        if (recording := plans.thread.recording) is not None:
            recording.note(
                run, (1, gpu, plans.STREAM, fields) if gpu >= 0 else (1, 0, 0, fields), {}
            )
        if gpu < 0:
            run(self.threads, 0, 0, fields)
        elif gpu == current_gpu():
            run(1, gpu, current_stream(gpu), fields)
        else:
            with torch.cuda.device(gpu):
                run(1, gpu, current_stream(gpu), fields)


CUDA = Backend("cuda", is_gpu=True)


@functools.cache
def _import_kernels(target: str) -> ModuleType:
    if (changed := _borrow_installed_kernels()) is not None:
        raise ImportError(f"{changed} has changed since the package was installed")
    return importlib.import_module(f"{_kernels.__name__}.{target}.kernels")


def built_library(target: str) -> Path | None:
    _borrow_installed_kernels()
    try:
        specification = importlib.util.find_spec(f"{_kernels.__name__}.{target}.kernels")
    except ModuleNotFoundError:
        return None
    return Path(specification.origin) if specification and specification.origin else None


@functools.cache
def _borrow_installed_kernels() -> Path | None:
    """In a clone, Python finds the source folder before the package that pip installed from it.

    The source then takes that package's kernels, if its launch code is still the same. Otherwise
    this returns a file that differs.
    """
    packages = [PACKAGE, *(Path(folder, PACKAGE.name) for folder in sys.path)]
    built = next(filter(_has_kernels_for_this_python, packages), PACKAGE)
    if built == PACKAGE:
        return None
    for source in (*PACKAGE.glob("_backends/*.py"), *PACKAGE.glob("ops/**/*.py")):
        twin = built / source.relative_to(PACKAGE)
        if not twin.exists() or not filecmp.cmp(source, twin, shallow=False):
            return source
    _kernels.__path__.append(str(built / "_kernels"))
    return None


def _has_kernels_for_this_python(package: Path) -> bool:
    suffixes = importlib.machinery.EXTENSION_SUFFIXES
    return any((package / f"_kernels/baseline/kernels{suffix}").exists() for suffix in suffixes)


@functools.cache
def cpu_backends() -> tuple[Backend, ...]:
    """The backends that this processor can run, best first. ATEN_CPU_CAPABILITY lowers the best."""
    capability = torch.backends.cpu.get_cpu_capability().lower()
    best = INSTRUCTION_SETS.index(capability if capability in INSTRUCTION_SETS else "baseline")
    return tuple(Backend(name, is_gpu=False) for name in INSTRUCTION_SETS[best:])


@functools.cache
def why_unavailable(device: torch.device, kind: Kind) -> str | None:
    """What stops the kernels on a CPU or CUDA device, with the cure, or None."""
    if device.type == "cpu":
        try:
            _import_kernels(cpu_backends()[0].name)
        except ImportError as error:
            return (
                f"the CPU kernels do not load ({error}). Run `pip install .` in the source folder"
            )
        return None
    if reason := why_unsupported(device, kind):
        return reason
    if kind == "cuda":
        return _why_no_cuda(device)
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed. Run `pip install triton`"
    return None


def why_unsupported(device: torch.device, kind: Kind) -> str | None:
    """Why no install could give this hardware these kernels, or None."""
    if device.type == "cuda" and torch.version.hip:
        return "the GPU kernels are written for NVIDIA cards"
    if device.type == "cuda" and kind == "triton":  # noqa: SIM102
        if torch.cuda.get_device_capability(device) < (8, 0):
            return f"Triton needs a card of compute capability 8.0 or newer, and {device} is older"
    return None


def _why_no_cuda(device: torch.device) -> str | None:
    try:
        _import_kernels("cuda")
    except ImportError as error:
        notes = (Path(folder, "why_no_cuda.txt") for folder in _kernels.__path__)  # By setup.py.
        if (note := next(filter(Path.exists, notes), None)) and not built_library("cuda"):
            return f"the CUDA kernels were not built: {note.read_text(encoding='utf-8')}"
        return (
            f"the CUDA kernels do not load ({error}). Run `pip install .` in the source folder, "
            "which finds or fetches nvcc"
        )
    try:
        CUDA.launch("probe", tensor=torch.empty(0, device=device), facts=None)
    except RuntimeError as error:
        major, minor = torch.cuda.get_device_capability(device)
        return (
            f"the CUDA kernels do not load on {device} ({error}). Update the driver, or reinstall "
            f"with a toolkit that it supports and TORCH_CUDA_ARCH_LIST={major}.{minor}"
        )
    return None
