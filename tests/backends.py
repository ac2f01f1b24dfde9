"""The backends that tests run on.

"emulated" sends CPU tensors through the GPU launch code, to the CUDA kernels compiled for the host
and to Triton's interpreter.
"""

from contextlib import contextmanager
from dataclasses import dataclass

import pytest
import torch

from tests.compiled.triton_interpreter import speed_up_interpreter
from tests.emulator import EmulatedBackend
from unihead_ops import use_backend
from unihead_ops._backends.libraries import INSTRUCTION_SETS, Backend, cpu_backends

BACKENDS = (*INSTRUCTION_SETS, "emulated", "cuda")


@dataclass(frozen=True)
class ActiveBackend:
    name: str
    device: torch.device
    is_gpu: bool


@contextmanager
def activate(name):
    """Puts a backend in force, or skips the test if this machine cannot run it."""
    if name == "cuda":
        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
        yield ActiveBackend(name, torch.device("cuda"), is_gpu=True)
        return
    if name == "emulated":
        if torch.cuda.is_available():
            pytest.skip("the GPU runs these kernels itself")
        speed_up_interpreter()
        kernels = EmulatedBackend()
    else:
        kernels = cpu_backends()[0] if name == "cpu" else Backend(name, is_gpu=False)
        if kernels not in cpu_backends():
            pytest.skip(f"needs a processor with {name}")
    with use_backend(kernels):
        yield ActiveBackend(kernels.name, torch.device("cpu"), kernels.is_gpu)
