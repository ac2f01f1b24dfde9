"""Runs the kernels that have a C++ form and a Triton form with the same arguments."""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from unihead_ops._backends import Backend, Kernels
from unihead_ops._backends.memory import new_buffer
from unihead_ops._core.tensors import dense, wide_type

Tensors = dict[str, Tensor | None]

# For a step whose `launch` module serves both kinds of device.
SHARED_LAUNCH = Kernels("cpu", "launch"), Kernels("triton", "launch")

_import_module = functools.cache(importlib.import_module)


def run_kernel(
    backend: Backend,
    operator: str,
    step: str,
    tokens: Tensors,
    tables: Tensors,
    outputs: Tensors,
    **options: Any,
) -> None:
    """Runs `step` of the operator's `triton` module, or the CPU kernel `operator_step`.

    Args:
        tokens: The large inputs, all of one type. The first is not None.
        tables: Parameters and statistics, which a CPU kernel reads in float32 or float64.
        outputs: Contiguous, and of one of those two types.
    """
    if backend.is_gpu:
        kernels = _import_module(f"{__package__}.{operator}.triton")
        inputs = {name: x if x is None else x.contiguous() for name, x in (tokens | tables).items()}
        getattr(kernels, step)(**inputs, **outputs, **options)
        return

    leader = next(iter(tokens.values()))
    assert leader is not None
    # The CPU kernels read and write bfloat16 as it is, but not float16.
    stored = torch.float32 if leader.dtype == torch.float16 else leader.dtype
    halves = {name: x for name, x in outputs.items() if x is not None and x.dtype == torch.float16}
    widened = {name: new_buffer(x, x.shape, stored) for name, x in halves.items()}
    backend.launch(
        f"{operator}_{step}",
        **{name: dense(x, stored) for name, x in tokens.items()},
        **{name: dense(x, wide_type(leader)) for name, x in tables.items()},
        **(outputs | widened),
        **options,
    )
    for name, output in halves.items():
        output.copy_(widened[name])
