"""Decides, call by call, between an operator's kernels and its eager form."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from unihead_ops._runtime.backend import CUDA, Backend, GpuKernels, cpu_backends, why_unavailable

Function = TypeVar("Function", bound=Callable[..., Any])

# Process-wide, like PyTorch's own backend flags: autograd recomputes checkpoints on other threads.
_eager = False
_cpu_backend: Backend | None = None
_reported: set[str] = set()


@contextmanager
def use_backend(backend: Literal["eager", "fused"] | Backend) -> Iterator[None]:
    """Inside the block, every operator and module takes the given form, in all threads.

    Args:
        backend: "eager" for plain PyTorch, or "fused" for the kernels, which is the default.
            A `Backend` selects the kernels that serve CPU tensors.
    """
    global _eager, _cpu_backend
    if not isinstance(backend, Backend) and backend not in ("eager", "fused"):
        raise ValueError(f"backend is {backend!r}; expected 'eager' or 'fused'")
    before = _eager, _cpu_backend
    _eager = backend == "eager"
    if isinstance(backend, Backend):
        _cpu_backend = backend
    try:
        yield
    finally:
        _eager, _cpu_backend = before


def runs_fused(tensor: Tensor, needs: GpuKernels) -> bool:
    """Whether a call on `tensor` uses the kernels. `needs` is their kind on a GPU."""
    # A custom operator would drop forward-mode tangents silently, and has no rule for torch.func.
    if _eager or forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        return False
    if exporting_to_onnx():
        return False
    device = tensor.device
    if device.type == "cpu" or (device.type == "cuda" and tensor.dtype != torch.float64):
        return _available(device, needs)
    return device.type == "meta"


def exporting_to_onnx() -> bool:
    """Whether `torch.onnx.export` is tracing the call. ONNX knows none of our custom operators."""
    # The cheap questions come first, because the last one imports the exporter.
    is_tracing = torch.compiler.is_exporting() or torch.jit.is_tracing()
    return is_tracing and torch.onnx.is_in_onnx_export()


def backend_for(tensor: Tensor) -> Backend:
    """The kernels for a tensor that has passed `runs_fused`."""
    return CUDA if tensor.is_cuda else _cpu_backend or cpu_backends()[0]


def constant_when_compiled(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the seconds that importing Dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_when_compiled
def _available(device: torch.device, needs: GpuKernels) -> bool:
    reason = why_unavailable(device, needs)
    if reason is not None and reason not in _reported:
        _reported.add(reason)
        warnings.warn(f"unihead_ops is using slow eager operators, because {reason}.", stacklevel=4)
    return reason is None
