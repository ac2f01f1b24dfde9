"""Prepares the tensors for the CPU kernels, and launches them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from unihead_ops._runtime import Backend
from unihead_ops.ops._autograd import new_gradients
from unihead_ops.ops._buffers import new_buffer
from unihead_ops.ops._tensors import cast, dense, wide_type, widened
from unihead_ops.ops.deform_conv.geometry import Geometry


def forward(
    backend: Backend,
    geometry: Geometry,
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    output: Tensor,
) -> None:
    with widened(output) as wide:
        backend.launch(
            "deform_conv_forward",
            **_inputs(backend, input, offset, mask, weight),
            bias=dense(bias, wide.dtype),
            output=wide,
            **geometry._asdict(),
        )


def backward(
    backend: Backend,
    geometry: Geometry,
    grad_output: Tensor,
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    needs: Sequence[bool],
) -> Sequence[Tensor | None]:
    real = wide_type(input)
    gradients = new_gradients((input, offset, mask, weight), needs, real)
    grad_input, grad_offset, grad_mask, grad_weight = gradients
    backend.launch(
        "deform_conv_backward",
        **_inputs(backend, input, offset, mask, weight),
        grad_output=_channels_last(backend, cast(grad_output, real)),
        grad_input=grad_input,
        grad_offset=grad_offset,
        grad_mask=grad_mask,
        grad_weight=grad_weight,
        **geometry._asdict(),
    )
    return gradients


def _inputs(
    backend: Backend, input: Tensor, offset: Tensor, mask: Tensor | None, weight: Tensor
) -> dict[str, Tensor | None]:
    real = wide_type(input)
    if not weight.is_contiguous(memory_format=torch.channels_last):
        weight = weight.contiguous()
    return {
        "input": _channels_last(backend, cast(input, real)),
        "offset": cast(offset, real),
        "mask": cast(mask, real),
        "weight": cast(weight, real),
    }


def _channels_last(backend: Backend, tokens: Tensor) -> Tensor:
    """Makes each pixel's channels one run. PyTorch's own transposing copy is not vectorised."""
    if tokens.stride(2) == 1:
        return tokens
    copy = new_buffer(tokens, tokens.shape)
    backend.launch("copy_matrices", source=tokens, destination=copy)
    return copy
