"""Conversions of type and layout that the operators share."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor

from unihead_ops._core.torch_private import constant_when_compiled

MaybeTensor = TypeVar("MaybeTensor", Tensor, Tensor | None)
_AUTOCAST_TYPES = (torch.float32, torch.float16, torch.bfloat16)


def autocast(tensor: MaybeTensor, layout: torch.memory_format | None = None) -> MaybeTensor:
    """Casts features as autocast casts a matrix multiplication's, and to `layout` in the same copy.

    `torch.library.register_autocast` would cast every argument, and coordinates must stay precise.
    """
    if not isinstance(tensor, Tensor):
        return tensor
    dtype = tensor.dtype
    device = "cuda" if tensor.is_cuda else "cpu" if tensor.is_cpu else tensor.device.type
    if device != "meta" and dtype in _AUTOCAST_TYPES and torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
    if layout is not None:
        return tensor.to(dtype, memory_format=layout)
    return tensor if dtype == tensor.dtype else tensor.to(dtype)


def wide_type(tensor: Tensor) -> torch.dtype:
    """The type of the sums and positions that go with `tensor`."""
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


def cast(tensor: MaybeTensor, dtype: torch.dtype) -> MaybeTensor:
    return tensor if tensor is None or tensor.dtype == dtype else tensor.to(dtype)


def dense(tensor: MaybeTensor, dtype: torch.dtype) -> MaybeTensor:
    """`tensor` as `dtype`, contiguous, in at most one copy."""
    if tensor is None or (tensor.dtype == dtype and tensor.is_contiguous()):
        return tensor
    return tensor.to(dtype, memory_format=torch.contiguous_format).contiguous()


def dense_rows(tensor: MaybeTensor, dtype: torch.dtype) -> MaybeTensor:
    """`tensor` as `dtype`, with its last axis contiguous. A slice stays a view."""
    if tensor is None or (tensor.dtype == dtype and tensor.stride(-1) == 1):
        return tensor
    return dense(tensor, dtype)


@contextmanager
def widened(output: Tensor) -> Iterator[Tensor]:
    """For a kernel that writes float32 or float64. What it writes ends up in `output`."""
    real = wide_type(output)
    wide = output if output.dtype == real else torch.empty_like(output, dtype=real)
    yield wide
    if wide is not output:
        output.copy_(wide)


@constant_when_compiled
def rounds_float32_products(device_type: str) -> bool:
    """Whether the user has let matrix products round float32 operands, to TF32 or bfloat16."""
    library = torch.backends.cuda if device_type == "cuda" else torch.backends.mkldnn
    return library.matmul.fp32_precision in ("tf32", "bf16")
