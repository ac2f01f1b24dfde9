"""Prepares the tensors for the CPU kernels, and launches them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from unihead_ops._runtime import Backend
from unihead_ops.ops._autograd import new_gradients
from unihead_ops.ops._buffers import new_buffer
from unihead_ops.ops._tensors import cast, dense, wide_type, widened
from unihead_ops.ops.deform_conv.geometry import Geometry

# Up to this many channels, the kernels take several taps at once, from channels-last weights.
_NARROW = 16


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
    # A task fills one tap of many channels, so it writes them side by side.
    by_tap = grad_weight
    if grad_weight is not None and weight.shape[1] > _NARROW:
        outputs, channels, *window = weight.shape
        by_tap = new_buffer(grad_weight, (outputs, *window, channels)).permute(0, 3, 1, 2)
    backend.launch(
        "deform_conv_backward",
        **_inputs(backend, input, offset, mask, weight),
        grad_output=_channels_last(backend, cast(grad_output, real)),
        grad_input=grad_input,
        grad_offset=grad_offset,
        grad_mask=grad_mask,
        grad_weight=by_tap,
        **geometry._asdict(),
    )
    if by_tap is not None and grad_weight is not None and by_tap is not grad_weight:
        backend.launch(
            "copy_matrices", source=by_tap.flatten(2), destination=grad_weight.flatten(2)
        )
    return gradients


def _inputs(
    backend: Backend, input: Tensor, offset: Tensor, mask: Tensor | None, weight: Tensor
) -> dict[str, Tensor | None]:
    real = wide_type(input)
    if input.shape[2] <= _NARROW:
        weight = weight.contiguous(memory_format=torch.channels_last)
    elif not weight.is_contiguous(memory_format=torch.channels_last):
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
