"""Prepares the tensors for the CPU kernels, and launches them."""

from typing import Any

import torch
from torch import Tensor

from unihead_ops._backends import Backend
from unihead_ops._backends.memory import new_buffer, new_gradients, new_result
from unihead_ops._core.tensors import cast, dense, wide_type, widened
from unihead_ops.ops.deform_conv.call import (
    BackwardCall,
    Call,
    as_given,
    as_tokens,
    on_tokens,
    outputs,
)
from unihead_ops.ops.deform_conv.geometry import Geometry

# Up to this many channels, the kernels take several taps at once, from channels-last weights.
_NARROW = 16


def forward(backend: Backend, call: Call) -> Tensor:
    output = outputs(call, new_result)
    with widened(as_tokens(call, output)) as wide:
        bias = dense(call.bias, wide.dtype)
        backend.launch(
            "deform_conv_forward", **_fields(backend, on_tokens(call)), bias=bias, output=wide
        )
    return output


def backward(backend: Backend, given: BackwardCall) -> list[Tensor]:
    call = on_tokens(given)
    weight, real = call.weight, wide_type(call.input)
    inputs = call.input, call.offset, call.mask, weight
    gradients = new_gradients(inputs, call.needs, real)
    grad_input, grad_offset, grad_mask, grad_weight = gradients
    # A task fills one tap of many channels, so it writes them side by side.
    by_tap = grad_weight
    if grad_weight is not None and weight.shape[1] > _NARROW:
        rows, channels, *window = weight.shape
        by_tap = new_buffer(grad_weight, (rows, *window, channels)).permute(0, 3, 1, 2)
    backend.launch(
        "deform_conv_backward",
        **_fields(backend, call),
        grad_output=_channels_last(backend, cast(call.grad_output, real)),
        grad_input=grad_input,
        grad_offset=grad_offset,
        grad_mask=grad_mask,
        grad_weight=by_tap,
    )
    if by_tap is not None and grad_weight is not None and by_tap is not grad_weight:
        backend.launch(
            "copy_matrices", source=by_tap.flatten(2), destination=grad_weight.flatten(2)
        )
    return as_given(given, gradients)


def _fields(backend: Backend, call: Call | BackwardCall) -> dict[str, Any]:
    input, weight, real = call.input, call.weight, wide_type(call.input)
    if input.shape[2] <= _NARROW:
        weight = weight.contiguous(memory_format=torch.channels_last)
    elif not weight.is_contiguous(memory_format=torch.channels_last):
        weight = weight.contiguous()
    return {
        "input": _channels_last(backend, cast(input, real)),
        "offset": cast(call.offset, real),
        "mask": cast(call.mask, real),
        "weight": cast(weight, real),
        **Geometry.of(call)._asdict(),
    }


def _channels_last(backend: Backend, tokens: Tensor) -> Tensor:
    """Makes each pixel's channels one run. PyTorch's own transposing copy is not vectorised."""
    if tokens.stride(2) == 1:
        return tokens
    copy = new_buffer(tokens, tokens.shape)
    backend.launch("copy_matrices", source=tokens, destination=copy)
    return copy
