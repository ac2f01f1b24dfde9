"""Runs the kernels that have a C++ form and a Triton form with the same arguments."""

import importlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from unihead_ops._runtime import backend_for
from unihead_ops.ops._tensors import cast, wide_type

Tensors = dict[str, Tensor | None]

_HUGE_PAGES_FROM_BYTES = 4 << 20


def new_buffer(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """`like.new_empty`, on huge pages where a large CPU tensor can have them."""
    buffer = like.new_empty(shape, dtype=dtype)
    if buffer.is_cpu and buffer.nbytes >= _HUGE_PAGES_FROM_BYTES:
        backend = backend_for(buffer)
        if not backend.is_gpu:
            backend.launch("advise_huge_pages", buffer=buffer.view(-1), bytes=buffer.nbytes)
    return buffer


def run_kernel(operator: str, step: str, inputs: Tensors, outputs: Tensors, **options: Any) -> None:
    """Fills the contiguous `outputs`. The first input is not None, and chooses the backend.

    On a GPU this calls `step` of the operator's `triton_kernels` module. On a CPU it launches the
    kernel named `operator_step`, which computes in float32 or float64.
    """
    leader = next(iter(inputs.values()))
    assert leader is not None
    inputs = {name: x if x is None else x.contiguous() for name, x in inputs.items()}
    backend = backend_for(leader)
    if backend.is_gpu:
        kernels = importlib.import_module(f"unihead_ops.ops.{operator}.triton_kernels")
        getattr(kernels, step)(**inputs, **outputs, **options)
        return

    real = wide_type(leader)
    narrow = {name: x for name, x in outputs.items() if x is not None and x.dtype != real}
    widened = {name: new_buffer(x, x.shape, real) for name, x in narrow.items()}
    inputs = {name: cast(x, real) for name, x in inputs.items()}
    backend.launch(f"{operator}_{step}", **inputs, **(outputs | widened), **options)
    for name, output in narrow.items():
        output.copy_(widened[name])
