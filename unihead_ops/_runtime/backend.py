"""The compiled libraries, and what each needs from the machine."""

import functools
import importlib
import importlib.util
from contextlib import nullcontext
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Literal

import torch

GpuKernels = Literal["cuda", "triton"]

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

    def launch(self, kernel: str, **fields: Any) -> None:
        """Runs a compiled kernel, whose parameter struct is filled from `fields`.

        The first field must be a tensor. On a GPU, the kernel runs on its device's current stream.
        """
        run = getattr(self.library, kernel)
        device = next(iter(fields.values())).device
        if device.type == "cpu":
            run(torch.get_num_threads(), 0, 0, fields)
            return
        # Small levels are bound by this code, and the public calls for both cost microseconds.
        stream = torch._C._cuda_getCurrentRawStream(device.index)
        is_current = device.index == torch.cuda.current_device()
        with nullcontext() if is_current else torch.cuda.device(device):
            run(1, device.index, stream, fields)


CUDA = Backend("cuda", is_gpu=True)


@functools.cache
def _import_kernels(target: str) -> ModuleType:
    return importlib.import_module(f"unihead_ops._kernels.{target}.kernels")


@functools.cache
def cpu_backends() -> tuple[Backend, ...]:
    """The backends that this processor can run, best first. ATEN_CPU_CAPABILITY lowers the best."""
    capability = torch.backends.cpu.get_cpu_capability().lower()
    best = INSTRUCTION_SETS.index(capability if capability in INSTRUCTION_SETS else "baseline")
    return tuple(Backend(name, is_gpu=False) for name in INSTRUCTION_SETS[best:])


@functools.cache
def why_unavailable(device: torch.device, needs: GpuKernels) -> str | None:
    """What stops the kernels on a CPU or CUDA device, with the cure, or None."""
    if device.type == "cpu":
        try:
            _import_kernels(cpu_backends()[0].name)
        except ImportError as error:
            return (
                f"the CPU kernels do not load ({error}). Run `pip install .` in the source folder"
            )
        return None
    if torch.version.hip:
        return "the GPU kernels are written for NVIDIA cards"
    return _why_no_cuda(device) if needs == "cuda" else _why_no_triton(device)


def _why_no_cuda(device: torch.device) -> str | None:
    try:
        _import_kernels("cuda")
    except ImportError:
        return (
            "the package was built without its CUDA kernels. Put nvcc 12.1 or newer on PATH and "
            "run `pip install .` again, or run `UNIHEAD_CUDA=wheels pip install .`"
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


def _why_no_triton(device: torch.device) -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed. Run `pip install triton`"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return f"Triton needs a card of compute capability 8.0 or newer, and {device} is older"
    return None
