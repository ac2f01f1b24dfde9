"""Decides, call by call, between an operator's kernels and its reference."""

import functools
import importlib
import os
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from unihead_ops._backends import first_use
from unihead_ops._backends.libraries import CUDA, Backend, Kind, cpu_backends, why_unavailable
from unihead_ops._core.levels import why_too_many_levels
from unihead_ops._core.operator import REGISTRY, Operator
from unihead_ops._core.passes import Call, leader
from unihead_ops._core.torch_private import (
    constant_when_compiled,
    current_gpu,
    is_transforming,
    kernel_settings,
)

Choice = Literal["eager", "fused"] | Backend

FROM_ENVIRONMENT = os.environ.get("UNIHEAD_BACKEND", "")
if FROM_ENVIRONMENT not in ("", "eager", "fused"):
    raise ValueError(f"UNIHEAD_BACKEND is {FROM_ENVIRONMENT!r}; expected 'eager' or 'fused'")

# Process-wide, like PyTorch's own backend flags: autograd recomputes checkpoints on other threads.
_open_blocks: dict[object, Choice] = {}
_blocks_lock = threading.Lock()
_eager = FROM_ENVIRONMENT == "eager"
_cpu_backend: Backend | None = None
_reported: set[str] = set()


@contextmanager
def use_backend(backend: Choice) -> Iterator[None]:
    """Inside the block, every operator and module takes the given form, in all threads.

    Where blocks overlap, the newest that is still open decides.

    Args:
        backend: "eager" for plain PyTorch, or "fused" for the kernels, which is the default.
            A `Backend` selects the kernels that serve CPU tensors.
    """
    if not isinstance(backend, Backend) and backend not in ("eager", "fused"):
        raise ValueError(f"backend is {backend!r}; expected 'eager' or 'fused'")
    block = object()
    with _changing_blocks():
        _open_blocks[block] = backend
    try:
        yield
    finally:
        with _changing_blocks():
            del _open_blocks[block]


@contextmanager
def _changing_blocks() -> Iterator[None]:
    global _eager, _cpu_backend
    with _blocks_lock:
        yield
        choices = [FROM_ENVIRONMENT, *_open_blocks.values()]
        _eager = choices[-1] == "eager"
        _cpu_backend = next((x for x in reversed(choices) if isinstance(x, Backend)), None)


def backend_for(tensor: Tensor) -> Backend:
    """The kernels for a tensor on a CPU or a CUDA device."""
    return CUDA if tensor.is_cuda else _cpu_backend or cpu_backends()[0]


def exporting_to_onnx() -> bool:
    """Whether `torch.onnx.export` is tracing the call. ONNX knows none of our custom operators."""
    # The cheap question comes first, because the other imports the exporter.
    return torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export()


@dataclass(frozen=True)
class Kernels:
    """An implementation whose launch code is a module in the operator's folder.

    That has `forward(backend, call)`, and `backward` likewise. It is imported at its first launch,
    since Triton's code imports Triton.

    Attributes:
        kind: The kernels' language and device, which is also the module's name by default.
        forward: The function's name, where two operators share a folder.
        limit: Says why a call is too large for the kernels, or returns None.
    """

    kind: Kind
    module: str = ""
    forward: str = "forward"
    limit: Callable[[Call], str | None] | None = None

    def settings(self) -> Hashable:
        gpu = current_gpu() if torch.cuda.is_initialized() else None
        return _eager, _cpu_backend, gpu, kernel_settings()

    def serves(self, features: Tensor) -> bool:
        if features.is_cuda:
            return self.kind != "cpu"
        is_emulating_gpu = _cpu_backend is not None and _cpu_backend.is_gpu
        return (features.is_cpu or features.is_meta) and is_emulating_gpu != (self.kind == "cpu")

    def why_not_wanted(self) -> str | None:
        if _eager:
            return "use_backend or UNIHEAD_BACKEND asks for that"
        if is_transforming():  # A custom operator would drop the tangents silently.
            return "forward-mode autograd or torch.func is in force"
        if torch.jit.is_tracing():
            return "torch.jit.trace cannot record the custom operators"
        if exporting_to_onnx():
            return "ONNX has none of the custom operators"
        return None

    def why_unusable(self, operator: Operator, features: Tensor) -> str | None:
        return _why_unusable(operator.name, self.kind, features.device, features.dtype)

    def why_too_large(self, call: Call) -> str | None:
        reason = why_too_many_levels(len(getattr(call, "sizes", ())) // 2)
        return reason if reason or self.limit is None else self.limit(call)

    def run(self, operator: Operator, call: Call, is_backward: bool = False) -> Any:
        function = "backward" if is_backward else self.forward
        launch_code = _launch_code(operator.package, self.module or self.kind, function)
        return launch_code(backend_for(leader(call)), call)


@functools.cache
def _launch_code(package: str, module: str, function: str) -> Callable[[Backend, Call], Any]:
    return getattr(importlib.import_module(f"{package}.{module}"), function)


@constant_when_compiled
def _why_unusable(name: str, kind: Kind, device: torch.device, dtype: torch.dtype) -> str | None:
    where = device.type
    if where == "meta":
        return None
    if where == "cuda" and dtype == torch.float64:
        return "the GPU kernels do not take float64"
    reason = why_unavailable(device, kind)
    if reason is None and where == "cuda" and FROM_ENVIRONMENT != "fused":
        reason = first_use.why_distrusted(REGISTRY[name], device, dtype)
    if reason is not None and reason not in _reported:
        _reported.add(reason)
        warnings.warn(f"unihead_ops is using slow eager operators, because {reason}.", stacklevel=6)
    return reason
