"""A GPU that computes nothing, on which the real CUDA host code and Triton launcher run.

One preloaded library stands in for the CUDA runtime, the driver, cuBLAS and cuDNN. So PyTorch makes
real CUDA tensors, and Triton really compiles and launches. Each launch is checked against the
card's limits and counted, as are transfers and waits. The time that a call takes is the host's,
less the driver's share. None of this says anything about a kernel's values or speed.

    python -m tests.null_gpu [--capability 90] [--values] ARGUMENTS FOR PYTHON…
"""

import functools
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

from tests.null_gpu import build

CAPABILITIES = (75, 80, 89, 90, 120)


def environment(capability: int = 90, values: bool = False) -> dict[str, str]:
    """The variables of a process on the null GPU. With `values`, it runs in `shadow.Shadow`."""
    build.build()

    def prepended(name: str, folder: object) -> str:
        return os.pathsep.join(filter(None, [str(folder), os.environ.get(name)]))

    startup = os.pathsep.join([str(Path(__file__).parent / "startup"), str(build.ROOT)])
    return {
        # No kernel here can pass the first-use check.
        "UNIHEAD_BACKEND": "fused",
        **os.environ,
        "NULL_GPU_CAPABILITY": str(capability),
        "NULL_GPU_KERNELS": str(build.KERNELS),
        "NULL_GPU_VALUES": "1" if values else "",
        "LD_PRELOAD": str(build.LIBRARY),
        "LD_LIBRARY_PATH": prepended("LD_LIBRARY_PATH", build.BUILD),
        "PYTHONPATH": prepended("PYTHONPATH", startup),
        "TRITON_INTERPRET": "0",
        "TRITON_LIBCUDA_PATH": str(build.BUILD),
        # cuDNN's graph API would need real answers.
        "TORCH_CUDNN_V8_API_DISABLED": "1",
        "TORCH_CUDNN_SDPA_DEPRIORITIZED": "1",
    }


def call(
    function: Callable[..., Any], /, *arguments: Any, capability: int = 90, **keywords: Any
) -> Any:
    """Calls a module-level function in a process that has a null GPU, and returns its result."""
    return _process(capability).submit(function, *arguments, **keywords).result()


@functools.lru_cache(maxsize=2)  # Each process takes most of a gigabyte.
def _process(capability: int) -> ProcessPoolExecutor:
    process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with mock.patch.dict(os.environ, environment(capability)):
        process.submit(_prepare).result()  # The process starts with its first job.
    return process


def _prepare() -> None:
    import torch

    torch.set_num_threads(1)
