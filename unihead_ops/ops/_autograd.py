"""What the operators' backward passes share.

A backward pass is a custom operator too, so that compilers and FLOP counters see it. It takes a
list of flags, `needs`, and returns only the gradients that those ask for.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.library import CustomOpDef

from unihead_ops.ops._buffers import new_result
from unihead_ops.ops._tensors import dense


def fake_gradients(inputs: Sequence[Tensor | None], needs: Sequence[bool]) -> list[Tensor]:
    """A contiguous gradient for each input that needs one."""
    wanted = [tensor for tensor, need in zip(inputs, needs, strict=True) if need]
    return [tensor.new_empty(tensor.shape) for tensor in wanted if tensor is not None]


def new_gradients(
    inputs: Sequence[Tensor | None], needs: Sequence[bool], dtype: torch.dtype
) -> list[Tensor | None]:
    """Contiguous, uninitialised gradients for a kernel to fill, and None where none is needed."""
    return [
        new_result(tensor, tensor.shape, dtype) if need and tensor is not None else None
        for tensor, need in zip(inputs, needs, strict=True)
    ]


def finish_gradients(
    gradients: Sequence[Tensor | None], inputs: Sequence[Tensor | None]
) -> list[Tensor]:
    """Those that were computed, as `fake_gradients` promises them."""
    return [
        dense(gradient, tensor.dtype)
        for gradient, tensor in zip(gradients, inputs, strict=True)
        if gradient is not None and tensor is not None
    ]


def spread_gradients(gradients: Sequence[Tensor], needs: Sequence[bool]) -> list[Tensor | None]:
    """Puts None in the places of the gradients that were not asked for."""
    remaining = iter(gradients)
    return [next(remaining) if need else None for need in needs]


def refuse_double_backward(backward_op: CustomOpDef) -> None:
    def refuse(ctx: Any, *gradients: Any) -> NoReturn:
        raise NotImplementedError(
            "Double backward is unsupported by the fused operators. "
            "Run the forward pass under `unihead_ops.use_backend('eager')`."
        )

    backward_op.register_autograd(refuse)
